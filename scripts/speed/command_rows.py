"""Rows that time the commands for image directories and stored features."""

import numpy as np
from PIL import Image

from .evaluation_rows import create_eval_command, create_zero_cost_command
from .processes import Process, create_command

PROBE_ARCH = "timm:resnet18.a1_in1k"
TILE_COUNT = 1000


def _write_tiles(workspace, fraction):
    """Write `fraction` of `TILE_COUNT` PathMNIST tiles by class, and return their directory."""
    directory, splits = workspace.directory / f"tiles {fraction}", ("train", "val", "test")
    with np.load(workspace.data_root / "medmnist/pathmnist.npz") as arrays:
        images = np.concatenate([arrays[f"{split}_images"][:TILE_COUNT] for split in splits])
        labels = np.concatenate([arrays[f"{split}_labels"][:TILE_COUNT] for split in splits])
    for index in range(round(TILE_COUNT * fraction)):
        class_directory = directory / str(labels[index, 0])
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[index]).save(class_directory / f"{index}.png")
    return directory


def _get_cifar_detector(workspace):
    """Return the file of the default detector on ResNet-18. The first call fits it."""
    path = workspace.directory / "cifar.safetensors"
    if not path.exists():
        flags = [*workspace.get_input_flags(0.02), "--id-data", "cifar10"]
        flags += ["--calibration", workspace.get_image_directory(0.01), "--replicas", 2]
        create_command("fit", *flags, "--precision", "fp32", "--output", path)()
    return path


def create_one_image_row(workspace):
    """The startup time of `score`."""
    image_path = next(workspace.get_image_directory(0.01).iterdir())
    return {
        "score": create_command("score", _get_cifar_detector(workspace), image_path),
        "import torch": Process("-c", "import torch"),
    }


def create_tiles_row(workspace, fraction=1.0):
    """`fit` with the default backbone. Each `score` reads the output of the preceding `fit`."""
    directory, workloads = _write_tiles(workspace, fraction), {}
    for precision, suffix in (("auto", ""), ("fp32", ", fp32")):
        path = workspace.directory / f"{precision}.safetensors"
        flags = ["--id-train", directory, "--output", path, "--precision", precision]
        workloads[f"fit{suffix}"] = create_command("fit", *flags)
        workloads[f"score{suffix}"] = create_command("score", path, directory)
    return workloads


def create_batch_row(workspace, fraction=0.1):
    """`score` with and without its HTML page, and `calibrate`."""
    detector, images = _get_cifar_detector(workspace), workspace.get_image_directory(fraction)
    page_path = workspace.directory / "page.html"
    calibrated_path = workspace.directory / "calibrated.safetensors"
    return {
        "score": create_command("score", detector, images),
        "score --html": create_command("score", detector, images, "--html", page_path),
        "calibrate": create_command("calibrate", detector, images, "-o", calibrated_path),
    }


def create_arrays_row(workspace, fraction=0.1):
    """`knn` on images, and on features that `extract` stored."""
    directory = workspace.directory / f"features {fraction}"
    flags = [*workspace.get_input_flags(fraction), "--output", directory]
    return {
        "eval": create_eval_command(workspace, fraction, "knn"),
        "extract": create_command("extract", *flags, output_directory=directory),
        "eval --features": create_command(
            "eval", "--features", directory, "--postprocessor", "knn"
        ),
    }


def create_probe_row(workspace, fraction=0.1):
    """A linear probe. The warm run reads the features and the fitted head from the cache."""
    cache_directory = workspace.directory / "probe"
    flags = ["--arch", PROBE_ARCH, "--input-size", 32, "--id-data", "cifar10", "--head", "probe"]
    flags += ["--data-root", workspace.get_data_root(fraction), "--cache-dir", cache_directory]
    return {
        "cold": create_command("eval", *flags, output_directory=cache_directory),
        "warm": create_command("eval", *flags),
    }


def create_report_row(workspace, fraction=0.1):
    """`report`, for three detectors with and without replicas."""
    results_path = workspace.directory / f"results {fraction}.json"
    directory = workspace.directory / "report"
    flags = ["replica_ebo", "replica_mds", "replica_knn", "--replicas", 2]
    create_zero_cost_command(workspace, fraction, *flags, "--json", results_path, "--details")()
    return {
        "report": create_command(
            "report", results_path, "--output", directory, output_directory=directory
        )
    }


ROWS = {
    "one_image": create_one_image_row,
    "tiles": create_tiles_row,
    "batch": create_batch_row,
    "arrays": create_arrays_row,
    "probe": create_probe_row,
    "report": create_report_row,
}
