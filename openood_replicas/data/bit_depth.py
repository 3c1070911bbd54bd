"""Conversion of high-bit-depth pixels (more than 8 bits, signed or float) to 8 bits."""

import io
import re
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

from ..config.yaml_files import ensure_list
from ..errors import UserError

PixelRange = tuple[float, float]  # the values of black and white
UINT16: PixelRange = (0.0, 65535.0)
_TIFF_SIGNED_INTEGER = 2
_TIFF_WHITE_IS_ZERO = 0


def as_pixel_range(value: Any) -> PixelRange:
    """Parse `[black, white]`, or one number, which is white with black at 0."""
    try:
        values = [float(number) for number in ensure_list(value)]
        low, high = [0.0, *values] if len(values) == 1 else values
        if -np.inf < low < high < np.inf:
            return low, high
    except TypeError, ValueError:
        pass
    raise UserError(f"pixel_range is the values of black and white, as [0, 4095], not {value}.")


def get_deep_dtype(image: Image.Image) -> np.dtype[Any] | None:
    """Return the pixel type from the header of `image`, or None for unsigned 8-bit pixels."""
    tags = getattr(image, "tag_v2", {})
    is_signed = tags.get(SAMPLEFORMAT, (1,))[0] == _TIFF_SIGNED_INTEGER
    if image.mode == "F":
        return np.dtype("float32")
    if tags and (image.mode == "I" or is_signed):  # Pillow's mode hides the width and the sign
        return np.dtype(f"{'int' if is_signed else 'uint'}{tags[BITSPERSAMPLE][0]}")
    if image.mode == "I" and not image.format:
        return np.dtype("int32")
    if image.mode.startswith("I") or _is_16_bit_color(image) or get_netpbm_maximum(image):
        return np.dtype("uint16")
    return None


def _get_file_tile(image: Image.Image) -> ImageFile._Tile | None:
    """Return the first decoder tile, if `image` was opened from a file and is not yet loaded."""
    if isinstance(image, ImageFile.ImageFile) and image.fp and image.tile:
        return image.tile[0]
    return None


def _is_16_bit_color(image: Image.Image) -> bool:
    """Return whether Pillow would keep only the high byte of each channel."""
    if image.format not in ("PNG", "TIFF") or (tile := _get_file_tile(image)) is None:
        return False
    return bool(re.fullmatch("(LA|[RGBAX]+);16[BLN]", str(ensure_list(tile.args)[0])))


def get_netpbm_maximum(image: Image.Image) -> int | None:
    """Return the `maxval` of a PGM or PPM file of more than 8 bits that Pillow would rescale."""
    tile = _get_file_tile(image)
    if tile is None or tile.codec_name not in ("ppm", "ppm_plain") or image.mode == "1":
        return None
    maximum = ensure_list(tile.args)[1]
    return maximum if maximum > 255 else None


def read_deep_values(image: Image.Image) -> np.ndarray:
    """Return the values as the file stores them, with shape (H, W) or (H, W, C)."""
    if get_netpbm_maximum(image):
        return _read_netpbm(image)
    if _is_16_bit_color(image):
        return _read_16_bit_color(image)
    dtype = get_deep_dtype(image)  # before loading, which discards the tiles
    return np.asarray(image).astype(dtype)


def _read_content(image: Any) -> bytes:
    image.fp.seek(0)
    return image.fp.read()


def _read_netpbm(image: Any) -> np.ndarray:
    tile = image.tile[0]
    content = _read_content(image)[tile.offset :]
    shape = (image.height, image.width) if image.mode == "I" else (image.height, image.width, 3)
    if tile.codec_name == "ppm_plain":
        values = np.array(re.sub(rb"#.*", b"", content).split()).astype(np.uint16)
    else:
        values = np.frombuffer(content, ">u2", len(content) // 2)
    if len(values) < np.prod(shape):
        raise ValueError("the file is truncated")
    return values[: np.prod(shape)].reshape(shape)


def _read_16_bit_color(image: Any) -> np.ndarray:
    import imagecodecs  # slow to import; tifffile needs it too, for LZW
    import tifffile

    try:
        if image.format == "PNG":
            values = imagecodecs.png_decode(_read_content(image))
        else:
            with tifffile.TiffFile(io.BytesIO(_read_content(image))) as file:
                page = file.pages.first
                values = np.moveaxis(page.asarray(), page.axes.index("S"), -1)
    except RuntimeError as error:  # the base class of the codecs' errors
        raise ValueError(str(error)) from error
    if values.shape[2] == 2:  # gray and alpha
        return values[..., [0, 0, 0, 1]]
    return values[..., : len(image.getbands())]


def convert_deep_image(image: Image.Image, pixel_range: PixelRange, exif: bool) -> Image.Image:
    """Return `image` scaled from `pixel_range` to 8 bits, and rotated upright if `exif`."""
    if pixel_range == UINT16 and (maximum := get_netpbm_maximum(image)):
        pixel_range = (0, maximum)  # the file declares its own full scale
    pixels = to_8_bits(read_deep_values(image), pixel_range)
    if getattr(image, "tag_v2", {}).get(PHOTOMETRIC_INTERPRETATION) == _TIFF_WHITE_IS_ZERO:
        pixels = 255 - pixels
    converted = Image.fromarray(pixels)
    if exif or image.format == "TIFF":  # Pillow always applies a TIFF file's orientation
        tag = ExifTags.Base.Orientation
        converted.getexif()[tag] = image.getexif().get(tag, 1)
        ImageOps.exif_transpose(converted, in_place=True)
    return converted


def to_8_bits(values: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    """Scale `pixel_range` linearly to 0 to 255, and clip the values outside it."""
    if np.isnan(values).any():
        raise ValueError("some pixels are NaN")
    low, high = pixel_range
    scaled = (values.astype(float) - low) / (high - low)
    if values.shape[2:] == (4,):
        scaled[..., 3] = values[..., 3] / np.iinfo(values.dtype).max  # alpha has its full range
    return (scaled.clip(0, 1) * 255).round().astype(np.uint8)
