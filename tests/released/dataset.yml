# For fine-tuning, 0.1.0 took the size and normalization of the checkpoint instead of these.
dataset:
  name: cells
  num_classes: 10
  pre_size: 16
  image_size: 16
  normalization_type: cells
  split_names: [train]
  train: {imglist_pth: data/benchmark_imglist/cifar10/val_cifar10.txt, data_dir: data/images_classic}
