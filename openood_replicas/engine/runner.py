"""The native runner: a benchmark's data sources, and a result for each selected candidate."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backbones.model import Model
from ..backbones.torch_backbone import TorchBackbone
from ..data.benchmark import Benchmark
from ..data.workers import WorkerPool
from ..detectors.base import Detector, Outputs
from ..device import copy_to_device
from ..errors import UserError
from ..results import Result, SetScores
from .cache import Cache, get_cache_limit_bytes
from .cost import TimedProxy, compute_cost
from .image_source import ImageSource, RunContext, create_int8_backbone
from .scoring import Candidate, compute_device_scores
from .selection import Sweep, score_set
from .views import FIT_SET_NAMES, DataSources, Views, get_test_set_names


@contextmanager
def open_cached_datasets(
    model: Model,
    benchmark: Benchmark,
    device: torch.device,
    directory: Path | None,
    max_batch_size: int | None = None,
    start_time: float | None = None,
    worker_count: int | None = None,
) -> Iterator[Callable[[str], DataSources]]:
    """Yield a function from a precision to the benchmark's data sources.

    Args:
        model: The network and its preprocessing.
        benchmark: The image sets.
        device: The device of the network and of the outputs.
        directory: The persistent cache. With None, nothing outlasts the block.
        max_batch_size: The largest batch of a forward pass.
        start_time: The start time of the job. Cache entries accessed after it are not evicted.
        worker_count: The number of decoding workers. The default is the core count.
    """
    if device.type != "cpu":  # every forward pass is padded to the batch size
        largest_set_size = max(map(len, benchmark.get_datasets().values()), default=1)
        max_batch_size = min(max_batch_size or largest_set_size, largest_set_size)

    @cache
    def get_backbone(precision: str) -> Any:
        if precision == "int8":
            if model.config.compile:
                raise UserError("--precision int8 runs in OpenVINO, so it takes no --compile.")
            store = persistent_cache.get if persistent_cache else None
            reference = get_backbone("fp32")
            return create_int8_backbone(reference, get_datasets("fp32"), model.recipe, store)
        backbone = TorchBackbone(
            model.network, device, precision, model.layers, max_batch_size, model.code
        )
        backbone.normalization, backbone.is_compiled = model.normalization, model.config.compile
        backbone.is_pipelined = device.type != "cpu" or backbone.is_compiled
        return backbone

    @cache
    def get_datasets(precision: str) -> DataSources:
        return {
            name: ImageSource(name, images, get_backbone(precision), context, name in FIT_SET_NAMES)
            for name, images in benchmark.get_datasets().items()
        }

    persistent_cache = Cache(directory, start_time) if directory else None
    with (
        tempfile.TemporaryDirectory(prefix="openood-replicas-") as temporary_directory,
        WorkerPool(worker_count) as pool,
    ):
        temporary_cache = Cache(Path(temporary_directory))
        context = RunContext(model, device, pool, persistent_cache, temporary_cache)
        yield get_datasets
    if persistent_cache:
        persistent_cache.prune(get_cache_limit_bytes())  # other jobs may have written too


def collect_results(
    sweeps: dict[Candidate, Sweep], score: Callable[[list[Candidate]], dict[Candidate, Result]]
) -> list[Result]:
    """Return a result for each selected candidate, from one call to `score`.

    A replica result's `matched` holds the clean image's scores under the same training fit and
    hyperparameters. It is None if the detector's plain result is that baseline.
    """
    clean_candidates = {_get_scoring_key(c): c for c in sweeps if not c.spec.count}
    baselines = {}
    for candidate in (candidate for candidate in sweeps if candidate.spec.count):
        baseline = candidate.create_baseline()
        baseline = clean_candidates.setdefault(_get_scoring_key(baseline), baseline)
        if baseline not in sweeps:
            baselines[candidate] = baseline
    results = score([*sweeps, *dict.fromkeys(baselines.values())])
    for candidate, sweep in sweeps.items():
        results[candidate].settings, results[candidate].sweep = candidate.to_dict(), sweep
    for candidate, baseline in baselines.items():
        results[candidate].matched = results[baseline].sets
    return [results[candidate] for candidate in sweeps]


def _get_scoring_key(candidate: Candidate) -> tuple[int, str]:
    """Return a key that is equal for candidates that give a clean image the same score."""
    return id(candidate.detector), repr(candidate.to_dict()["hyperparameters"])


@dataclass
class _CorrectPrediction(Detector):
    """1 where the predicted class is the label. Its mean over replicas is their accuracy."""

    labels: Tensor

    def score(self, outputs: Outputs) -> Tensor:
        labels = copy_to_device(self.labels, outputs.logits.device)
        return (outputs.logits.argmax(1) == labels).float()


def _score_test_batch(
    views: Views, candidates: Sequence[Candidate], network: TimedProxy
) -> list[Tensor]:
    """Return [scores, predictions, labels]. The scores end with each candidate's correctness."""
    if network.target is not None:
        views.backbone = network
    correctness = _CorrectPrediction(views.labels)
    accuracy_candidates = [
        Candidate(correctness, {}, replace(candidate.spec, reduce="mean"))
        for candidate in candidates
    ]
    scores = compute_device_scores(views, [*candidates, *accuracy_candidates])
    return [scores, views.clean.logits.argmax(1), views.labels]


def score_test_sets(sets: DataSources, candidates: list[Candidate]) -> dict[Candidate, Result]:
    """Return each candidate's scores on every test set, and its cost."""
    results = {c: Result(c.detector.name, c.spec.count, {}) for c in candidates}
    network = TimedProxy(getattr(sets["test"], "backbone", None))  # stored features have none
    detectors: dict[int, Any] = {id(c.detector): TimedProxy(c.detector) for c in candidates}
    timed_candidates = [replace(c, detector=detectors[id(c.detector)]) for c in candidates]
    score_batch = partial(_score_test_batch, network=network)
    for name in get_test_set_names(sets):
        scores, predictions, labels = score_set(sets[name], timed_candidates, name, score_batch)
        scores = scores.astype(np.float64)
        for row, result in enumerate(results.values()):
            result.sets[name] = SetScores(predictions, scores[row], labels)
            if name == "test" and result.replicas and labels[0] >= 0:
                result.replica_accuracy = 100 * float(scores[len(candidates) + row].mean())
    for candidate, result in results.items():
        timings = detectors[id(candidate.detector)].timings
        result.cost = compute_cost(candidate, network.timings, timings)
    return results
