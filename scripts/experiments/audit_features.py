"""Save the DINOv2-S features (112 px) that audit.py reads. Usage: DATA_ROOT OUTPUT_DIRECTORY."""

import sys
from pathlib import Path

import numpy as np
from duplicates import extract_features

from openood_replicas.data.images import ImageSet
from openood_replicas.data.sources import open_image_set


def open_sets(root):
    """Yield the name, the images and the sample size of each set."""
    tiles = np.load(root / "medmnist/pathmnist.npz")
    yield "tissue", ImageSet.from_source(tiles["train_images"], tiles["train_labels"][:, 0]), 600
    retinas = np.load(root / "medmnist/retinamnist.npz")["train_images"]
    yield "retina", ImageSet.from_source(retinas), 40
    yield "textures", open_image_set(root / "photos/ood/dtd", labeled=False), 40
    yield "flowers", open_image_set(root / "photos/ood/sunflowers", labeled=False), 40
    yield "cifar100", open_image_set(root / "images_classic/cifar100/test", labeled=False), 60
    yield "svhn", open_image_set(root / "images_classic/svhn/test", labeled=False), 40
    yield "breeds", open_image_set(root / "photos/breeds/train", labeled=True), 450
    paths, labels = np.loadtxt(root / "benchmark_imglist/cifar10/test_cifar10.txt", str).T
    paths = [str(root / "images_classic" / path) for path in paths]
    yield "cifar10", ImageSet.from_source(paths, labels.astype(np.int64)), 550


if __name__ == "__main__":
    data_root, output_directory = map(Path, sys.argv[1:])
    output_directory.mkdir(exist_ok=True)
    for name, images, count in open_sets(data_root):
        if (output_directory / f"{name}.npz").exists():
            continue
        sample = images.sample(count)
        np.savez(output_directory / name, features=extract_features(sample), labels=sample.labels)
