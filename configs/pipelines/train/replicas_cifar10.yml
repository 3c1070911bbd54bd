# The replica paper's ResNet-18. It names no optimiser, so that is OpenOOD's.
mark: pixel
dataset: {name: cifar10}
network: {name: resnet18_32x32}
preprocessor: {name: crop_flip_pixel}
optimizer: {num_epochs: 100}
