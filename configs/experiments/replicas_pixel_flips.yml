# The replica paper's figure 4. It shows test figures for each strength, and chooses none.
each: {pixels: [0, 1, 2, 4, 8, 16, 32, 64, 128]}
train: [--config replicas_cifar10]
eval: >-
  --id-data cifar10_replicas --ood cifar100 --sampling random --replicas 8
  --augment crop_flip_pixel@pixels.count={pixels}
  --postprocessor replica_nnguide replica_knn --config-root {experiments}/nnguide
