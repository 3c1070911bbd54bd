import math

import numpy as np
import pytest
import torch

from openood_replicas.deploy.calibration import (
    Guarantee,
    StoppingRule,
    compute_effective_group_count,
    compute_p_values,
    is_near_threshold,
)


def simulate_p_values(calibration_scores, scores):
    sorted_scores = torch.from_numpy(np.sort(calibration_scores))
    return compute_p_values(torch.from_numpy(scores), sorted_scores).numpy()


def simulate_groups(generator, group_count, correlation):
    """Return the scores and the effective count of groups of 5 to 39 images."""
    groups = np.repeat(np.arange(group_count), generator.integers(5, 40, group_count))
    scores = correlation**0.5 * generator.normal(size=group_count)[groups]
    scores += (1 - correlation) ** 0.5 * generator.normal(size=len(groups))
    return scores, compute_effective_group_count(groups.tolist())


def test_p_values_keep_false_alarm_rate():
    draws = torch.randn(4000, 40, generator=torch.Generator().manual_seed(0))
    alarms = [compute_p_values(row[:1], row[1:].sort().values) <= 0.05 for row in draws]
    assert 0.04 <= torch.cat(alarms).double().mean() <= 0.06
    assert compute_p_values(torch.zeros(1), torch.zeros(39)) == 1


def test_p_values_treat_rounding_errors_as_ties():
    calibration = torch.tensor([-3.0] * 5 + [0.5, 1, 2, 3], dtype=torch.float64)
    assert compute_p_values(torch.tensor([-3 - 1e-6, -3.001]), calibration).tolist() == [0.6, 0.1]


def test_is_near_threshold_selects_only_scores_whose_verdict_can_change():
    calibration = torch.linspace(-3, 3, 25_000, dtype=torch.float64)
    scores = torch.linspace(-3, 3, 500_000, dtype=torch.float64)
    is_flagged = compute_p_values(scores - 1e-5, calibration) <= 0.05
    is_changed = is_flagged != (compute_p_values(scores + 1e-5, calibration) <= 0.05)
    actual = is_near_threshold(scores, calibration, 0.05)
    assert is_changed.any() and actual[is_changed].all() and actual.double().mean() < 1e-4


def test_range_covers_independent_batches():
    draws, guarantee = np.random.default_rng(0).normal(size=(300, 299)), Guarantee(99, 0.05)
    fractions = np.array([np.mean(simulate_p_values(row[:99], row[99:]) <= 0.05) for row in draws])
    low, high = guarantee.compute_range(200)
    assert 0.93 <= np.mean((low <= fractions) & (fractions <= high)) <= 0.99
    assert "5.0% would be expected" in guarantee.format_expected_fraction(200, None)


@pytest.mark.parametrize(("correlation", "batch_group_count"), [(0.5, 1), (0.9, 6)])
def test_guarantee_holds_for_grouped_batches(correlation, batch_group_count):
    generator, results = np.random.default_rng(0), []
    for _ in range(50):
        calibration_scores, group_count = simulate_groups(generator, 8, correlation)
        scores, effective_count = simulate_groups(generator, batch_group_count, correlation)
        guarantee = Guarantee(len(calibration_scores), 0.05, group_count)
        p_values = simulate_p_values(calibration_scores, scores)
        low, high = guarantee.compute_range(len(scores), effective_count)
        exceeds_range = not low <= np.mean(p_values <= 0.05) <= high
        is_shifted = guarantee.is_shifted(p_values, effective_count)
        results.append([exceeds_range, is_shifted, any(guarantee.flag_by_fdr(p_values, 0.1))])
    assert (np.mean(results, 0) <= [0.05, 0.02, 0.1]).all()


@pytest.mark.parametrize(
    ("shift", "outlier_count", "expected"),
    [(0, 0, False), (0, 60, False), (0, 100, False), (1.5, 0, True), (6, 0, True)],
)
def test_is_shifted_ignores_outliers_in_half_of_batch(shift, outlier_count, expected):
    generator = np.random.default_rng(0)
    for _ in range(10):
        scores = generator.normal(-shift, size=200)
        scores[:outlier_count] = -10
        p_values = simulate_p_values(generator.normal(size=250), scores)
        assert Guarantee(250, 0.05).is_shifted(p_values) == expected


def test_is_shifted_needs_several_groups():
    guarantee, p_values = Guarantee(200, 0.05, group_count=8), [1 / 201] * 100
    assert guarantee.is_shifted(p_values, 8) and not guarantee.is_shifted(p_values, 1)


def test_flag_by_fdr_applies_benjamini_hochberg():
    p_values = [0.06, 0.9, 0.07, 0.01]
    assert Guarantee(99, 0.05).flag_by_fdr(p_values, 0.1) == [True, False, True, True]
    assert Guarantee(99, 0.05, 49).flag_by_fdr(p_values, 0.1) == [False, False, False, True]


def test_stopping_margin_is_three_standard_deviations():
    generator = torch.Generator().manual_seed(0)
    scores = 5 * torch.randn(5000, generator=generator) + torch.randn(16, 5000, generator=generator)
    actual = StoppingRule.fit(scores.cumsum(0) / torch.arange(1, 17)[:, None], 0.05).margins
    expected = [3 * math.sqrt(1 / count - 1 / 16) for count in range(1, 17)]
    assert actual == pytest.approx(expected, rel=0.1)
