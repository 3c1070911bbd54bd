"""Compute the rows of OpenOOD's table, with gains, from per-image scores."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..results import Result, SetScores
from .metrics import (
    AurocEstimate,
    bootstrap_aurocs,
    compute_detection_metrics,
    compute_interval,
    compute_paired_difference,
    hash_draws,
)

Row = dict[str, Any]
Runs = Sequence[Sequence[Result]]  # by checkpoint, then by method
GROUPS = ("nearood", "farood")
GAIN = "AUROC_gain"  # over the clean image, at the same fit and hyperparameters
MATCHED_GAIN = "AUROC_gain_matched"  # equals GAIN, in the rows that have OVER_PLAIN
OVER_PLAIN = "AUROC_over_plain"  # over the plain row, if that differs in more than replicas


class Resamples(NamedTuple):
    """The bootstrap AUROCs of every method, which allow paired comparisons after the run."""

    sets: list[str]  # "near/NAME" and "far/NAME"
    aurocs: np.ndarray  # (methods, sets, resamples), averaged over the checkpoints
    draws: str  # only resamples with the same hash are paired

    def get_estimate(self, index: int, row: Row) -> AurocEstimate:
        """Return the AUROC of `row`, which belongs to method `index`."""
        set_indices = _get_table_layout(self.sets)[row["dataset"]]
        return AurocEstimate(row["AUROC"], self.aurocs[index, set_indices].mean(0))

    def to_json(self) -> dict[str, Any]:
        encoded = base64.b64encode(self.aurocs.astype("<f4").tobytes()).decode()
        shape = list(self.aurocs.shape)
        return {"sets": self.sets, "draws": self.draws, "shape": shape, "AUROC": encoded}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Resamples:
        aurocs = np.frombuffer(base64.b64decode(content["AUROC"]), "<f4").astype(float)
        return cls(content["sets"], aurocs.reshape(content["shape"]), content["draws"])


def compute_id_accuracy(scores: SetScores) -> float | None:
    """Return the accuracy in percent, or None for stored features without logits or labels."""
    if scores.pred.max() < 0 or scores.label.max() < 0:
        return None
    return 100 * float(np.mean(scores.pred == scores.label))


def compute_resamples(runs: Runs) -> Resamples:
    """Bootstrap the test images of `runs`."""
    names = _list_ood_sets(runs[0][0])
    scores = [
        [_pool_id_scores(result).conf, *(result.sets[name].conf for name in names)]
        for run in runs
        for result in run
    ]
    aurocs = bootstrap_aurocs(scores).reshape(len(runs), len(runs[0]), len(names), -1)
    return Resamples(names, aurocs.mean(0), hash_draws([len(values) for values in scores[0]]))


def compute_rows(runs: Runs, resamples: Resamples | None = None) -> list[Row]:
    """Return a row for each method and data set. A plain result must precede its replica results.

    `resamples`, if given, is `compute_resamples(runs)`.
    """
    methods = list(zip(*runs, strict=True))
    tables = [_compute_metric_rows(results) for results in methods]
    if not any(result.replicas for result in runs[0]):
        return [row for table in tables for row in table]
    resamples = resamples or compute_resamples(runs)
    bases = [result.base for result in runs[0]]
    matched_indices = [i for i, results in enumerate(methods) if any(r.matched for r in results)]
    if matched_indices:
        matched_runs = [
            [_get_baseline(run[i], run[bases.index(bases[i])]) for i in matched_indices]
            for run in runs
        ]
        matched_tables = list(map(_compute_metric_rows, zip(*matched_runs, strict=True)))
        matched_resamples = compute_resamples(matched_runs)
    for index, table in enumerate(tables):
        plain_index = bases.index(bases[index])
        for row_index, row in enumerate(table):
            estimate = resamples.get_estimate(index, row)
            row["AUROC_interval"] = compute_interval(estimate.resampled)
            if not row["replicas"]:
                continue
            plain = resamples.get_estimate(plain_index, tables[plain_index][row_index])
            baselines = {GAIN: plain}
            if index in matched_indices:
                offset = matched_indices.index(index)
                matched = matched_resamples.get_estimate(offset, matched_tables[offset][row_index])
                baselines = {GAIN: matched, MATCHED_GAIN: matched, OVER_PLAIN: plain}
            for key, baseline in baselines.items():
                row[key], *row[f"{key}_interval"] = compute_paired_difference(estimate, baseline)
    return [row for table in tables for row in table]


def _get_baseline(result: Result, plain: Result) -> Result:
    return replace(plain, sets=result.matched or plain.sets)


def _pool_id_scores(result: Result) -> SetScores:
    """Concatenate the test set and any covariate-shifted sets, as full-spectrum OOD does."""
    parts = [scores for name, scores in result.sets.items() if name.startswith(("test", "csid/"))]
    return SetScores(*map(np.concatenate, zip(*parts, strict=True)))


def _list_ood_sets(result: Result) -> list[str]:
    return [name for name in result.sets if name.startswith(("near/", "far/"))]


def _get_table_layout(sets: Sequence[str]) -> dict[str, list[int]]:
    """Map each row's data set to the indices in `sets` that it is the unweighted mean of."""
    layout: dict[str, list[int]] = {}
    for group in ("near", "far"):
        if indices := [index for index, name in enumerate(sets) if name.startswith(group)]:
            layout |= {sets[index].partition("/")[2]: [index] for index in indices}
            layout[f"{group}ood"] = indices
    return layout


def _compute_set_metrics(result: Result) -> list[dict[str, float]]:
    id_scores, accuracies = _pool_id_scores(result), {}
    if (accuracy := compute_id_accuracy(id_scores)) is not None:
        accuracies["ACC"] = accuracy
        if result.replica_accuracy is not None:
            accuracies["ACC_replicas"] = result.replica_accuracy
    return [
        compute_detection_metrics(id_scores.conf, result.sets[name].conf) | accuracies
        for name in _list_ood_sets(result)
    ]


def _compute_metric_rows(results: Sequence[Result]) -> list[Row]:
    """Return the rows of one method, from its result on each checkpoint."""
    first, rows = results[0], []
    set_metrics = [_compute_set_metrics(result) for result in results]
    for dataset, set_indices in _get_table_layout(_list_ood_sets(first)).items():
        row: Row = {"postprocessor": first.postprocessor, "replicas": first.replicas}
        if first.variant:
            row["grid"] = first.variant
        row["dataset"] = dataset
        for metric in set_metrics[0][0]:
            values = [np.mean([sets[i][metric] for i in set_indices]) for sets in set_metrics]
            row[metric] = float(np.mean(values))
            if len(results) > 1:
                row[f"{metric}_std"] = float(np.std(values))
                row[f"{metric}_per_checkpoint"] = list(map(float, values))
        rows.append(row)
    return rows
