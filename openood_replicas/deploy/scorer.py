"""Scoring batches of pixels, with all replicas or with early stopping."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.util import find_spec

import torch
from torch import Tensor

from ..backbones.int8 import Int8Network
from ..backbones.model import Model
from ..backbones.torch_backbone import TorchBackbone
from ..data.images import ImageSet, ReadErrors, iter_pixel_batches
from ..detectors.base import Outputs
from ..device import MAX_CPU_WORKERS, get_default_batch_size, get_fastest_precision
from ..engine.scoring import Candidate, iter_running_scores
from ..engine.views import Backbone, Views
from .calibration import StoppingRule


@dataclass
class FixedBatchBackbone:
    """Pads every forward pass to `size` images, so that the batch size selects no kernel."""

    inner: TorchBackbone
    size: int
    key = None

    def __post_init__(self) -> None:
        self.network, self.inner.max_batch_size = self.inner.network, self.size

    def __call__(self, inputs: Tensor) -> Outputs:
        # The images are divided evenly among the workers, and each needs whole batches.
        padding_count = -len(inputs) % (self.size * min(torch.get_num_threads(), MAX_CPU_WORKERS))
        padded = torch.cat([inputs, inputs[:1].expand(padding_count, -1, -1, -1)])
        return self.inner(padded)[: len(inputs)]


def create_reference_image(size: int) -> Tensor:
    """Return a fixed image. Machines that compute the same features for it round alike."""
    return (torch.arange(3 * size**2) ** 2 % 251).to(torch.uint8).view(1, 3, size, size)


@dataclass
class Scorer:
    """Computes scores, which are comparable only with calibration scores of its `precision`."""

    model: Model
    candidate: Candidate
    device: torch.device
    stopping_rule: StoppingRule | None = None
    precision: str = "fp32"
    int8_tensors: Sequence[Tensor] = ()  # the converted network, as `Int8Network` takes it

    @cached_property
    def backbone(self) -> Backbone:
        return self._create_backbone(self.model)

    @cached_property
    def extra_backbone(self) -> Backbone | None:
        return self._create_backbone(self.model.extra) if self.model.extra else None

    def _create_backbone(self, model: Model) -> Backbone:
        network, layers = model.network, model.layers
        if self.precision == "int8":  # It already uses a fixed batch shape.
            return Int8Network(
                TorchBackbone(network, self.device, "fp32", layers), self.int8_tensors
            )
        backbone = TorchBackbone(network, self.device, self.precision, layers)
        if self.precision == "fp32":
            return backbone
        return FixedBatchBackbone(backbone, self._get_forward_batch_size(model))

    def _get_forward_batch_size(self, model: Model) -> int:
        size = model.notes.get("input_size", model.resize_crop.image_size)
        if self.precision == "fp32":
            return get_default_batch_size(self.device, size, size)
        parameter_count = sum(weight.numel() for weight in model.network.parameters())
        # A single image is padded to a whole batch, so large images get a small batch.
        return min(
            get_default_batch_size(self.device, size, size, parameter_count),
            max(4, 2**17 // size**2),
        )

    def supports_precision(self, precision: str) -> bool:
        """Return whether `precision` is reproducible here. cuDNN selects GPU kernels by timing."""
        if precision == "fp32" or self.device.type != "cpu":
            return precision == "fp32"
        if precision == "int8":
            return all(map(find_spec, ("openvino", "nncf")))
        return precision == get_fastest_precision(self.device)

    def iter_pixels(
        self, images: ImageSet, description: str, errors: ReadErrors | None = None
    ) -> Iterator[Tensor]:
        """Yield uint8 batches of `images`. See `iter_pixel_batches`."""
        return iter_pixel_batches(
            images,
            self.model.resize_crop,
            4 * self._get_forward_batch_size(self.model),
            description,
            errors=errors,
            worker_count=self.model.config.num_workers,
            device=self.device,
        )

    def create_views(self, pixels: Tensor) -> Views:
        """Return the views of uint8 `pixels` (N, 3, H, W)."""
        views = Views(self.backbone, self.model.normalization, pixels.to(self.device))
        if self.model.extra and self.extra_backbone:
            views.extra = Views(self.extra_backbone, self.model.extra.normalization, views.pixels)
        return views

    def compute_reference_features(self) -> Tensor:
        """Return the features of `create_reference_image`, followed by the extra backbone's."""
        views = self.create_views(create_reference_image(self.model.resize_crop.image_size))
        return torch.cat([x.clean.features for x in (views, views.extra) if x], 1)

    def __call__(self, views: Views) -> tuple[Tensor, Tensor]:
        """Return the score (N,) and the number of replicas (N,) of each image."""
        return self.score_views(views)[:2]

    def score_views(self, views: Views) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return the scores (N,), the replica counts (N,), and the scores' summands by name."""
        image_count, candidate, rule = len(views.pixels), self.candidate, self.stopping_rule
        replica_counts = torch.full((image_count,), candidate.spec.count)
        if not rule:
            candidate = replace(candidate, spec=candidate.spec.deduplicate_replicas())
            *_, accumulator = iter_running_scores(views, [candidate])
            summands = accumulator.compute_contributions(candidate)
            contributions = {name: values.cpu().double() for name, values in summands.items()}
            return accumulator.compute_scores()[0].double(), replica_counts, contributions
        scores, active_rows = torch.zeros(image_count).double(), torch.arange(image_count)
        contributions = defaultdict(partial(torch.zeros_like, scores))
        for accumulator in iter_running_scores(views, [candidate], step=1):
            scores[active_rows] = accumulator.compute_scores()[0].double()
            for name, values in accumulator.compute_contributions(candidate).items():
                contributions[name][active_rows] = values.cpu().double()
            replica_counts[active_rows] = accumulator.count
            is_undecided = rule.is_undecided(scores[active_rows], accumulator.count)
            active_rows = active_rows[is_undecided]
            if not len(active_rows):
                break
            accumulator.keep_rows(is_undecided)
        return scores, replica_counts, dict(contributions)

    def compute_running_scores(self, images: ImageSet) -> Tensor:
        """Return (replicas, images): the scores after each replica."""
        batches = []
        for pixels in self.iter_pixels(images, "fitting the stopping rule"):
            accumulators = iter_running_scores(self.create_views(pixels), [self.candidate], step=1)
            batches.append(
                torch.cat([accumulator.compute_scores() for accumulator in accumulators])
            )
        return torch.cat(batches, 1).double()
