"""Inspection of a network's head, features, stages and classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..errors import UserError, get_first_line
from ..networks.copies import copy_for_inference
from ..networks.cosine import CosineHead
from .extractor import FeatureExtractor


@dataclass(frozen=True)
class ModelInfo:
    """The outputs that a network provides.

    Attributes:
        head: A detached float32 `nn.Linear` or `CosineHead` on the CPU that maps the features to
            the logits, or None if no such layer reproduces them.
        stage_names: The modules whose pooled outputs are `Outputs.stages`.
        feature_size: The feature width, or None if the network gives logits only.
        class_names: The name of each logit, from the network's `class_names` attribute.
        class_count: The number of logits. A single sigmoid logit counts as two.
    """

    head: nn.Module | None
    stage_names: tuple[str, ...]
    feature_size: int | None
    class_names: tuple[str, ...] | None
    class_count: int


def inspect_model(
    network: nn.Module, example: int | Tensor, layers: Sequence[str] | None = None
) -> ModelInfo:
    """Run a copy of `network`, and describe its outputs.

    `example` is a batch of inputs on the network's device, or the size of synthetic images.

    Raises:
        UserError: If the network fails on `example`, or returns probabilities.
    """
    extractor, (logits, features, *_) = run_example(network, example, layers)
    _reject_probabilities(extractor, logits, features)
    class_names = getattr(network, "class_names", None)
    has_names = isinstance(class_names, list | tuple) and len(class_names) == logits.shape[1]
    return ModelInfo(
        head=_create_equivalent_head(extractor, logits, features),
        stage_names=extractor.layers,
        feature_size=features.shape[1] or None,
        class_names=tuple(map(str, class_names or ())) if has_names else None,
        class_count=logits.shape[1],
    )


@torch.no_grad()
def run_example(
    network: nn.Module, example: int | Tensor, layers: Sequence[str] | None = None
) -> tuple[FeatureExtractor, list[Tensor]]:
    """Return an extractor on a float32 copy of `network`, and its outputs for `example`."""
    if not isinstance(example, Tensor):
        shape = (2 if example <= 512 else 1, 3, example, example)
        example = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    network = copy_for_inference(network).to(example.device, torch.float32)
    extractor, image_size = FeatureExtractor(network, layers), example.shape[-1]
    try:
        return extractor, extractor(example.float())
    except UserError:
        raise
    except (RuntimeError, AssertionError, ValueError) as error:
        reason = get_first_line(error)
        raise UserError(f"The network fails on images of {image_size} px: {reason}") from error


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    # NaN counts as equal: the backbone reports it with a more specific message.
    tolerance = 1e-5 * float(expected.nan_to_num().abs().max())
    return actual.shape == expected.shape and actual.allclose(expected, 1e-4, tolerance, True)


@torch.no_grad()
def _reject_probabilities(extractor: FeatureExtractor, logits: Tensor, features: Tensor) -> None:
    is_softmax = logits.min() >= 0 and (logits.sum(1) - 1).abs().max() < 1e-5
    if is_softmax or logits.logsumexp(1).abs().max() < 1e-5:
        raise UserError("The network ends in a softmax. Detectors need its logits: remove it.")
    head = extractor.head
    if extractor.is_binary and head is not None and head.in_features == features.shape[1]:
        output = 2 * logits[:, 1:]
        if output.isfinite().all() and _is_close(head(features).sigmoid(), output):
            raise UserError("The network ends in a sigmoid. Detectors need its logit: remove it.")


@torch.no_grad()
def _create_equivalent_head(
    extractor: FeatureExtractor, logits: Tensor, features: Tensor
) -> nn.Module | None:
    """Return a new layer that maps `features` to `logits`, or None."""
    weight = extractor.head_weight
    if weight is None or weight.shape[1] != features.shape[1]:
        return None
    logits, features = logits.cpu(), features.cpu()
    head: nn.Module
    if isinstance(extractor.head, CosineHead):
        with torch.random.fork_rng([]):
            head = CosineHead(weight.shape[1], len(weight), extractor.head.temperature)
        head.load_state_dict({"weight": weight})
        return head.requires_grad_(False).eval() if _is_close(head(features), logits) else None
    for bias in _list_bias_candidates(extractor, len(weight)):
        state = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
        if extractor.is_binary:
            state = {key: torch.cat([-value / 2, value / 2]) for key, value in state.items()}
        with torch.random.fork_rng([]):
            head = nn.Linear(weight.shape[1], len(state["weight"]), bias is not None)
        head.load_state_dict(state)
        if _is_close(head(features), logits):
            return head.requires_grad_(False).eval()
    return None


def _list_bias_candidates(extractor: FeatureExtractor, logit_count: int) -> list[Tensor | None]:
    if isinstance(extractor.head, nn.Linear):
        return [extractor.head.bias]
    tensors = (*extractor.network.parameters(), *extractor.network.buffers())
    return [*(tensor for tensor in reversed(tensors) if tensor.shape == (logit_count,)), None]
