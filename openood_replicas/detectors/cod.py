"""COD (cosine-based OOD detection) and its two factors. Equation numbers are the COD paper's."""

import logging
import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..device import copy_to_device
from .base import Detector, FitData, Hyperparameters, Input, Outputs, sample_indices
from .gaussian import GaussianDetector, Moments, compute_squared_distance, to_float64
from .neighbors import l2_normalize

logger = logging.getLogger(__name__)
_EPSILON = 1e-30  # keeps the logarithm of a zero norm or distance finite
_MAX_SELECTION_IMAGES = 2000
_MIN_SELECTION_AUROC = 0.6


def get_block_features(outputs: Outputs) -> list[Tensor]:
    """Return the pooled output of each block. The last is the L2-normalized feature."""
    return [*outputs.stages, l2_normalize(outputs.features)]


def compute_log_distances(outputs: Outputs, state: dict[str, Tensor]) -> Tensor:
    """Return the logarithm of each block's squared Mahalanobis distance, of shape (N, blocks)."""
    distances = [
        compute_squared_distance(features, state, f"block{index}")
        for index, features in enumerate(get_block_features(outputs))
    ]
    return torch.stack(distances, 1).clamp(min=_EPSILON).log()


def compute_log_norm(outputs: Outputs) -> Tensor:
    """Return the logarithm of the feature's L2 norm, of shape (N,)."""
    return to_float64(outputs.features).norm(dim=1).clamp(min=_EPSILON).log()


@dataclass
class FeatureNorm(Detector, name="cod_norm"):
    """score = log |f|, for the feature f: the numerator of `COD` (Noh et al., 2023)."""

    needs_training_set = False
    expects_cosine_head = True
    required_inputs = frozenset({Input.FEATURES})

    def score(self, outputs: Outputs) -> Tensor:
        return compute_log_norm(outputs)


@dataclass
class BlockDistances(GaussianDetector, name="cod_md"):
    """score = -sum_b log d_b: the denominator of `COD` (Noh et al., 2023, equation 11).

    d_b is the squared Mahalanobis distance from block b's pooled output to the nearest class mean
    (equation 7). With `select_layers`, the sum runs over the blocks whose d_b separates training
    images from their 90-degree rotations (section 5.1).
    """

    select_layers: bool = False
    expects_cosine_head = True
    required_inputs = frozenset({Input.FEATURES, Input.STAGES})
    display_name = "COD"

    def get_validation_error(
        self, hyperparameter_values: Hyperparameters, train_size: int
    ) -> str | None:
        if self.select_layers and train_size < 2:
            return f"select_layers needs at least two training images, got {train_size}"
        return None

    def start(self, images: int) -> None:
        self.moments: dict[int, Moments] = defaultdict(Moments)
        # The selection uses held-out images, since a fitted image has a smaller distance anyway.
        holdout_count = min(_MAX_SELECTION_IMAGES, math.ceil(images / 2))
        self.holdout_indices = sample_indices(images, 0, holdout_count)
        self.holdout_batches: list[tuple[Outputs, Tensor]] = []
        self.image_count = 0

    def partial_fit(self, outputs: Outputs, labels: Tensor) -> None:
        if self.select_layers:
            is_holdout = np.isin(self.image_count + np.arange(len(labels)), self.holdout_indices)
            self.image_count += len(labels)
            self.holdout_batches.append(_select_rows(outputs, labels, is_holdout))
            outputs, labels = _select_rows(outputs, labels, ~is_holdout)
        self._add_batch(outputs, labels)

    def _add_batch(self, outputs: Outputs, labels: Tensor) -> None:
        for index, features in enumerate(get_block_features(outputs)):
            self.moments[index].add_batch(features, labels)

    def _create_state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for index, moments in self.moments.items():
            state |= moments.shrink_scatter(self.shrinkage).create_state(f"block{index}")
        return state

    def finish(self, data: FitData) -> None:
        if self.select_layers:
            upright = Outputs.from_batches(outputs for outputs, _ in self.holdout_batches)
            rotated = data.get_rotated_outputs(self.holdout_indices)
            self.state["selected"] = self._select_blocks(upright, rotated)
            self._add_batch(upright, torch.cat([labels for _, labels in self.holdout_batches]))
        self.state |= self._create_state()
        if not self.has_early_blocks:
            logger.warning(
                f"{self.display_name} has only the last block, since no early blocks were found. "
                "Name the modules that end them in `layers`."
            )

    @property
    def has_early_blocks(self) -> bool:
        return "block1.means" in self.state

    def _select_blocks(self, upright: Outputs, rotated: Outputs) -> Tensor:
        from sklearn.metrics import roc_auc_score

        outputs = Outputs.from_batches([upright, rotated])
        distances = compute_log_distances(outputs, self._create_state())
        is_rotated = np.arange(len(distances)) >= len(upright.features)
        aurocs = torch.tensor([roc_auc_score(is_rotated, block) for block in distances.T.cpu()])
        selected = aurocs > _MIN_SELECTION_AUROC
        outcome = f"keeping {[int(index) + 1 for index in selected.nonzero()]}"
        if not selected.any():  # the test is uninformative on rotation-invariant data, like tissue
            selected, outcome = ~selected, "none passes, so all are kept"
        percentages = ", ".join(f"{100 * auroc:.1f}" for auroc in aurocs)
        logger.warning(f"COD blocks' AUROC on rotations: {percentages}; {outcome}.")
        return selected.to(distances.device)

    def get_fit_metadata(self) -> Hyperparameters:
        return {"kept_blocks": self.state["selected"].tolist()} if self.select_layers else {}

    def score(self, outputs: Outputs) -> Tensor:
        distances = compute_log_distances(outputs, self.state)
        if "selected" in self.state:
            distances = distances.where(self.state["selected"].to(distances.device), 0)
        return -distances.sum(1)


def _select_rows(outputs: Outputs, labels: Tensor, mask: np.ndarray) -> tuple[Outputs, Tensor]:
    """Select by index, since a boolean mask would synchronize the device."""
    indices = torch.from_numpy(np.flatnonzero(mask))
    return outputs[copy_to_device(indices, outputs.features.device)], labels[indices]


@dataclass
class COD(BlockDistances, name="cod"):
    """score = log |f| - sum_b log d_b (Noh et al., 2023, equation 12).

    f is the feature and d_b is as in `BlockDistances`. It is designed for a cosine head.
    """

    def score(self, outputs: Outputs) -> Tensor:
        return compute_log_norm(outputs) + super().score(outputs)
