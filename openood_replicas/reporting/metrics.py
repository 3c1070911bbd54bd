"""OpenOOD's metrics, bootstrap resampling of AUROC, and paired differences. All are in percent."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn import metrics
from torch import Tensor

from ..data.feature_files import as_array
from ..errors import UserError

RESAMPLE_COUNT = 1000
_BLOCK_SIZE = 1 << 21  # the maximum of images x resamples in memory at a time


class Gain(NamedTuple):
    """A difference in AUROC, in points, with its 95% paired bootstrap interval."""

    gain: float
    low: float
    high: float


class AurocEstimate(NamedTuple):
    """An AUROC, and its value on each bootstrap resample."""

    value: float
    resampled: np.ndarray


def ood_metrics(id_scores: Any, ood_scores: Any) -> dict[str, float]:
    """The metrics of `eval`, in percent. `FPR@95` has OOD as the positive class, as in OpenOOD.

    Args:
        id_scores: A score for each in-distribution image. A higher score must mean ID.
        ood_scores: A score for each OOD image.
    """
    return compute_detection_metrics(*_validate_scores(id_scores, ood_scores))


def auroc_gain(id_scores: Any, ood_scores: Any, baseline: tuple[Any, Any]) -> Gain:
    """How much higher one method's AUROC is than another's, on the same images.

    Args:
        id_scores: The method's score for each in-distribution image.
        ood_scores: Its score for each OOD image.
        baseline: The other method's ID scores and OOD scores, with the images in the same order.
    """
    methods = [_validate_scores(id_scores, ood_scores), _validate_scores(*baseline)]
    sizes, baseline_sizes = (" and ".join(str(len(s)) for s in scores) for scores in methods)
    if sizes != baseline_sizes:
        raise UserError(
            f"`id_scores` and `ood_scores` have {sizes} scores, but `baseline` has "
            f"{baseline_sizes}. Expected ID scores and OOD scores for the same images."
        )
    estimates = [
        AurocEstimate(compute_detection_metrics(*scores)["AUROC"], resampled[0])
        for scores, resampled in zip(methods, bootstrap_aurocs(methods), strict=True)
    ]
    return compute_paired_difference(*estimates)


def _validate_scores(*score_sets: Any) -> list[np.ndarray]:
    arrays = [as_array(scores, "The scores") for scores in score_sets]
    for array in arrays:
        if array.shape[1:] not in ((), (1,)) or not array.size or array.dtype.kind not in "fiub":
            raise UserError(
                f"Expected one number for each image, got {array.dtype} of shape {array.shape}."
            )
        if not np.isfinite(array).all():
            raise UserError(f"The score in row {np.isfinite(array).argmin()} is NaN or infinite.")
    return [array.astype(float).ravel() for array in arrays]


def compute_detection_metrics(id_scores: np.ndarray, ood_scores: np.ndarray) -> dict[str, float]:
    """Return each metric by its row key."""
    scores = np.concatenate([id_scores, ood_scores])
    is_id = np.arange(len(scores)) < len(id_scores)
    id_positive_fpr = _compute_fpr_at_95(is_id, scores)
    fractions = {
        "FPR@95": _compute_fpr_at_95(~is_id, -scores),
        "AUROC": metrics.auc(*metrics.roc_curve(is_id, scores)[:2]),
        "AUPR_IN": _compute_aupr(is_id, scores),
        "AUPR_OUT": _compute_aupr(~is_id, -scores),
        "FPR@95_ID_positive": id_positive_fpr,
        "TNR@95": 1 - id_positive_fpr,
    }
    return {name: 100 * float(fraction) for name, fraction in fractions.items()}


def _compute_fpr_at_95(is_positive: np.ndarray, scores: np.ndarray) -> float:
    fpr, tpr, _ = metrics.roc_curve(is_positive, scores)
    return fpr[np.argmax(tpr >= 0.95)]


def _compute_aupr(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """Return the trapezoidal area, as OpenOOD does. It is not the average precision."""
    precision, recall, _ = metrics.precision_recall_curve(is_positive, scores)
    return metrics.auc(recall, precision)


def compute_interval(resampled: np.ndarray) -> list[float]:
    """Return the 95% percentile interval of `resampled`."""
    return np.percentile(resampled, [2.5, 97.5]).tolist()


def compute_paired_difference(method: AurocEstimate, baseline: AurocEstimate) -> Gain:
    """Return `method` minus `baseline`. Both must come from the same resamples."""
    interval = compute_interval(method.resampled - baseline.resampled)
    return Gain(method.value - baseline.value, *interval)


def draw_counts(sizes: Sequence[int], resample_count: int) -> Iterator[list[Tensor]]:
    """Yield blocks of resamples: for each set, how often each image is drawn, (size, resamples)."""

    def draw_indices(size: int, generator: torch.Generator, count: int) -> Iterator[Tensor]:
        return (torch.randint(size, (size,), generator=generator) for _ in range(count))

    # The sets consume one random stream in order, so each generator starts at the previous end.
    generators = [torch.Generator().manual_seed(0)]
    for size in sizes[:-1]:
        generators.append(torch.Generator().set_state(generators[-1].get_state()))
        for _ in draw_indices(size, generators[-1], resample_count):
            pass
    step = max(1, _BLOCK_SIZE // sum(sizes))
    for start in range(0, resample_count, step):
        block = []
        for size, generator in zip(sizes, generators, strict=True):
            draws = draw_indices(size, generator, min(step, resample_count - start))
            block.append(torch.stack([draw.bincount(minlength=size).byte() for draw in draws], 1))
        yield block


def hash_draws(sizes: Sequence[int]) -> str:
    """Return a hash of the first resample, which identifies the random stream for `sizes`."""
    [block] = draw_counts(sizes, 1)
    return hashlib.sha256(b"".join(counts.numpy().tobytes() for counts in block)).hexdigest()


class _Ranking:
    """The insertion indices of each OOD score in the sorted ID scores."""

    def __init__(self, id_scores: np.ndarray, *ood_sets: np.ndarray) -> None:
        order = np.argsort(id_scores)
        self.order = torch.tensor(order).int()
        search = id_scores[order].searchsorted
        self.indices = [
            (
                torch.tensor(search(scores, "left")).int(),
                torch.tensor(search(scores, "right")).int(),
            )
            for scores in ood_sets
        ]

    def compute_aurocs(self, id_counts: Tensor, *ood_counts: Tensor) -> np.ndarray:
        below = torch.zeros(len(id_counts) + 1, id_counts.shape[1])  # exact up to 2**24 images
        torch.cumsum(id_counts.index_select(0, self.order), 0, dtype=below.dtype, out=below[1:])
        aurocs = []
        for (left, right), counts in zip(self.indices, ood_counts, strict=True):
            doubled_ranks = below.index_select(0, left).add_(below.index_select(0, right))
            inversions = doubled_ranks.mul_(counts).numpy().sum(0, dtype=float) / 2
            aurocs.append(100 * (1 - inversions / (len(id_counts) * len(counts))))
        return np.stack(aurocs)


def bootstrap_aurocs(
    methods: Sequence[Sequence[np.ndarray]], resample_count: int = RESAMPLE_COUNT
) -> np.ndarray:
    """Return AUROCs of shape (methods, OOD sets, resamples). A tie counts half.

    Each of `methods` holds its ID scores, then the scores of each OOD set. All share the resamples.
    """
    rankings = [_Ranking(*scores) for scores in methods]
    # Preallocated, because small arrays between the large blocks would fragment the heap.
    aurocs, end = np.empty((len(methods), len(methods[0]) - 1, resample_count)), 0
    for counts in draw_counts([len(scores) for scores in methods[0]], resample_count):
        start, end = end, end + counts[0].shape[1]
        aurocs[..., start:end] = [ranking.compute_aurocs(*counts) for ranking in rankings]
    return aurocs
