"""Opening a batch of images to score, and the verdicts and the summary for it."""

import io
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from ..data.benchmark import Benchmark
from ..data.images import DECODING_ERRORS, ImageSet, ReadErrors
from ..data.in_memory import CHANNEL_COUNTS
from ..data.pixel_range import infer_pixel_range
from ..data.preprocessing import ResizeCrop
from ..data.sources import READERS, open_image_set
from ..files import format_csv
from .calibration import Guarantee, compute_effective_group_count

_CSV_COLUMNS = ["image", "class", "score", "p_value", "verdict", "replicas", "error"]
_SUMMARY_FORMAT_VERSION = 1
_ENCODED_TYPES = (bytes, bytearray, memoryview, io.BufferedIOBase)
_SET_SUFFIXES = tuple(suffix for reader in READERS.values() for suffix in reader.suffixes)
_SIZE_SAMPLE_COUNT = 200


@dataclass(frozen=True)
class Verdict:
    """The result for one image.

    Attributes:
        label: The predicted class of the clean image, by name where names are known.
        score: Higher is more in-distribution.
        p_value: The fraction of the calibration images that score as low.
        is_ood: Whether the image is flagged.
        replicas: The number of replicas that were scored.
        logits: The network's output for the clean image, in the order of the detector's `classes`.
        contributions: The summands of a fusion score, by term. It is empty for other detectors,
            and for the reducers `mean` and `median`.
        neighbors: The names of the nearest known images. It is empty after `fit --no-pictures`.
    """

    label: int | str
    score: float
    p_value: float
    is_ood: bool
    replicas: int
    logits: tuple[float, ...] = field(default=(), repr=False)
    contributions: dict[str, float] = field(default_factory=dict, hash=False)
    neighbors: tuple[str, ...] = ()


@dataclass
class ScoredBatch:
    """The results for `images`. Each dict is keyed by the index of an image."""

    images: ImageSet
    guarantee: Guarantee
    fdr: float | None = None
    groups: list[str] | None = None  # of each image
    classes: Sequence[int | str] = ()
    verdicts: dict[int, Verdict] = field(default_factory=dict)
    neighbors: dict[int, list[int]] = field(default_factory=dict)  # indices of reference images
    errors: ReadErrors = field(default_factory=dict)
    seen_count: int = 0  # of the scored images that the detector was fitted on

    @property
    def seen_notice(self) -> str:
        """A warning if the detector was fitted on some of the images, or ""."""
        if not self.seen_count:
            return ""
        return (
            f"The detector was fitted on {self.seen_count:,} of these images, so they pass even if "
            "they are outliers. To check known images, run `audit`."
        )

    @property
    def _group_count(self) -> float | None:
        if not self.groups:
            return None
        return compute_effective_group_count([self.groups[index] for index in self.verdicts])

    @property
    def _flagged_count(self) -> int:
        return sum(verdict.is_ood for verdict in self.verdicts.values())

    @cached_property
    def summary(self) -> str:
        """The flagged fraction, with the statement that holds for it."""
        if not (batch_size := len(self.verdicts)):
            return ""
        flagged_count = self._flagged_count
        if self.fdr is None:
            statement = self.guarantee.format_expected_fraction(batch_size, self._group_count)
        else:
            statement = self.guarantee.format_fdr(flagged_count, batch_size, self.fdr)
        return (
            f"Flagged {flagged_count:,} of {batch_size:,} images "
            f"({flagged_count / batch_size:.1%}). {statement}"
        ).rstrip()

    @cached_property
    def shift_notice(self) -> str:
        """A warning if the bulk of the batch differs from the calibration images, or ""."""
        p_values = [verdict.p_value for verdict in self.verdicts.values()]
        if not p_values:
            return ""
        # If the groups of a batch are unknown, it may be a single one.
        group_count = self._group_count or (1 if self.guarantee.group_count else None)
        if not self.guarantee.is_shifted(p_values, group_count):
            return ""
        return (
            f"The median p-value is {np.median(p_values):.2g}, where known images have 0.5. Either "
            "most of these images are outliers, or the batch as a whole has shifted, as with "
            "another scanner or stain. For a shift, run `calibrate --allow-shift` on images of the "
            "new source that you have checked."
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the summary as JSON values. An undefined statistic is None."""
        verdicts, count = list(self.verdicts.values()), len(self.verdicts)
        expected_range = None
        if self.fdr is None:
            expected_range = self.guarantee.compute_expected_range(count, self._group_count)
        counts = Counter(verdict.label for verdict in verdicts)
        flagged_counts = Counter(verdict.label for verdict in verdicts if verdict.is_ood)
        return {
            "format_version": _SUMMARY_FORMAT_VERSION,
            "scored_count": count,
            "unreadable_count": len(self.errors),
            "flagged_count": self._flagged_count,
            "flagged_fraction": self._flagged_count / count if count else None,
            "expected_range": expected_range,
            "false_alarm_rate": self.guarantee.rate,
            "fdr": self.fdr,
            "median_p_value": float(np.median([v.p_value for v in verdicts])) if count else None,
            "is_shifted": bool(self.shift_notice),
            "classes": [
                {"class": label, "count": counts[label], "flagged_count": flagged_counts[label]}
                for label in dict.fromkeys(self.classes)
            ],
        }

    def format_csv(self) -> str:
        """Return a header and a row for each image, including the unreadable ones."""
        header = list(_CSV_COLUMNS)
        if first := next(iter(self.verdicts.values()), None):
            header += [f"neighbor_{rank + 1}" for rank in range(len(first.neighbors))]
            header += [f"contribution_{term}" for term in first.contributions]
            header += [f"logit_{label}" for label in self.classes]
        rows: list[Sequence[object]] = [header]
        for index in range(len(self.images)):
            name = self.images.get_image_name(index)
            if verdict := self.verdicts.get(index):
                row: list[object] = [name, verdict.label, verdict.score, verdict.p_value]
                row += ["OOD" if verdict.is_ood else "ID", verdict.replicas, "", *verdict.neighbors]
                row += np.array([*verdict.contributions.values(), *verdict.logits], np.float32).flat
            else:
                row = [name, "", "", "", "unreadable", "", str(self.errors[index])]
            rows.append(row + [""] * (len(header) - len(row)))
        return format_csv(rows)


def is_one_image(value: Any) -> bool:
    """Return whether `value` is an image or an image's path, and not a set of images."""
    if isinstance(value, str | Path):
        return not (os.path.isdir(value) or str(value).lower().endswith(_SET_SUFFIXES))
    if isinstance(value, np.ndarray | Tensor):
        return value.ndim < 4
    return isinstance(value, (Image.Image, *_ENCODED_TYPES))


def open_batch(images: Any) -> ImageSet:
    """Open one image, a sequence or an iterator of images, or any set of `open_image_set`."""
    if isinstance(images, ImageSet):
        return images
    if is_one_image(images):
        images = [images]
    # Unlike a stored set, a batch may hold floats, 16-bit values and unreadable files.
    is_uint8_array = isinstance(images, np.ndarray) and images.dtype == np.uint8
    if (
        isinstance(images, Iterator | set | list | tuple | np.ndarray | Tensor)
        and not is_uint8_array
    ):
        images = images if isinstance(images, tuple) else list(images)
        if all(map(is_one_image, images)):
            return ImageSet.from_source([_convert_image(image) for image in images])
    return open_image_set(images)


def _convert_image(image: Any) -> Any:
    """Return `image` in a form that a decoding worker can read."""
    if isinstance(image, _ENCODED_TYPES):
        return image.read() if isinstance(image, io.BufferedIOBase) else bytes(image)
    if isinstance(image, np.ndarray) and image.ndim == 3:
        is_channels_first = (
            image.shape[0] in CHANNEL_COUNTS and image.shape[2] not in CHANNEL_COUNTS
        )
        return image.transpose(1, 2, 0) if is_channels_first else image
    if isinstance(image, Tensor):
        image = image.detach().cpu()
        return image.double() if image.is_floating_point() else image
    return str(image) if isinstance(image, Path) else image


def check_pixel_range(images: ImageSet, resize_crop: ResizeCrop) -> None:
    """Raise if `resize_crop` has no pixel range, and files of over 8 bits use few of their bits."""
    if resize_crop.pixel_rules == "v2":
        infer_pixel_range(resize_crop, Benchmark("batch", 1, None, None, None, test=images))


def read_image_sizes(images: ImageSet) -> list[tuple[int, int]]:
    """Return the (width, height) of a sample of `images`, skipping unreadable files."""
    sizes = []
    for row in images.sample(_SIZE_SAMPLE_COUNT).rows.tolist():
        if isinstance(image := images.source[row], str | Path):
            with suppress(*DECODING_ERRORS), Image.open(image) as opened_image:
                sizes.append(opened_image.size)
        elif isinstance(image, np.ndarray):
            sizes.append((image.shape[1], image.shape[0]))
    return sizes


def format_crop_notice(images: ImageSet, resize_crop: ResizeCrop) -> str:
    """Return a sentence with the mean fraction of the area that is cropped, or "" if none is."""
    if not (sizes := read_image_sizes(images)):
        return ""
    resize_crop = resize_crop.remove_crop_margin() if images.framed else resize_crop
    visible_fraction = (resize_crop.image_size / resize_crop.pre_size) ** 2
    if not resize_crop.squash:
        visible_fraction *= float(np.mean([min(size) / max(size) for size in sizes]))
    if visible_fraction > 0.99:
        return ""
    return (
        f"The network's preprocessing crops {1 - visible_fraction:.0%} of the area of these "
        "images, on average. Only the center affects a score."
    )
