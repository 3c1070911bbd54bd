"""Outliers and label errors within one set, from its features."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbones.probe import fit_balanced_head, fit_probe, select_probe_rows
from ..data.duplicates import select_distinct_rows
from ..data.splits import rank_within_class

MIN_IMAGE_COUNT = 20  # without duplicates
_THRESHOLD, _STRICT_THRESHOLD = 3.0, 4.0  # in deviations; see scripts/experiments/audit.py
_MIN_EXCESS_FRACTION, _MIN_EXCESS_COUNT = 0.025, 5  # A clean set has up to 1% above _THRESHOLD.
_MAX_REFERENCE_COUNT = 5000
_DENSITY_QUANTILE = 1 / 12  # exceeds the fraction of outliers, which may be each other's neighbors
_TRIMMED_FRACTION = 0.1
_NEIGHBOR_COUNT = 5
_MIN_CLASS_SIZE = 10  # A smaller class does not show what is typical of it.
_MAD_TO_DEVIATION = 1.4826  # for a normal distribution
_FOLD_COUNT = 5
_MIN_ODDS = 4  # of the suggested label against the given one


def find_outliers(
    features: Tensor, labels: np.ndarray, groups: np.ndarray, strict: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's standardized distance (N,) to the dense regions, and the outlier mask.

    An outlier exceeds the threshold both among all rows and within its class, so a rare class is
    not an outlier. Rows with the same value of `groups` are duplicates, and count once. With
    `strict`, the threshold is higher unless more rows exceed it than a clean set would explain.
    """
    vectors = F.normalize(features.float().cpu(), dim=1)
    distinct_rows = select_distinct_rows(groups)
    class_rows = {label: distinct_rows[labels[distinct_rows] == label] for label in set(labels)}
    class_rows = {label: rows for label, rows in class_rows.items() if len(rows) >= _MIN_CLASS_SIZE}
    references = np.random.RandomState(0).permutation(distinct_rows)[:_MAX_REFERENCE_COUNT]
    rank = round(_DENSITY_QUANTILE * len(references))
    radii = _find_distances(vectors, groups, references, references, rank)[:, -1]
    is_reference = radii <= np.quantile(radii, 1 - _TRIMMED_FRACTION)
    for rows in class_rows.values():  # A rare class is sparse, so its central half is kept too.
        similarities = (vectors[rows] @ vectors[rows].median(0).values).numpy()
        is_reference |= np.isin(references, rows[similarities > np.median(similarities)])
    distances = _find_distances(
        vectors, groups, np.arange(len(labels)), references[is_reference], _NEIGHBOR_COUNT
    ).mean(1)
    scores, class_scores = _standardize_values(distances, distinct_rows), np.zeros(len(labels))
    for label, rows in class_rows.items():
        class_scores[labels == label] = _standardize_values(distances, rows)[labels == label]
    deviations = np.minimum(scores, class_scores)
    required_count = max(_MIN_EXCESS_COUNT, _MIN_EXCESS_FRACTION * len(distinct_rows))
    if strict and (deviations[distinct_rows] > _THRESHOLD).sum() < required_count:
        return scores, deviations > _STRICT_THRESHOLD
    return scores, deviations > _THRESHOLD


def _standardize_values(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `values` in robust standard deviations from the median of `values[rows]`."""
    deviations = values - np.median(values[rows])
    return deviations / max(_MAD_TO_DEVIATION * np.median(np.abs(deviations[rows])), 1e-6)


def _find_distances(
    vectors: Tensor, groups: np.ndarray, rows: np.ndarray, references: np.ndarray, count: int
) -> np.ndarray:
    """Return the distances (len(rows), count) to the nearest `references` of other `groups`."""
    batches, reference_vectors = [], vectors[references]
    for batch in np.array_split(rows, 1 + len(rows) // 1000):
        distances = (1 - vectors[batch] @ reference_vectors.T).clamp(min=0)
        distances[torch.from_numpy(groups[batch, None] == groups[references])] = torch.inf
        batches.append(distances.topk(count, largest=False).values)
    return torch.cat(batches).numpy()


def find_label_errors(
    features: Tensor, labels: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each label's out-of-fold probability, the predicted class, and the error mask (N,).

    Duplicates, by `groups`, share a fold. A class of fewer rows than folds is never held out.
    """
    rows = select_distinct_rows(groups)
    class_counts = np.bincount(labels[rows], minlength=labels.max() + 1)
    group_folds = np.full(groups.max() + 1, -1)
    validation_rows = rows[class_counts[labels[rows]] >= _FOLD_COUNT]
    group_folds[groups[validation_rows]] = rank_within_class(labels[validation_rows]) % _FOLD_COUNT
    folds, features = group_folds[groups], features.float()
    probabilities = np.ones(len(labels))
    predictions, is_error = labels.copy(), np.zeros(len(labels), bool)
    if np.count_nonzero(class_counts) < 2 or not len(validation_rows):
        return probabilities, predictions, is_error

    rows = rows[select_probe_rows(labels[rows])]
    C = fit_probe(features[rows], torch.from_numpy(labels[rows]), len(class_counts)).C
    for fold in range(_FOLD_COUNT):
        training_rows, mask = rows[folds[rows] != fold], folds == fold
        classes, targets = np.unique(labels[training_rows], return_inverse=True)
        head = fit_balanced_head(features[training_rows], torch.from_numpy(targets), C)
        outputs = np.zeros((mask.sum(), len(class_counts)))
        outputs[:, classes] = F.linear(features[mask], *head).softmax(1).cpu().numpy()
        probabilities[mask] = outputs[np.arange(len(outputs)), labels[mask]]
        predictions[mask] = outputs.argmax(1)
        is_error[mask] = outputs.max(1) > _MIN_ODDS * probabilities[mask]
    return probabilities, predictions, is_error
