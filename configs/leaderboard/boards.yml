# What a run must have to be ranked. `file` and `title` are the board's own names.
# `framings` are [pre_size, image_size, interpolation]; the published rows used the first.
# `released` is the run directory of OpenOOD's checkpoints, under the data root. Without it, the
# published rows used torchvision's weights.
# The training lists of the ImageNet boards are not checked.
cifar10:
  file: cifar10
  released: checkpoints/cifar10_resnet18_32x32_base_e100_lr0.1_default
  archs: &cifar
    resnet18_32x32: {title: ResNet18, width: 64, framings: [[32, 32, bilinear]]}
  images: {train: 50000, val: 1000, test: 9000, ood_val: 1000, near/cifar100: 9000, near/tin: 7793,
           far/mnist: 70000, far/svhn: 26032, far/texture: 5640, far/places365: 35195}
cifar100:
  file: cifar100
  released: checkpoints/cifar100_resnet18_32x32_base_e100_lr0.1_default
  archs: *cifar
  images: {train: 50000, val: 1000, test: 9000, ood_val: 972, near/cifar10: 10000, near/tin: 6526,
           far/mnist: 70000, far/svhn: 26032, far/texture: 5640, far/places365: 33773}
imagenet200:
  file: imagenet200_ood
  released: checkpoints/imagenet200_resnet18_224x224_base_e90_lr0.1_default
  archs:
    resnet18_224x224: {title: ResNet18, width: 64, framings: [[256, 224, bilinear]]}
  images: {val: 1000, test: 9000, ood_val: 1763, near/ssb_hard: 49000, near/ninco: 5879,
           far/inaturalist: 10000, far/textures: 5160, far/openimage_o: 15869}
  fsood:
    file: imagenet200_fsood
    images: {csid/imagenet_v2: 2000, csid/imagenet_c: 2000, csid/imagenet_r: 30000}
imagenet:
  file: imagenet1k_ood
  archs:
    resnet50: {title: ResNet50, width: 64, framings: [[256, 224, bilinear], [232, 224, bilinear]]}
    swin-t: {title: Swin-T, width: 96, framings: [[232, 224, bicubic]]}
    vit-b-16: {title: ViT-B/16, width: 768, framings: [[256, 224, bilinear]]}
    regnet: {title: RegNet_Y_16GF, width: 32, framings: [[384, 384, bicubic]]}
  images: {val: 5000, test: 45000, ood_val: 1763, near/ssb_hard: 49000, near/ninco: 5879,
           far/inaturalist: 10000, far/textures: 5160, far/openimage_o: 15869}
  fsood:
    file: imagenet1k_fsood
    # The board's rows are older than OpenOOD's ImageNet-ES set, and do not count it.
    images: {csid/imagenet_v2: 10000, csid/imagenet_c: 10000, csid/imagenet_r: 30000}
