"""The linear probe: logistic regression on frozen features."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.splits import rank_within_class

_C_VALUES = (0.001, 0.01, 0.1, 1.0, 10.0)  # scikit-learn's C, strongest penalty first
_FOLD_COUNT = 5
_MIN_VALIDATION_ROWS = 500  # folds are added until they hold out this many rows


@dataclass
class Probe:
    """A fitted linear head for unstandardized features, with its validation accuracy in percent."""

    weight: Tensor
    bias: Tensor
    C: float
    accuracy: float


class _Candidate(NamedTuple):
    loss: float
    standard_error: float
    C: float
    accuracy: float
    head: Tensor


def select_probe_rows(labels: np.ndarray) -> np.ndarray:
    """Return a mask of the rows to fit on: at most 20,000, or 50 per class if that is more."""
    max_rows = max(20_000, 50 * len(np.bincount(labels)))
    # The largest classes are subsampled first, so that a rare class keeps all of its rows.
    ranks = rank_within_class(labels)
    return ranks < np.searchsorted(np.bincount(ranks).cumsum(), max_rows, "right")


def fit_probe(features: Tensor, labels: Tensor, num_classes: int) -> Probe:
    """Fit with the smallest C whose validation loss is within one standard error of the best."""
    mean, scale = features.mean(0), features.std(0).mean().clamp(min=1e-12)
    x, y = (features - mean).div_(scale), labels.to(features.device)
    folds = _assign_folds(labels.cpu().numpy()).to(x.device)
    fold_count = min(int(folds.max()) + 1, math.ceil(_FOLD_COUNT * _MIN_VALIDATION_ROWS / len(x)))
    heads = [x.new_zeros(num_classes, x.shape[1] + 1) for _ in range(fold_count)]
    candidates: list[_Candidate] = []
    for c_value in _C_VALUES:
        losses, is_correct = [], []
        for fold in range(fold_count):
            mask = folds == fold
            heads[fold] = head = _solve_regression(x[~mask], y[~mask], c_value, heads[fold])
            logits = F.linear(x[mask], head[:, :-1], head[:, -1])
            losses.append(F.cross_entropy(logits, y[mask], reduction="none"))
            is_correct.append(logits.argmax(1) == y[mask])
        loss, accuracy = torch.cat(losses), 100 * torch.cat(is_correct).float().mean().item()
        error = loss.std(correction=0).item() / len(loss) ** 0.5
        candidates.append(_Candidate(loss.mean().item(), error, c_value, accuracy, heads[0]))
        if candidates[-1].loss > min(candidate.loss for candidate in candidates):
            break
    best = min(candidates, key=lambda candidate: candidate.loss)
    selected = next(c for c in candidates if c.loss <= best.loss + best.standard_error)
    head = _solve_regression(x, y, selected.C, selected.head)
    weight = head[:, :-1] / scale
    return Probe(weight.cpu(), (head[:, -1] - weight @ mean).cpu(), selected.C, selected.accuracy)


def fit_balanced_head(features: Tensor, labels: Tensor, C: float) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of a probe in whose loss every class has equal weight."""
    mean, scale = features.mean(0), features.std(0).mean().clamp(min=1e-12)
    x, y = (features - mean).div_(scale), labels.to(features.device)
    class_weights = 1 / y.bincount().to(x.dtype)
    head = _solve_regression(
        x, y, C, x.new_zeros(len(class_weights), x.shape[1] + 1), class_weights
    )
    weight = head[:, :-1] / scale
    return weight, head[:, -1] - weight @ mean


def _assign_folds(labels: np.ndarray) -> Tensor:
    """Return stratified fold indices. The only row of a class gets -1, and is never held out."""
    has_several_rows = np.bincount(labels)[labels] > 1
    return torch.from_numpy(np.where(has_several_rows, rank_within_class(labels) % _FOLD_COUNT, -1))


def _solve_regression(
    x: Tensor, y: Tensor, C: float, initial_head: Tensor, class_weights: Tensor | None = None
) -> Tensor:
    """Minimize scikit-learn's objective with L-BFGS on x's device. The last column is the bias."""
    head, penalty = initial_head.clone().requires_grad_(), 1 / (C * len(x))
    solver = torch.optim.LBFGS(
        [head], max_iter=200, tolerance_grad=1e-4, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        solver.zero_grad()
        loss = F.cross_entropy(F.linear(x, head[:, :-1], head[:, -1]), y, class_weights)
        loss = loss + penalty / 2 * head[:, :-1].square().sum()
        loss.backward()
        return loss.detach()

    solver.step(compute_loss)
    return head.detach()
