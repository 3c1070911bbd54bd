"""Random numbers that are a pure function of (key, replica index), in integer arithmetic."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ..names import MAX_REPLICAS

_BITS = 24  # what a float32 holds exactly
_SOBOL_DIMENSIONS = 32


def hash_splitmix64(values: Tensor) -> Tensor:
    """Return the SplitMix64 hash of int64 `values`, with wraparound."""
    values = values - 0x61C8864680B583EB
    for shift, factor in ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15), (31, 1)):
        values = (values ^ ((values >> shift) & ((1 << (64 - shift)) - 1))) * factor
    return values


def compute_content_hashes(pixels: Tensor) -> Tensor:
    """Return an int64 hash of each uint8 image, which depends on its pixels alone."""
    weights = _get_pixel_weights(pixels[0].numel(), pixels.device)
    if torch.compiler.is_exporting():  # ONNX Runtime's CumSum wraps around; ReduceSum does not
        return hash_splitmix64((pixels.flatten(1).long() * weights).cumsum(1)[:, -1])
    if pixels.is_cpu:  # NumPy widens the pixels in its buffer, with no int64 copy
        array, weight_array = pixels.numpy(), weights.view(pixels.shape[1:]).numpy()
        if pixels.stride(1) == 1:  # the sum is faster where both have one layout
            array, weight_array = (
                array.transpose(0, 2, 3, 1),
                weight_array.transpose(1, 2, 0).copy(),
            )
        return hash_splitmix64(torch.from_numpy(np.einsum("nijk,ijk->n", array, weight_array)))
    chunks = pixels.split(max(1, (1 << 25) // len(weights)))
    return hash_splitmix64(torch.cat([c.flatten(1).long().mul_(weights).sum(1) for c in chunks]))


@cache
def _get_pixel_weights(count: int, device: torch.device) -> Tensor:
    return hash_splitmix64(torch.arange(count, device=device)) | 1


@cache
def _get_sobol_points(device: torch.device) -> Tensor:
    points = torch.quasirandom.SobolEngine(_SOBOL_DIMENSIONS).draw(MAX_REPLICAS)
    return (points * 2**_BITS).long().to(device)


class Draws:
    """A stream of uniform numbers in [0, 1) for each image of a batch."""

    def __init__(self, keys: Tensor, replica: Tensor, stratified: bool = False) -> None:
        self.keys, self.replica, self.stratified = keys, replica, stratified
        self.replica_keys = hash_splitmix64(keys ^ hash_splitmix64(replica))
        self.slots_used = self.dimensions_used = 0

    def select_rows(self, rows: Tensor) -> Draws:
        """Return the streams of the images at `rows`, reset to their start."""
        return Draws(self.keys[rows], self.replica[rows], self.stratified)

    def draw_independent(self, count: int) -> Tensor:
        """Return (images, count) numbers that are independent between replicas."""
        return self._draw_bits(self.replica_keys, count) / 2**_BITS

    def draw_stratified(self, count: int) -> Tensor:
        """Return (images, count) numbers that cover [0, 1) evenly over an image's replicas.

        They follow a Sobol sequence under a random digital shift, so each alone is still uniform.
        """
        first, self.dimensions_used = self.dimensions_used, self.dimensions_used + count
        if not self.stratified or self.dimensions_used > _SOBOL_DIMENSIONS:
            return self.draw_independent(count)
        points = _get_sobol_points(self.keys.device)[self.replica, first : self.dimensions_used]
        return (points ^ self._draw_bits(self.keys, count)) / 2**_BITS

    def _draw_bits(self, keys: Tensor, count: int) -> Tensor:
        slots = torch.arange(self.slots_used, self.slots_used + count, device=keys.device)
        self.slots_used += count
        return hash_splitmix64(keys[:, None] + hash_splitmix64(slots)) & (2**_BITS - 1)


def seed_globals(seed: int) -> None:
    """Seed the global generators of torch (CPU), NumPy and `random`."""
    torch.default_generator.manual_seed(seed % 2**32)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def restore_random_state() -> Iterator[None]:
    """Restore the generators of `seed_globals` when the block exits."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
