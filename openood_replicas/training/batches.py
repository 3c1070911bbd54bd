"""Batches of training images, in an order that depends only on the seed and the epoch."""

import ctypes
import platform
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..data.images import ImageSet, iter_pixel_batches
from ..data.preprocessing import ResizeCrop
from ..device import copy_to_device

_MAX_RESIDENT_BYTES = 2 << 30
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # parameters of glibc's mallopt


class BatchLoader:
    """Serves batches of `images` on `device`. A small set is decoded once and stays there."""

    def __init__(self, images: ImageSet, resize_crop: ResizeCrop, device: torch.device) -> None:
        self.images, self.resize_crop, self.device = images, resize_crop, device
        self.labels = torch.from_numpy(images.labels).to(device)
        self.resident_pixels = None
        if len(images) * 3 * resize_crop.image_size**2 <= _MAX_RESIDENT_BYTES:
            self.resident_pixels = images.load_pixels(resize_crop).to(device)

    def iter_batches(self, batches: list[np.ndarray]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield (pixels, labels, indices) for each index array. Only the last may be shorter."""
        order, batch_size = np.concatenate(batches), len(batches[0])
        index_batches = copy_to_device(torch.from_numpy(order), self.device).split(batch_size)
        pixel_batches: Iterator[Tensor]
        if self.resident_pixels is None:
            images = self.images.select_rows(order)
            pixel_batches = iter_pixel_batches(
                images, self.resize_crop, batch_size, "reading", device=self.device
            )
        else:
            pixel_batches = (self.resident_pixels[indices] for indices in index_batches)
        for pixels, indices in zip(pixel_batches, index_batches, strict=True):
            yield pixels, self.labels[indices], indices


def split_into_batches(indices: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """Split `indices` into consecutive batches, of which the last may be shorter."""
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


def create_epoch_batches(
    image_count: int, batch_size: int, seed: int, epoch: int, rank: int, world_size: int
) -> list[np.ndarray]:
    """Return the shard of each batch for `rank`. BatchNorm needs two images in every shard."""
    order = np.random.RandomState([seed, epoch]).permutation(image_count)
    batches = split_into_batches(order, batch_size)
    return [batch[rank::world_size] for batch in batches if len(batch) >= 2 * world_size]


def disable_memory_trimming() -> None:
    """Stop glibc from returning freed tensors to the OS, which causes page faults in each step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the maximum that every version accepts
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
