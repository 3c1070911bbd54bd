"""Fitting a linear probe on the cached features of the training set."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backbones.heads import replace_head
from ..backbones.model import Model, resolve_layer_names
from ..backbones.probe import Probe, fit_probe, select_probe_rows
from ..backbones.torch_backbone import NonFiniteOutputError
from ..data.benchmark import Benchmark
from ..data.splits import select_validation_rows
from ..device import choose_device, get_fastest_precision
from ..engine.views import DataSource, DataSources, iter_outputs
from ..errors import UserError

log = logging.getLogger(__name__)
DatasetOpener = Callable[[Model, Benchmark], AbstractContextManager[Callable[[str], DataSources]]]


def draw_validation(benchmark: Benchmark) -> int:
    """Move `select_validation_rows` from the training set to `benchmark.val`. Return the count."""
    train = benchmark.get_split("train")
    if (row_mask := select_validation_rows(train.labels)).any():
        benchmark.train, benchmark.val = train.select_rows(~row_mask), train.select_rows(row_mask)
        log.warning(
            f"There is no ID validation set, so {row_mask.sum()} of the {len(train)} training "
            "images are set aside as one."
        )
    return int(row_mask.sum())


def attach_probe_head(model: Model, benchmark: Benchmark) -> Model:
    """Return a copy of `model` with an unfitted linear head for the classes of `benchmark`."""
    network = replace_head(model.network, model.resize_crop.image_size, benchmark.num_classes)
    layers = resolve_layer_names(network, model.layers)
    notes = model.notes | {"head": "probe"}
    return replace(model, network=network, layers=layers, notes=notes, has_unfitted_probe=True)


def add_probe(
    model: Model, benchmark: Benchmark, open_datasets: DatasetOpener, read_all: bool
) -> Model:
    """Return a copy of `model` whose head is a probe that is fitted on `benchmark.train`.

    With `read_all`, every training image is read, since the detectors will use the same cache.
    """
    train, class_count = benchmark.get_split("train"), benchmark.num_classes
    counts = np.bincount(train.labels, minlength=class_count)
    if class_count < 2 or counts.max() < 2:
        raise UserError("A linear probe needs at least two classes, and two images of a class.")
    if not counts.all():
        name = (benchmark.classes or range(class_count))[counts.argmin()]
        raise UserError(f"A linear probe needs training images of each class. '{name}' has none.")
    model = attach_probe_head(model, benchmark)
    row_mask = select_probe_rows(train.labels)
    if not read_all:
        train, row_mask = train.select_rows(row_mask), row_mask[row_mask]
    features, precision = extract_training_features(
        model, replace(benchmark, train=train), model.config.precision, open_datasets, row_mask
    )
    probe, metadata = fit_and_log_probe(features, train.labels[row_mask], class_count)
    network: Any = model.network
    network.set_head(probe.weight, probe.bias)
    model.notes["probe"] = metadata | {"precision": precision}
    model.has_unfitted_probe = False
    return model


def fit_and_log_probe(
    features: Tensor, labels: np.ndarray, class_count: int
) -> tuple[Probe, dict[str, Any]]:
    """Return the fitted probe, and its metadata for the provenance."""
    probe = fit_probe(features, torch.from_numpy(labels), class_count)
    log.warning(
        f"The head is a linear probe on {len(labels)} training images. Validation on part of "
        f"them chose its regularization, C = {probe.C:g}, at an accuracy of {probe.accuracy:.1f}%."
    )
    return probe, {"C": probe.C, "held_out_accuracy": probe.accuracy, "images": len(labels)}


def extract_training_features(
    model: Model,
    benchmark: Benchmark,
    precision: str,
    open_datasets: DatasetOpener,
    row_mask: np.ndarray | None = None,
) -> tuple[Tensor, str]:
    """Cache the features of `benchmark.train`. Return those in `row_mask`, and their precision."""
    if row_mask is None:
        row_mask = np.ones(len(benchmark.get_split("train")), bool)
    if is_automatic := precision == "auto":
        precision = get_fastest_precision(choose_device(model.config.device))
    with open_datasets(model, benchmark) as get_datasets:
        try:
            return _collect_features(get_datasets(precision)["train"], row_mask), precision
        except NonFiniteOutputError:
            if not is_automatic:
                raise
            return _collect_features(get_datasets("fp32")["train"], row_mask), "fp32"


def _collect_features(source: DataSource, row_mask: np.ndarray) -> Tensor:
    batches = []
    for outputs, labels in iter_outputs(source, lambda views: views.clean, "extracting features"):
        batches.append(outputs.features[torch.from_numpy(row_mask[: len(labels)])])
        row_mask = row_mask[len(labels) :]
    return torch.cat(batches)
