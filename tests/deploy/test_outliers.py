"""Outliers and label errors in synthetic features."""

import numpy as np
import pytest
import torch

from openood_replicas.data.images import ImageSet
from openood_replicas.deploy.held_out import IndexedSet, create_splits, format_class_false_alarms
from openood_replicas.deploy.outliers import find_label_errors, find_outliers


def create_clusters(*counts):
    """Return features around one axis for each of `counts`, and the cluster indices."""
    labels = np.repeat(np.arange(len(counts)), counts)
    generator = np.random.default_rng(0)
    signs = generator.choice([-1, 1], (len(labels), 64))  # Bounded noise has no outliers.
    features = 8 * np.eye(64)[labels] + signs * generator.uniform(0.3, 0.5, (len(labels), 1))
    return torch.from_numpy(features).float(), labels


def split_features(features, labels):
    rows = np.arange(len(labels))
    images = ImageSet.from_source(np.zeros((len(rows), 1, 1, 3), np.uint8), labels)
    training = IndexedSet(images, rows, rows, np.zeros(len(rows), bool), features)
    splits = create_splits({"training": training}, 0.05, None, split_training_set=True)
    used_rows = np.r_[splits.training.rows, splits.validation.rows, splits.calibration.rows]
    return sorted(used_rows), splits.report


@pytest.mark.parametrize("class_count", [1, 2])
def test_find_outliers_flags_cluster_of_similar_outliers(class_count):
    features, clusters = create_clusters(95, 95, 10)
    _, actual = find_outliers(features, clusters % class_count, np.arange(200), strict=True)
    assert actual.tolist() == (clusters == 2).tolist()


def test_find_outliers_counts_duplicates_once():
    features, clusters = create_clusters(100, 1)
    rows = np.r_[np.arange(100), [100] * 40]
    _, actual = find_outliers(features[rows], np.zeros(140, int), rows, strict=True)
    assert actual.tolist() == (clusters[rows] == 1).tolist()


@pytest.mark.parametrize("rare_count", [2, 9, 10])
def test_create_splits_keeps_rare_class(rare_count):
    actual = split_features(*create_clusters(100, 100, rare_count))
    assert actual == (list(range(200 + rare_count)), [])


def test_create_splits_removes_and_reports_outliers():
    features, clusters = create_clusters(95, 95, 10)
    actual, report = split_features(features, clusters % 2)
    assert actual == list(range(190))
    assert "Left out 10 of 200" in report[0] and "up to 10.0% false alarms" in report[-1]
    assert sorted(report[1:-1]) == [f"  row {row}" for row in range(190, 200)]


def test_create_splits_keeps_outliers_above_maximum_fraction():
    features, clusters = create_clusters(182, 9, 9)
    actual, [line] = split_features(features, 0 * clusters)
    assert actual == list(range(200)) and "too many" in line


def test_find_label_errors_suggests_class_for_duplicated_error():
    features, clusters = create_clusters(30, 30, 1)
    rows = np.r_[np.arange(61), [0] * 10]
    labels = np.where(rows == 0, 1, clusters[rows])
    _, predictions, actual = find_label_errors(features[rows], labels, rows)
    assert actual.tolist() == (rows == 0).tolist()
    assert predictions.tolist() == clusters[rows].tolist()


def test_format_class_false_alarms_counts_lowest_scores():
    labels = np.repeat([1, 0], [4, 35])
    actual = format_class_false_alarms(np.arange(39.0), labels, ["a", "b", "c"], 0.05)[1:]
    expected = ["  a  0 of 35 (0% to 10%)", "  b  2 of 4 (7% to 93%)", "  c  no calibration images"]
    assert actual == expected


def test_create_splits_keeps_single_outlier():
    features, clusters = create_clusters(100, 1)
    assert split_features(features, 0 * clusters) == (list(range(101)), [])
