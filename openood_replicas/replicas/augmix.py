"""AugMix (Hendrycks et al., 2020) with torchvision's operations, and a draw for each image."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import validate_range
from .draws import Draws
from .steps import Step, create_rotation_maps, shift_images, warp_images

# An operation takes uint8 images and a level for each, from -9 to 9. Some ignore the sign.
Operation = Callable[[Tensor, Tensor], Tensor]
_CHAINS, _DEPTH = 3, 3


def _expand_per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def _truncate_to_uint8(values: Tensor) -> Tensor:
    return values.clamp_(0, 255).to(torch.uint8)


def _interpolate_images(pixels: Tensor, other: Tensor, level: Tensor) -> Tensor:
    return _truncate_to_uint8(
        pixels.float()
        .mul_(_expand_per_image(1 + level / 10))
        .sub_(other * _expand_per_image(level / 10))
    )


def _to_grayscale(pixels: Tensor) -> Tensor:
    red, green, blue = pixels.float().split(1, 1)
    return red.mul_(0.2989).add_(green.mul_(0.587)).add_(blue.mul_(0.114)).floor_()


def _shear_x(pixels: Tensor, level: Tensor) -> Tensor:
    slope, one, zero = level / 30, torch.ones_like(level), torch.zeros_like(level)
    corner_offset = slope * pixels.shape[2] / 2
    return warp_images(pixels, torch.stack([one, slope, corner_offset, zero, one, zero], 1))


def _shear_y(pixels: Tensor, level: Tensor) -> Tensor:
    slope, one, zero = level / 30, torch.ones_like(level), torch.zeros_like(level)
    corner_offset = slope * pixels.shape[3] / 2
    return warp_images(pixels, torch.stack([one, zero, zero, slope, one, corner_offset], 1))


def _translate_x(pixels: Tensor, level: Tensor) -> Tensor:
    right = (level * pixels.shape[3] / 27).long()
    return shift_images(pixels, torch.zeros_like(right), right, (0, pixels.shape[3] // 3))


def _translate_y(pixels: Tensor, level: Tensor) -> Tensor:
    down = (level * pixels.shape[2] / 27).long()
    return shift_images(pixels, down, torch.zeros_like(down), (pixels.shape[2] // 3, 0))


def _apply_rotate(pixels: Tensor, level: Tensor) -> Tensor:
    return warp_images(pixels, create_rotation_maps(level * 30 / 9))


def _adjust_brightness(pixels: Tensor, level: Tensor) -> Tensor:
    return _truncate_to_uint8(pixels.float().mul_(_expand_per_image(1 + level / 10)))


def _adjust_color(pixels: Tensor, level: Tensor) -> Tensor:
    return _interpolate_images(pixels, _to_grayscale(pixels), level)


def _adjust_contrast(pixels: Tensor, level: Tensor) -> Tensor:
    # Summed as integers: a float sum would depend on how the batch is split among threads.
    total = _to_grayscale(pixels).sum(3).long().sum((1, 2))
    return _interpolate_images(
        pixels, _expand_per_image(total / (pixels.shape[2] * pixels.shape[3])), level
    )


def _adjust_sharpness(pixels: Tensor, level: Tensor) -> Tensor:
    values = pixels.float()
    rows = (values[..., :-2, :] + values[..., 1:-1, :]).add_(values[..., 2:, :])
    box = (rows[..., :-2] + rows[..., 1:-1]).add_(rows[..., 2:])
    blurred = box.add_(values[..., 1:-1, 1:-1], alpha=4).div_(13).round_()
    result = pixels.clone()
    result[..., 1:-1, 1:-1] = _interpolate_images(pixels[..., 1:-1, 1:-1], blurred, level)
    return result


def _apply_posterize(pixels: Tensor, level: Tensor) -> Tensor:
    dropped = 4 + (level.abs() * 4 / 9).round().long()
    return pixels & _expand_per_image((256 - 2**dropped).to(torch.uint8))


def _apply_solarize(pixels: Tensor, level: Tensor) -> Tensor:
    threshold = ((9 - level.abs()) * 255 / 9).ceil().to(torch.uint8)
    return pixels ^ (pixels >= _expand_per_image(threshold)).view(torch.uint8).mul_(255)


def _apply_autocontrast(pixels: Tensor, level: Tensor) -> Tensor:
    low, high = pixels.amin((2, 3), keepdim=True), pixels.amax((2, 3), keepdim=True)
    scale = (255 / (high - low)).where(high > low, 1)
    return _truncate_to_uint8((pixels - low * (high > low)).float().mul_(scale))


def _apply_equalize(pixels: Tensor, level: Tensor) -> Tensor:
    values = pixels.flatten(2).long()
    ones = torch.ones((), dtype=torch.int32, device=pixels.device).expand_as(values)
    counts = ones.new_zeros(*values.shape[:2], 256).scatter_add_(2, values, ones)
    brightest = counts.gather(2, pixels.amax((2, 3))[..., None].long())
    step = (values.shape[2] - brightest) // 255
    table = ((counts.cumsum(2) - counts + step // 2) // step.clamp(min=1)).clamp_(max=255)
    table = table.where(step > 0, torch.arange(256, device=pixels.device))
    return table.to(torch.uint8).gather(2, values).view(pixels.shape)


# These change nothing at level 0, so that case is skipped.
_SIGNED: list[Operation] = [_shear_x, _shear_y, _translate_x, _translate_y, _apply_rotate]
_SIGNED += [_adjust_brightness, _adjust_color, _adjust_contrast, _adjust_sharpness]
OPERATIONS: list[Operation] = [
    *_SIGNED,
    _apply_posterize,
    _apply_solarize,
    _apply_autocontrast,
    _apply_equalize,
]


@dataclass(frozen=True)
class AugMix(Step, name="augmix"):
    """Mix the image with three chains of one to three random operations."""

    severity: int = 3
    rotates = True

    def __post_init__(self) -> None:
        validate_range("augmix.severity", self.severity, 1, 10, whole=True)

    def __call__(self, pixels: Tensor, draws: Draws) -> Tensor:
        clean_weight = draws.draw_stratified(1)
        # The gaps between sorted uniform numbers are Dirichlet(1, 1, 1).
        cuts = draws.draw_independent(_CHAINS - 1).sort(1).values
        weights = torch.cat(
            [torch.zeros_like(clean_weight), cuts, torch.ones_like(clean_weight)], 1
        ).diff(dim=1)
        depths = 1 + (draws.draw_independent(_CHAINS) * _DEPTH).long().flatten()
        # Chains stay sorted by their last operation, so that each operation gets one slice.
        chains = pixels = pixels.contiguous()
        positions = torch.arange(len(depths), device=pixels.device) // _CHAINS
        for depth in range(_DEPTH):
            operation_draw, size, sign = draws.draw_independent(3 * _CHAINS).view(-1, 3).unbind(1)
            operation_indices = (operation_draw * len(OPERATIONS)).long()
            levels = (size * self.severity).floor() * (1 - 2 * (sign < 0.5))
            active = (depth < depths) & ((levels != 0) | (operation_indices >= len(_SIGNED)))
            operation_indices, order = operation_indices.where(active, len(OPERATIONS)).sort()
            chains, positions = chains.index_select(0, positions[order]), order.argsort()
            sizes = operation_indices.bincount(minlength=len(OPERATIONS)).tolist()
            groups = zip(OPERATIONS, chains.split(sizes), levels[order].split(sizes), strict=False)
            for operation, group, group_levels in groups:
                if len(group):
                    group.copy_(operation(group, group_levels))
        chains = chains.index_select(0, positions)
        mixed = pixels.float().mul_(_expand_per_image(clean_weight))
        for chain, weight in enumerate((weights * (1 - clean_weight)).unbind(1)):
            mixed += chains[chain::_CHAINS].float().mul_(_expand_per_image(weight))
        return _truncate_to_uint8(mixed)
