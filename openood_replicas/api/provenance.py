"""The provenance of a result: its data, network and settings."""

import hashlib
import platform
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from .. import __version__
from ..backbones.model import Model
from ..config.postprocessors import MethodConfig
from ..config.resolver import RunConfig
from ..data.benchmark import Benchmark
from ..data.images import ImageSet
from ..networks.checkpoint import read_record
from .job import Job


def get_versions() -> dict[str, str]:
    """Return the versions of Python and of the packages that affect the scores."""
    packages = {package: version(package) for package in ("torch", "numpy", "pillow")}
    return {"openood-replicas": __version__, "python": platform.python_version()} | packages


def get_common_bank(methods: Sequence[MethodConfig], config: RunConfig) -> str:
    """Return the bank that all `methods` use, or else that of `config`."""
    banks = {config.with_overrides(*method.layers).bank for method in methods}
    return banks.pop() if len(banks) == 1 else config.bank


def describe_job(
    job: Job, config: RunConfig, benchmark: Benchmark, overlaps: list[str]
) -> dict[str, Any]:
    """Return the provenance that all checkpoints share. Call it after the sets are read."""
    is_train_used = job.reads_train and benchmark.train and benchmark.train.was_read
    return {
        "versions": get_versions(),
        "engine": config.engine,
        "device": str(job.device),
        "benchmark": benchmark.name,
        "shipped_benchmark": job.has_builtin_benchmark,
        "shared_images": overlaps,
        "num_classes": benchmark.num_classes,
        "bank": get_common_bank(job.methods, config),
        "fsood": config.fsood,
        "sets": {
            name: _describe_set(images, name != "train" or bool(is_train_used))
            for name, images in benchmark.get_datasets().items()
        },
    }


def _describe_set(images: ImageSet, is_used: bool) -> dict[str, Any]:
    metadata: dict[str, Any] = {"images": len(images)}
    if is_used:  # or a logit detector would read a whole training set only for its hash
        digest = hashlib.sha256(images.labels.astype("<i8").tobytes())
        digest.update(b"".join(images.hash_files()))
        metadata["sha256"] = digest.hexdigest()
    if images.skipped_file_count:
        metadata["skipped"] = images.skipped_file_count
    if images.official is not None:
        metadata["official"] = images.official
    return metadata


def describe_model(checkpoint: Path | None, model: Model, precision: str) -> dict[str, Any]:
    """Return the provenance of one checkpoint's run, apart from its results."""
    return {
        "checkpoint": checkpoint and str(checkpoint),
        "sha256": checkpoint and hashlib.sha256(checkpoint.read_bytes()).hexdigest(),
        "weights": model.config.weights,
        "training_finished": checkpoint and read_record(checkpoint).get("finished"),
        "arch": model.arch,
        "width": getattr(model.network, "width", None),
        "temperature": model.to_record()["temperature"],
        "layers": model.layers,
        "preprocessing": asdict(model.resize_crop) | asdict(model.normalization),
        "precision": precision,
        **model.notes,
    }
