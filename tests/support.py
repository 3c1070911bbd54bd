"""Helpers that several test files share."""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from openood_replicas.config.resolver import create_argument_layer, resolve_config
from openood_replicas.data.benchmark import load_benchmark
from openood_replicas.data.loaders import Preprocessor, create_openood_loaders
from openood_replicas.detectors.base import Outputs
from openood_replicas.engine.fit import fit_detectors
from openood_replicas.training.settings import read_settings
from openood_replicas.training.trainer import Trainer

CIFAR_OOD = ("cifar100", "tin", "mnist", "svhn", "texture", "places365")
TWO_PROCESSES = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


def create_config(**options):
    return resolve_config(create_argument_layer(**options))


def create_random_pixels(count=6, size=16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (count, 3, size, size), dtype=torch.uint8, generator=generator)


def write_toy_cifar(root):
    """Write colored digits, rotated digits and textures in OpenOOD's CIFAR-10 layout."""
    from sklearn.datasets import load_digits

    from openood_replicas.data.array_readers import load_demo_sets

    pixels, labels = load_digits(return_X_y=True)
    digits = (pixels.reshape(-1, 8, 8, 1) * [15, 12, 9]).astype(np.uint8)
    textures = load_demo_sets()["textures"].source
    sets = {
        "train_cifar10": (digits[:240], labels[:240]),
        "val_cifar10": (digits[240:280], labels[240:280]),
        "test_cifar10": (digits[280:320], labels[280:320]),
        "test_cifar10c": (digits[320:330] // 2, labels[320:330]),
        "val_tin": (np.rot90(digits[330:350], axes=(1, 2)), [-1] * 20),
        "test_cifar100": (np.rot90(digits[350:362], axes=(1, 2)), [-1] * 12),
        "test_tin": (255 - digits[370:381], [-1] * 11),
    }
    for index, name in enumerate(CIFAR_OOD[2:]):
        sets[f"test_{name}"] = (textures[index::24], [-1] * 8)
    (root / "benchmark_imglist/cifar10").mkdir(parents=True)
    for name, (images, classes) in sets.items():
        split, dataset = name.split("_")
        (root / "images_classic" / dataset / split).mkdir(parents=True)
        lines = [f"{dataset}/{split}/{i}.png {label}\n" for i, label in enumerate(classes)]
        for image, line in zip(images, lines, strict=True):
            Image.fromarray(image).save(root / "images_classic" / line.split()[0])
        (root / f"benchmark_imglist/cifar10/{name}.txt").write_text("".join(lines))


def train_toy_network(data_root, directory):
    """Train a narrow ResNet-18 on `write_toy_cifar`'s images, and return its checkpoint."""
    flags = "--dataset.name cifar10 --optimizer.num_epochs 10 --preprocessor.name crop"
    settings, _ = read_settings(["demo"], flags.split(), data_root)
    benchmark = load_benchmark("cifar10", data_root, only=["train", "val"])
    return Trainer(settings, benchmark, torch.device("cpu"), "fp32").run(directory / "s0")


def create_toy_loaders(data_root=None, batch_size=32, benchmark=None):
    benchmark = benchmark or load_benchmark("cifar10", data_root)
    preprocessor = Preprocessor(benchmark.resize_crop, benchmark.normalization)
    return create_openood_loaders(
        benchmark, benchmark.resize_crop, preprocessor, batch_size=batch_size
    )


def concatenate_scores(result):
    return np.concatenate([scores.conf for scores in result.sets.values()])


def run_python(*arguments, check=True, **options):
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert not (check and process.returncode), process.stdout[-1000:] + process.stderr[-3000:]
    return process


def create_blobs(count, seed=0, classes=4, outliers=False):
    """Return synthetic `(outputs, labels)`: Gaussian clusters, or noise around 0 if `outliers`."""
    center_generator = torch.Generator().manual_seed(99)
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % classes
    layers = []
    for width in (5, 7, 12):
        centers = 3 * torch.randn(classes, width, generator=center_generator)
        noise = torch.randn(count, width, generator=generator)
        layers.append(noise if outliers else centers[labels] + 0.5 * noise)
    return Outputs(layers[-1] @ centers.T / 20, layers[-1], layers[:-1]), labels


@dataclass
class TensorSet:
    """A data source of precomputed outputs, in batches of unequal size."""

    clean: Outputs
    labels: torch.Tensor
    rotated: Outputs

    def __len__(self):
        return len(self.labels)

    def select_rows(self, rows):
        return TensorSet(self.clean[rows], self.labels[rows], self.rotated[rows])

    def get_rotated_outputs(self):
        return self.rotated

    def get_head_weight(self):
        return []

    def map_batches(self, function, description):
        return (function(self.select_rows(rows)) for rows in torch.arange(len(self)).split(37))


def fit_on_outputs(detector, outputs, labels, rotated=None):
    images = TensorSet(outputs, labels, rotated or outputs)
    fit_detectors([(detector, None)], {"train": images, "val": images})
    detector.fit_validation(outputs)
    return detector


def write_toy_medmnist(root):
    (root / "medmnist").mkdir(exist_ok=True)
    generator = np.random.default_rng(0)
    for name, classes in {"path": 9, "blood": 8, "derma": 7, "breast": 2}.items():
        arrays, shape = {}, (28, 28) if name == "breast" else (28, 28, 3)
        for split, count in (("train", 63), ("val", 18), ("test", 18)):
            arrays[f"{split}_images"] = generator.integers(0, 256, (count, *shape), np.uint8)
            arrays[f"{split}_labels"] = (np.arange(count) % classes).astype(np.uint8)[:, None]
        np.savez_compressed(root / "medmnist" / f"{name}mnist.npz", **arrays)


def read_code_blocks(page):
    """Return `(language, code)` for each code block of `FILE.md`, or of `FILE.md#Heading`."""
    path, _, heading = page.partition("#")
    text = (Path(__file__).parents[1] / path).read_text("utf-8").replace("\\\n", " ")
    if heading:
        text = text.split(f"\n## {heading}\n")[1].partition("\n## ")[0]
    return re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)
