# The replica paper's MobileNetV2, from scratch. It names no optimiser, so that is OpenOOD's.
dataset: {name: pathmnist, size: 224}
network: {name: mobilenet_v2}
preprocessor: {name: flip_rotate_augmix}
optimizer: {num_epochs: 100}
