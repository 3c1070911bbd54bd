# The replica paper's figure 5. It shows test figures for each strength, and chooses none.
each: {severity: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]}
train: [--config replicas_pathmnist]
eval: >-
  --id-data pathmnist --size 224 --ood sun --sampling random --replicas 8
  --augment flip_rotate_augmix@augmix.severity={severity}
  --postprocessor replica_nnguide replica_knn --config-root {experiments}/nnguide
