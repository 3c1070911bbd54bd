"""Inference of `pixel_range` for high-bit-depth images that use their dtype's range."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np
from PIL import Image

from ..errors import UserError
from .benchmark import ID_SPLITS, Benchmark
from .bit_depth import UINT16, PixelRange, get_deep_dtype, get_netpbm_maximum, read_deep_values
from .images import DECODING_ERRORS, ImageSet, create_unreadable_error
from .preprocessing import OPENOOD_RANGE, ResizeCrop

_HEADER_SAMPLE_COUNT = 200  # per set


def infer_pixel_range(
    resize_crop: ResizeCrop, benchmark: Benchmark, has_training_record: bool = False
) -> ResizeCrop:
    """Return `resize_crop` with a `pixel_range`, if it has none and a set needs one.

    High-bit-depth ID images determine the range of all sets. Without any, each other set must
    span its dtype. `has_training_record` means that `train` wrote the network, and so would have
    recorded the range if it had clipped the ID images.
    """
    is_openood = resize_crop.pixel_rules == "openood"
    if resize_crop.pixel_range or resize_crop.pixel_rules == "v1":
        return resize_crop
    if is_openood and benchmark.is_builtin:
        return resize_crop
    deep_sets = {
        name: images
        for name, images in benchmark.get_datasets().items()
        if any(_iter_deep_files(images.sample(_HEADER_SAMPLE_COUNT)))
    }
    if not deep_sets:
        return resize_crop
    id_names = [name for name in deep_sets if name in ID_SPLITS]
    if is_openood and not (has_training_record and id_names):
        logging.getLogger(__name__).warning(
            f"The images of {', '.join(deep_sets)} have more than 8 bits. As in OpenOOD, gray "
            "values above 255 are white. To scale them instead, add --pixel-range."
        )
        return replace(resize_crop, pixel_range=OPENOOD_RANGE)
    groups = [id_names] if id_names else [[name] for name in deep_sets]
    ranges = {_find_dtype_range({name: deep_sets[name] for name in group}) for group in groups}
    if len(ranges) > 1:
        raise UserError(
            f"The images of {', '.join(deep_sets)} have different pixel types. "
            "Give the values of black and white with --pixel-range."
        )
    return replace(resize_crop, pixel_range=ranges.pop())


def _iter_deep_files(images: ImageSet) -> Iterator[tuple[str, str]]:
    """Yield `(path, dtype name)`. Unreadable files are left for the decoder to report."""
    if not isinstance(images.source, list):
        return
    for path in map(images.get_image_name, range(len(images))):
        if not path.lower().endswith((".jpg", ".jpeg")):
            with suppress(*DECODING_ERRORS), Image.open(path) as image:
                if (dtype := get_deep_dtype(image)) is not None:
                    yield path, dtype.name


def _find_dtype_range(sets: dict[str, ImageSet]) -> PixelRange:
    """Return the range of the sets' one integer dtype, or raise unless their values span it."""
    samples = (images.sample(_HEADER_SAMPLE_COUNT) for images in sets.values())
    dtypes = sorted({dtype for sample in samples for _, dtype in _iter_deep_files(sample)})
    limits = np.iinfo(dtypes[0]) if len(dtypes) == 1 and "int" in dtypes[0] else None
    low, high = np.inf, -np.inf
    for path, _ in chain.from_iterable(map(_iter_deep_files, sets.values())):
        try:
            with Image.open(path) as image:
                if get_netpbm_maximum(image) not in (None, UINT16[1]):
                    continue  # the file declares its own range
                values = np.atleast_3d(read_deep_values(image))[..., :3]
        except DECODING_ERRORS as error:
            raise create_unreadable_error(path, error) from error
        low, high = min(low, float(values.min())), max(high, float(values.max()))
        if limits and _is_dtype_spanned(low, high, limits.min, limits.max):
            return float(limits.min), float(limits.max)
    if low > high and dtypes == ["uint16"]:  # every file declares its own range
        return UINT16
    if high >= 2 and low >= 0:
        example = f"0 {2 ** int(high).bit_length() - 1}"
    else:
        example = f"{low:.10g} {high:.10g}"
    raise UserError(
        f"The {' and '.join(dtypes)} images of {', '.join(sets)} have values from {low:.10g} to "
        f"{high:.10g}, so it is unclear which values are black and white.\n"
        f"Give the range that the network is trained with, as in --pixel-range {example} "
        "(`pixel_range:` in YAML, --dataset.pixel_range for `train`)."
    )


def _is_dtype_spanned(low: float, high: float, minimum: int, maximum: int) -> bool:
    """Require a quarter of the dtype's range, or for a signed dtype a quarter of each sign's."""
    if minimum < 0:
        return low <= minimum / 4 and high >= maximum / 4
    return high - low >= maximum / 4
