"""The runs of a job: one for each checkpoint, with its methods and its data sources."""

import logging
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..backbones.model import Model
from ..config.resolver import RunConfig
from ..data.benchmark import SET_KEYS, STANDARD_SETS, Benchmark
from ..data.duplicates import find_overlaps
from ..engine.selection import Method
from ..engine.views import DataSources, get_test_set_names
from ..errors import UserError
from ..networks.checkpoint import check_consistent_records, check_distinct_checkpoints, read_record
from .job import Job
from .provenance import describe_job, describe_model

log = logging.getLogger(__name__)


@dataclass
class Run:
    """One checkpoint on a benchmark, or one directory of stored features.

    Attributes:
        config: The resolved settings.
        methods: The unfitted methods.
        get_datasets: Returns the sets in a precision.
        class_names: The name of each class, if known.
        describe_job: Returns the provenance that all runs share.
        describe_run: Returns this run's provenance, given the precision that was used.
        has_logits: False if there is no predicted class.
        model: The network, or None for stored features.
        benchmark: The images, or None for stored features.
    """

    config: RunConfig
    methods: list[Method]
    get_datasets: Callable[[str], DataSources]
    class_names: list[str] | None
    describe_job: Callable[[], dict[str, Any]]
    describe_run: Callable[[str], dict[str, Any]]
    has_logits: bool = True
    model: Model | None = None
    benchmark: Benchmark | None = None


def remove_leaks(sets: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return `sets` without the test samples in the validation sets, and the other overlaps."""
    test_names, messages = get_test_set_names(sets), []
    keep = {name: np.ones(len(sets[name]), bool) for name in ("val", "ood_val") if name in sets}
    for overlap in find_overlaps(sets):
        indices = {
            overlap.first_name: overlap.first_indices,
            overlap.second_name: overlap.second_indices,
        }
        if indices.keys() & test_names and (names := indices.keys() & keep):
            [name] = names
            keep[name][indices[name]] = False
            log.warning(f"{overlap} They are removed from {name}, which selects settings.")
        else:
            messages.append(str(overlap))
            log.warning(f"WARNING: {overlap}")
    sets = dict(sets)
    for name, mask in keep.items():
        if not mask.any():
            del sets[name]
        elif not mask.all():
            sets[name] = sets[name].select_rows(np.flatnonzero(mask))
    return sets, messages


def check_test_sets(names: list[str], fsood: bool, origin: str) -> None:
    """Raise unless the sets `names` of `origin` are enough for an evaluation."""
    if "test" not in names:
        raise UserError(f"{origin} has no ID set named `test`. Add one, as with --id-test.")
    if not any(name.startswith(("near/", "far/")) for name in names):
        raise UserError(f"{origin} has no OOD set. Add one under `near` or `far`.")
    if fsood and not any(name.startswith("csid/") for name in names):
        raise UserError(f"{origin} has no covariate-shifted sets in `csid`. Omit --fsood.")


def open_benchmark(job: Job, needs_test_sets: bool = True) -> Benchmark:
    """Open the sets of an evaluation."""
    benchmark = job.open_benchmark(SET_KEYS if job.config.fsood else STANDARD_SETS)
    if needs_test_sets:
        check_test_sets(list(benchmark.get_datasets()), job.config.fsood, benchmark.name)
    return benchmark


def iter_image_runs(job: Job, benchmark: Benchmark) -> Generator[Run]:
    """Yield a run for each checkpoint. All are loaded and compared before the first is scored."""
    overlaps: list[str] = []
    if not job.has_builtin_benchmark:
        sets, overlaps = remove_leaks(benchmark.get_datasets())
        benchmark.set_datasets(sets)
    models = [job.load_fitted_model(checkpoint, benchmark) for checkpoint in job.checkpoints]
    records = [
        (read_record(checkpoint) if checkpoint else {})
        | model.to_record()
        | {"width": getattr(model.network, "width", None)}
        for checkpoint, model in zip(job.checkpoints, models, strict=True)
    ]
    check_consistent_records(records, job.config.root)
    check_distinct_checkpoints(job.checkpoints)
    for checkpoint, model in zip(job.checkpoints, models, strict=True):
        methods = job.create_methods(model, benchmark)
        with job.open_datasets(model, benchmark, methods) as get_datasets:
            yield Run(
                model.config,
                methods,
                get_datasets,
                benchmark.classes if model.num_classes == benchmark.num_classes else None,
                partial(describe_job, job, model.config, benchmark, overlaps),
                partial(describe_model, checkpoint, model),
                model=model,
                benchmark=benchmark,
            )
