"""ResNets and DenseNet-BC-100 with the state_dict keys of OpenOOD's networks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import Network, Rectifier, Stage, architecture, require_width

_LAYERS_PER_BLOCK = 16


class Bottleneck(nn.Module):
    """A DenseNet layer that appends `growth_rate` channels to its input."""

    def __init__(self, in_channels: int, growth_rate: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(in_channels)
        self.conv1 = nn.Conv2d(in_channels, 4 * growth_rate, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(4 * growth_rate)
        self.conv2 = nn.Conv2d(4 * growth_rate, growth_rate, 3, padding=1, bias=False)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.relu(self.bn2(self.conv1(self.relu(self.bn1(x)))))
        return torch.cat([x, self.conv2(hidden)], 1)


class DenseBlock(nn.Module):
    """A sequence of 16 bottleneck layers."""

    def __init__(self, in_channels: int, growth_rate: int) -> None:
        super().__init__()
        layers = (
            Bottleneck(in_channels + i * growth_rate, growth_rate) for i in range(_LAYERS_PER_BLOCK)
        )
        self.layer = nn.Sequential(*layers)
        self.out_channels = in_channels + _LAYERS_PER_BLOCK * growth_rate

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)


class Transition(nn.Module):
    """Halves the channel count and the resolution."""

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(in_channels)
        self.conv1 = nn.Conv2d(in_channels, in_channels // 2, 1, bias=False)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        x = self.relu(self.bn1(x))
        if self.conv1._forward_hooks:  # `gram` reads the map before pooling
            return F.avg_pool2d(self.conv1(x), 2)
        # Pooling commutes with a 1x1 convolution, and pooling first quarters its cost.
        return self.conv1(F.avg_pool2d(x, 2))


class DenseNet3(Network):
    """DenseNet-BC-100 for 32 px images."""

    early_stages = ("trans1", "trans2")
    last_stage = ("block3", "bn1")

    def __init__(self, num_classes: int, growth_rate: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 2 * growth_rate, 3, padding=1, bias=False)
        self.block1 = DenseBlock(2 * growth_rate, growth_rate)
        self.trans1 = Transition(self.block1.out_channels)
        self.block2 = DenseBlock(self.block1.out_channels // 2, growth_rate)
        self.trans2 = Transition(self.block2.out_channels)
        self.block3 = DenseBlock(self.block2.out_channels // 2, growth_rate)
        self.bn1 = nn.BatchNorm2d(self.block3.out_channels)
        self.relu = nn.ReLU(inplace=True)
        self.add_head(self.block3.out_channels, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def get_stages(self) -> list[Stage]:
        return [
            self.conv1,
            lambda x: self.trans1(self.block1(x)),
            lambda x: self.trans2(self.block2(x)),
            lambda x: self.relu(self.bn1(self.block3(x))),
        ]


@architecture
def densenet3(num_classes: int, width: int = 24) -> Network:
    """Build DenseNet-BC-100 with a growth rate of `width / 2`."""
    return DenseNet3(num_classes, growth_rate=width // 2)


class ResNet(Network):
    """A stem, four residual stages and a head."""

    early_stages = ("layer1", "layer2", "layer3")
    last_stage = ("layer4",)

    def __init__(
        self,
        conv1: nn.Conv2d,
        relu: nn.Module,
        pool: nn.Module,
        stages: list[nn.Sequential],
        feature_size: int,
        num_classes: int,
    ) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv1, nn.BatchNorm2d(conv1.out_channels)
        self.relu, self.maxpool = relu, pool
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.add_head(feature_size, num_classes)

    def forward_stem(self, x: Tensor) -> Tensor:
        return self.maxpool(self.relu(self.bn1(self.conv1(x))))

    def get_stages(self) -> list[Stage]:
        return [self.forward_stem, self.layer1, self.layer2, self.layer3, self.layer4]


class Block(nn.Module):
    """A basic residual block."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.relu = Rectifier()
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.append(nn.Conv2d(in_channels, out_channels, 1, stride, bias=False))
            self.shortcut.append(nn.BatchNorm2d(out_channels))

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        return self.relu(residual.add_(self.shortcut(x)))


def _build_small_image_resnet(depths: tuple[int, ...], num_classes: int, width: int) -> ResNet:
    stages = []
    for level, depth in enumerate(depths):
        channels, stride = width << level, 2 if level else 1
        other_blocks = (Block(channels, channels, 1) for _ in range(depth - 1))
        stages.append(nn.Sequential(Block(channels // stride, channels, stride), *other_blocks))
    stem = nn.Conv2d(3, width, 3, 1, 1, bias=False)
    return ResNet(stem, Rectifier(), nn.Identity(), stages, 8 * width, num_classes)


def _build_torchvision_resnet(name: str, num_classes: int) -> ResNet:
    from torchvision.models import get_model  # slow to import

    model = get_model(name)
    stages = [model.layer1, model.layer2, model.layer3, model.layer4]
    return ResNet(model.conv1, model.relu, model.maxpool, stages, model.fc.in_features, num_classes)


@architecture
def resnet18_32x32(num_classes: int, width: int = 64) -> Network:
    """Build ResNet-18 with a 3x3 stem and no max pooling."""
    return _build_small_image_resnet((2, 2, 2, 2), num_classes, width)


@architecture
def resnet34_32x32(num_classes: int, width: int = 64) -> Network:
    """Build ResNet-34 with a 3x3 stem and no max pooling."""
    return _build_small_image_resnet((3, 4, 6, 3), num_classes, width)


@architecture
def resnet18_224x224(num_classes: int, width: int = 64) -> Network:
    """Build torchvision's ResNet-18."""
    require_width(width, 64)
    return _build_torchvision_resnet("resnet18", num_classes)


@architecture
def resnet50(num_classes: int, width: int = 64) -> Network:
    """Build torchvision's ResNet-50."""
    require_width(width, 64)
    return _build_torchvision_resnet("resnet50", num_classes)
