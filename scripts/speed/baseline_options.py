"""The flags, preprocessing and per-image augmentation of both baseline scripts."""

import argparse

import torch
from torchvision import transforms

parser = argparse.ArgumentParser()
parser.add_argument("--checkpoint")
parser.add_argument("--data-root")
parser.add_argument("--postprocessor", nargs="+")
parser.add_argument("--replicas", nargs="+", type=int, default=[0])
parser.add_argument("--batch-size", type=int, default=200)
parser.add_argument("--size", type=int, default=32)
parser.add_argument("--plugin", action="store_true", help="register this package's postprocessors")
options = parser.parse_args()

PREPROCESSOR = transforms.Compose(
    [
        transforms.Resize(options.size),
        transforms.CenterCrop(options.size),
        transforms.ToTensor(),
        transforms.Normalize([0.4914, 0.4822, 0.4465], [0.247, 0.2435, 0.2616]),
    ]
)
_CROP = transforms.RandomCrop(32, 4)
if options.size != 32:
    _CROP = transforms.RandomResizedCrop(options.size, (0.7, 1))
_AUGMENTATION = transforms.Compose([_CROP, transforms.RandomHorizontalFlip()])


def augment_batch(images):
    """Return one replica of each of `images` (N, 3, H, W), made by torchvision."""
    return torch.stack([_AUGMENTATION(image) for image in images])
