# OpenOOD's training augmentation for CIFAR.
steps:
  - crop: {padding: 4}
  - flip
