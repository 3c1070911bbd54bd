"""The held-out ID images that scale and calibrate a detector, and the accuracy on them."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..data.class_order import is_at_chance
from ..data.duplicates import (
    compute_fingerprints,
    get_infrequent_hashes,
    group_duplicates,
    select_distinct_rows,
)
from ..data.images import ImageSet
from ..data.preprocessing import ResizeCrop
from ..data.splits import Grouping, draw_splits
from ..errors import UserError
from .calibration import get_minimum_calibration_count
from .outliers import MIN_IMAGE_COUNT, find_outliers

log = logging.getLogger(__name__)
_VALIDATION_FRACTION, _MIN_VALIDATION_COUNT, _MAX_VALIDATION_COUNT = 0.1, 10, 500
_CALIBRATION_FRACTION, _MAX_CALIBRATION_FRACTION, _MAX_CALIBRATION_COUNT = 0.25, 0.4, 1000
_MIN_TRAINING_COUNT = 10
_MAX_LISTED_CLASSES, _MAX_LISTED_OUTLIERS = 20, 10
_MIN_OUTLIER_FRACTION, _MAX_OUTLIER_FRACTION = 0.01, 0.08


@dataclass(frozen=True)
class IndexedSet:
    """Images with the pixel hash and the duplicate group of each."""

    images: ImageSet
    hashes: np.ndarray
    duplicate_groups: np.ndarray
    is_frequent: np.ndarray  # see `get_infrequent_hashes`
    features: Tensor | None = None

    def select_rows(self, rows: np.ndarray) -> IndexedSet:
        """Return the subset at `rows`, which are indices or a mask."""
        return IndexedSet(
            self.images.select_rows(rows),
            self.hashes[rows],
            self.duplicate_groups[rows],
            self.is_frequent[rows],
            None if self.features is None else self.features[rows],
        )

    def drop_leaked_rows(self, is_leaked: np.ndarray, name: str) -> IndexedSet:
        """Return the set, called `name` in messages, without the rows where `is_leaked`."""
        if is_leaked.all():
            raise UserError(
                f"All {len(is_leaked)} {name} images are duplicates of images that fit the "
                "detector. Expected held-out images."
            )
        if is_leaked.any():
            log.warning(
                f"Leaving out {is_leaked.sum()} {name} images that are duplicates of images that "
                f"fit the detector, such as {self.images.get_image_name(int(is_leaked.argmax()))}."
            )
        return self.select_rows(~is_leaked)

    def select_distinct_images(self) -> ImageSet:
        """Return one image of each duplicate group, since conformal ranks assume independence."""
        rows = select_distinct_rows(self.duplicate_groups)
        if len(rows) < len(self.images):
            log.warning(
                f"The {len(self.images)} calibration images are copies of {len(rows)} distinct "
                "images. One copy of each calibrates."
            )
        return self.images.select_rows(rows)


def index_sets(
    sets: Mapping[str, ImageSet],
    resize_crop: ResizeCrop,
    extract_features: Callable[[ImageSet], Tensor] | None = None,
    worker_count: int | None = None,
) -> dict[str, IndexedSet]:
    """Group the duplicates within and between `sets`. Near duplicates need `extract_features`."""
    fingerprints = [
        compute_fingerprints(images, resize_crop, worker_count) for images in sets.values()
    ]
    hashes = np.concatenate([set_hashes for set_hashes, _ in fingerprints])
    thumbnails = torch.cat([set_thumbnails for _, set_thumbnails in fingerprints])
    features = None
    if extract_features:
        features = torch.cat([extract_features(images) for images in sets.values()])
    groups = group_duplicates(hashes, thumbnails, features)
    is_frequent = ~np.isin(hashes, get_infrequent_hashes(hashes))
    indexed_sets, start = {}, 0
    for name, images in sets.items():
        rows = slice(start, start + len(images))
        indexed_sets[name] = IndexedSet(
            images,
            hashes[rows],
            groups[rows],
            is_frequent[rows],
            None if features is None else features[rows],
        )
        start = rows.stop
    return indexed_sets


def check_groups_disjoint(sets: Mapping[str, ImageSet], grouping: Grouping) -> None:
    """Raise if a group has images in two of `sets`."""
    set_names: dict[str, str] = {}
    for name, images in sets.items():
        for group in dict.fromkeys(grouping(images)):
            if set_names.setdefault(group, name) != name:
                raise UserError(
                    f"The group '{group}' has both {set_names[group]} and {name} images. "
                    "Move them into one set."
                )


@dataclass(frozen=True)
class Splits:
    """Sets that share no duplicates. `seen_hashes` are the pixel hashes of the first two."""

    training: ImageSet | None
    validation: ImageSet | None
    calibration: ImageSet
    seen_hashes: np.ndarray
    report: Sequence[str] = ()  # lines about the outliers that are in no set


def create_splits(
    sets: Mapping[str, IndexedSet], rate: float, grouping: Grouping | None, split_training_set: bool
) -> Splits:
    """Draw the missing ones of the sets "training", "validation" and "calibration".

    With `split_training_set` they come from the training set. Otherwise a missing calibration set
    is half of the validation set.
    """
    training, validation, calibration = map(sets.get, ("training", "validation", "calibration"))
    report: list[str] = []
    if training:
        training, report = _remove_outliers(
            training, rate if split_training_set and not calibration else None
        )
    if training and split_training_set:
        training, validation, drawn_set = _split_training_set(
            training, None if calibration else rate, grouping
        )
        calibration = calibration or drawn_set
    if training and validation:
        is_leaked = np.isin(validation.duplicate_groups, training.duplicate_groups)
        validation = validation.drop_leaked_rows(is_leaked, "validation")
    if not calibration:
        assert validation
        validation, calibration = _split_validation_set(validation, grouping)

    seen_hashes, is_leaked = np.empty(0, np.int64), np.zeros(len(calibration.images), bool)
    for seen_set in filter(None, [training, validation]):
        seen_hashes = np.union1d(seen_hashes, seen_set.hashes[~seen_set.is_frequent])
        is_leaked |= np.isin(calibration.duplicate_groups, seen_set.duplicate_groups)
    if "calibration" in sets and (copy_count := np.isin(calibration.hashes, seen_hashes).sum()):
        raise UserError(
            f"{copy_count} calibration images are also in the training or validation set. "
            "--calibration expects held-out images."
        )
    return Splits(
        training.images if training else None,
        validation.images if validation else None,
        calibration.drop_leaked_rows(is_leaked, "calibration").select_distinct_images(),
        seen_hashes,
        report,
    )


def _remove_outliers(training: IndexedSet, rate: float | None) -> tuple[IndexedSet, list[str]]:
    """Return `training` without its outliers, and lines that list them.

    `rate` is given if the calibration set is drawn from the result. Removing a fraction f of valid
    images then raises the false-alarm rate by up to f, which is why the search is strict.
    """
    images, groups = training.images, training.duplicate_groups
    if training.features is None or len(np.unique(groups)) < MIN_IMAGE_COUNT:
        return training, []
    scores, is_outlier = find_outliers(training.features, images.labels, groups, strict=True)
    is_outlier &= ~training.is_frequent  # A blank tile recurs in new data.
    # So few barely move the threshold, and keeping them keeps the guarantee exact.
    if (count := int(is_outlier.sum())) < max(2, _MIN_OUTLIER_FRACTION * len(images)):
        return training, []
    description = f"{count} of {len(images)} training images"
    if (fraction := count / len(images)) > _MAX_OUTLIER_FRACTION:
        return training, [
            f"{description} are far from the others. That is too many to leave out as outliers, "
            "so they count as known. Check them with `audit`."
        ]
    rows = np.flatnonzero(is_outlier)[np.argsort(-scores[is_outlier])]
    lines = [f"Left out {description} as outliers. `audit` lists all, with pictures."]
    lines += [f"  {images.get_image_name(row)}" for row in rows[:_MAX_LISTED_OUTLIERS]]
    if rate:
        lines.append(
            f"If they are valid, expect up to {rate + fraction:.1%} false alarms. To include such "
            "images, give them a class of their own, or set the threshold with --calibration."
        )
    return training.select_rows(~is_outlier), lines


def _split_validation_set(
    validation: IndexedSet, grouping: Grouping | None
) -> tuple[IndexedSet, IndexedSet]:
    """Return one half to tune on and one half to calibrate on."""
    groups = grouping(validation.images) if grouping else validation.duplicate_groups
    [mask] = draw_splits(np.zeros(len(groups), np.int64), [len(groups) / 2], groups)
    if not mask.any():
        raise UserError(
            f"The {len(groups)} validation images are in {len(set(groups))} groups, and cannot be "
            "halved. Add images of other groups, or give --calibration."
        )
    return validation.select_rows(~mask), validation.select_rows(mask)


def _split_training_set(
    training: IndexedSet, rate: float | None, grouping: Grouping | None
) -> tuple[IndexedSet, IndexedSet, IndexedSet]:
    """Return the training, validation and calibration sets. Without `rate`, the last is empty."""
    distinct_set = training.select_rows(select_distinct_rows(training.duplicate_groups))
    image_count, distinct_count = len(training.images), len(distinct_set.images)
    _check_image_count(np.bincount(distinct_set.images.labels), rate)
    # Merging the user's groups through duplicates would let one false match join two patients.
    # Their groups are split as they are, and the caller drops the duplicates between the splits.
    groups = grouping(training.images) if grouping else None
    labels = training.images.labels if groups else distinct_set.images.labels

    min_calibration_count = get_minimum_calibration_count(rate) if rate else 0
    calibration_count = _CALIBRATION_FRACTION * len(labels) if rate else 0
    if not groups:  # The limit saves time. With groups, it would leave too few of them.
        limit = max(_MAX_CALIBRATION_COUNT, 10 * min_calibration_count)
        calibration_count = min(calibration_count, limit)
    validation_count = min(_VALIDATION_FRACTION * len(labels), _MAX_VALIDATION_COUNT)
    minimums = np.array([min_calibration_count, _MIN_VALIDATION_COUNT])
    masks = draw_splits(labels, list(minimums.clip([calibration_count, validation_count])), groups)
    if (np.sum(masks, 1) < minimums).any():
        raise UserError(
            f"The {len(set(groups or ()))} groups of --group cannot be split: each class needs "
            "images of at least three groups.\nIf the subdirectories are groups and not classes, "
            "add --no-classes."
        )
    if not groups:
        distinct_groups = distinct_set.duplicate_groups
        masks = [np.isin(training.duplicate_groups, distinct_groups[mask]) for mask in masks]
    is_calibration, is_validation = masks
    is_training = ~(is_calibration | is_validation)

    description = f"{image_count} images"
    if distinct_count < image_count:
        description += f" ({distinct_count} without duplicates)"
    if groups:
        description += f" in {len(set(groups))} groups, such as '{groups[0]}'"
    split_counts = f" and {is_validation.sum()} scale it"
    if rate:
        split_counts = f", {is_validation.sum()} scale it and {is_calibration.sum()} calibrate it"
    log.warning(f"Of {description}, {is_training.sum()} fit the detector{split_counts}.")
    return (
        training.select_rows(is_training),
        training.select_rows(is_validation),
        training.select_rows(is_calibration),
    )


def _check_image_count(class_counts: np.ndarray, rate: float | None) -> None:
    calibration_count = get_minimum_calibration_count(rate) if rate else 0
    reserved_count = int(np.maximum(np.minimum(2, class_counts), class_counts // 5).sum())
    required_count = max(
        math.ceil(calibration_count / _MAX_CALIBRATION_FRACTION),
        calibration_count + _MIN_VALIDATION_COUNT + max(_MIN_TRAINING_COUNT, reserved_count),
    )
    if class_counts.sum() < required_count:
        hint = f", or raise --false-alarm-rate from {rate:g}" if rate else ""
        raise UserError(
            f"At least {required_count} known images are needed, and there are "
            f"{class_counts.sum()} without duplicates. Add images{hint}."
        )


def check_accuracy(predictions: np.ndarray, labels: np.ndarray, is_probe: bool) -> None:
    """Raise if the accuracy of `predictions` is at chance."""
    if is_at_chance(predictions, labels):
        accuracy = np.mean(predictions == labels)
        hint = "Check the checkpoint, --size, --mean and --std."
        if is_probe:
            hint = "If the subdirectories are not classes, add --no-classes."
        raise UserError(
            f"Accuracy on {len(labels)} held-out images: {accuracy:.1%}, which is no better than "
            f"chance.\n{hint} To continue regardless, add --allow-chance."
        )


def format_accuracy(
    predictions: np.ndarray, labels: np.ndarray, classes: Sequence[int | str]
) -> list[str]:
    """Return a line for the overall accuracy, and one for each of the 20 least accurate classes."""
    counts = np.bincount(labels, minlength=len(classes))
    accuracies = np.bincount(labels[predictions == labels], minlength=len(classes)) / counts.clip(1)
    indices = sorted(accuracies.argsort(kind="stable")[:_MAX_LISTED_CLASSES].tolist())
    width = max(len(str(classes[index])) for index in indices)
    lines = [f"Accuracy on {len(labels)} held-out images: {np.mean(predictions == labels):.1%}"]
    if len(indices) < len(classes):
        lines[0] += f". The {len(indices)} least accurate classes:"
    for index in indices:
        text = f"{accuracies[index]:6.1%} of {counts[index]}"
        lines.append(
            f"  {classes[index]!s:{width}}  {text if counts[index] else 'no held-out images'}"
        )
    return lines


def format_class_false_alarms(
    scores: np.ndarray, labels: np.ndarray, classes: Sequence[int | str], rate: float
) -> list[str]:
    """Return the flagged fraction of the calibration `scores` for the 20 most flagged classes."""
    from scipy.stats import binomtest, rankdata  # slow to import

    is_flagged = rankdata(scores, "max") <= rate * (len(scores) + 1) + 1e-9
    counts = np.bincount(labels, minlength=len(classes))
    flagged_counts = np.bincount(labels[is_flagged], minlength=len(classes))
    rates = flagged_counts / counts.clip(1)
    indices = sorted((-rates).argsort(kind="stable")[:_MAX_LISTED_CLASSES].tolist())
    width = max(len(str(classes[index])) for index in indices)
    lines = ["False alarms by class on the calibration images, with 95% intervals:"]
    if len(indices) < len(classes):
        lines[0] += f" the {len(indices)} highest"
    for index in indices:
        text = "no calibration images"
        if count := int(counts[index]):
            low, high = binomtest(int(flagged_counts[index]), count).proportion_ci()
            text = f"{flagged_counts[index]} of {count} ({low:.0%} to {high:.0%})"
        lines.append(f"  {classes[index]!s:{width}}  {text}")
    return lines
