"""OpenOOD's network interface, and the registry of architectures."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import UserError, validate_choices, validate_range
from .cosine import CosineHead


def to_grayscale(images: Tensor) -> Tensor:
    """Convert (N, 3, H, W) `images` to one channel as Pillow's mode "L" does, without rounding.

    The conversion commutes with normalization by one mean and std, and is exact for gray images.
    """
    if images.shape[1] != 3:
        return images
    red, green, blue = images.split(1, dim=1)
    return green + 0.299 * (red - green) + 0.114 * (blue - green)


Stage = Callable[[Tensor], Tensor]


class Rectifier(nn.Module):
    """A ReLU where OpenOOD has `F.relu`. It is no `nn.ReLU`, because `gram` hooks all of those."""

    def __init__(self) -> None:
        super().__init__()
        self.inplace = True

    def forward(self, x: Tensor) -> Tensor:
        return x.relu_()


class Network(nn.Module):
    """A classifier. Subclasses implement `get_stages`, and call `add_head` after adding layers."""

    stem_weight: ClassVar[str] = "conv1.weight"  # its output channels are the width
    head_name: ClassVar[str] = "fc"  # for any other name, `fc` is a property
    early_stages: ClassVar[tuple[str, ...]]  # modules that end each stage but the last
    last_stage: ClassVar[tuple[str, ...]]  # modules that fine-tuning trains
    fc: nn.Linear | CosineHead
    arch: str
    training_record: dict[str, Any]  # set by `load_classifier`

    def add_head(self, feature_size: int, num_classes: int) -> None:
        self.feature_size = feature_size
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.set_head(nn.Linear(feature_size, num_classes))

    def set_head(self, head: nn.Module) -> None:
        parent, _, name = self.head_name.rpartition(".")
        self.get_submodule(parent).add_module(name, head)

    @property
    def width(self) -> int:
        return len(self.get_parameter(self.stem_weight))

    def get_stages(self) -> list[Stage]:
        """Return the stem and each stage, in execution order."""
        raise NotImplementedError

    def _adapt_channels(self, images: Tensor) -> Tensor:
        stem = self.get_submodule(self.stem_weight.removesuffix(".weight"))
        return to_grayscale(images) if stem.in_channels == 1 else images

    def classify_feature_map(self, last_map: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and the pooled `last_map`, in at least float32."""
        with torch.autocast(last_map.device.type, enabled=False):
            pooled = self.avgpool(last_map.to(torch.promote_types(last_map.dtype, torch.float32)))
            return self.fc(pooled.flatten(1)), pooled

    def forward(
        self, x: Tensor, return_feature: bool = False, return_feature_list: bool = False
    ) -> Any:
        x = self._adapt_channels(x)
        maps = []
        for stage in self.get_stages():
            x = stage(x)
            if return_feature_list:  # for a large image, each map takes 100 MB or more
                maps.append(x)
        logits, pooled = self.classify_feature_map(x)
        if return_feature:
            return logits, pooled.flatten(1)
        return (logits, [*maps[:-1], pooled]) if return_feature_list else logits

    def forward_threshold(self, x: Tensor, threshold: float) -> Tensor:
        return self.fc(self(x, return_feature=True)[1].clip(max=threshold))

    def intermediate_forward(self, x: Tensor, layer_index: int) -> Tensor:
        if not 1 <= layer_index <= len(self.early_stages) + 1:
            raise UserError(f"{type(self).__name__} has no stage {layer_index}.")
        x = self._adapt_channels(x)
        for stage in self.get_stages()[: layer_index + 1]:
            x = stage(x)
        return x

    def get_fc(self) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(self.fc, CosineHead):
            raise UserError(
                "This postprocessor rebuilds logits as W f + b, which a cosine head does not "
                "compute. Use a network with a linear head."
            )
        weight = self.fc.weight.detach().cpu()
        bias = weight.new_zeros(len(weight)) if self.fc.bias is None else self.fc.bias
        return weight.numpy(), bias.detach().cpu().numpy()

    def get_fc_layer(self) -> nn.Module:
        return self.get_submodule(self.head_name)


Builder = Callable[..., Network]
_BUILDERS: dict[str, Builder] = {}


def architecture(builder: Builder, name: str | None = None) -> Builder:
    """Register `builder(num_classes, width)` under `name` or its name, and a `_cosine` variant."""
    _BUILDERS[name or builder.__name__] = builder
    return builder


def list_architectures() -> list[str]:
    """Return the names of the built-in architectures."""
    return [name + head for name in _BUILDERS for head in ("", "_cosine")]


def build_network(
    arch: str, num_classes: int, width: int | None = None, temperature: float | None = None
) -> Network:
    """Return the built-in architecture `arch` with random weights."""
    validate_choices("architecture", [arch], list_architectures())
    builder = _BUILDERS[arch.removesuffix("_cosine")]
    if width is not None and width != _get_default_width(builder):
        validate_range("The network's width", width, 2, 512, whole=True)
    network = builder(num_classes) if width is None else builder(num_classes, width)
    if arch.endswith("_cosine"):
        network.set_head(CosineHead(network.feature_size, num_classes, temperature))
    elif temperature is not None:
        raise UserError(f"Only a cosine head has a temperature, and {arch} has a linear one.")
    network.arch = arch
    return network


def _get_default_width(builder: Builder) -> int | None:
    parameters = list(inspect.signature(builder).parameters.values())
    return parameters[1].default if len(parameters) > 1 else None


def require_width(width: int, expected_width: int) -> None:
    """Raise a UserError unless `width` equals `expected_width`."""
    if width != expected_width:
        raise UserError(f"This architecture comes in width {expected_width} only, not {width}.")
