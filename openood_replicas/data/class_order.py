"""The mapping from a set's labels and class names to a network's outputs."""

import json
import re
import unicodedata
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import UserError
from .images import ImageSet

_MIN_ACCURACY_GAIN = 0.15  # at which another class order is considered to be the network's
_SAMPLE_SIZE = 400
_MIN_SAMPLES_PER_CLASS = 8
_BATCH_SIZE = 64
_FOLD_COUNT = 4
_NUMBER = re.compile(r"[-+]?\d+(\.\d*|,00?)?([eE][-+]?\d+)?")
_MISSING_VALUES = ("", "#n/a", "<na>", "n/a", "nan", "null")


class NamedSet(NamedTuple):
    """An image set, and the class names that its labels index, if its format has names."""

    images: ImageSet
    class_names: list[str] | None = None


_MIN_KAPPA = 0.1


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _parse_integer(text: str) -> int | None:
    """Also accept 3.0, 3,0 and 3e+00, which pandas, spreadsheets and NumPy write."""
    if not _NUMBER.fullmatch(text):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() and abs(number) < 2**31 else None


def encode_labels(values: Sequence[Any], origin: str) -> tuple[list[int], list[str] | None]:
    """Return `(labels, class_names)`. Unless all `values` are integers, they are sorted names."""
    texts = ["nan" if value is None else str(value) for value in values]
    texts = [unicodedata.normalize("NFC", text) for text in texts]
    names = sorted(set(texts))
    integers = {name: number for name in names if (number := _parse_integer(name)) is not None}
    if len(integers) == len(names):
        return [integers[text] for text in texts], None
    _validate_label_names(names, integers, origin)
    label_by_name = {name: label for label, name in enumerate(names)}
    return [label_by_name[text] for text in texts], names


def _validate_label_names(names: list[str], integer_names: Container[str], origin: str) -> None:
    """Reject missing values and typing errors, each of which would become a class."""
    spellings: dict[str, str] = {}
    for name in names:
        key = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if key in _MISSING_VALUES:
            raise UserError(f"{origin} has the missing value {name!r} as a label. Remove its rows.")
        if (other_name := spellings.setdefault(key, name)) != name:
            raise UserError(
                f"{origin} has the labels {other_name!r} and {name!r}. Use one spelling per class."
            )
    # With more, digits are names like the others, as in a set of characters.
    text_names = [name for name in names if name not in integer_names]
    if len(text_names) < min(3, len(names)):
        raise UserError(
            f"{origin} has the label {text_names[0]!r} among integers. Use only integers, or "
            "only names."
        )


def match_class_names(names: Iterable[str], class_names: Sequence[str]) -> dict[str, int]:
    """Return the label of each of `names` in `class_names`, ignoring case and Unicode form."""
    exact_labels = {name: label for label, name in enumerate(class_names)}
    normalized_labels: dict[str, list[int]] = {}
    for name, label in exact_labels.items():
        normalized_labels.setdefault(_normalize_name(name), []).append(label)
    matches = {}
    for name in names:
        if name in exact_labels:
            matches[name] = exact_labels[name]
        elif len(labels := normalized_labels.get(_normalize_name(name), [])) == 1:
            matches[name] = labels[0]
    return matches


def pad_class_names(names: Sequence[str], count: int) -> list[str]:
    """Return `names`, extended with placeholders to `count` entries."""
    return [*names, *(_format_placeholder(label) for label in range(len(names), count))]


def _format_placeholder(label: int) -> str:
    return f"unnamed_{label}"


def check_class_order(
    sets: Iterable[ImageSet], classes: list[str], predict: Callable[[ImageSet], np.ndarray]
) -> None:
    """Raise `UserError` if `predict` is significantly more accurate with `classes` permuted."""
    images = _sample_balanced(max(sets, key=lambda images: len(np.unique(images.labels))))
    # If a class has no name, there is no prior for the alphabetical order.
    has_placeholder = classes[-1] == _format_placeholder(len(classes) - 1)
    minimum_gain = 0 if has_placeholder else _MIN_ACCURACY_GAIN
    predictions = np.empty(0, np.int64)
    for start in range(0, len(images), _BATCH_SIZE):
        batch = images.select_rows(slice(start, start + _BATCH_SIZE))
        predictions = np.append(predictions, predict(batch))
        error_count = np.sum(predictions != images.labels[: len(predictions)])
        if error_count + 3 * np.sqrt(error_count + 1) < minimum_gain * len(predictions):
            return  # no permutation can reach `minimum_gain`
    labels, class_count = images.labels, len(classes)
    # Cross-validated, since a permutation overfits the images that it was selected on.
    folds = np.argsort(np.argsort(labels, kind="stable")) % _FOLD_COUNT
    permuted_labels = labels.copy()
    for fold in range(_FOLD_COUNT):
        order = _find_best_order(labels[folds != fold], predictions[folds != fold], class_count)
        permuted_labels[folds == fold] = order[labels[folds == fold]]
    before, after = predictions == labels, predictions == permuted_labels
    gain = after.sum() - before.sum()
    if gain >= minimum_gain * len(labels) and gain > 3 * np.sqrt(np.sum(before != after)):
        order = _find_best_order(labels, predictions, class_count)
        names = [classes[label] for label in np.argsort(order)]
        raise UserError(
            f"The network's classes are not in alphabetical order: on {len(labels)} "
            f"images, accuracy is {before.mean():.0%} in that order and {after.mean():.0%} in the "
            "one below. Put the true order in the benchmark's YAML, or give it as --classes.\n"
            f"classes: {json.dumps(names, ensure_ascii=False)}"
        )


def _sample_balanced(images: ImageSet) -> ImageSet:
    """Return a shuffled sample with the same maximum count for each class."""
    images = images.select_rows(np.random.RandomState(0).permutation(len(images)))
    labels = np.unique(images.labels)
    count_per_class = max(_MIN_SAMPLES_PER_CLASS, _SAMPLE_SIZE // len(labels))
    indices = [np.flatnonzero(images.labels == label)[:count_per_class] for label in labels]
    return images.select_rows(np.random.RandomState(0).permutation(np.concatenate(indices)))


def _find_best_order(labels: np.ndarray, predictions: np.ndarray, class_count: int) -> np.ndarray:
    """Return the output index for each label that maximizes accuracy. Ties keep the label."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    confusion = np.eye(class_count) / (class_count + 1)
    np.add.at(confusion, (labels, predictions), 1)
    return linear_sum_assignment(confusion, maximize=True)[1]


def is_at_chance(predictions: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether Cohen's kappa is negligible, as when the largest class is always predicted."""
    chance_accuracy = sum(
        np.mean(predictions == label) * np.mean(labels == label) for label in np.unique(labels)
    )
    standard_error = np.sqrt(chance_accuracy * (1 - chance_accuracy) / len(labels))
    margin = max(2 * standard_error, _MIN_KAPPA * (1 - chance_accuracy))
    return bool(np.mean(predictions == labels) < chance_accuracy + margin and np.ptp(labels))
