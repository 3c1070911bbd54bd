"""Image sets from Python objects: arrays, lists and indexable datasets."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import Subset

from ..errors import UserError, get_first_line
from .bit_depth import get_deep_dtype
from .class_order import NamedSet, encode_labels
from .images import ImageSet
from .listing import IMAGE_COLUMNS, LABEL_COLUMNS, check_image_exists

CHANNEL_COUNTS = (1, 3, 4)
_IMAGE_KEYS = ("img", *IMAGE_COLUMNS)
_LABEL_KEYS = (*LABEL_COLUMNS, "fine_label")
_DETERMINISM_SAMPLE_COUNT = 8


def _split_pair(value: Any) -> tuple[Any, Any]:
    """Return `(images, labels)`. `labels` is None unless `value` is such a pair."""
    if isinstance(value, tuple | list) and len(value) == 2:
        is_item = isinstance(value[0], str | os.PathLike | tuple | Mapping | Image.Image)
        if getattr(value[0], "ndim", 0) == 4 or (isinstance(value, tuple) and not is_item):
            return value[0], value[1]
    return value, None


def is_array(value: Any) -> bool:
    """Return whether `value` is a numeric array or tensor, alone or paired with labels."""
    images = _split_pair(value)[0]
    is_numeric = isinstance(images, np.ndarray) and images.dtype.kind not in "OU"
    return is_numeric or isinstance(images, torch.Tensor)


def is_dataset(value: Any) -> bool:
    """Return whether `value` has a length and integer indices, alone or paired with labels."""
    images = _split_pair(value)[0]
    is_indexable = hasattr(images, "__len__") and hasattr(images, "__getitem__")
    return is_indexable and not isinstance(images, Mapping | bytes)


def _to_numpy(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    return np.asarray(value)


def validate_image_array(images: np.ndarray, origin: str) -> np.ndarray:
    """Return a uint8 batch in either channel order as a view of shape (N, H, W[, C])."""
    shape = images.shape
    if images.ndim == 4 and shape[3] not in CHANNEL_COUNTS:
        # Not a memmap, which a worker process would map again in the file's axis order.
        images = np.asarray(images).transpose(0, 2, 3, 1)
    if images.shape[3:] == (1,):
        images = images[..., 0]
    # A side of at most 4 px is the channel axis of a single image.
    is_batch = images.ndim >= 3 and min(images.shape[1:3]) > 4
    if images.dtype != np.uint8 or not is_batch or images.shape[3:] not in ((), (3,), (4,)):
        raise UserError(
            f"{origin} has {images.dtype} images of shape {shape}. They must be uint8, "
            "(N, H, W), (N, H, W, 3) or (N, 3, H, W)."
        )
    return images


def _attach_labels(source: Any, labels: Any, origin: str) -> NamedSet:
    if labels is None:
        return NamedSet(ImageSet.from_source(source))
    values = _to_numpy(labels)
    if values.shape not in ((len(source),), (len(source), 1)):
        raise UserError(
            f"{origin} has {len(source):,} images and labels of shape {values.shape}. "
            "Give one label for each image."
        )
    if values.dtype.kind in "bf":
        if (values % 1).any():
            raise UserError(f"{origin} has fractional or NaN labels. Give integers or names.")
        values = values.astype(np.int64)
    indices, class_names = encode_labels(values.ravel().tolist(), origin)
    return NamedSet(ImageSet.from_source(source, indices), class_names)


def read_array(value: Any, labeled: bool, origin: str) -> NamedSet:
    """Read an array of images, or a pair of that and labels. `origin` names it in errors."""
    images, labels = _split_pair(value)
    images = validate_image_array(_to_numpy(images), origin)
    return _attach_labels(images, labels if labeled else None, origin)


def _find_key(row: Mapping[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if key in row), None)


@dataclass(frozen=True, eq=False)
class _DatasetImages:
    """The images of an indexable dataset as uint8 arrays, converted on access."""

    dataset: Any
    origin: str

    def __len__(self) -> int:
        return len(self.dataset)

    def get_item(self, index: int) -> tuple[Any, Any]:
        """Return the unconverted `(image, label)`. `label` is None if the item has none."""
        item = self.dataset[int(index)]
        if isinstance(item, Mapping):
            if (image_key := _find_key(item, _IMAGE_KEYS)) is None:
                raise UserError(
                    f"{self.origin} has rows with the keys {', '.join(map(str, item))}. "
                    "Expected `image` and `label`."
                )
            return item[image_key], item.get(_find_key(item, _LABEL_KEYS))
        if isinstance(item, tuple | list):
            return item[0], item[1] if len(item) > 1 else None
        return item, None

    def __getitem__(self, index: int) -> np.ndarray:
        image = self.get_item(index)[0]
        if isinstance(image, Image.Image) and get_deep_dtype(image) is None:
            mode = "RGBA" if image.has_transparency_data else "RGB"
            return np.asarray(ImageOps.exif_transpose(image).convert(mode))
        pixels = _to_numpy(image)
        if pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
            pixels = (pixels * 255).round().astype(np.uint8)  # inverts ToTensor exactly
        if pixels.dtype != np.uint8:
            raise UserError(
                f"{self.origin} has {pixels.dtype} pixels at index {index}. Expected uint8, or "
                "floats from 0 to 1.\nRemove any Normalize transform, and give images of more "
                "than 8 bits as file paths."
            )
        return validate_image_array(pixels[None], self.origin)[0]


def _get_stored_labels(dataset: Any) -> np.ndarray | None:
    """Return the labels without decoding images, where the library guarantees that they match."""
    if type(dataset) is Subset:
        labels = _get_stored_labels(dataset.dataset)
        return None if labels is None else labels[np.asarray(dataset.indices)]
    library = type(dataset).__module__.partition(".")[0]
    if library == "torchvision" and hasattr(dataset, "targets") and not dataset.target_transform:
        return _to_numpy(dataset.targets)
    if library == "datasets" and dataset.format["type"] != "custom":
        key = _find_key(dataset.features, _LABEL_KEYS)
        return None if key is None else _to_numpy(dataset[key][:])
    return None


def _get_declared_class_names(dataset: Any) -> list[str] | None:
    """Return torchvision's `classes` or the names of a Hugging Face `ClassLabel`."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    if getattr(dataset, "target_transform", None):
        return None  # the labels may no longer index `classes`
    names = getattr(dataset, "classes", None)
    if isinstance(features := getattr(dataset, "features", None), Mapping):
        names = getattr(features.get(_find_key(features, _LABEL_KEYS)), "names", None)
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        return None
    return list(names) if len(set(names)) == len(names) else None


def _check_deterministic(images: _DatasetImages) -> None:
    """Cache keys and replicas are functions of the pixels, so each read must give the same."""
    for index in range(min(len(images), _DETERMINISM_SAMPLE_COUNT)):
        if not np.array_equal(images[index], images[index]):
            raise UserError(
                f"{images.origin} returns different pixels on each read of index {index}. "
                "Remove its random transforms."
            )


def read_dataset(value: Any, base_directory: Path, labeled: bool, origin: str) -> NamedSet:
    """Read a sequence of images, `(image, label)` items or dict rows, or a pair with labels.

    An image is a path relative to `base_directory`, a PIL image, an array or a tensor.
    """
    dataset, labels = _split_pair(value)
    if hasattr(dataset, "iloc"):  # pandas indexes by key, not by position
        dataset = dataset.to_dict("records") if dataset.ndim == 2 else dataset.tolist()
    images = _DatasetImages(dataset, origin)
    if not len(images):
        return NamedSet(ImageSet.from_source([]))
    try:
        first_image, first_label = images.get_item(0)
    except (LookupError, TypeError, NotImplementedError) as error:
        raise UserError(f"{origin} has no item at index 0: {get_first_line(error)}.") from error
    source: Any = images
    if isinstance(first_image, str | os.PathLike):
        paths = (os.path.expanduser(images.get_item(index)[0]) for index in range(len(images)))
        source = [str(base_directory / path) for path in paths]
        for path in source:
            check_image_exists(path, origin)
    else:
        _check_deterministic(images)
    if not labeled:
        return NamedSet(ImageSet.from_source(source))
    if labels is not None or first_label is None:
        return _attach_labels(source, labels, origin)
    if (labels := _get_stored_labels(dataset)) is None:
        labels = [_to_numpy(images.get_item(index)[1]) for index in range(len(images))]
    image_set, class_names = _attach_labels(source, labels, origin)
    return NamedSet(image_set, class_names or _get_declared_class_names(dataset))
