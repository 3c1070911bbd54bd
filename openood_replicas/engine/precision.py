"""Selection of a low precision, where ID and validation images bound its effect on the AUROC."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ..backbones.torch_backbone import NonFiniteOutputError
from ..detectors.base import sample_indices
from ..detectors.neighbors import BankDetector
from ..device import get_fastest_precision
from ..errors import suppress_logged_warnings
from .fit import refit_candidate
from .scoring import Candidate, compute_device_scores
from .views import DataSource, DataSources, Views, iter_outputs

TOLERANCE = 0.3  # points of AUROC
_STANDARD_ERROR_COUNT = 2
_MAX_SAMPLING_NOISE = 1.0  # points of AUROC that the choice of images may explain
_MAX_INFORMATIVE_AUROC = 95  # above it, too few pairs are close enough for rounding to swap them
_SAMPLE_SIZES = (128, 1024)  # ID images, and as many OOD ones; the second only if the first fails
_MIN_SET_SIZE = 64
_REFIT_SIZE, _REFIT_SIZE_PER_CLASS = 128, 10


def fit_with_precision_fallback[Selection: Mapping[Candidate, object]](
    fit: Callable[[DataSources], Selection],
    get_datasets: Callable[[str], DataSources],
    precision: str,
    device: torch.device,
) -> tuple[Selection, str]:
    """Return the result of `fit` in the first precision that passes the check, and its name."""
    precisions, reference_sets = [precision], get_datasets("fp32")
    if precision in ("auto", "int8"):
        fastest = get_fastest_precision(device) if reference_sets else "fp32"
        precisions = [precision, fastest, "fp32"] if precision == "int8" else [fastest, "fp32"]
    for low_precision, fallback in pairwise(dict.fromkeys(precisions)):
        reason: str | None = "cannot be checked without ID validation or training images"
        try:
            sets = get_datasets(low_precision)
            if "val" in sets or "train" in sets:
                selection = fit(sets)  # first, since only a fit shows what a method reads
                differences = measure_auroc_differences(list(selection), sets, reference_sets)
                if not (reason := _describe_failures(differences)):
                    return selection, low_precision
        except NonFiniteOutputError:
            reason = "makes the network overflow"
        message = f"Falling back to {fallback}, since {low_precision} {reason}."
        logging.getLogger(__name__).warning(message)
    return fit(get_datasets(precisions[-1])), precisions[-1]


def _describe_failures(differences: Mapping[Candidate, AurocDifference]) -> str | None:
    changes, unbounded_names = [], []
    for candidate, difference in differences.items():
        name = candidate.detector.name
        name = f"replica_{name}" if candidate.spec.count else name
        if difference.is_too_large:
            changes.append(f"{name} by {difference.points:+.1f}")
        elif not difference.is_bounded:
            unbounded_names.append(name)
    if changes:
        return f"moves the validation AUROC of {', '.join(dict.fromkeys(changes))}"
    if unbounded_names:
        return (
            f"may move the AUROC of {', '.join(dict.fromkeys(unbounded_names))} by more than "
            f"{TOLERANCE}: the validation sets are too easy or too small to bound the change"
        )
    return None


@dataclass
class AurocDifference:
    """The change of an AUROC from fp32 to a low precision, in points."""

    points: float
    error: float  # DeLong's standard error
    reference_auroc: float
    # An upper confidence bound on the percentage of ID pairs whose order changes. That bounds the
    # change for OOD images whose scores overlap the ID ones entirely, which is the hardest case.
    reordering_bound: float
    image_count: int  # of the smaller set

    @classmethod
    def from_scores(cls, id_scores: Tensor, ood_scores: Tensor) -> AurocDifference:
        """Compare scores of shape (2, images), in low precision and then in fp32."""
        low, reference = _compare_pairs(id_scores, ood_scores)
        changes = low - reference
        variance = sum(changes.mean(d).var(correction=0) / changes.shape[1 - d] for d in (0, 1))
        count = id_scores.shape[1]
        swaps = torch.sub(*_compare_pairs(id_scores, id_scores)).abs().sum(1) / max(1, count - 1)
        swap_error = 2 * swaps.std(correction=0) / count**0.5  # of a U-statistic
        unseen_rate = 100 * 3 / max(1, count * (count - 1) / 2)  # the rule of three
        bound = max(float(swaps.mean() + _STANDARD_ERROR_COUNT * swap_error), unseen_rate)
        points, error = float(changes.mean()), float(variance) ** 0.5
        return cls(points, error, float(reference.mean()), bound, min(changes.shape))

    @property
    def is_too_large(self) -> bool:
        """Whether the change exceeds both the tolerance and the sampling noise."""
        noise = min(_STANDARD_ERROR_COUNT * self.error, _MAX_SAMPLING_NOISE)
        return abs(self.points) > max(TOLERANCE, noise)

    @property
    def is_bounded(self) -> bool:
        """Whether the ID ranking, or an informative validation AUROC, bounds the change."""
        is_informative = abs(self.reference_auroc - 50) <= _MAX_INFORMATIVE_AUROC - 50
        is_small = abs(self.points) + _STANDARD_ERROR_COUNT * self.error <= TOLERANCE
        # With few images, no pair may change by chance, and the standard error is then 0.
        is_informative &= self.image_count >= _MIN_SET_SIZE
        return self.reordering_bound <= TOLERANCE or (is_informative and is_small)


def _compare_pairs(first: Tensor, second: Tensor) -> Tensor:
    """Return (2, first, second): 100 where the first score is higher, 50 for a tie, else 0."""
    return 50 + 50 * (first[:, :, None] - second[:, None]).sign().nan_to_num().float()


def measure_auroc_differences(
    candidates: Sequence[Candidate], low_sets: DataSources, reference_sets: DataSources
) -> dict[Candidate, AurocDifference]:
    """Refit and score each candidate in both precisions, on one sample and with one replica.

    A method that runs the network itself does so in fp32, and is left out.
    """
    if not (candidates := [c for c in candidates if not c.detector.reads_images]):
        return {}
    train_size = _get_refit_size(candidates, low_sets["train"]) if "train" in low_sets else 0
    sizes = {"train": train_size, "val": _REFIT_SIZE, "ood_val": _REFIT_SIZE}
    subsets = [
        {name: _sample_rows(sets[name], size) for name, size in sizes.items() if name in sets}
        for sets in (low_sets, reference_sets)
    ]
    pairs = {candidate: _refit_pair(candidate, subsets, train_size) for candidate in candidates}
    differences: dict[Candidate, AurocDifference] = {}
    for sample_size in _SAMPLE_SIZES:
        low_candidates, reference_candidates = zip(*pairs.values(), strict=True)
        low = _score_sample(low_candidates, low_sets, sample_size, train_size)
        reference = _score_sample(reference_candidates, reference_sets, sample_size, train_size)
        id_scores, ood_scores = (torch.stack(pair, 1) for pair in zip(low, reference, strict=True))
        for index, candidate in enumerate(list(pairs)):
            difference = AurocDifference.from_scores(id_scores[index], ood_scores[index])
            differences[candidate] = difference
            if difference.is_bounded and abs(difference.points) <= TOLERANCE:
                del pairs[candidate]
        if not pairs:
            break
    return differences


def _sample_rows(source: DataSource, count: int) -> DataSource:
    return source.select_rows(sample_indices(len(source), 0, count))


def _get_refit_size(candidates: Sequence[Candidate], train: DataSource) -> int:
    """Return the training sample size. An unshrunk covariance needs more images than channels."""
    if not (detectors := [c.detector for c in candidates if c.detector.has_read_training_set]):
        return min(len(train), _REFIT_SIZE)
    example = _sample_rows(train, 1)
    [(outputs, _)] = iter_outputs(example, lambda views: views.clean, "checking precision")
    size = max(_REFIT_SIZE, _REFIT_SIZE_PER_CLASS * outputs.logits.shape[1])
    if not all(detector.tolerates_replicas for detector in detectors):
        size += 2 * outputs.features.shape[1]
    return min(len(train), size)


def _refit_pair(
    candidate: Candidate, subsets: Sequence[DataSources], train_size: int
) -> tuple[Candidate, Candidate]:
    """Return `candidate` refitted on each subset, or twice as it is if they are too small."""
    candidate = replace(candidate, spec=replace(candidate.spec, count=min(1, candidate.spec.count)))
    detector, values = candidate.detector, candidate.hyperparameter_values
    if isinstance(detector, BankDetector):  # K stays the same fraction of the bank
        fraction = len(detector.select_train_rows(train_size)) / len(detector.state["bank"])
        values = values | {"K": max(1, round(fraction * values.get("K", detector.K)))}
    if detector.get_validation_error(values, train_size):
        return candidate, candidate
    scaled_candidate = replace(candidate, hyperparameter_values=values)
    try:
        with suppress_logged_warnings():  # the full fit has logged them
            low, reference = (refit_candidate(scaled_candidate, sets) for sets in subsets)
    except NonFiniteOutputError:
        raise
    except Exception:  # third-party code, which has succeeded on the full set
        return candidate, candidate
    return (candidate, candidate) if low.detector.reads_images else (low, reference)


def _score_sample(
    candidates: Sequence[Candidate], sets: DataSources, count: int, refit_size: int
) -> tuple[Tensor, Tensor]:
    """Return (candidates, images) ID and OOD scores. Rotated ID images can replace `ood_val`."""

    def score(source: DataSource, score_batch: Callable[[Views], Tensor]) -> Tensor:
        sample = _sample_rows(source, count)
        batches = sample.map_batches(lambda views: [score_batch(views)], "checking precision")
        return torch.cat([batch for [batch] in batches], 1).cpu()

    def score_rotated(views: Views) -> Tensor:
        outputs = views.get_rotated_outputs()
        grids = (c.detector.score_grid(outputs, [c.hyperparameter_values]) for c in candidates)
        return torch.cat([scores.cpu() for scores in grids])

    id_source = _select_id_source(sets, refit_size)
    score_batch = partial(compute_device_scores, candidates=candidates)
    if len(sets.get("ood_val", ())) >= _MIN_SET_SIZE:
        return score(id_source, score_batch), score(sets["ood_val"], score_batch)
    return score(id_source, score_batch), score(id_source, score_rotated)


def _select_id_source(sets: DataSources, refit_size: int) -> DataSource:
    """Return the validation set, or training images if it is too small. Never test images."""
    if len(sets.get("val", ())) >= min(_MIN_SET_SIZE, max(1, len(sets.get("train", ())))):
        return sets["val"]
    train = sets["train"]
    # An image of the refit is its own nearest neighbor, so those are left out where possible.
    other_rows = np.delete(np.arange(len(train)), sample_indices(len(train), 0, refit_size))
    return train.select_rows(other_rows) if len(other_rows) >= _MIN_SET_SIZE else train
