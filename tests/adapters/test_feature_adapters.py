"""Custom functions and estimators on stored features."""

import numpy as np
import pytest
import torch
from feature_sets import compute_scores, create_feature_sets

from openood_replicas import Detector, UserError


class NearestClassMean:
    def fit(self, features, labels):
        self.means = np.stack([features[labels == label].mean(0) for label in np.unique(labels)])

    def score_samples(self, features):
        return -np.linalg.norm(features[:, None] - self.means, axis=2).min(1)


class OptionalTargets(NearestClassMean):
    def fit(self, features, targets=None):
        super().fit(features, np.zeros(len(features)) if targets is None else targets)


class OptionalY(OptionalTargets):
    def fit(self, X, Y=None):  # noqa: N803 (scikit-learn's names)
        super().fit(X, Y)


class ZeroingEstimator:
    def fit(self, features, labels):
        features[:], labels[:] = 0, 0

    def score_samples(self, features):
        features[:] = 0
        return features[:, 0]


class ZeroingDetector(Detector):
    def partial_fit(self, outputs, labels):
        outputs.features.zero_()
        labels.zero_()

    def score(self, outputs):
        return outputs.features.zero_()[:, 0]


def clear_features(features):
    return features.zero_()[:, 0]


@pytest.mark.parametrize("estimator", [OptionalTargets, OptionalY])
def test_optional_label_parameter_receives_labels(estimator):
    sets = create_feature_sets("features", "logits", "labels")
    expected = compute_scores(sets, NearestClassMean)
    np.testing.assert_array_equal(compute_scores(sets, estimator), expected)


@pytest.mark.parametrize("method", [clear_features, ZeroingEstimator, ZeroingDetector])
def test_in_place_change_does_not_reach_other_methods(method):
    sets = create_feature_sets("features", "logits", "labels")
    expected = compute_scores(sets, "mds")
    np.testing.assert_array_equal(compute_scores(sets, [method, "mds"]), expected)


def test_batch_dependent_score_is_rejected():
    def compute_centered_energy(logits):
        return logits.logsumexp(1) - logits.logsumexp(1).mean()

    with pytest.raises(UserError, match="depends on the other images in its batch"):
        compute_scores(create_feature_sets("logits"), compute_centered_energy)


def test_random_score_is_reproducible():
    def draw_score(logits):
        return torch.rand(len(logits))

    first, second = (compute_scores(create_feature_sets("logits"), draw_score) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert len(np.unique(first)) == len(first)
