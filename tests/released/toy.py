"""The inputs of the pinned results. Integer arithmetic gives the same bytes on every machine."""

import hashlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image

RELEASED_DIRECTORY = Path(__file__).resolve().parent
OOD_LISTS = "val_tin test_cifar100 test_tin test_mnist test_svhn test_texture test_places365"
# Many more training images than the network's 16 features, so every covariance has full rank.
SIZES = {"train_cifar10": 600, "val_cifar10": 60, "test_cifar10": 20}
SIZES |= dict.fromkeys(OOD_LISTS.split(), 4)


def create_noise(name, *shape):
    stream = hashlib.shake_128(name.encode()).digest(int(np.prod(shape)))
    return np.frombuffer(stream, np.uint8).reshape(shape).astype(np.int64)


def create_image(name, label, size=32):
    """Return the class's tile, repeated, plus noise. Each OOD image (`label` -1) has a new tile."""
    tile = create_noise(name if label < 0 else f"class {label}", 2, 2, 3).repeat(2, 0).repeat(2, 1)
    tiles = np.tile(tile, (size // 4, size // 4, 1))
    coarse = create_noise(f"{name} coarse", 2, 2, 3).repeat(size // 2, 0).repeat(size // 2, 1)
    fine = create_noise(f"{name} fine", size, size, 3)
    return ((4 * tiles + 3 * coarse + fine) // 8).astype(np.uint8)


def write_benchmark(root, sizes=SIZES):
    """Write the layout of `cifar10`. A resumed run hashes the files, so they are uncompressed."""
    (list_directory := root / "benchmark_imglist/cifar10").mkdir(parents=True)
    for name, count in sizes.items():
        (root / "images_classic" / name).mkdir(parents=True)
        labels = {
            f"{name}/{i}.ppm": i % 10 if name.endswith("cifar10") else -1 for i in range(count)
        }
        for file, label in labels.items():
            content = b"P6 32 32 255\n" + create_image(file, label).tobytes()
            (root / "images_classic" / file).write_bytes(content)
        lines = [f"{file} {label}\n" for file, label in labels.items()]
        (list_directory / f"{name}.txt").write_text("".join(lines))
    (root / "postprocessors").mkdir()
    for name, arguments in {"knn": "K: 5", "nnguide": "K: 10, alpha: 0.01"}.items():
        section = f"name: {name}, APS_mode: false, postprocessor_args: {{{arguments}}}"
        (root / f"postprocessors/{name}.yml").write_text(f"postprocessor: {{{section}}}")


def get_options(root):
    """Return options for `evaluate` and `fit_detector` that depend on no changeable default."""
    paths = {"id_data": "cifar10", "data_root": root, "config_root": root}
    replicas = {"augment": "crop_flip", "sampling": "stratified", "seed": 0, "bank": "clean"}
    return paths | replicas | {"precision": "fp32", "device": "cpu", "sweep": False}


def create_small_images():
    """Return a uint8 tensor of shape (3, 3, 16, 16)."""
    images = np.stack([create_image("small", label, 16) for label in range(3)])
    return torch.from_numpy(images.transpose(0, 3, 1, 2))


def create_normalized_inputs():
    return create_small_images() / 64 - 2


def create_queries():
    """Return the images that the saved detectors score, by name."""
    queries = {f"class {label}": create_image("query", label) for label in range(10)}
    queries |= {f"unknown {i}": create_image(f"unknown {i}", -1) for i in range(6)}
    queries["large"] = Image.fromarray(create_image("large", 3, 64)[:48])
    queries["uint16 array"] = (16 * create_image("deep", 1)[..., 0].astype(int)).astype(np.uint16)
    file_names = ("12_bits_in_16.tif", "black_on_transparent.png")
    return queries | {name: RELEASED_DIRECTORY / name for name in file_names}


def get_scores_by_name(report):
    """Return six ID scores and four OOD scores of each result."""
    return {
        result.postprocessor: [
            *result.sets["test"].conf[:6].tolist(),
            *result.sets["near/tin"].conf.tolist(),
        ]
        for result in report.runs[0]
    }


def create_single_logit_network():
    pooling = torch.nn.AdaptiveAvgPool2d(2)
    return torch.nn.Sequential(pooling, torch.nn.Flatten(), torch.nn.Linear(12, 1)).eval()
