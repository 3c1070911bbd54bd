import re

import pytest
import torch
from support import create_random_pixels
from torchvision import transforms
from torchvision.transforms import functional
from torchvision.transforms.autoaugment import _apply_op

from openood_replicas.replicas import augmix
from openood_replicas.replicas.recipe import load_recipe
from openood_replicas.replicas.sampler import Sampler
from openood_replicas.replicas.steps import create_rotation_maps, warp_images

SPACE = transforms.AugMix()._augmentation_space(10, (40, 52))
OPERATIONS = {re.sub("_adjust|_apply|_", "", op.__name__): op for op in augmix.OPERATIONS}


@pytest.mark.parametrize("name", SPACE)
def test_operation_matches_torchvision(name):
    magnitudes, signed = SPACE[name]
    levels = torch.arange(-9.0, 10.0)
    pixels = create_random_pixels(len(levels), 52)[:, :, :40] // 2 + 20
    pixels[0, 0] = 7  # a flat channel
    for image, level, actual in zip(
        pixels, levels, OPERATIONS[name.lower()](pixels, levels), strict=True
    ):
        magnitude = float(magnitudes[int(level.abs())]) if magnitudes.ndim else 0.0
        magnitude *= -1 if signed and level < 0 else 1
        expected = _apply_op(image, name, magnitude, transforms.InterpolationMode.BILINEAR, None)
        assert (actual.int() - expected.int()).abs().max() <= 1, level


def test_rotation_matches_torchvision():
    pixels = create_random_pixels(1, 28)
    assert torch.equal(
        warp_images(pixels, create_rotation_maps(torch.tensor([23.0])), "nearest"),
        functional.rotate(pixels, 23),
    )


def test_augmix_strength_matches_torchvision():
    image = functional.resize(create_random_pixels(1, 4), [24, 24])
    sampler = Sampler(load_recipe({"steps": [{"augmix": {"severity": 5}}]}), "random")
    actual = sampler(image, range(1000))[:, 0].float()
    torch.manual_seed(0)
    expected = torch.cat([transforms.AugMix(5)(image) for _ in range(1000)]).float()
    assert abs(actual.mean() / expected.mean() - 1) < 0.01
    assert abs((actual - image).abs().mean() / (expected - image).abs().mean() - 1) < 0.1
