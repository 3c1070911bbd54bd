# For OpenOOD's main.py. Each imglist_pth is BENCHMARK/SET. For another size, change pre_size and
# image_size, and name the benchmark pathmnist_64 or the like, here and in pathmnist_ood.yml.
dataset:
  name: pathmnist
  num_classes: 9
  pre_size: 28
  image_size: 28
  interpolation: bilinear
  normalization_type: pathmnist
  num_workers: '@{num_workers}'
  num_gpus: '@{num_gpus}'
  num_machines: '@{num_machines}'

  split_names: [train, val, test]
  train:
    dataset_class: BenchmarkDataset
    data_dir: ./data/
    imglist_pth: pathmnist/train
    batch_size: 128
    shuffle: True
  val:
    dataset_class: BenchmarkDataset
    data_dir: ./data/
    imglist_pth: pathmnist/val
    batch_size: 200
    shuffle: False
  test:
    dataset_class: BenchmarkDataset
    data_dir: ./data/
    imglist_pth: pathmnist/test
    batch_size: 200
    shuffle: False
