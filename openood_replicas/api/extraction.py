"""A network's outputs as arrays (`extract`), and a head that is fitted on them."""

import shutil
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ..config.option_fields import accept_options
from ..config.options import PROBE_OPTIONS
from ..config.resolver import RunConfig, create_argument_layer, resolve_config
from ..data.feature_files import (
    FORMAT_VERSION,
    MANIFEST,
    Arrays,
    get_output_names,
    get_set_directory,
    write_arrays,
    write_directory_atomically,
)
from ..data.loaders import Preprocessor
from ..detectors.mahalanobis import MDS
from ..detectors.neighbors import KNN
from ..device import choose_device
from ..engine.distributed import is_main_process, join_process_group
from ..engine.selection import Method, fit_and_select_methods
from ..engine.views import DataSource, DataSources, Views
from ..errors import UserError, capture_warnings
from ..files import check_output_directory, write_json
from ..replicas.sampler import ReplicaSpec
from .job import Job
from .linear_probe import add_probe
from .runs import Run, iter_image_runs, open_benchmark
from .stored_features import get_head_arrays

_MAX_CHECK_BANK_SIZE = 50_000  # so that a large training set is never held in memory


def extract_features(config: RunConfig, replica_count: int, directory: Path) -> dict[str, Any]:
    """Write the outputs of each set, and return the manifest. Seeds go in s0, s1 and so on."""
    # The job is that of one detector, so that its recipe is resolved exactly as in `eval`.
    name = f"replica_mls_n{replica_count}" if replica_count else "mls"
    with capture_warnings() as warnings:
        job = Job(config.with_layers(create_argument_layer(postprocessor=name)))
        job.reads_train = True
        check_output_directory(directory, require_empty=True)
        benchmark = open_benchmark(job, needs_test_sets=False)
        if not benchmark.get_datasets():
            raise UserError(f"{benchmark.name} has no set of images to extract.")
        run_count = len(job.checkpoints)
        with (
            join_process_group(),
            write_directory_atomically(directory) as output,
            closing(iter_image_runs(job, benchmark)) as runs,
        ):
            for index, run in enumerate(runs):
                run_directory = output / f"s{index}" if run_count > 1 else output
                spec, precision = _extract_run(run, run_directory, run_count - index)
                manifest = {
                    "format_version": FORMAT_VERSION,
                    "classes": run.class_names,
                    "replicas": {"count": replica_count} | spec.sampler.to_dict(),
                    "follows_data": run.config.use_adaptive_defaults,
                    "job": run.describe_job(),
                    "run": run.describe_run(precision),
                    "warnings": list(dict.fromkeys(warnings)),
                }
                if is_main_process():
                    write_json(run_directory / MANIFEST, manifest)
    return manifest


def _extract_run(run: Run, directory: Path, remaining_runs: int) -> tuple[ReplicaSpec, str]:
    [method], sets = run.methods, run.get_datasets("fp32")
    if len({spec.sampler for spec in method.specs}) > 1:
        raise UserError("`extract` takes one recipe. Let `eval` select among several first.")
    spec = method.specs[-1]
    counts = dict.fromkeys(sets, spec.count)
    if "train" in sets:  # a bank is fitted on the first replica of each training image, if on any
        counts["train"] = int(spec.bank == "augmented" or (spec.count > 0 and spec.bank == "auto"))
    _check_disk_space(sets, counts, directory, remaining_runs)
    methods = [method, *_create_precision_check_methods(run, spec)]
    selected, precision = fit_and_select_methods(
        methods, run.get_datasets, run.config.precision, choose_device(run.config.device)
    )
    spec = next((candidate.spec for candidate in selected if candidate.spec.count), spec)
    for name, images in run.get_datasets(precision).items():
        batches = _iter_arrays(images, replace(spec, count=counts[name]), name)
        if is_main_process():
            write_arrays(directory / get_set_directory(name), len(images), batches)
            paths = np.array([images.get_image_name(index) for index in range(len(images))])
            np.save(directory / get_set_directory(name) / "paths.npy", paths)
        else:
            all(batches)  # every process takes part in each batch
    assert run.model
    if run.model.info.head is not None and is_main_process():
        (directory / "head").mkdir()
        for key, values in get_head_arrays(run.model.info.head).items():
            np.save(directory / "head" / f"{key}.npy", values)
    return spec, precision


def _create_precision_check_methods(run: Run, spec: ReplicaSpec) -> list[Method]:
    """The detectors that will read the arrays are unknown, so two more kinds check a precision."""
    assert run.model
    size = len(run.get_datasets("fp32").get("train", ()))
    if not (size and run.model.info.feature_size and run.config.precision in ("auto", "int8")):
        return []
    detectors = [MDS(), KNN(K=min(50, size), alpha=min(1, _MAX_CHECK_BANK_SIZE / size))]
    for detector in detectors:
        detector.use_adaptive_defaults = run.config.use_adaptive_defaults
    return [Method(detector, [{}], [ReplicaSpec(spec.sampler)]) for detector in detectors]


def _check_disk_space(
    sets: DataSources, counts: dict[str, int], directory: Path, run_count: int
) -> None:
    images = sets["test" if "test" in sets else next(iter(sets))].select_rows(np.arange(1))
    [tensors] = images.map_batches(lambda views: views.clean.tensors, "measuring the outputs")
    row_count = sum(len(sets[name]) * (1 + counts[name]) for name in sets)
    required_bytes = 4 * sum(tensor.shape[1] for tensor in tensors) * row_count * run_count
    free_bytes = shutil.disk_usage(directory.parent).free
    if required_bytes > free_bytes:
        raise UserError(
            f"The arrays take {required_bytes / 1e9:.1f} GB, and the disk has "
            f"{free_bytes / 1e9:.1f} GB free. Name another --output, or ask for fewer --replicas "
            "or --ood sets."
        )


def _iter_arrays(images: DataSource, spec: ReplicaSpec, description: str) -> Iterator[Arrays]:
    def compute_tensors(views: Views) -> list[Tensor]:
        replicas = [views.get_replica_outputs(spec.sampler, [x]).tensors for x in range(spec.count)]
        stacked = [torch.stack(column, 1) for column in zip(*replicas, strict=True)]
        return [views.labels, *views.clean.tensors, *stacked]

    for tensors in images.map_batches(compute_tensors, description):
        output_count = (len(tensors) - 1) // (2 if spec.count else 1)
        names = get_output_names(output_count - 2)
        keys = ["labels", *names, *(f"replica_{name}" for name in names)]
        # A network that gives only logits has features of width 0.
        yield {key: x.cpu().numpy() for key, x in zip(keys, tensors, strict=False) if x.numel()}


class _StandardizingPreprocessor(Preprocessor):
    """OpenOOD's own datasets do not pass an image through the source resolution."""

    def __call__(self, image: Image.Image) -> Tensor:
        return super().__call__(self.resize_crop.standardize_image(image))


@accept_options(PROBE_OPTIONS)
def probe_classifier(  # noqa: D417 (accept_options documents the options)
    backbone: str | nn.Module, id_data: str | Path | dict[str, Any] | None = None, **options: Any
) -> nn.Module:
    """Return a frozen backbone with a linear probe as its head, fitted on the training set.

    Args:
        backbone: A module, or a name such as `timm:NAME`, `hf:NAME` or `torchvision:NAME`.
        **options: The options.

    Returns:
        The classifier, in eval mode. It has a `training_record`, and the `preprocessor` that its
        images need.
    """
    options["arch" if isinstance(backbone, str) else "network"] = backbone
    job = Job(resolve_config(create_argument_layer(id_data=id_data, head="probe", **options)))
    benchmark = job.open_benchmark(["train"])
    model = job.load_model(job.checkpoints[0], benchmark)
    model = add_probe(model, benchmark, job.open_datasets, False)
    record = model.to_record() | model.notes | {"classes": benchmark.classes}
    record["recipe"] = None if model.config.is_recipe_guessed else model.config.augment[0]
    network: Any = model.network
    network.training_record = record
    network.preprocessor = _StandardizingPreprocessor(model.resize_crop, model.normalization)
    return network
