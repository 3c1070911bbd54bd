"""The extra backbone: a frozen, published network that takes the classifier's pixels."""

import torch.nn.functional as F
from torch import Tensor, nn

from ..data.preprocessing import Normalization
from ..errors import UserError
from ..networks.hub import build_hub, check_patches
from ..networks.loading import Record
from .heads import replace_head
from .model import Model, get_code_identifier

_SMALL_SIZE, _LARGE_SIZE = 112, 224  # multiples of the patch sizes 8, 14 and 16; 224 also of 32


class Resize(nn.Module):
    """Bicubic resizing of (N, 3, H, W) inputs to `size`."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, inputs: Tensor) -> Tensor:
        antialias = inputs.shape[-1] > self.size
        return F.interpolate(inputs, (self.size, self.size), mode="bicubic", antialias=antialias)


def load_extra_model(arch: str, classifier: Model, class_count: int) -> Model:
    """Return the published network `arch`, with an unfitted probe, for `classifier`'s pixels."""
    size = _SMALL_SIZE if classifier.resize_crop.image_size <= _SMALL_SIZE else _LARGE_SIZE
    network, record = build_hub(arch, size=size)
    try:
        check_patches(network, size)
    except UserError:
        size = _LARGE_SIZE
        network, record = build_hub(arch, size=size)
    return assemble_extra_model(network, record | {"input_size": size}, classifier, class_count)


def assemble_extra_model(
    network: nn.Module, record: Record, classifier: Model, class_count: int
) -> Model:
    """Put a `Resize` before `network`, and an unfitted probe in place of its head."""
    arch, size = record["arch"], record["input_size"]
    frozen = replace_head(network, size, class_count)
    frozen.backbone = nn.Sequential(Resize(size), frozen.backbone).eval()
    return Model(
        network=frozen,
        arch=arch,
        resize_crop=classifier.resize_crop,
        normalization=Normalization(**record["normalisation"]),
        recipe=None,
        code=get_code_identifier(frozen, arch),
        notes={"input_size": size},
        hub_config=record.get("hub_config"),
        config=classifier.config,
    )
