ood_dataset:
  name: pathmnist_ood
  num_classes: 9
  num_workers: '@{num_workers}'
  num_gpus: '@{num_gpus}'
  num_machines: '@{num_machines}'

  dataset_class: BenchmarkDataset
  batch_size: 200
  shuffle: False

  split_names: [val, nearood, farood]
  val: {data_dir: ./data/, imglist_pth: pathmnist/ood_val}
  nearood:
    datasets: [bloodmnist, tissuemnist]
    bloodmnist: {data_dir: ./data/, imglist_pth: pathmnist/near/bloodmnist}
    tissuemnist: {data_dir: ./data/, imglist_pth: pathmnist/near/tissuemnist}
  farood:
    datasets: [retinamnist, breastmnist, dtd, inaturalist, sun, places]
    retinamnist: {data_dir: ./data/, imglist_pth: pathmnist/far/retinamnist}
    breastmnist: {data_dir: ./data/, imglist_pth: pathmnist/far/breastmnist}
    dtd: {data_dir: ./data/, imglist_pth: pathmnist/far/dtd}
    inaturalist: {data_dir: ./data/, imglist_pth: pathmnist/far/inaturalist}
    sun: {data_dir: ./data/, imglist_pth: pathmnist/far/sun}
    places: {data_dir: ./data/, imglist_pth: pathmnist/far/places}
