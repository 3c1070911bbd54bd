"""Seeded, stratified splits of a set, and the groups (slides, patients) that stay in one split."""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from ..errors import UserError
from .images import ImageSet
from .listing import read_image_table

GroupRule = str | Path | Sequence[object] | np.ndarray  # a pattern, a CSV file, or the groups
Grouping = Callable[[ImageSet], list[str]]  # returns the group of each image
_VALIDATION_FRACTION, _MAX_VALIDATION_COUNT = 0.2, 5000
_EXAMPLE_OPTION = r"--group 'slide\d+'"


def draw_splits(
    labels: np.ndarray,
    sizes: Sequence[float],
    groups: Sequence[str] | np.ndarray | None = None,
    cover_classes: bool = False,
) -> list[np.ndarray]:
    """Return a row mask for each of `sizes`. The rows in no mask are the training split.

    Each class contributes about the same fraction, and leaves at least two rows and a fifth for
    training. A split is smaller than its size if no more rows can be taken.

    Args:
        labels: The class index of each row.
        sizes: The row count to reach in each split, in order of priority.
        groups: The group of each row. A group is never divided.
        cover_classes: Take a row of each class first. This overrepresents small classes.
    """
    row_groups = np.arange(len(labels)) if groups is None else np.asarray(groups)
    group_indices = np.unique(row_groups, return_inverse=True)[1]
    boundaries = np.bincount(group_indices).cumsum()[:-1]
    group_rows = np.split(group_indices.argsort(kind="stable"), boundaries)
    group_labels = labels[[rows[len(rows) // 2] for rows in group_rows]]
    positions = rank_within_class(group_labels).astype(float)
    if not cover_classes:
        positions += np.random.RandomState(0).rand(labels.max() + 1)[group_labels]
    order = iter((positions / np.bincount(group_labels)[group_labels]).argsort(kind="stable"))

    class_counts = np.bincount(labels)
    available_counts = class_counts - np.maximum(2, class_counts // 5)
    masks = [np.zeros(len(labels), bool) for _ in sizes]
    for mask, size in zip(masks, sizes, strict=True):
        row_count = 0
        while row_count < size and (group_index := next(order, None)) is not None:
            rows = group_rows[group_index]
            classes, counts = np.unique(labels[rows], return_counts=True)
            if (counts <= available_counts[classes]).all():
                available_counts[classes] -= counts
                mask[rows] = True
                row_count += len(rows)
    return masks


def select_validation_rows(labels: np.ndarray) -> np.ndarray:
    """Return the mask of a validation split: a fifth of each class, and about 5,000 at most."""
    class_counts = np.bincount(labels)
    fraction = min(_VALIDATION_FRACTION, _MAX_VALIDATION_COUNT / len(labels))
    size = np.minimum(np.ceil(fraction * class_counts), class_counts - 2).clip(min=0).sum()
    return draw_splits(labels, [size], cover_classes=True)[0]


def rank_within_class(labels: np.ndarray) -> np.ndarray:
    """Return each row's index in a seeded permutation of its class."""
    order = np.lexsort((np.random.RandomState(0).permutation(len(labels)), labels))
    ranks = np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def get_image_names(images: ImageSet) -> list[str]:
    """Return each image's path, or its row number for a set in memory."""
    return [images.get_image_name(index) for index in range(len(images))]


def get_common_directory(paths: Sequence[str]) -> str:
    """Return the directory that contains all `paths`, with its trailing separator, or ""."""
    prefix = os.path.commonprefix(paths)  # noqa: RUF071 (truncated to a directory below)
    return prefix[: prefix.rfind(os.sep) + 1]


def get_relative_paths(images: ImageSet) -> list[str]:
    """Return each image's POSIX path, relative to the common directory of its whole source."""
    start = len(get_common_directory(get_image_names(ImageSet.from_source(images.source))))
    return [name[start:].replace(os.sep, "/") for name in get_image_names(images)]


def get_group_pattern(rule: GroupRule | None) -> str | None:
    """Return `rule` if it is a regular expression, and otherwise None."""
    return rule if isinstance(rule, str) and not rule.lower().endswith((".csv", ".tsv")) else None


def read_grouping(rule: GroupRule) -> Grouping:
    """Parse a regular expression, a CSV file of images and groups, or one group for each image."""
    if not isinstance(rule, str | Path):
        return partial(_select_groups, [str(group) for group in rule])
    if get_group_pattern(rule) is None:
        return partial(_look_up_groups, Path(rule), _read_group_table(Path(rule)))
    try:
        return partial(_match_groups, re.compile(str(rule)))
    except re.error as error:
        raise UserError(
            f"--group must be a .csv file or a regular expression, as in {_EXAMPLE_OPTION}; "
            f"got '{rule}' ({error})."
        ) from error


def _select_groups(groups: list[str], images: ImageSet) -> list[str]:
    if len(groups) != len(images.source):
        raise UserError(
            f"`group` has {len(groups)} entries. Expected one for each of the "
            f"{len(images.source)} images."
        )
    return [groups[row] for row in images.rows]


def _match_groups(pattern: re.Pattern[str], images: ImageSet) -> list[str]:
    paths = get_relative_paths(images)
    if not any(map(pattern.search, paths)):  # The common directory of a single group names it.
        paths = [name.replace(os.sep, "/") for name in get_image_names(images)]
    groups = []
    for path in paths:
        if not ((match := pattern.search(path)) and match[0]):
            raise UserError(
                f"--group '{pattern.pattern}' does not match {path}. It must match the group in "
                f"each path, as in {_EXAMPLE_OPTION}."
            )
        groups.append("/".join(filter(None, match.groups())) or match[0])
    return groups


def _read_group_table(path: Path) -> dict[str, str]:
    """Return the group by path suffix."""
    if not path.is_file():
        raise UserError(f"The --group file {path} does not exist.")
    table: dict[str, str] = {}
    for row in read_image_table(path, ["group"]):
        suffix = PurePosixPath(row.image).as_posix()
        if suffix.startswith("../"):
            suffix = Path(os.path.abspath(path.parent / suffix)).as_posix()
        if table.setdefault(suffix, row.value) != row.value:
            raise UserError(
                f"{path} assigns two groups to {row.image}. Add each image's directory to its name."
            )
    return table


def _look_up_groups(path: Path, table: dict[str, str], images: ImageSet) -> list[str]:
    groups = []
    for name in get_image_names(images):
        parts = Path(os.path.abspath(name)).as_posix().split("/")
        suffixes = ("/".join(parts[start:]) for start in range(len(parts)))
        if not (group := next(filter(None, map(table.get, suffixes)), None)):
            raise UserError(f"{path} has no group for {name}. Add a row `image,group` for it.")
        groups.append(group)
    return groups
