"""Class-conditional Gaussians with a shared covariance, accumulated batch by batch in float64."""

import copy
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..device import copy_to_device
from ..errors import validate_range
from .base import Detector, Hyperparameters

# Features carry float32 noise, so a variance below this fraction of the largest counts as zero.
_RELATIVE_TOLERANCE = 1e-12


def to_float64(values: Tensor) -> Tensor:
    """Return `values` in float64. MPS has no float64, so its tensors move to the CPU."""
    return (values.cpu() if values.device.type == "mps" else values).double()


class Moments:
    """Streaming class `counts` (C,), class `means` (C, D) and within-class `scatter` (D, D)."""

    def __init__(self) -> None:
        self.counts = torch.zeros(0)

    def add_batch(self, values: Tensor, labels: Tensor) -> None:
        """Add `values` (N, D). With `labels` (N,) on the CPU, the device is never synchronized."""
        if not len(labels):
            return
        values, labels = to_float64(values), labels.cpu().long()
        self._resize_buffers(int(labels.max()) + 1, values)
        classes, inverse, batch_counts = (
            copy_to_device(tensor, values.device)
            for tensor in labels.unique(return_inverse=True, return_counts=True)
        )
        sums = values.new_zeros(len(classes), values.shape[1]).index_add_(0, inverse, values)
        batch_means = sums / batch_counts[:, None]
        # Chan's update squares only centered values, so a large mean causes no cancellation.
        previous_counts = self.counts[classes]
        weights = batch_counts / (previous_counts + batch_counts)
        mean_shifts = batch_means - self.means[classes]
        corrections = mean_shifts * (weights * previous_counts).sqrt()[:, None]
        centered = torch.cat([values - batch_means[inverse], corrections])
        self.scatter.addmm_(centered.T, centered)
        self.means.index_add_(0, classes, weights[:, None] * mean_shifts)
        self.counts.index_add_(0, classes, batch_counts.double())

    def _resize_buffers(self, class_count: int, values: Tensor) -> None:
        if not len(self.counts):
            feature_size = values.shape[1]
            self.counts, self.means = values.new_zeros(0), values.new_zeros(0, feature_size)
            self.scatter = values.new_zeros(feature_size, feature_size)
        if (missing_count := class_count - len(self.counts)) > 0:
            self.counts = F.pad(self.counts, (0, missing_count))
            self.means = F.pad(self.means, (0, 0, 0, missing_count))

    def shrink_scatter(self, minimum: float) -> Moments:
        """Return the moments with scatter S replaced by (1 - r) S + r tr(S) / D * I.

        r is the OAS estimate (Chen et al., 2010), but at least `minimum`; 0 disables shrinkage.
        It bounds the distance in directions with almost no variance, which replicas often have.
        """
        if not minimum:
            return self
        size = len(self.scatter)
        degrees_of_freedom = (self.counts.sum() - self.counts.count_nonzero()).clamp(min=1)
        trace, squared_norm = self.scatter.trace(), self.scatter.square().sum()
        numerator = (1 - 2 / size) * squared_norm + trace**2
        denominator = (degrees_of_freedom + 1 - 2 / size) * (squared_norm - trace**2 / size)
        ratio = (numerator / denominator).nan_to_num(1).clamp(minimum, 1)
        shrunk = copy.copy(self)
        shrunk.scatter = (1 - ratio) * self.scatter
        shrunk.scatter.diagonal().add_(ratio * trace / size)
        return shrunk

    def pool_classes(self) -> Moments:
        """Return the moments of the same values, taken as one class."""
        pooled = Moments()
        pooled.counts = self.counts.sum(0, keepdim=True)
        pooled.means = (self.counts / pooled.counts)[None] @ self.means
        between_class = (self.means - pooled.means) * self.counts.sqrt()[:, None]
        pooled.scatter = self.scatter + between_class.T @ between_class
        return pooled

    def create_state(self, name: str, standardize: bool = False) -> dict[str, Tensor]:
        """Return the tensors that `compute_squared_distance` reads under `name`.

        Directions without variance are dropped, as by a pseudo-inverse. With `standardize`, each
        channel is scaled to unit variance first.
        """
        covariance, means = self.scatter / self.counts.sum(), self.means[self.counts > 0]
        scale = torch.ones_like(means[0])
        if standardize:
            variances = covariance.diagonal()
            scale = variances.rsqrt().where(variances > _RELATIVE_TOLERANCE * variances.max(), 0)
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance * scale * scale[:, None])
        is_nonzero = eigenvalues > _RELATIVE_TOLERANCE * eigenvalues.max().clamp(min=0)
        whitening = scale[:, None] * eigenvectors[:, is_nonzero] * eigenvalues[is_nonzero].rsqrt()
        origin = means.mean(0)
        return {
            f"{name}.origin": origin,
            f"{name}.whitening": whitening,
            f"{name}.means": (means - origin) @ whitening,
        }


def compute_squared_distance(values: Tensor, state: dict[str, Tensor], name: str) -> Tensor:
    """Return the squared Mahalanobis distance (N,) from `values` (N, D) to the nearest class."""
    whitened = (to_float64(values) - state[f"{name}.origin"]) @ state[f"{name}.whitening"]
    means = state[f"{name}.means"]
    nearest = (means.square().sum(1) - 2 * whitened @ means.T).argmin(1)
    return (whitened - means[nearest]).square().sum(1)


@dataclass(kw_only=True)
class GaussianDetector(Detector):
    """The base of detectors that fit a covariance. `shrinkage` is the minimum shrinkage ratio."""

    shrinkage: float = 0
    regularized_defaults: ClassVar[Hyperparameters] = {"shrinkage": 0.1}

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_range("shrinkage", self.shrinkage, 0, 1)

    def get_hyperparameters(self) -> Hyperparameters:
        hyperparameters = super().get_hyperparameters()
        if not self.shrinkage:
            del hyperparameters["shrinkage"]
        return hyperparameters

    @property
    def tolerates_replicas(self) -> bool:  # type: ignore[override]
        return self.shrinkage > 0
