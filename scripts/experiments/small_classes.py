"""Default detectors with 10, 30 and 100 training images per class, and no validation sets."""

import argparse
import random
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from tables import save_table

from openood_replicas import evaluate
from openood_replicas.data.benchmark import load_benchmark
from openood_replicas.detectors.base import DETECTORS

FITTED_DETECTORS = [name for name, cls in DETECTORS.items() if cls.needs_training_set]


def write_list(path, images, count_per_class):
    """Write a list file with a seeded sample of each class, and return its set definition."""
    lines_by_label = defaultdict(list)
    for index in random.Random(0).sample(range(len(images)), len(images)):
        label = images.labels[index]
        lines_by_label[label].append(f"{images.get_image_name(index)} {label}\n")
    lines = (line for group in lines_by_label.values() for line in group[:count_per_class])
    path.write_text("".join(lines))
    return {"list": str(path), "images": "/"}


def measure_task(task, benchmark, names, **network_options):
    """Yield the AUROC of the detectors `names` at each training set size."""
    [near, *_], [*_, far] = benchmark.near.values(), benchmark.far.values()
    with TemporaryDirectory() as directory:
        id_data = {
            "test": write_list(Path(directory, "test.txt"), benchmark.test, 100),
            "near": {"near": write_list(Path(directory, "near.txt"), near, 1000)},
            "far": {"far": write_list(Path(directory, "far.txt"), far, 1000)},
        }
        for count in (10, 30, 100):
            id_data["train"] = write_list(Path(directory, "train.txt"), benchmark.train, count)
            report = evaluate(
                id_data=id_data, postprocessor=names, precision="bf16", **network_options
            )
            for row in report.rows:
                if row["dataset"] in ("nearood", "farood"):
                    values = {key: row[key] for key in ("postprocessor", "dataset", "AUROC")}
                    yield {"task": task, "per_class": count} | values


def measure_cifar10(data_root):
    benchmark = load_benchmark("cifar10", data_root, ood=["cifar100", "svhn"])
    assert benchmark.normalization
    return measure_task(
        "cifar10",
        benchmark,
        [name for name in FITTED_DETECTORS if name != "fusion"],  # it needs a validation set
        checkpoint=data_root / "checkpoints/resnet18_w32_linear.ckpt",
        size=32,
        mean=benchmark.normalization.mean,
        std=benchmark.normalization.std,
    )


def measure_breeds(data_root):
    id_data = {
        "train": str(data_root / "photos/breeds/train"),
        "test": str(data_root / "photos/breeds/test"),
        "near": {"breeds": str(data_root / "photos/ood/other_breeds")},
        "far": {"flowers": str(data_root / "photos/ood/flowers")},
    }
    benchmark = load_benchmark(id_data, data_root)
    return measure_task(
        "breeds", benchmark, FITTED_DETECTORS, arch="timm:resnet18.a1_in1k", input_size=224
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", type=Path, required=True, help="as for `suite`")
    data_root = parser.parse_args().data_root.resolve()
    save_table("small_classes", [*measure_cifar10(data_root), *measure_breeds(data_root)])
