"""Scoring and reduction over replicas, with one forward pass for all the candidates."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..detectors.base import Detector, Hyperparameters, Outputs
from ..errors import UserError
from ..replicas.sampler import ReplicaSpec
from .views import Views


@dataclass(frozen=True, eq=False)
class Candidate:
    """A detector with its hyperparameter values and its replicas."""

    detector: Detector
    hyperparameter_values: Hyperparameters
    spec: ReplicaSpec
    # The same training fit, scaled on clean validation images, if `detector` is scaled on replicas.
    clean_detector: Detector | None = None
    # These two score the clean image, and apply after the reduction over replicas.
    extra_detector: Detector | None = None  # of the extra backbone; its score is added
    known_bad_detector: Detector | None = None  # its score is an upper bound

    def to_dict(self) -> dict[str, Any]:
        """Return the settings that a result records."""
        hyperparameters = self.detector.get_hyperparameters() | self.hyperparameter_values
        metadata = self.detector.get_fit_metadata()
        return {"hyperparameters": hyperparameters} | metadata | self.spec.to_dict()

    def create_baseline(self) -> Candidate:
        """Return a candidate that differs only in scoring the clean image."""
        detector = self.clean_detector or self.detector
        spec = replace(self.spec, count=0)
        return replace(self, detector=detector, spec=spec, clean_detector=None)


class ScoreAccumulator:
    """The scores of a batch of images, over the `count` replicas that have been drawn."""

    def __init__(self, views: Views, candidates: Sequence[Candidate]) -> None:
        self.views, self.candidates, self.count = views, candidates, 0
        self._replica_scores: dict[Candidate, list[Tensor]] = defaultdict(list)
        self._output_sums: dict[ReplicaSpec, list[Tensor]] = {}  # for the `features` reducer
        self._clean_scores: dict[int, Tensor] = {}  # by the id of an extra or known-bad detector

    def draw_replicas(self, count: int) -> None:
        """Draw and score replicas until there are `count`."""
        indices, self.count = range(self.count, count), count
        for sampler in dict.fromkeys(candidate.spec.sampler for candidate in self.candidates):
            group = [
                c for c in self.candidates if c.spec.sampler == sampler and c.spec.count >= count
            ]
            get_outputs = cache(partial(self.views.get_replica_outputs, sampler, indices))
            get_inputs = partial(self.views.get_inputs, sampler, indices)
            for spec in {c.spec for c in group if c.spec.reduce == "features"}:
                sums = [t.unflatten(0, (len(indices), -1)).sum(0) for t in get_outputs().tensors]
                if previous_sums := self._output_sums.get(spec):
                    sums = list(map(torch.add, previous_sums, sums, strict=True))
                self._output_sums[spec] = sums
            scored = [candidate for candidate in group if candidate.spec.reduce != "features"]
            for candidate, scores in _iter_scores(scored, get_outputs, get_inputs):
                self._replica_scores[candidate] += scores.view(len(indices), -1)

    def keep_rows(self, rows: Tensor) -> None:
        """Discard all the images but those at `rows`."""
        self.views = self.views.select_rows(rows)
        for tensors in (*self._replica_scores.values(), *self._output_sums.values()):
            tensors[:] = [tensor[rows] for tensor in tensors]
        self._clean_scores = {key: scores[rows] for key, scores in self._clean_scores.items()}

    def compute_scores(self) -> Tensor:
        """Return the (candidates, images) scores on the CPU."""
        return self.compute_device_scores().cpu()

    def compute_device_scores(self) -> Tensor:
        """Return the (candidates, images) scores on the device that the detectors used."""
        scores, rows = self._compute_detector_scores(), []
        for candidate in self.candidates:
            terms = self._compute_clean_terms(candidate, scores[candidate])
            rows.append(sum(terms.values(), scores[candidate]))
        if len({row.device for row in rows}) > 1:  # on MPS, float64 scores are on the CPU
            rows = [row.cpu() for row in rows]
        return torch.stack(rows)

    def compute_contributions(self, candidate: Candidate) -> dict[str, Tensor]:
        """Return the summands (N,) of the score by name, or nothing if the score is no sum."""
        detector, spec, summands = candidate.detector, candidate.spec, {}
        if not spec.count:
            summands = detector.compute_contributions(self.views.clean)
        elif spec.reduce == "features":
            summands = detector.compute_contributions(self.compute_mean_outputs(spec))
        if not (candidate.extra_detector or candidate.known_bad_detector):
            return summands
        scores = self._compute_detector_scores()[candidate]
        return (summands or {detector.name: scores}) | self._compute_clean_terms(candidate, scores)

    def _compute_clean_terms(self, candidate: Candidate, scores: Tensor) -> dict[str, Tensor]:
        """Return what the extra and known-bad detectors add to the reduced `scores`."""
        terms = {}
        if detector := candidate.extra_detector:
            terms["extra_backbone"] = self._score_once(detector, self.views.get_extra_outputs)
            scores = scores + terms["extra_backbone"]
        if detector := candidate.known_bad_detector:
            bounds = self._score_once(detector, lambda: self.views.clean).to(scores)
            terms["known_bad"] = (bounds - scores).clamp(max=0)
        return terms

    def _score_once(self, detector: Detector, get_outputs: Callable[[], Outputs]) -> Tensor:
        if id(detector) not in self._clean_scores:
            self._clean_scores[id(detector)] = detector.score(get_outputs())
        return self._clean_scores[id(detector)]

    def _compute_detector_scores(self) -> dict[Candidate, Tensor]:
        scores = {
            candidate: candidate.spec.reduce_scores(torch.stack(replica_scores))
            for candidate, replica_scores in self._replica_scores.items()
        }
        clean_candidates = [candidate for candidate in self.candidates if not candidate.spec.count]
        scores |= _iter_scores(clean_candidates, lambda: self.views.clean, self.views.get_inputs)
        for spec in self._output_sums:
            group = [candidate for candidate in self.candidates if candidate.spec == spec]
            scores |= _iter_scores(group, partial(self.compute_mean_outputs, spec))
        return scores

    def compute_mean_outputs(self, spec: ReplicaSpec) -> Outputs:
        """Return the mean outputs of the replicas of `spec`, whose reducer is `features`."""
        count = min(self.count, spec.count)
        return Outputs.from_tensors([total / count for total in self._output_sums[spec]])


def iter_running_scores(
    views: Views, candidates: Sequence[Candidate], step: int = 0
) -> Iterator[ScoreAccumulator]:
    """Yield one accumulator after each `step` replicas. The default step fills a forward pass."""
    accumulator = ScoreAccumulator(views, candidates)
    counts = {candidate.spec.count for candidate in candidates}
    step = step or (views.replicas_per_call if any(counts) else 1)
    for count in sorted({*range(step, max(counts), step), *counts} - {0}) or [0]:
        if count:
            accumulator.draw_replicas(count)
        yield accumulator


def compute_device_scores(views: Views, candidates: Sequence[Candidate]) -> Tensor:
    """Return the (candidates, images) scores without synchronizing with the device."""
    candidates = [replace(c, spec=c.spec.deduplicate_replicas()) for c in candidates]
    *_, accumulator = iter_running_scores(views, candidates)
    return accumulator.compute_device_scores()


def compute_scores(views: Views, candidates: Sequence[Candidate]) -> Tensor:
    """Return the (candidates, images) scores on the CPU."""
    return compute_device_scores(views, candidates).cpu()


def compute_detector_inputs(views: Views, spec: ReplicaSpec) -> Outputs:
    """Return what a detector scores under `spec`: the clean image, the mean or one replica."""
    if not spec.count:
        return views.clean
    spec = replace(spec, count=spec.count if spec.reduce == "features" else 1, reduce="features")
    spec = spec.deduplicate_replicas()
    *_, accumulator = iter_running_scores(views, [Candidate(Detector(), {}, spec)])
    return accumulator.compute_mean_outputs(spec)


def _iter_scores(
    candidates: Sequence[Candidate],
    get_outputs: Callable[[], Outputs],
    get_inputs: Callable[[], Any] | None = None,
) -> Iterator[tuple[Candidate, Tensor]]:
    """Yield (candidate, scores), with one `score_grid` call for each detector."""
    for detector in {id(c.detector): c.detector for c in candidates}.values():
        group = [candidate for candidate in candidates if candidate.detector is detector]
        grid = [*{repr(c.hyperparameter_values): c.hyperparameter_values for c in group}.values()]
        if (get_source := get_inputs if detector.reads_images else get_outputs) is None:
            raise UserError(
                f"{detector.name} reads images, so it cannot use --reduce features. "
                "Use median or mean."
            )
        scores = detector.score_grid(get_source(), grid)
        for candidate in group:
            yield candidate, scores[grid.index(candidate.hyperparameter_values)]
