"""Metric rows and gains."""

import numpy as np
import pytest

from openood_replicas.reporting.rows import compute_rows


def test_gain_interval_is_paired(create_result):
    rows = compute_rows([[create_result("knn", 0, 1), create_result("knn", 8, 1.05)]])
    assert [row["dataset"] for row in rows] == ["tin", "nearood", "svhn", "a_&%$", "farood"] * 2
    actual = rows[-1]
    assert actual["AUROC"] == pytest.approx((rows[-3]["AUROC"] + rows[-2]["AUROC"]) / 2)
    assert actual["AUROC_gain"] == pytest.approx(actual["AUROC"] - rows[4]["AUROC"])
    low, high = actual["AUROC_gain_interval"]
    assert 0 < low < actual["AUROC_gain"] < high
    assert high - low < np.diff(actual["AUROC_interval"]) / 5
    assert not actual.keys() & {"AUROC_gain_matched", "AUROC_over_plain"}


def test_gain_is_over_matched_baseline(create_result):
    plain, baseline = create_result("mds", 0, 0.5), create_result("mds", 0, 1)
    unmatched, matched = create_result("mds", 8, 1.05), create_result("mds", 8, 1.05, 1)
    expected = compute_rows([[baseline, unmatched]])[-1]
    over_plain = compute_rows([[plain, unmatched]])
    rows = compute_rows([[create_result("msp", 0, 0), plain, matched]])
    assert rows[5:10] == over_plain[:5] and len(rows) == 15
    for suffix in ("", "_interval"):
        assert rows[-1][f"AUROC_gain{suffix}"] == expected[f"AUROC_gain{suffix}"]
        assert rows[-1][f"AUROC_gain_matched{suffix}"] == expected[f"AUROC_gain{suffix}"]
        assert rows[-1][f"AUROC_over_plain{suffix}"] == over_plain[-1][f"AUROC_gain{suffix}"]
    # A checkpoint without a matched baseline contributes its gain over the plain row.
    actual = compute_rows([[plain, unmatched], [plain, matched]])[-1]["AUROC_gain"]
    assert actual == pytest.approx((over_plain[-1]["AUROC_gain"] + expected["AUROC_gain"]) / 2)


def test_gain_is_zero_for_scores_equal_to_matched_baseline(create_result):
    rows = compute_rows([[create_result("mds", 0, 0.5), create_result("mds", 1, 1, 1)]])[5:]
    assert [(row["AUROC_gain"], row["AUROC_gain_interval"]) for row in rows] == [(0, [0, 0])] * 5


def test_rows_have_mean_and_population_std_over_checkpoints(create_result):
    runs = [[create_result("knn", 0, 1, seed=seed)] for seed in range(3)]
    aurocs = [compute_rows([run])[0]["AUROC"] for run in runs]
    actual = compute_rows(runs)[0]
    expected = np.mean(aurocs), np.std(aurocs)
    assert (actual["AUROC"], actual["AUROC_std"]) == pytest.approx(expected)
    assert actual["AUROC_per_checkpoint"] == aurocs
