"""Detection metrics and the bootstrap."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from openood_replicas.reporting import metrics

tied_scores = st.lists(st.integers(0, 9), min_size=1, max_size=40).map(np.array)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(tied_scores, tied_scores)
def test_auroc_counts_tie_as_half(id_scores, ood_scores):
    wins = (id_scores[:, None] > ood_scores) + (id_scores[:, None] == ood_scores) / 2
    actual = metrics.compute_detection_metrics(id_scores, ood_scores)["AUROC"]
    assert actual == pytest.approx(100 * wins.mean())
    [counts] = metrics.draw_counts([len(id_scores), len(ood_scores)], 2)
    weights = np.r_[counts[0][:, 1], counts[1][:, 1]]
    is_id = np.arange(len(weights)) < len(id_scores)
    expected = roc_auc_score(is_id, np.r_[id_scores, ood_scores], sample_weight=weights)
    actual = metrics.bootstrap_aurocs([[id_scores, ood_scores]], 2)[0, 0, 1]
    assert actual == pytest.approx(100 * expected)


def test_bootstrap_is_bounded_in_memory_and_independent_of_block_size(create_result, monkeypatch):
    first_block = next(metrics.draw_counts([1000, 299_000], 1000))
    assert sum(counts.nbytes for counts in first_block) < 5e6
    methods = [[scores.conf for scores in create_result("knn", 0, 1).sets.values()]]
    expected = metrics.bootstrap_aurocs(methods, 20)
    monkeypatch.setattr(metrics, "_BLOCK_SIZE", 1200)
    assert np.array_equal(metrics.bootstrap_aurocs(methods, 20), expected)


def test_detection_metrics_distinguish_positive_classes():
    id_scores = np.arange(900.0)
    ood_scores = np.r_[-np.arange(1.0, 91), np.full(10, 809.5)]  # A tenth of OOD scores like ID.
    actual = metrics.compute_detection_metrics(id_scores, ood_scores)
    assert actual["FPR@95"] == pytest.approx(90)
    assert (actual["FPR@95_ID_positive"], actual["TNR@95"]) == pytest.approx((10, 90))
    # Precision is k / (k + 10) for the last 810 ID images, k / (k + 810) for the last 10 OOD.
    assert (actual["AUPR_IN"], actual["AUPR_OUT"]) == pytest.approx((97.55, 91.05), abs=0.01)
