"""torchvision's MobileNetV2, RegNet, Swin and ViT with OpenOOD's network interface."""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .base import Network, Stage, architecture, require_width

_STAGE_ENDS = (3, 6, 13, 18)  # MobileNetV2's last block at each resolution


class MobileNetV2(Network):
    """torchvision's MobileNetV2, with the head named `fc`."""

    stem_weight = "features.0.0.weight"
    early_stages = tuple(f"features.{index}" for index in _STAGE_ENDS[:-1])
    last_stage = tuple(f"features.{index}" for index in range(14, 19))

    def __init__(self, num_classes: int) -> None:
        from torchvision.models import get_model  # slow to import

        super().__init__()
        model = get_model("mobilenet_v2")
        self.features = model.features
        self.add_head(model.last_channel, num_classes)

    def get_stages(self) -> list[Stage]:
        bounds = (0, 1, *(end + 1 for end in _STAGE_ENDS))
        return [self.features[start:stop] for start, stop in pairwise(bounds)]


@architecture
def mobilenet_v2(num_classes: int, width: int = 32) -> Network:
    """Build MobileNetV2."""
    require_width(width, 32)
    return MobileNetV2(num_classes)


class RegNet(Network):
    """The layers of a torchvision RegNet `model`, with a new head."""

    stem_weight = "stem.0.weight"
    early_stages = tuple(f"trunk_output.block{index}" for index in (1, 2, 3))
    last_stage = ("trunk_output.block4",)

    def __init__(self, model: Any, num_classes: int) -> None:
        super().__init__()
        self.stem, self.trunk_output = model.stem, model.trunk_output
        self.add_head(model.fc.in_features, num_classes)

    def get_stages(self) -> list[Stage]:
        return [self.stem, *self.trunk_output]


@architecture
def regnet(num_classes: int, width: int = 32) -> Network:
    """Build RegNetY-16GF."""
    from torchvision.models import regnet as regnet_module  # slow to import

    require_width(width, 32)
    # Listed explicitly: torchvision derives them with tensors, which the meta device cannot read.
    blocks = regnet_module.BlockParams(
        depths=[2, 4, 11, 1],
        widths=[224, 448, 1232, 3024],
        group_widths=[112] * 4,
        bottleneck_multipliers=[1.0] * 4,
        strides=[2] * 4,
        se_ratio=0.25,
    )
    return RegNet(regnet_module.RegNet(blocks), num_classes)


class Swin(Network):
    """The layers of a torchvision Swin Transformer `model`, with a new head."""

    stem_weight = "features.0.0.weight"
    head_name = "head"
    early_stages = ("features.1", "features.3", "features.5")
    last_stage = ("features.6", "features.7", "norm")
    output_fmt = "NHWC"  # timm's attribute, which `FeatureExtractor` reads

    def __init__(self, model: nn.Module, feature_size: int, num_classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(*model.get_submodule("features").children())
        self.norm = model.get_submodule("norm")
        self.add_head(feature_size, num_classes)

    @property
    def fc(self) -> nn.Module:  # type: ignore[override]
        return self.get_fc_layer()

    def forward_stem(self, x: Tensor) -> Tensor:
        return self.features[0](x).permute(0, 3, 1, 2)

    def get_stages(self) -> list[Stage]:
        layers = self.features
        parts = layers[1], layers[2:4], layers[4:6], lambda x: self.norm(layers[6:](x))
        return [self.forward_stem, *(partial(_apply_channels_last, part) for part in parts)]


def _apply_channels_last(layers: Stage, x: Tensor) -> Tensor:
    return layers(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


@partial(architecture, name="swin-t")
def swin_t(num_classes: int, width: int = 96) -> Network:
    """Build Swin-T."""
    from torchvision.models import get_model  # slow to import

    require_width(width, 96)
    return Swin(get_model("swin_t"), 768, num_classes)


class VisionTransformer(Network):
    """The layers of a torchvision Vision Transformer `model`, with a new head."""

    stem_weight = "conv_proj.weight"
    head_name = "heads.head"
    early_stages = tuple(f"encoder.layers.encoder_layer_{index}" for index in (2, 5, 8))
    last_stage = (*(f"encoder.layers.encoder_layer_{index}" for index in (9, 10, 11)), "encoder.ln")

    def __init__(self, model: Any, num_classes: int) -> None:
        super().__init__()
        self.class_token, self.conv_proj = model.class_token, model.conv_proj
        self.encoder, self.heads = model.encoder, nn.Sequential()
        self.add_head(model.hidden_dim, num_classes)

    @property
    def fc(self) -> nn.Module:  # type: ignore[override]
        return self.get_fc_layer()

    def forward_stem(self, x: Tensor) -> Tensor:
        patches = self.conv_proj(x).flatten(2).mT
        if patches.shape[1] + 1 != self.encoder.pos_embedding.shape[1]:
            raise RuntimeError("its position embedding is for another size")
        tokens = torch.cat([self.class_token.expand(x.shape[0], -1, -1), patches], 1)
        return (tokens + self.encoder.pos_embedding).mT[..., None]

    def get_stages(self) -> list[Stage]:
        *early, last = (self.encoder.layers[start : start + 3] for start in (0, 3, 6, 9))
        # The feature is the class token alone.
        parts = *early, lambda tokens: self.encoder.ln(last(tokens)[:, :1])
        return [self.forward_stem, *(partial(_apply_to_tokens, part) for part in parts)]


def _apply_to_tokens(layers: Stage, x: Tensor) -> Tensor:
    return layers(x[..., 0].mT).mT[..., None]


@partial(architecture, name="vit-b-16")
def vit_b_16(num_classes: int, width: int = 768) -> Network:
    """Build ViT-B/16."""
    from torchvision.models import get_model  # slow to import

    require_width(width, 768)
    return VisionTransformer(get_model("vit_b_16"), num_classes)
