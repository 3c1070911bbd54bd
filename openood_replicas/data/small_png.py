"""Decode many small PNG files in one call to Pillow.

Pillow takes longer to open such a file, in Python, than to decode it. So the files' scanlines are
stacked into one tall image, which it decodes without the GIL. The pixels are the same.
"""

import struct
import zlib
from collections.abc import Sequence
from itertools import batched

import numpy as np
from PIL import Image

_STACK_SIZE = 128  # images


def fill_from_small_pngs(pixels: np.ndarray, contents: Sequence[bytes]) -> list[int]:
    """Decode `contents` into uint8 (N, H, H, 3), and return the indices of unsupported files."""
    size = pixels.shape[1]
    scanlines = [_parse_scanlines(content, size) for content in contents]
    supported_indices = [index for index, lines in enumerate(scanlines) if lines]
    zero_line = bytes(1 + 3 * size)  # PNG's filters assume it above an image's first line
    for indices in batched(supported_indices, _STACK_SIZE, strict=False):
        stream = zlib.compress(zero_line.join([b"", *(scanlines[i] for i in indices)]), 0)
        stack = Image.frombytes("RGB", (size, len(indices) * (size + 1)), stream, "zip", "RGB")
        pixels[list(indices)] = np.asarray(stack).reshape(len(indices), size + 1, size, 3)[:, 1:]
    return [index for index, lines in enumerate(scanlines) if not lines]


def _parse_scanlines(content: bytes, size: int) -> bytes:
    """Return the scanlines of a valid 8-bit RGB PNG of `size` with no metadata, or no bytes."""
    if content[:29] != b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">IIBB3x", size, size, 8, 2):
        return b""
    start, chunks = 33, []
    while content[start + 4 : start + 8] == b"IDAT":
        end = start + 8 + int.from_bytes(content[start : start + 4], "big")
        chunks.append(content[start + 8 : end])
        start = end + 4
    if content[start + 4 : start + 8] != b"IEND":
        return b""
    try:
        lines = zlib.decompress(b"".join(chunks))
    except zlib.error:
        return b""
    stride = 1 + 3 * size  # each line starts with its filter type, from 0 to 4
    return lines if len(lines) == size * stride and max(lines[::stride]) <= 4 else b""
