"""The views of a batch of images (clean, rotated, replicas), and the `DataSource` protocol."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from torch import Tensor, nn

from ..backbones.inspection import inspect_model
from ..data.preprocessing import Normalization
from ..detectors.base import Outputs
from ..device import get_default_batch_size
from ..replicas.draws import compute_content_hashes
from ..replicas.sampler import MirrorPair, Sampler

FIT_SET_NAMES = ("train", "val", "ood_val")


class Backbone(Protocol):
    """A network that maps normalized images to `Outputs`."""

    network: nn.Module

    @property
    def key(self) -> str | None:
        """A hash of all that the outputs depend on, or None if they cannot be cached."""

    def __call__(self, inputs: Tensor) -> Outputs: ...


class Views:
    """The network's inputs and outputs for uint8 (N, 3, H, W) `pixels`.

    Subclasses get the pixels, or the outputs, from elsewhere.
    """

    labels: Tensor  # on the CPU
    extra: Views | None = None  # the extra backbone's views of the same pixels

    def __init__(self, backbone: Backbone, normalization: Normalization, pixels: Tensor) -> None:
        self.backbone, self.normalization, self.pixels = backbone, normalization, pixels

    def select_rows(self, rows: Tensor) -> Views:
        """Return the views of the images at `rows`."""
        views = Views(self.backbone, self.normalization, self.pixels[rows])
        views.extra = self.extra.select_rows(rows) if self.extra else None
        return views

    @property
    def replicas_per_call(self) -> int:
        """The number of replicas of these images that fill one call to the backbone."""
        batch_size = get_default_batch_size(self.pixels.device, *self.pixels.shape[2:])
        return max(1, 4 * batch_size // len(self.pixels))

    @cached_property
    def content_hashes(self) -> Tensor:
        """The hash of each image, from which its replicas are drawn."""
        return compute_content_hashes(self.pixels)

    def get_pixels(self, sampler: Sampler | None = None, indices: Sequence[int] = (0,)) -> Tensor:
        """Return the uint8 clean images, or the replicas at `indices`, concatenated."""
        if sampler is None:
            return self.pixels
        content_hashes = None if isinstance(sampler, MirrorPair) else self.content_hashes
        return sampler(self.pixels, indices, content_hashes).flatten(0, 1)

    def get_inputs(self, sampler: Sampler | None = None, indices: Sequence[int] = (0,)) -> Tensor:
        """Return the result of `get_pixels`, normalized."""
        return self.normalization(self.get_pixels(sampler, indices))

    @cached_property
    def clean(self) -> Outputs:
        """The outputs for the clean images."""
        return self.backbone(self.get_inputs())

    def get_extra_outputs(self) -> Outputs:
        """Return the extra backbone's outputs for the clean images."""
        assert self.extra
        return self.extra.clean

    def get_rotated_outputs(self) -> Outputs:
        """Return the outputs for the images rotated by 90 degrees."""
        return self.backbone(self.get_inputs().rot90(1, (2, 3)))

    def get_replica_outputs(self, sampler: Sampler, indices: Sequence[int]) -> Outputs:
        """Return the outputs for the replicas at `indices`, concatenated."""
        # A second forward pass of the clean image could round differently.
        outputs = [self.clean for index in indices if sampler.is_clean(index)]
        if other_indices := indices[len(outputs) :]:
            outputs.append(self.backbone(self.get_inputs(sampler, other_indices)))
        return Outputs.from_batches(outputs)

    def get_head_weight(self) -> list[Tensor]:
        """Return [weight], or [] if no single layer maps the features to the logits."""
        inputs = self.get_inputs()
        head: Any = inspect_model(self.backbone.network, inputs.shape[-1], ()).head
        return [head.weight.to(inputs.device)] if head else []


BatchFunction = Callable[[Views], list[Tensor]]


class DataSource(Protocol):
    """A set of images, or of their stored outputs."""

    def __len__(self) -> int: ...

    def select_rows(self, rows: np.ndarray) -> DataSource:
        """Return the subset at `rows`."""

    def get_image_name(self, index: int) -> str:
        """Return the path or row number of the image at `index`."""

    def map_batches(self, function: BatchFunction, description: str) -> Iterator[list[Tensor]]:
        """Yield `function(views)` for each batch, in order."""


DataSources = Mapping[str, DataSource]  # by "train", "val", "ood_val", "test", "near/NAME", ...


def get_test_set_names(sets: DataSources) -> list[str]:
    """Return the names of the sets that nothing is fitted or selected on."""
    return [name for name in sets if name not in FIT_SET_NAMES]


def iter_outputs(
    source: DataSource, get_outputs: Callable[[Views], Outputs], description: str
) -> Iterator[tuple[Outputs, Tensor]]:
    """Yield (outputs, labels) for each batch of `source`."""
    for labels, *tensors in source.map_batches(
        lambda views: [views.labels, *get_outputs(views).tensors], description
    ):
        yield Outputs.from_tensors(tensors), labels
