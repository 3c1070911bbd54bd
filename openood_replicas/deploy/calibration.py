"""Split-conformal p-values, the error rates that they guarantee, and early stopping."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError, validate_range

_MARGIN_DEVIATIONS = 3
_RELATIVE_TOLERANCE = 2e-5  # well above the rounding error of an fp32 network
_MIN_BATCH_SIZE = 10  # for statements about a batch's flagged fraction
_SHIFT_CONFIDENCE = 0.99


def get_minimum_calibration_count(rate: float) -> int:
    """Return the smallest image count n whose smallest p-value, 1 / (n + 1), is at most `rate`."""
    validate_range("--false-alarm-rate", rate, 1e-9, 0.5)
    return math.ceil(1 / rate - 1 - 1e-9)


def check_calibration_count(image_count: int, rate: float) -> None:
    """Raise if `image_count` calibration images are too few to flag any image at `rate`."""
    if image_count < (required_count := get_minimum_calibration_count(rate)):
        raise UserError(
            f"--false-alarm-rate {rate:g} needs at least {required_count} calibration images, and "
            f"there are {image_count}. Add distinct held-out images, or raise the rate."
        )


def compute_scales(scores: Tensor, sorted_calibration: Tensor) -> Tensor:
    """Return the unit of each score's tolerance: its magnitude plus the interdecile range."""
    decile_index = len(sorted_calibration) // 10
    return scores.abs() + (sorted_calibration[-1 - decile_index] - sorted_calibration[decile_index])


def compute_p_values(scores: Tensor, sorted_calibration: Tensor, slack: float = 1) -> Tensor:
    """Return p-values with P(p <= rate) <= rate for images exchangeable with the calibration set.

    Rounding varies with the batch and the machine, so scores within `slack` tolerances are tied.
    """
    upper_bounds = scores + slack * _RELATIVE_TOLERANCE * compute_scales(scores, sorted_calibration)
    if torch.compiler.is_exporting():  # ONNX has no binary search
        ranks = (sorted_calibration <= upper_bounds[:, None]).sum(1)
    else:
        ranks = torch.searchsorted(sorted_calibration, upper_bounds, right=True)
    return (1 + ranks).double() / (1 + len(sorted_calibration))


def is_near_threshold(scores: Tensor, sorted_calibration: Tensor, rate: float) -> Tensor:
    """Return whether rounding could change the verdict at `rate` for each of `scores`."""
    may_be_flagged = compute_p_values(scores, sorted_calibration, slack=0.5) <= rate
    return may_be_flagged & (compute_p_values(scores, sorted_calibration, slack=1.5) > rate)


def compute_effective_group_count(groups: Sequence[str]) -> float:
    """Return Kish's effective count: how many equal groups give a mean of the same variance."""
    return len(groups) ** 2 / sum(size**2 for size in Counter(groups).values())


@dataclass(frozen=True)
class Guarantee:
    """The statements that hold for `image_count` calibration images at the false-alarm `rate`.

    `group_count` is the effective count of their groups, or None for independent images. The
    correlation within a group is unknown, so each statement covers the worst case, in which the
    images of a group have the same score.
    """

    image_count: int
    rate: float
    group_count: float | None = None

    def compute_range(
        self,
        batch_size: int | None = None,
        batch_group_count: float | None = None,
        level: float | None = None,
        confidence: float = 0.95,
    ) -> tuple[float, float]:
        """Return the range of the fraction of ID p-values at or below `level` (default `rate`).

        The batch has `batch_size` images, or infinitely many, in `batch_group_count` groups.
        """
        from scipy.stats import beta, betabinom  # slow to import

        rank = self._count_ranks(level or self.rate)
        cases = [(rank, self.image_count, batch_size)]
        if self.group_count or batch_group_count:
            group_count = round(self.group_count or self.image_count)
            group_rank = math.ceil(rank * group_count / self.image_count)
            sample_size = round(batch_group_count) if batch_group_count else batch_size
            cases.append((group_rank, group_count, sample_size))
        limits = []
        for rank, calibration_size, sample_size in cases:
            shape = rank, calibration_size + 1 - rank
            distribution = betabinom(sample_size, *shape) if sample_size else beta(*shape)
            limits += [limit / (sample_size or 1) for limit in distribution.interval(confidence)]
        return float(min(limits)), float(max(limits))

    def _count_ranks(self, level: float) -> int:
        """Return how many of the possible p-values are at most `level`."""
        return int(level * (self.image_count + 1) + 1e-9)

    def flag_by_fdr(self, p_values: Sequence[float], fdr: float) -> list[bool]:
        """Apply Benjamini-Hochberg, which is valid for conformal p-values (Bates et al., 2023).

        With groups, a new image is exchangeable only with whole calibration groups, so its p-value
        becomes (1 + G * rank / n) / (G + 1) for G groups (Lee, Barber and Willett, 2023).
        """
        from scipy.stats import false_discovery_control  # slow to import

        if not len(p_values):
            return []
        values = np.array(p_values)
        if self.group_count:
            quantiles = (values * (self.image_count + 1) - 1) / self.image_count
            values = ((1 + self.group_count * quantiles) / (self.group_count + 1)).clip(max=1)
        return (false_discovery_control(values) <= fdr * (1 + 1e-12)).tolist()

    def is_shifted(self, p_values: Sequence[float], batch_group_count: float | None = None) -> bool:
        """Return whether `p_values` are too small for a batch of which at least half is ID.

        Outliers in up to half of the batch do not count as a shift, however extreme they are.
        """
        if len(p_values) < _MIN_BATCH_SIZE:
            return False
        id_count = len(p_values) // 2
        id_group_count = batch_group_count and max(1, batch_group_count / 2)
        for level in (self.rate, 0.5):
            _, limit = self.compute_range(id_count, id_group_count, level, _SHIFT_CONFIDENCE)
            if (np.array(p_values) > level).sum() < id_count * (1 - limit) - 1e-9:
                return True
        return False

    def format_false_alarm_rate(self) -> str:
        """Return the sentence that states the false-alarm rate."""
        if self.group_count:
            # A new group scores below all G calibration groups with probability 1 / (G + 1).
            worst_rate = (self.rate * self.group_count + 1) / (self.group_count + 1)
            return (
                f"False alarms: {100 * self.rate:g}% of the images of new groups if groups are "
                f"alike, and up to about {worst_rate:.0%} on average if they differ widely, since "
                f"the calibration images amount to {_format_group_count(self.group_count)}."
            )
        low, high = self.compute_range()
        return (
            f"False alarms: at most {100 * self.rate:g}% of new images like these, on average. "
            f"This detector's own rate is likely from {low:.1%} to {high:.1%}."
        )

    def compute_expected_range(
        self, batch_size: int, batch_group_count: float | None
    ) -> tuple[float, float] | None:
        """Return `compute_range`, or None if the batch is small or its groups are unknown."""
        if batch_size < _MIN_BATCH_SIZE or (self.group_count and not batch_group_count):
            return None
        return self.compute_range(batch_size, batch_group_count)

    def format_expected_fraction(self, batch_size: int, batch_group_count: float | None) -> str:
        """Return the flagged fraction that is expected of an ID batch, or "" for a small one."""
        if batch_size < _MIN_BATCH_SIZE:
            return ""
        if (expected_range := self.compute_expected_range(batch_size, batch_group_count)) is None:
            return "The detector was calibrated on groups. Add --group for the expected range."
        low, high = expected_range
        if batch_group_count:
            return (
                f"If all were known, {low:.1%} to {high:.1%} would be expected, since they amount "
                f"to {_format_group_count(batch_group_count)}."
            )
        mean = self._count_ranks(self.rate) / (self.image_count + 1)
        return f"If all were known, {mean:.1%} would be expected ({low:.1%} to {high:.1%})."

    def format_fdr(self, flagged_count: int, batch_size: int, fdr: float) -> str:
        """Return what `fdr` guarantees, or how many outliers it takes to flag any."""
        if flagged_count:
            return f"On average, at most {100 * fdr:g}% of those are false alarms."
        sample_size = self.group_count or self.image_count
        unit = "groups" if self.group_count else "images"
        required_count = math.ceil(batch_size / fdr / (sample_size + 1) - 1e-9)
        if required_count <= 1:
            return ""
        consequence = "can flag nothing"
        if required_count <= batch_size:
            consequence = f"flags nothing unless at least {required_count:,} images stand out"
        return (
            f"With {sample_size:,.0f} calibration {unit}, --fdr {fdr:g} {consequence}. "
            f"Run `calibrate` on more {unit} to detect fewer outliers."
        )


def _format_group_count(group_count: float) -> str:
    return "1 group" if round(group_count) == 1 else f"{group_count:,.0f} equal groups"


@dataclass(frozen=True)
class StoppingRule:
    """Stop after n replicas if the running score is over `margins[n - 1]` from `threshold`."""

    threshold: float
    margins: list[float]

    @classmethod
    def fit(cls, running_scores: Tensor, rate: float) -> StoppingRule:
        """Fit the rule to `running_scores` (replicas, images), the scores after each replica.

        A margin is three times the RMS difference from the final score, over the fifth of the
        images whose final scores are nearest the threshold.
        """
        final_scores = running_scores[-1]
        quantiles = final_scores.argsort().argsort() / len(final_scores)
        nearest_indices = (quantiles - rate).abs().argsort()[: max(10, len(quantiles) // 5)]
        differences = (running_scores - final_scores)[:, nearest_indices]
        margins = _MARGIN_DEVIATIONS * differences.square().mean(1).sqrt()
        return cls(float(final_scores.quantile(rate)), margins.tolist())

    def is_undecided(self, scores: Tensor, replica_count: int) -> Tensor:
        """Return whether each of `scores` needs more than `replica_count` replicas."""
        return (scores - self.threshold).abs() <= self.margins[replica_count - 1]
