"""The text and the CSV of `suite`."""

import csv

import pytest

from openood_replicas.reporting.suite import (
    compute_margin_rows,
    format_suite_csv,
    format_suite_text,
)


@pytest.fixture
def compute_case(create_result):
    return lambda *methods: list(compute_margin_rows("toy", [create_result(*m) for m in methods]))


def test_suite_gain_is_over_matched_baseline(compute_case):
    rows = compute_case(("mds", 0, 0.5), ("mds", 8, 1, 1.5))
    plain, replica, matched = list(csv.DictReader(format_suite_csv(rows).splitlines()))[:3]
    assert (matched["postprocessor"], replica["best_clean"], plain["gain"]) == ("mds*", "mds*", "")
    expected = float(replica["AUROC"]) - float(matched["AUROC"])
    assert float(replica["gain"]) == float(replica["margin"]) == pytest.approx(expected, abs=0.02)
    text = format_suite_text(rows)
    assert "replica_mds loses" in text and "in more than replicas: replica_mds." in text


@pytest.mark.parametrize("shift", [0, 0.48], ids=["large", "small"])
def test_suite_text_reports_loss_of_weak_detector(compute_case, shift):
    text = format_suite_text(compute_case(("msp", 0, 0.5), ("msp", 8, shift)))
    assert "replica_msp loses AUROC on toy's" in text and "lower no" not in text


def test_suite_text_reports_absence_of_losses(compute_case):
    assert format_suite_text(compute_case(("msp", 0, 1), ("msp", 8, 1))).endswith("no AUROC.")
    assert "replicas" not in format_suite_text(compute_case(("msp", 0, 1)))
