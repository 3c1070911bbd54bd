"""Conversion of a decoded image to uint8 pixels, and of those to a network's input."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from ..device import copy_to_device
from ..errors import UserError, validate_choices, validate_range
from ..names import MAX_IMAGE_SIZE
from .bit_depth import UINT16, PixelRange, as_pixel_range, convert_deep_image, get_deep_dtype

# At import time, so that every process that decodes images has the optional plugin.
with suppress(ImportError):
    import pillow_heif

    pillow_heif.register_heif_opener()

OPENOOD_RANGE: PixelRange = (0.0, 255.0)  # OpenOOD clips high-bit-depth values
# v1 is release 0.1.0: alpha is dropped, and all high-bit-depth pixels are read as uint16.
PIXEL_RULES = ("v1", "v2", "openood")
_MAX_RESIZED_PIXEL_COUNT = 10**8  # before the crop
_FILTERS = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
}


@dataclass(frozen=True)
class ResizeCrop:
    """Resize the short side to `pre_size`, then center-crop to `image_size`, like torchvision."""

    pre_size: int
    image_size: int
    interpolation: str = "bilinear"
    source_size: int | None = None  # a resolution that every image is resized to first
    exif: bool = True  # OpenOOD ignores EXIF rotation, so its benchmarks do too
    pixel_range: PixelRange | None = None  # of high-bit-depth images; 8-bit ones are not scaled
    pixel_rules: str = "v2"
    squash: bool = False  # resize both sides to `pre_size`, ignoring the aspect ratio
    framed_size: int | None = None  # the input size of `framed` sets, if not `image_size`

    def __post_init__(self) -> None:
        validate_range("image_size", self.image_size, 1, MAX_IMAGE_SIZE, whole=True)
        validate_range("pre_size", self.pre_size, self.image_size, MAX_IMAGE_SIZE, whole=True)
        for name, size in (("source_size", self.source_size), ("framed_size", self.framed_size)):
            if size is not None:
                validate_range(name, size, 1, MAX_IMAGE_SIZE, whole=True)
        validate_choices("interpolation", [self.interpolation], _FILTERS)
        validate_choices("pixel_rules", [self.pixel_rules], PIXEL_RULES)
        if self.pixel_range is not None:
            object.__setattr__(self, "pixel_range", as_pixel_range(self.pixel_range))

    @classmethod
    def from_record(cls, fields: Mapping[str, Any]) -> ResizeCrop:
        """Load a stored `framing`. One without `pixel_rules` was written under `v1`."""
        return cls(**{"pixel_rules": "v1", **fields})

    @property
    def preserves_size(self) -> bool:
        """Whether an 8-bit RGB image of `image_size`, with no EXIF data, is left unchanged."""
        return self.pre_size == self.image_size == (self.source_size or self.image_size)

    def remove_crop_margin(self) -> ResizeCrop:
        """Return the variant for a `framed` set, such as ImageNet-C, which crops no margin."""
        size = self.framed_size or self.image_size
        return replace(self, pre_size=size, image_size=size)

    def standardize_image(self, image: Image.Image) -> Image.Image:
        """Return `image` upright, in 8-bit RGB, and at `source_size` if that is set."""
        if pixel_range := self._get_pixel_range(image):
            if self.pixel_rules == "v1" and image.mode == "I":
                image = image.copy()  # drops the TIFF tags, since v1 reads uint32 as int32
            image = convert_deep_image(image, pixel_range, self.exif)
        elif self.exif and image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image)
        image = _remove_alpha(image) if self.pixel_rules == "v2" else image.convert("RGB")
        if self.source_size:
            return self._resize_image(image, self.source_size, self.source_size)
        return image

    def _get_pixel_range(self, image: Image.Image) -> PixelRange | None:
        """Return the range to scale `image` from, or None to use Pillow's conversion."""
        dtype = get_deep_dtype(image)
        if dtype is None or (self.pixel_rules, self.pixel_range) == ("openood", OPENOOD_RANGE):
            return None
        if not self.pixel_range and dtype != np.uint16:
            if self.pixel_rules != "v1" or dtype.kind == "f":
                raise ValueError(f"{dtype} pixels need a range; give --pixel-range to eval or fit")
            return UINT16 if image.mode == "I" else None
        pixel_range = self.pixel_range or UINT16
        return None if pixel_range == UINT16 and image.mode.startswith("RGB") else pixel_range

    def resize_and_crop(self, image: Image.Image) -> np.ndarray:
        """Return the standardized `image` as uint8 (image_size, image_size, 3)."""
        return np.asarray(self._resize_image(image, self.pre_size, self.image_size))

    def _resize_image(self, image: Image.Image, short_side: int, crop_size: int) -> Image.Image:
        if image.size == (crop_size, crop_size) == (short_side, short_side):
            return image
        width, height = (int(short_side * side / min(image.size)) for side in image.size)
        if self.squash:
            width = height = short_side
        if width * height > _MAX_RESIZED_PIXEL_COUNT:
            raise UserError(f"An image of {image.width} x {image.height} px is too long to resize.")
        left, top = round((width - crop_size) / 2), round((height - crop_size) / 2)
        resized = image.resize((width, height), _FILTERS[self.interpolation])
        return resized.crop((left, top, left + crop_size, top + crop_size))


def _remove_alpha(image: Image.Image) -> Image.Image:
    """Drop alpha, as torchvision does, or composite on a background if only alpha varies."""
    if image.mode not in ("RGBA", "LA", "PA") and "transparency" not in image.info:
        return image.convert("RGB")
    image = image.convert("RGBA")
    *color_ranges, alpha_range = np.ptp(np.asarray(image), axis=(0, 1))
    if alpha_range and not any(color_ranges):
        is_dark = np.asarray(image.convert("L"))[0, 0] < 128
        background = Image.new("RGBA", image.size, "white" if is_dark else "black")
        image = Image.alpha_composite(background, image)
    return image.convert("RGB")


_CHANNEL_TENSORS: dict[object, Tensor] = {}  # torch.compile would bypass a `functools.cache`


def _get_channel_tensor(values: Sequence[float], like: Tensor) -> Tensor:
    """Return `values` as a tensor that broadcasts over the images `like`, on their device.

    For channels-last images it spans a whole row, or a CPU's inner loop would have three steps.
    """
    device, width = like.device, like.shape[-1] if like.stride(-3) == 1 else 1
    if (key := (tuple(values), str(device), width)) not in _CHANNEL_TENSORS:
        with torch.inference_mode(False):  # a cached inference tensor would break later autograd
            tensor = copy_to_device(torch.tensor(values, dtype=torch.float32), device)
            _CHANNEL_TENSORS[key] = tensor.repeat(1, width, 1).permute(2, 0, 1)
    return _CHANNEL_TENSORS[key]


@dataclass(frozen=True)
class Normalization:
    """Per-channel `mean` and `std`, for pixels from 0 to 1. One number applies to all channels."""

    mean: Sequence[float]
    std: Sequence[float]

    def __post_init__(self) -> None:
        for name, minimum in (("mean", 0), ("std", 1e-6)):
            value = getattr(self, name)
            try:
                values = np.broadcast_to(np.asarray(value, float).ravel(), 3).tolist()
            except (ValueError, TypeError) as error:
                raise UserError(
                    f"The {name} must be one number or three (in YAML, [0.5, 0.5, 0.5]), "
                    f"not {value!r}."
                ) from error
            for value in values:
                validate_range(f"The {name}, for pixels from 0 to 1,", value, minimum, 1)
            object.__setattr__(self, name, tuple(values))

    def _get_tensors(self, like: Tensor) -> tuple[Tensor, Tensor]:
        return _get_channel_tensor(self.mean, like), _get_channel_tensor(self.std, like)

    @cached_property
    def _validated_devices(self) -> set[torch.device]:
        return set()

    def __call__(self, pixels: Tensor) -> Tensor:
        """Normalize uint8 `pixels` (N, 3, H, W), bit for bit as ToTensor and Normalize do."""
        mean, std = self._get_tensors(pixels)
        return pixels.float().div_(255).sub_(mean).div_(std)

    def denormalize(self, inputs: Tensor) -> Tensor:
        """Return the uint8 pixels of normalized `inputs` (N, 3, H, W).

        The range is validated for every batch on the CPU. On another device that synchronizes
        with the host, so only the first batch is validated.
        """
        if inputs.ndim != 4 or inputs.shape[1] != 3:
            raise UserError(f"Replicas need (N, 3, H, W) images, not {tuple(inputs.shape)}.")
        mean, std = self._get_tensors(inputs)
        pixels = (inputs * std + mean) * 255
        if inputs.device.type == "cpu" or inputs.device not in self._validated_devices:
            if ((pixels < -1) | (pixels > 256)).any():
                raise UserError(
                    f"These images were not normalized with mean {self.mean} and std {self.std}. "
                    "Pass the mean and std that the preprocessor uses."
                )
            self._validated_devices.add(inputs.device)
        return pixels.round_().clamp_(0, 255).to(torch.uint8)
