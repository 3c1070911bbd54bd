"""Substitutes for a network and its loaders, with which a postprocessor runs on stored outputs."""

import copy
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..backbones.extractor import FeatureExtractor
from ..data.benchmark import ID_SPLITS
from ..engine.fit import SourceFitData
from ..introspection import get_parameters
from ..networks.base import Network


@dataclass(frozen=True)
class PrecomputedBatch:
    """Replaces a batch of images. It has no pixels, so a method that needs them fails."""

    logits: Tensor
    features: Tensor

    def __len__(self) -> int:
        return len(self.logits)

    def __getitem__(self, rows: slice) -> PrecomputedBatch:
        if not isinstance(rows, slice):
            raise TypeError("a PrecomputedBatch has no pixels to index")
        return PrecomputedBatch(self.logits[rows], self.features[rows])

    def _ignore_conversion(self, *arguments: Any, **keywords: Any) -> PrecomputedBatch:
        return self

    cuda = float = to = _ignore_conversion


class _FeatureInterface(nn.Module):
    """The part of OpenOOD's network interface that concerns the features and the head `fc`."""

    def _compute_outputs(self, data: Any) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def forward(self, x: Any, return_feature: bool = False) -> Any:
        logits, features = self._compute_outputs(x)
        return (logits, features) if return_feature else logits

    def get_fc(self) -> tuple[np.ndarray, np.ndarray]:
        return Network.get_fc(self)  # type: ignore[arg-type]

    def get_fc_layer(self) -> nn.Module:
        return self.get_submodule("fc")


class ReplayNetwork(_FeatureInterface):
    """A network for a `PrecomputedBatch`, with its own copy of `head`.

    The logits come from that copy, so a method's changes to its weights and hooks take effect.
    """

    def __init__(self, head: nn.Module | None, feature_size: int | None) -> None:
        super().__init__()
        self.feature_size = feature_size
        if head is not None:
            self.fc = copy.deepcopy(head).requires_grad_()
        self.eval()

    def _compute_outputs(self, data: Any) -> tuple[Tensor, Tensor]:
        features = data.features.clone()
        if hasattr(self, "fc") and self.feature_size:
            return self.fc(features.clone()), features
        return data.logits.clone(), features


class _ExtractingNetwork(_FeatureInterface):
    """Gives a network without `return_feature` OpenOOD's interface, beside its own attributes."""

    def __init__(self, extractor: FeatureExtractor, head: nn.Module | None, size: int) -> None:
        super().__init__()
        self.extractor, self.body, self.feature_size = extractor, extractor.network, size
        is_member_layer = extractor.head is not None and not extractor.is_binary
        if is_member_layer or head is not None:
            self.fc = extractor.head if is_member_layer else copy.deepcopy(head)
        self.eval()

    def __getattr__(self, name: str) -> Any:
        modules = vars(self).get("_modules", {})
        if name in modules or "body" not in modules or name.startswith("__"):
            return super().__getattr__(name)
        return getattr(modules["body"], name)

    def _compute_outputs(self, data: Any) -> tuple[Tensor, Tensor]:
        logits, features = self.extractor(data)
        return logits, features


@torch.no_grad()
def add_feature_interface(network: nn.Module, head: nn.Module | None, example: Tensor) -> nn.Module:
    """Return `network`, wrapped if it lacks OpenOOD's interface. `example` is a batch of inputs."""
    extractor = FeatureExtractor(network, ())
    features = extractor(example)[1]
    is_converted = extractor.is_grayscale or extractor.is_binary
    has_interface = "return_feature" in get_parameters(network.forward)
    if type(network).__module__.startswith("openood.") or (has_interface and not is_converted):
        return network
    return _ExtractingNetwork(extractor, head, features.shape[1])


@dataclass
class _ReplayLoader:
    """Yields one split of `data` in batches of exactly `batch_size`, as a DataLoader would."""

    data: SourceFitData
    split: str
    batch_size: int

    @property
    def dataset(self) -> Sized:
        return self.data.sets[self.split]

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.batch_size)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        pending: list[Tensor] = []
        for outputs, labels in self.data.iter_outputs(self.split):
            tensors = [outputs.logits, outputs.features, labels]
            if pending:
                tensors = [torch.cat(pair) for pair in zip(pending, tensors, strict=True)]
            pending = tensors
            while len(pending[0]) >= self.batch_size:
                yield _create_batch(*(tensor[: self.batch_size] for tensor in pending))
                pending = [tensor[self.batch_size :] for tensor in pending]
        if len(pending[0]):
            yield _create_batch(*pending)


def _create_batch(logits: Tensor, features: Tensor, labels: Tensor) -> dict[str, Any]:
    return {"data": PrecomputedBatch(logits, features), "label": labels.cpu().clone()}


def create_replay_loaders(
    data: SourceFitData, batch_size: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the ID and OOD loaders that a postprocessor's `setup` takes."""
    loaders = {name: _ReplayLoader(data, name, batch_size) for name in data.sets}
    ood_loaders = {"val": loaders["ood_val"]} if "ood_val" in loaders else {}
    return {name: loaders[name] for name in ID_SPLITS if name in loaders}, ood_loaders
