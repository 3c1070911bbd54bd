"""`audit` against cleanlab, and `fit` with outliers, on the features of audit_features.py.

Each line is a mean over draws with its 95% interval, which does not cover the choice of images.
The `fit` lines fit `fusion` on the features, without replicas or early blocks. The scores and
thresholds were chosen on half of the tissue and breeds images, and not on CIFAR-10.
It needs `pip install cleanlab`.
"""

import argparse
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from cleanlab.outlier import OutOfDistribution
from cleanlab.rank import get_label_quality_scores
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_predict

from openood_replicas import ArrayDetector
from openood_replicas.data.images import ImageSet
from openood_replicas.deploy.calibration import compute_p_values
from openood_replicas.deploy.held_out import IndexedSet, create_splits
from openood_replicas.deploy.outliers import find_label_errors, find_outliers

RATE = 0.05
# The similar and the diverse outliers of each set.
OUTLIERS = {
    "tissue": ["retina", "textures"],
    "breeds": ["flowers", "cifar100"],
    "cifar10": ["svhn", "textures"],
}


def draw_set(known, outliers, generator, outlier_fraction):
    """Return the features and labels of 70% of `known` and then outliers, and the unused rows."""
    rows, new_rows = np.split(
        generator.permutation(len(known["labels"])), [int(0.7 * len(known["labels"]))]
    )
    used, unused = np.split(generator.permutation(outliers), [int(outlier_fraction * len(rows))])
    labels = np.r_[known["labels"][rows], generator.choice(known["labels"], len(used))]
    return (
        np.r_[known["features"][rows], used],
        labels.astype(np.int64),
        len(rows),
        new_rows,
        unused,
    )


def compare_audits(known, outliers, generator):
    """Return average precisions and flagged fractions, with 4% outliers and 3% wrong labels."""
    features, labels, count, _, _ = draw_set(known, outliers, generator, 0.04)
    rows, class_count = np.arange(len(labels)), labels.max() + 1
    is_outlier, is_wrong = rows >= count, rows < 0.03 * count
    labels[is_wrong] = (labels + generator.integers(1, class_count, len(rows)))[
        is_wrong
    ] % class_count
    scores, outlier_flags = find_outliers(torch.from_numpy(features), labels, rows)
    probabilities, _, error_flags = find_label_errors(torch.from_numpy(features), labels, rows)
    other_scores = OutOfDistribution().fit_score(features=features, verbose=False)
    predictions = cross_val_predict(
        LogisticRegression(max_iter=200), features, labels, method="predict_proba"
    )
    other_qualities = get_label_quality_scores(labels, predictions)
    return {
        "outlier AP": average_precision_score(is_outlier, scores),
        "outlier AP, cleanlab": average_precision_score(is_outlier, -other_scores),
        "label AP": average_precision_score(is_wrong[:count], -probabilities[:count]),
        "label AP, cleanlab": average_precision_score(is_wrong[:count], -other_qualities[:count]),
        "outliers flagged": outlier_flags[is_outlier].mean(),
        "others flagged": outlier_flags[~is_outlier].mean(),
        "wrong labels flagged": error_flags[is_wrong].mean(),
        "right labels flagged": error_flags[~is_wrong & ~is_outlier].mean(),
    }


def compare_fits(known, outliers, generator, outlier_fraction):
    """Return the flagged fractions of new images, with and without the removal of outliers."""
    features, labels, _, new_rows, unused = draw_set(known, outliers, generator, outlier_fraction)
    is_kept = (labels != 0) | (np.cumsum(labels == 0) <= 12)  # Class 0 is rare.
    features, labels = features[is_kept], labels[is_kept]
    rows, is_rare = np.arange(len(labels)), known["labels"][new_rows] == 0
    weights = np.where(
        is_rare, np.mean(labels == 0) / is_rare.mean(), np.mean(labels != 0) / np.mean(~is_rare)
    )
    images = ImageSet.from_source(np.zeros((len(rows), 1, 1, 3), np.uint8), labels)
    indexed_set = IndexedSet(
        images, rows, rows, np.zeros(len(rows), bool), torch.from_numpy(features)
    )
    results = {}
    for name, training in (("before", replace(indexed_set, features=None)), ("now", indexed_set)):
        splits = create_splits({"training": training}, RATE, None, split_training_set=True)
        detector, validation = (
            ArrayDetector("fusion"),
            {"features": features[splits.validation.rows]},
        )
        detector.fit(features[splits.training.rows], splits.training.labels, validation=validation)
        calibration, *scores = (
            torch.from_numpy(detector.score_samples(values))
            for values in (features[splits.calibration.rows], known["features"][new_rows], unused)
        )
        alarms, detections = (
            compute_p_values(x, calibration.sort().values).numpy() <= RATE for x in scores
        )
        results[f"false alarms {name}"] = np.average(alarms, weights=weights)
        results[f"rare class {name}"] = alarms[is_rare].mean()
        results[f"detected {name}"] = detections.mean()
    return results


def print_means(title, results):
    print(title)
    for key in results[0]:
        values = 100 * np.array([result[key] for result in results])
        margin = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
        print(f"  {key}: {values.mean():.1f} +- {margin:.1f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", type=Path, help="the output directory of audit_features.py")
    parser.add_argument("part", choices=["audit", "fit"])
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--sets", nargs="+", choices=OUTLIERS, default=OUTLIERS)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in options.sets:
        outlier_names = OUTLIERS[name]
        known = dict(np.load(options.features / f"{name}.npz"))
        for outlier_name in outlier_names:
            outliers = np.load(options.features / f"{outlier_name}.npz")["features"]
            generators = np.random.default_rng(100).spawn(options.repeats)
            if options.part == "audit":
                results = [compare_audits(known, outliers, x) for x in generators]
                print_means(f"{name}, {outlier_name}", results)
                continue
            for fraction in (0, 0.05) if outlier_name == outlier_names[0] else (0.05,):
                results = [compare_fits(known, outliers, x, fraction) for x in generators]
                print_means(f"{name}, {fraction:.0%} {outlier_name}", results)
