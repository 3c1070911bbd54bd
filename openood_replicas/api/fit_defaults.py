"""The defaults of `fit`: the backbone, its input size, the detector and the data."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from ..backbones.heads import replace_head
from ..backbones.inspection import inspect_model
from ..config.resolver import ConfigSource, RunConfig, create_argument_layer, create_default_layer
from ..data.benchmark import Benchmark
from ..data.listing import list_class_directories
from ..data.preprocessing import ResizeCrop
from ..deploy.batch import read_image_sizes
from ..detectors.base import DETECTORS
from ..detectors.gaussian import GaussianDetector
from ..device import choose_device, get_fastest_precision
from ..errors import UserError, suppress_logged_warnings
from ..networks.hub import build_hub, is_hub
from .job import Job, merge_set_options
from .methods import is_builtin
from .models import load_job_network

log = logging.getLogger(__name__)
BACKBONE = "timm:vit_small_patch14_dinov2.lvd142m"
REPLICA_COUNT = 2
INPUT_SIZES = range(112, 225, 14)  # multiples of the patch size


def open_fit_job(config: RunConfig) -> tuple[Job, Benchmark]:
    """Return the job, with defaults in place of the omitted options, and its sets."""
    config = merge_set_options(config)
    if is_default := not config.has_network and config.id_data not in (None, "demo"):
        config = config.with_layers(create_default_layer(arch=BACKBONE))
        device = choose_device(config.device)
        if config.precision == "auto" and device.type == "cpu":
            # This backbone keeps its ranking in bf16, and a check would cost more than it saves.
            config = _override_options(config, precision=get_fastest_precision(device))
    is_unlabeled = config.no_classes or _is_flat_directory(config)
    if not config.is_explicit("postprocessor"):
        name = "replica_knn" if is_unlabeled else "replica_fusion"
        config = _override_options(config, postprocessor=name)
        if is_default and not config.is_explicit("replicas"):
            config = _override_options(config, replicas=REPLICA_COUNT)
    job, benchmark = _open_unlabeled_job(config) if is_unlabeled else _open_labeled_job(config)
    if is_default and not (config.input_size or "image_size" in benchmark.sources):
        job.config = _override_options(job.config, input_size=_select_input_size(benchmark))
    size = job.config.input_size or config.size
    if is_default:
        log.warning(f"The backbone is {BACKBONE}" + (f", at {size} px." if size else "."))
    if is_unlabeled:
        network = _build_one_class_network(str(config.arch), size)
        # Only a loss of accuracy could reject the recipe, and one class has none.
        job.config = _override_options(
            job.config, network=network, head="auto", is_recipe_known=True
        )
    return job, benchmark


def _override_options(config: RunConfig, **values: Any) -> RunConfig:
    return config.with_overrides(create_argument_layer(**values))


def _has_hub_weights(config: RunConfig) -> bool:
    sources = config.network, config.root, config.checkpoint
    return all(source is None for source in sources) and is_hub(config.arch)


def has_published_weights(config: RunConfig) -> bool:
    """Return whether the weights come from a hub, and so were not trained on the user's images."""
    record = getattr(config.network, "training_record", {})  # of `_build_one_class_network`
    return config.tvs_pretrained or _has_hub_weights(config) or bool(record.get("published"))


def _is_flat_directory(config: RunConfig) -> bool:
    """Return whether the training set is a directory with fewer than two subdirectories."""
    sets = config.id_data if isinstance(config.id_data, dict) else {}
    if not (_has_hub_weights(config) and isinstance(sets.get("train"), str | Path)):
        return False
    directory = Path(sets.get("base") or "", os.path.expanduser(sets["train"]))
    return directory.is_dir() and len(list_class_directories(directory)) < 2


def _create_job(config: RunConfig) -> Job:
    job = Job(config)
    replica_counts = {count for method in job.methods for count in method.replica_counts if count}
    is_one_method = len(config.postprocessor) == 1 and len(replica_counts) <= 1
    if not (is_one_method and all(map(is_builtin, job.methods))):
        raise UserError("`fit` saves one built-in detector (see `list`), at one replica count.")
    return job


def _open_labeled_job(config: RunConfig) -> tuple[Job, Benchmark]:
    job = _create_job(config)
    has_no_data = job.config.get_source("id_data") == ConfigSource.DEFAULT
    if has_no_data and config.has_network and config.calibration is not None:
        job.config = _override_options(job.config, id_data={"num_classes": _count_classes(job)})
    job.reads_train |= config.ood_train is not None
    return job, job.open_benchmark(["train", "val", "ood_val"])


def _count_classes(job: Job) -> int:
    """Return the class count of the job's network, for a job that has no labeled images."""
    config = job.config
    placeholder = Benchmark("custom", len(config.classes or range(2)), None, None, None)
    with suppress_logged_warnings():  # The job loads the network again, and warns then.
        any_head = _override_options(config, head="probe")
        network, record = load_job_network(any_head, job.checkpoints[0], placeholder)
    size = config.input_size or config.size or record.get("framing", {}).get("image_size")
    if not size:
        raise UserError("The network's input size is not known. Add --size.")
    info = inspect_model(network, size, config.layers)
    if info.head is None and is_hub(config.arch):
        raise UserError(f"{config.arch} has no classifier head. Add --id-train.")
    return info.class_count


def _open_unlabeled_job(config: RunConfig) -> tuple[Job, Benchmark]:
    """Open the ID sets without labels, as one class."""
    if not (isinstance(config.id_data, dict) and _has_hub_weights(config)):
        raise UserError("--no-classes needs --id-train, and the default or a hub backbone.")
    if config.head in ("own", "zero-shot"):
        raise UserError(f"--head {config.head} needs classes, as subdirectories of --id-train.")
    # A benchmark reads no labels for its `near` sets.
    entries = {key: config.id_data.get(key) for key in ("train", "val")}
    entries = {key: entry for key, entry in entries.items() if entry is not None}
    id_data = config.id_data | dict.fromkeys(["train", "val", "test", "far"])
    job = _create_job(
        _override_options(config, id_data=id_data | {"num_classes": 1, "near": entries})
    )
    name = job.methods[0].name
    if name != "knn" and (name == "rmds" or not issubclass(DETECTORS[name], GaussianDetector)):
        raise UserError(
            f"{name} needs classes, as subdirectories. Without them, use a distance: knn, "
            "mds_norm or cod."
        )
    benchmark = job.open_benchmark(["near", "ood_val"])
    sets: dict[str, Any] = {key: images.with_labels(0) for key, images in benchmark.near.items()}
    log.warning("There are no classes, so images are scored by their distance alone.")
    return job, replace(benchmark, near={}, classes=[""], **sets)


def _build_one_class_network(arch: str, size: int | None) -> nn.Module:
    """Return the published backbone `arch` with a constant head."""
    backbone, record = build_hub(arch, size=size)
    network: Any = replace_head(backbone, size or record["framing"]["image_size"], 1)
    network.training_record = record | {"head": "probe"}
    return network


def _select_input_size(benchmark: Benchmark) -> int:
    """Return the one of `INPUT_SIZES` that is nearest to the images' median short side."""
    if resize_crop := benchmark.resize_crop:
        sides = [resize_crop.source_size or resize_crop.image_size]
    else:
        sides = [min(size) for size in read_image_sizes(benchmark.get_split("train"))]
        sides = sides or [INPUT_SIZES[-1]]
        if min(sides) == max(sides) < INPUT_SIZES[0]:
            # New images pass through this size too, or their sharpness alone would flag them.
            benchmark.resize_crop = ResizeCrop(sides[0], sides[0], source_size=sides[0])
    return min(INPUT_SIZES, key=lambda size: abs(size - float(np.median(sides))))
