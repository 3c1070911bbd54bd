# Names as papers print them. The leaderboard's own names for methods are in configs/leaderboard.
methods: {cod: COD, ssd: SSD, fusion: Fusion, mds_balanced: MDS-Balanced, vim: ViM, vra: VRA, gmm: GMM,
          residual: Residual, mcm: MCM}
sets:
  bloodmnist: BloodMNIST
  breastmnist: BreastMNIST
  caltech256: Caltech-256
  cifar10: CIFAR-10
  cifar10_cod: CIFAR-10
  cifar10_replicas: CIFAR-10
  cifar10c: CIFAR-10-C
  cifar100: CIFAR-100
  cifar100_cod: CIFAR-100
  cub200: CUB-200
  dogs: Dogs
  dtd: DTD
  flowers: Flowers
  food101: Food-101
  imagenet: ImageNet-1K
  imagenet30: ImageNet-30
  imagenet200: ImageNet-200
  imagenet_c: ImageNet-C
  imagenet_es: ImageNet-ES
  imagenet_r: ImageNet-R
  imagenet_v2: ImageNet-V2
  inaturalist: iNaturalist
  isun: iSUN
  lsun_crop: LSUN (crop)
  lsun_resize: LSUN (resize)
  mnist: MNIST
  ninco: NINCO
  openimage_o: OpenImage-O
  pathmnist: PathMNIST
  pathmnist_openset: PathMNIST (open set)
  pets: Pets
  places: Places
  places365: Places365
  retinamnist: RetinaMNIST
  ssb_hard: SSB-hard
  sun: SUN
  svhn: SVHN
  texture: Textures
  textures: Textures
  tin: TIN
  tin_crop: TIN (crop)
  tin_resize: TIN (resize)
  tissuemnist: TissueMNIST
  nearood: Near-OOD
  farood: Far-OOD
networks:
  stored features: ""
  densenet3: DenseNet
  mobilenet_v2: MobileNetV2
  regnet: RegNet
  resnet18_32x32: ResNet-18
  resnet18_224x224: ResNet-18
  resnet34_32x32: ResNet-34
  resnet50: ResNet-50
  swin-t: Swin-T
  vit-b-16: ViT-B/16
