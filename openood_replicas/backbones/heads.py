"""Removal of a network's head, so that a linear probe can replace it."""

import torch
from torch import nn

from ..errors import UserError
from ..networks.base import Network
from ..networks.copies import copy_for_inference
from ..networks.frozen import FrozenClassifier, join_heads
from .inspection import run_example


def is_headless(network: nn.Module, image_size: int, num_classes: int) -> bool:
    """Return whether the output comes from no head layer and its width is not `num_classes`."""
    if isinstance(network, Network | FrozenClassifier):
        return False
    if hasattr(network, "reset_classifier"):  # a timm model
        return not network.num_classes
    extractor, (output, *_) = run_example(network, image_size, ())
    return extractor.head is None and output.shape[1] != num_classes


def replace_head(network: nn.Module, image_size: int, num_classes: int) -> FrozenClassifier:
    """Return a CPU copy of `network` with an unfitted linear layer in place of its head."""
    joined = join_heads(copy_for_inference(network).cpu().float())
    backbone = joined.backbone if isinstance(joined, FrozenClassifier) else joined
    if callable(reset_classifier := getattr(backbone, "reset_classifier", None)):  # a timm model
        reset_classifier(0)
    extractor, (output, features) = run_example(backbone, image_size, ())
    if extractor.head is not None and backbone is joined and reset_classifier is None:
        for name, module in extractor.network.named_modules(remove_duplicate=False):
            if module is extractor.head:
                backbone.set_submodule(name, nn.Identity())
        extractor, (output, _) = run_example(backbone, image_size, ())
        if output.shape != features.shape or not torch.allclose(output, features, 1e-3, 1e-5):
            raise UserError(
                "The network does more than apply a linear layer to its feature, so a probe cannot "
                "replace its head. Pass a network that returns the feature."
            )
    return FrozenClassifier(backbone, 1 if extractor.is_binary else output.shape[1], num_classes)
