"""Detectors that compare the feature with the weights of a linear head, as OpenOOD's do."""

from dataclasses import dataclass

from torch import Tensor

from ..errors import UserError
from .base import Detector, FitData, Input, Outputs
from .gaussian import to_float64

_EPSILON = 1e-30  # keeps a division by a zero norm finite


@dataclass
class LinearHeadDetector(Detector):
    """The base of detectors whose state is the head's `weight` and the `mean` training feature."""

    needs_linear_head = True
    required_inputs = frozenset({Input.LOGITS, Input.FEATURES, Input.HEAD})

    def start(self, images: int) -> None:
        self.image_count = images

    def partial_fit(self, outputs: Outputs, labels: Tensor) -> None:
        batch_term = to_float64(outputs.features).sum(0) / self.image_count
        self.state["mean"] = self.state.get("mean", 0) + batch_term

    def finish(self, data: FitData) -> None:
        if (weight := data.get_head_weight()) is None:
            raise UserError(f"{self.name} reads the head, and no linear layer gives the logits.")
        self.state["weight"] = to_float64(weight.detach()).to(self.state["mean"].device)


@dataclass
class FDBD(LinearHeadDetector, name="fdbd"):
    """score = sum_c (z_p - z_c) / |w_p - w_c| / |f - m| (Liu and Qin, 2024).

    z are the logits, p is the predicted class, w_c the head's weights for class c, f the feature
    and m its training mean. Without `distance_as_normalizer`, the last divisor is |f|.
    """

    distance_as_normalizer: bool = True
    sweepable = ("distance_as_normalizer",)

    def score(self, outputs: Outputs) -> Tensor:
        features, weight = to_float64(outputs.features), self.state["weight"]
        logits = to_float64(outputs.logits)
        predicted_rows = weight[logits.argmax(1)]
        squared_distances = predicted_rows.square().sum(1, keepdim=True) + weight.square().sum(1)
        squared_distances = squared_distances - 2 * predicted_rows @ weight.T
        margins = logits.amax(1, keepdim=True) - logits  # 0 for the predicted class
        boundary_distances = margins / squared_distances.clamp(min=_EPSILON).sqrt()
        if self.distance_as_normalizer:
            features = features - self.state["mean"]
        return boundary_distances.sum(1) / features.norm(dim=1).clamp(min=_EPSILON)


@dataclass
class NCI(LinearHeadDetector, name="nci"):
    """score = w_p . (f - m) / |f - m| + alpha |f|_1 (Liu and Qin, 2025), named as in `FDBD`."""

    alpha: float = 0.0001
    sweepable = ("alpha",)

    def score(self, outputs: Outputs) -> Tensor:
        features = to_float64(outputs.features)
        centered = features - self.state["mean"]
        predicted_rows = self.state["weight"][outputs.logits.argmax(1).to(features.device)]
        projections = (predicted_rows * centered).sum(1) / centered.norm(dim=1).clamp(min=_EPSILON)
        return projections + self.alpha * features.abs().sum(1)
