"""The steps of a recipe. Each maps uint8 (N, 3, H, W) to the same, with a draw for each image."""

import math
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..device import get_constant
from ..errors import UserError, validate_range
from .draws import Draws


def to_uint8(values: Tensor) -> Tensor:
    """Round and clamp `values` in place, and return them as uint8."""
    return values.round_().clamp_(0, 255).to(torch.uint8)


def shift_images(pixels: Tensor, down: Tensor, right: Tensor, max_shift: tuple[int, int]) -> Tensor:
    """Move each image by whole pixels, up to `max_shift` (down, right), filling with black."""
    count, _, height, width = pixels.shape
    padded = F.pad(pixels, [max_shift[1], max_shift[1], max_shift[0], max_shift[0]])
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    return windows[
        torch.arange(count, device=pixels.device), :, max_shift[0] - down, max_shift[1] - right
    ]


def create_rotation_maps(degrees: Tensor) -> Tensor:
    """Return the maps for `warp_images` that rotate each image counterclockwise."""
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    zero = torch.zeros_like(cos)
    return torch.stack([cos, -sin, zero, sin, cos, zero], 1)


def warp_images(
    pixels: Tensor, maps: Tensor, mode: str = "bilinear", black_border: bool = True
) -> Tensor:
    """A map (a, b, c, d, e, f) fills pixel (x, y) from (ax + by + c, dx + ey + f).

    Coordinates are in pixels from the center. The grid is built without `affine_grid`, whose
    rounding depends on the size of the batch.
    """
    height, width = pixels.shape[2:]
    x = torch.arange(width, device=pixels.device) - (width - 1) / 2
    y = torch.arange(height, device=pixels.device)[:, None] - (height - 1) / 2
    scale = get_constant((2 / width, 2 / height), maps.device)[:, None]
    along_x, along_y, shift = (maps.view(-1, 2, 3) * scale)[..., None, None].unbind(2)
    grid = (along_x * x + (along_y * y + shift)).permute(0, 2, 3, 1)
    if not black_border:  # repeat the edge; MPS has no such padding mode
        edge = get_constant((1 - 1 / width, 1 - 1 / height), maps.device)
        grid = grid.clamp(-edge, edge)
    return to_uint8(F.grid_sample(pixels.float(), grid, mode, align_corners=False))


STEPS: dict[str, type[Step]] = {}


def _select_images(condition: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """`torch.where` for each image, in bit operations, which a CPU does far faster on uint8."""
    return (first ^ second).bitwise_and_(condition.view(-1, 1, 1, 1).to(torch.uint8) * 255) ^ second


@dataclass(frozen=True)
class Step:
    """The base of a step. Its dataclass fields are its YAML settings."""

    rotates: ClassVar[bool] = False

    def __init_subclass__(cls, name: str) -> None:
        STEPS[name] = cls

    def __call__(self, pixels: Tensor, draws: Draws) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Crop(Step, name="crop"):
    """Pad with black, then crop back to size at a random offset."""

    padding: int = 4

    def __post_init__(self) -> None:
        validate_range("crop.padding", self.padding, 0, 256, whole=True)

    def __call__(self, pixels: Tensor, draws: Draws) -> Tensor:
        down, right = (
            self.padding - (draws.draw_stratified(2) * (2 * self.padding + 1)).long()
        ).unbind(1)
        return shift_images(pixels, down, right, (self.padding, self.padding))


@dataclass(frozen=True)
class Flip(Step, name="flip"):
    """Mirror left to right, half of the time."""

    def __call__(self, pixels: Tensor, draws: Draws) -> Tensor:
        return _select_images(draws.draw_stratified(1) < 0.5, pixels.flip(3), pixels)


@dataclass(frozen=True)
class Pixels(Step, name="pixels"):
    """Give `count` pixels, drawn with replacement, a uniformly random color."""

    count: int = 5

    def __post_init__(self) -> None:
        validate_range("pixels.count", self.count, 0, 4096, whole=True)

    def __call__(self, pixels: Tensor, draws: Draws) -> Tensor:
        flat = pixels.flatten(2).clone()
        positions = (draws.draw_independent(self.count) * flat.shape[2]).long()
        colors = (draws.draw_independent(3 * self.count) * 256).to(torch.uint8)
        images = torch.arange(flat.shape[0], device=flat.device)
        for i in range(self.count):  # in turn, so that a position drawn twice has one outcome
            flat[images, :, positions[:, i]] = colors[:, 3 * i : 3 * i + 3]
        return flat.reshape(pixels.shape)


@dataclass(frozen=True)
class ResizedCrop(Step, name="resized_crop"):
    """Enlarge a random box with at least `min_area` of the image and a random aspect ratio."""

    min_area: float = 0.7
    max_ratio: float = 4 / 3

    def __post_init__(self) -> None:
        validate_range("resized_crop.min_area", self.min_area, 0.01, 1)
        validate_range("resized_crop.max_ratio", self.max_ratio, 1, 10)

    def __call__(self, pixels: Tensor, draws: Draws) -> Tensor:
        x_draw, y_draw, area_draw, ratio_draw = draws.draw_stratified(4).unbind(1)
        area = self.min_area + area_draw * (1 - self.min_area)
        max_log_ratio = torch.clamp(
            -area.log(), max=math.log(self.max_ratio)
        )  # keeps the box inside
        ratio = torch.exp((2 * ratio_draw - 1) * max_log_ratio)
        width, height = (area * ratio).sqrt(), (area / ratio).sqrt()
        x = (x_draw - 0.5) * (1 - width) * pixels.shape[3]
        y = (y_draw - 0.5) * (1 - height) * pixels.shape[2]
        zero = torch.zeros_like(x)
        return warp_images(
            pixels, torch.stack([width, zero, x, zero, height, y], 1), black_border=False
        )


@dataclass(frozen=True)
class Rotate(Step, name="rotate"):
    """Rotate by up to `degrees` either way: nearest pixel, black corners, as RandomRotation."""

    degrees: float = 30
    rotates = True

    def __post_init__(self) -> None:
        validate_range("rotate.degrees", self.degrees, 0, 180)

    def __call__(self, pixels: Tensor, draws: Draws) -> Tensor:
        return warp_images(
            pixels,
            create_rotation_maps((2 * draws.draw_stratified(1)[:, 0] - 1) * self.degrees),
            "nearest",
        )


@dataclass(frozen=True)
class Dihedral(Step, name="dihedral"):
    """One of the eight flips and quarter turns of a square. Eight stratified replicas get all."""

    rotates = True

    def __call__(self, pixels: Tensor, draws: Draws) -> Tensor:
        if pixels.shape[2] != pixels.shape[3]:
            height, width = pixels.shape[2:]
            raise UserError(f"The dihedral step needs square images, got {width} x {height} px.")
        choice = (draws.draw_stratified(1) * 8).long()
        pixels = _select_images(choice & 4 > 0, pixels.transpose(2, 3), pixels)
        pixels = _select_images(choice & 2 > 0, pixels.flip(2), pixels)
        return _select_images(choice & 1 > 0, pixels.flip(3), pixels)


@cache
def _get_stain_projections(device: torch.device) -> Tensor:
    """Return (stains, 3, 3): the projection of an optical density onto each stain."""
    # Optical densities of the three stains in red, green and blue (Ruifrok and Johnston, 2001).
    stains = torch.tensor([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
    return torch.einsum("is,so->sio", stains.inverse(), stains).to(device)


@dataclass(frozen=True)
class Stain(Step, name="stain"):
    """Scale the hematoxylin, eosin and residual densities, each by up to `strength` either way."""

    strength: float = 0.05

    def __post_init__(self) -> None:
        validate_range("stain.strength", self.strength, 0, 1)

    def __call__(self, pixels: Tensor, draws: Draws) -> Tensor:
        projections = _get_stain_projections(pixels.device)
        gains = 1 + self.strength * (2 * draws.draw_stratified(3) - 1)
        # Sums, not matrix products, whose rounding depends on the size of the batch.
        mixing = sum(gains[:, s, None, None] * projections[s] for s in range(3))[..., None, None]  # type: ignore[index]
        density = torch.log((pixels.float() + 1) / 256)
        mixed = torch.zeros_like(density)
        for channel in range(3):
            mixed += density[:, channel, None] * mixing[:, channel]
        return to_uint8(mixed.exp() * 256 - 1)
