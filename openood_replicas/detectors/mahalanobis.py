"""Detectors that measure the Mahalanobis distance of the feature."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from ..device import copy_to_device
from ..errors import UserError, validate_range
from .base import FitData, Hyperparameters, Input, Outputs, sample_indices
from .gaussian import GaussianDetector, Moments, compute_squared_distance, to_float64
from .neighbors import l2_normalize


@dataclass
class MDS(GaussianDetector, name="mds"):
    """score = -min_c (f - m_c)^T S^-1 (f - m_c) (Lee et al., 2018).

    f is the feature, m_c the mean of class c, and S the covariance that all classes share.
    """

    alpha: float = 1.0  # the fraction of the training images to fit on
    required_inputs = frozenset({Input.FEATURES})

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_range("alpha", self.alpha, 0, 1)

    def transform_features(self, outputs: Outputs) -> Tensor:
        return outputs.features

    def select_train_rows(self, train_size: int) -> np.ndarray:
        return sample_indices(train_size, self.alpha)

    def start(self, images: int) -> None:
        self.moments = Moments()

    def partial_fit(self, outputs: Outputs, labels: Tensor) -> None:
        self.moments.add_batch(self.transform_features(outputs), labels)

    def finish(self, data: FitData) -> None:
        self.state = self.moments.shrink_scatter(self.shrinkage).create_state("classes")

    def score(self, outputs: Outputs) -> Tensor:
        return -compute_squared_distance(self.transform_features(outputs), self.state, "classes")


@dataclass
class UnitMDS(MDS, name="mds_norm"):
    """The score of `MDS` on f / |f| (Mahalanobis++, Mueller and Hein, 2025)."""

    def transform_features(self, outputs: Outputs) -> Tensor:
        return l2_normalize(outputs.features)


@dataclass
class BalancedMDS(UnitMDS, name="mds_balanced"):
    """The score of `UnitMDS` with S = mean_c S_c, as in NNGuide's code (Park et al., 2023).

    S_c is the covariance of class c, so each class has equal weight, whatever its size.
    """

    alpha: float = 0.01

    def start(self, images: int) -> None:
        super().start(images)
        self.batches: list[tuple[Tensor, Tensor]] = []  # kept until the classes' sizes are known

    def partial_fit(self, outputs: Outputs, labels: Tensor) -> None:
        super().partial_fit(outputs, labels)
        device_labels = copy_to_device(labels, self.moments.means.device)
        self.batches.append((self.transform_features(outputs), device_labels))

    def finish(self, data: FitData) -> None:
        moments = self.moments
        weights = (moments.counts.sum() / moments.counts.count_nonzero() / moments.counts).sqrt()
        moments.scatter.zero_()
        while self.batches:
            values, labels = self.batches.pop()
            centered = (to_float64(values) - moments.means[labels]) * weights[labels, None]
            moments.scatter.addmm_(centered.T, centered)
        self.state = moments.shrink_scatter(self.shrinkage).create_state(
            "classes", standardize=not self.shrinkage
        )


@dataclass
class SSD(UnitMDS, name="ssd"):
    """score = -(u - m)^T S^-1 (u - m), with u = f / |f| (Sehwag et al., 2021).

    m and S are the mean and covariance of u over all training images, so it needs no labels.
    """

    # Less shrinkage than in `MDS`, since S includes the between-class variance.
    regularized_defaults: ClassVar[Hyperparameters] = {"shrinkage": 0.01}

    def finish(self, data: FitData) -> None:
        pooled = self.moments.pool_classes().shrink_scatter(self.shrinkage)
        self.state = pooled.create_state("classes", standardize=not self.shrinkage)


@dataclass
class RMDS(MDS, name="rmds"):
    """score = d_0 - min_c d_c (Ren et al., 2021).

    d_c is the squared distance to class c in `MDS`, and d_0 that to one Gaussian over all classes.
    """

    required_inputs = frozenset({Input.FEATURES, Input.LABELS})

    def finish(self, data: FitData) -> None:
        if self.moments.counts.count_nonzero() < 2:
            raise UserError(
                "rmds needs training labels of at least 2 classes, got 1, for which its score is "
                "constant. Give the labels, or use mds."
            )
        super().finish(data)
        # Pooled after shrinkage, so that the two distances cancel outside the class means' span.
        background = self.moments.shrink_scatter(self.shrinkage).pool_classes()
        self.state |= background.create_state("background")

    def score(self, outputs: Outputs) -> Tensor:
        background_distances = compute_squared_distance(outputs.features, self.state, "background")
        return super().score(outputs) + background_distances
