"""A fitted and calibrated detector, which gives a verdict for each image."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.bit_depth import as_pixel_range
from ..data.duplicates import hash_pixels
from ..data.images import ImageSet
from ..data.splits import GroupRule, get_group_pattern, read_grouping
from ..errors import UserError, validate_choices, validate_range
from ..files import write_output
from ..names import get_file_stem
from .batch import ScoredBatch, Verdict, check_pixel_range, is_one_image, open_batch
from .calibration import (
    Guarantee,
    check_calibration_count,
    compute_effective_group_count,
    compute_p_values,
    is_near_threshold,
)
from .held_out import index_sets
from .storage import DetectorState, encode_detector, read_detector

__all__ = ["CalibratedDetector", "Verdict", "load_detector"]
log = logging.getLogger(__name__)
_MAX_FLAGGED_CALIBRATION_FRACTION = 0.5


@dataclass(repr=False)
class CalibratedDetector(DetectorState):
    """Call it on a path, bytes, a PIL image or an array for a `Verdict`, or on many for a list."""

    # The scores of the images of the last `set_threshold`, in their order; not saved.
    unsorted_scores: np.ndarray = field(default_factory=lambda: np.empty(0))
    report: list[str] = field(default_factory=list)  # what `fit` or `calibrate` prints; not saved

    @property
    def calibration(self) -> Tensor:
        """The sorted scores of the calibration images, in the scorer's precision."""
        return self.calibration_scores[self.scorer.precision]

    @property
    def guarantee(self) -> Guarantee:
        """The statements about error rates that hold for this calibration."""
        return Guarantee(len(self.calibration), self.false_alarm_rate, self.group_count)

    def __repr__(self) -> str:
        name = get_file_stem(self.scorer.candidate.detector.name, self.scorer.candidate.spec.count)
        return (
            f"{name} on {self.scorer.model.arch}, calibrated on {len(self.calibration)} images "
            f"for a false-alarm rate of {self.false_alarm_rate:g}"
        )

    def __call__(
        self, images: Any, fdr: float | None = None, group: GroupRule | None = None
    ) -> Any:
        """Return a `Verdict` for one image, or a list of them for a set.

        Args:
            images: A path, encoded bytes, a PIL image, an array or a tensor; a list or a batch of
                those; or a directory, a list, CSV or npz file, or an indexable dataset.
            fdr: Flag by Benjamini-Hochberg over these images, at this false discovery rate.
            group: The images' groups, as in `calibrate`. The flagged fraction is then logged with
                its expected range for these groups.
        """
        image_set = open_batch(images)
        if isinstance(images, str | Path) and not is_one_image(images):
            check_pixel_range(image_set, self.scorer.model.resize_crop)
        batch = self.score_batch(image_set, fdr, group)
        if batch.errors:
            raise batch.errors[min(batch.errors)]
        if batch.seen_notice and not is_one_image(images):
            log.warning(batch.seen_notice)
        if group is not None:
            log.warning(f"{batch.summary} {batch.shift_notice}".rstrip())
        return batch.verdicts[0] if is_one_image(images) else list(batch.verdicts.values())

    def score_batch(
        self, images: Any, fdr: float | None = None, group: GroupRule | None = None
    ) -> ScoredBatch:
        """Score as a call does, but return the summary too, and record unreadable images."""
        if fdr is not None:
            validate_range("The false discovery rate", fdr, 1e-9, 0.5)
        images = open_batch(images)
        groups = self._get_groups(images, group)
        batch = ScoredBatch(images, self.guarantee, fdr, groups, self.classes)
        pixel_batches = self.scorer.iter_pixels(images, "scoring", batch.errors)
        results = (
            result
            for pixels in pixel_batches
            for result in zip(self._score_pixels(pixels), self._is_seen(pixels), strict=True)
        )
        for index, ((verdict, neighbors), is_seen) in enumerate(results):
            if index not in batch.errors:
                batch.verdicts[index], batch.neighbors[index] = verdict, neighbors
                batch.seen_count += is_seen
        if fdr is not None:
            p_values = [verdict.p_value for verdict in batch.verdicts.values()]
            flags = self.guarantee.flag_by_fdr(p_values, fdr)
            for index, is_ood in zip(batch.verdicts, flags, strict=True):
                batch.verdicts[index] = replace(batch.verdicts[index], is_ood=is_ood)
        return batch

    def _is_seen(self, pixels: Tensor) -> list[bool]:
        """Return whether the detector was fitted on each image of `pixels`."""
        if self.seen_hashes is None:
            return [False] * len(pixels)
        return np.isin(hash_pixels(pixels), self.seen_hashes.numpy()).tolist()

    def _get_groups(self, images: ImageSet, group: GroupRule | None) -> list[str] | None:
        """Return the groups by `group`, or else by the stored pattern if it fits these paths."""
        if group is not None:
            return read_grouping(group)(images)
        if self.group_pattern:
            with suppress(UserError):
                groups = read_grouping(self.group_pattern)(images)
                if len(set(groups)) < len(groups):  # Otherwise it matched file names.
                    return groups
        return None

    def _score_pixels(self, pixels: Tensor) -> Iterator[tuple[Verdict, list[int]]]:
        """Yield each image's verdict and the indices of its nearest reference images."""
        views = self.scorer.create_views(pixels)
        scores, replica_counts, contributions = self.scorer.score_views(views)
        if len(pixels) > 1:  # Rescoring these alone makes verdicts independent of the batch.
            for row in is_near_threshold(scores, self.calibration, self.false_alarm_rate).nonzero():
                single_view = views.select_rows(row)
                scores[row], replica_counts[row], terms = self.scorer.score_views(single_view)
                for term, values in terms.items():
                    contributions[term][row] = values
        neighbors: list[list[int]] = [[]] * len(pixels)
        names = self.reference_images.names if self.reference_images else []
        if self.reference_images:
            neighbors = self.reference_images.find_neighbors(views.clean.features)
        labels, logits = views.clean.logits.argmax(1).tolist(), views.clean.logits.tolist()
        for index, p_value in enumerate(compute_p_values(scores, self.calibration).tolist()):
            verdict = Verdict(
                label=self.classes[labels[index]],
                score=float(scores[index]),
                p_value=p_value,
                is_ood=p_value <= self.false_alarm_rate,
                replicas=int(replica_counts[index]),
                logits=tuple(logits[index]),
                contributions={term: float(contributions[term][index]) for term in contributions},
                neighbors=tuple(names[neighbor] for neighbor in neighbors[index]),
            )
            yield verdict, neighbors[index]

    def calibrate(
        self,
        images: Any,
        false_alarm_rate: float | None = None,
        group: GroupRule | None = None,
        allow_shift: bool = False,
    ) -> CalibratedDetector:
        """Return a copy whose threshold is set from other images. Nothing is fitted again.

        Args:
            images: Known-good images, as of a new scanner, in any form that a call accepts.
            false_alarm_rate: The fraction of such images to flag. The default is the current one.
            group: A regular expression that matches each path's slide or patient, a CSV file of
                images and groups, or a group for each image. The default is the stored expression.
            allow_shift: Accept `images` even if the current threshold flags most of them.
        """
        rate = self.false_alarm_rate if false_alarm_rate is None else false_alarm_rate
        images, scorer = open_batch(images), self.scorer
        check_calibration_count(len(images), rate)
        check_pixel_range(images, scorer.model.resize_crop)
        if self._get_groups(images, group) is None and self.group_count:
            raise UserError(
                "The detector was calibrated on groups, and the groups of these images are "
                "unknown.\nAdd --group, or --group '.+' if each image is independent of the others."
            )
        [indexed_set] = index_sets({"calibration": images}, scorer.model.resize_crop).values()
        if self.seen_hashes is not None:
            is_leaked = np.isin(indexed_set.hashes, self.seen_hashes.numpy())
            indexed_set = indexed_set.drop_leaked_rows(is_leaked, "calibration")
        images = indexed_set.select_distinct_images()
        check_calibration_count(len(images), rate)

        detector = replace(
            self, scorer=replace(scorer, stopping_rule=None), false_alarm_rate=rate, report=[]
        )
        detector.set_threshold(images, self.group_pattern if group is None else group)
        p_values = compute_p_values(detector.calibration, self.calibration)
        flagged_fraction = float((p_values <= self.false_alarm_rate).double().mean())
        is_shifted = self.guarantee.is_shifted(p_values.tolist(), detector.group_count)
        message = f"The old threshold flags {flagged_fraction:.1%} of these images"
        if not allow_shift and (is_shifted or flagged_fraction > _MAX_FLAGGED_CALIBRATION_FRACTION):
            raise UserError(
                f"{message}. If they are outliers, calibrating on them makes the detector accept "
                "outliers.\nIf they are good images of a new source, add --allow-shift."
            )
        if scorer.stopping_rule:
            log.warning("Early stopping was fitted for the old threshold, so it is now off.")
        detector.report += [f"{message}.", detector.guarantee.format_false_alarm_rate()]
        return detector

    def set_threshold(self, images: ImageSet, group: GroupRule | None = None) -> np.ndarray:
        """Calibrate on `images` in the scorer's precision, and in fp32 for other machines.

        Returns:
            The predicted class of each image, or an empty array if they are unlabeled.
        """
        groups = [] if group is None else read_grouping(group)(images)
        self.group_count = self.group_pattern = None
        if len(set(groups)) < len(groups):
            self.group_count = compute_effective_group_count(groups)
            self.group_pattern = get_group_pattern(group)

        scorers, predictions = [self.scorer], []
        self.calibration_scores, self.reference_features = {}, {}
        if (precision := self.scorer.precision) != "fp32":
            self.reference_features[precision] = self.scorer.compute_reference_features()
            scorers.append(replace(self.scorer, precision="fp32"))
        has_labels = images.labels.min() >= 0 and len(self.classes) > 1
        for scorer in scorers:
            scores = []
            for pixels in scorer.iter_pixels(images, f"calibrating in {scorer.precision}"):
                views = scorer.create_views(pixels)
                scores.append(scorer(views)[0])
                if has_labels and scorer is self.scorer:
                    predictions += views.clean.logits.argmax(1).tolist()
            self.calibration_scores[scorer.precision] = torch.cat(scores).sort().values
            if scorer is self.scorer:
                self.unsorted_scores = torch.cat(scores).cpu().numpy()
        return np.array(predictions, np.int64)

    def save(self, path: str | Path) -> None:
        """Write the detector as one file.

        Args:
            path: The file, usually ending in `.safetensors`.
        """
        write_output(Path(path), encode_detector(self))


def load_detector(
    path: str | Path,
    device: str | None = None,
    arch: str | nn.Module | None = None,
    precision: str = "auto",
    pixel_range: float | tuple[float, float] | None = None,
) -> CalibratedDetector:
    """Load a detector that `fit` saved.

    Args:
        path: The detector's file.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. The default is the fastest one available.
        arch: A custom network, as a module or `module:factory`. The file contains no code.
        precision: `auto` is the low precision that it was calibrated in, if this machine gives the
            same results in it, and otherwise fp32. `fp32` gives the same verdicts on every machine.
        pixel_range: The values of black and white in images of more than 8 bits. The default is
            the range that the detector was fitted with.
    """
    validate_choices("precision of a saved detector", [precision], ["auto", "fp32"])
    detector = CalibratedDetector(**vars(read_detector(Path(path), device, arch)))
    if precision == "auto":
        for low_precision, expected_features in detector.reference_features.items():
            scorer = replace(detector.scorer, precision=low_precision)
            if scorer.supports_precision(low_precision) and torch.equal(
                scorer.compute_reference_features(), expected_features
            ):
                detector.scorer = scorer
    if pixel_range is not None:
        model = detector.scorer.model
        model.resize_crop = replace(model.resize_crop, pixel_range=as_pixel_range(pixel_range))
    return detector
