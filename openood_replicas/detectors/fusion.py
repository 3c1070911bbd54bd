"""The recommended detector: a weighted sum of scores that are standardized on ID images."""

from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError, validate_choices, validate_types
from .base import DETECTORS, Detector, FitData, Hyperparameters, Input, Outputs
from .cod import BlockDistances
from .gaussian import Moments, to_float64
from .mahalanobis import UnitMDS
from .neighbors import l2_normalize


@dataclass
class Alignment(Detector):
    """score = cos(f - m, w_c), after NCI (Liu and Qin, 2025).

    f is the feature, m its training mean, and w_c the head's weights for the predicted class.
    """

    required_inputs = frozenset({Input.LOGITS, Input.FEATURES})

    def start(self, images: int) -> None:
        self.moments = Moments()

    def partial_fit(self, outputs: Outputs, labels: Tensor) -> None:
        self.moments.add_batch(outputs.features, labels)
        self.class_count = outputs.logits.shape[1]

    def finish(self, data: FitData) -> None:
        mean, class_means = self.moments.pool_classes().means, self.moments.means
        weight = data.get_head_weight()
        if weight is None:  # the centered class means are parallel to a trained head's rows
            weight = mean.new_zeros(max(self.class_count, len(class_means)), mean.shape[1])
            weight[: len(class_means)] = (class_means - mean) * (self.moments.counts > 0)[:, None]
        self.state = {"mean": mean, "directions": l2_normalize(to_float64(weight).to(mean.device))}

    def score(self, outputs: Outputs) -> Tensor:
        centered = l2_normalize(to_float64(outputs.features) - self.state["mean"])
        predictions = outputs.logits.argmax(1).to(centered.device)
        return (centered * self.state["directions"][predictions]).sum(1)


@dataclass
class Nearness(UnitMDS):
    """score = -log d, for the distance d of `UnitMDS`. At shrinkage 0.9, d is nearly Euclidean."""

    shrinkage: float = 0.9

    def score(self, outputs: Outputs) -> Tensor:
        distances = -super().score(outputs)
        return -distances.clamp(min=1e-30).log()


Term = dict[str, Any]  # the keys of `_TERM_KEYS`, and hyperparameters of the term's detector
_TERM_KEYS = ("score", "weight", "knee")
EXTRA_BACKBONE_TERMS: list[Term] = [
    {"score": "ebo", "weight": 0.5},
    {"score": "alignment", "weight": 0.5},
    {"score": "nearness", "weight": 0.25},
    {"score": "nearness", "weight": 1, "knee": 1},
]
DEFAULT_TERMS: list[Term] = [
    *EXTRA_BACKBONE_TERMS,
    {"score": "cod", "weight": 1, "knee": 1.5, "shrinkage": 0.1},
]


@dataclass
class Fusion(Detector, name="fusion"):
    """score = sum over `terms` of weight * z, or of weight * min(0, z + knee) if it has a knee.

    z is the term's score, standardized on the ID validation images. By default, class evidence
    ranks the images, and distances dominate only past their knee. Nothing is tuned on OOD data.
    The method has no paper; docs/methods.md describes it.
    """

    terms: list = field(default_factory=lambda: DEFAULT_TERMS)
    default_reducer = "features"
    needs_validation_set = True
    tolerates_replicas = True
    required_inputs = frozenset({Input.LOGITS, Input.FEATURES, Input.STAGES})

    @property
    def state(self) -> dict[str, Tensor]:
        """`centre`, `spread`, and each component's state under `<index>/`."""
        return self._state

    @state.setter
    def state(self, state: dict[str, Tensor]) -> None:
        # Each assignment creates new components, so a shallow copy never refits shared ones.
        self._state = state
        self._components, self._component_indices = _create_components(self.terms)
        for index, component in enumerate(self._components):
            prefix = f"{index}/"
            keys = [key for key in state if key.startswith(prefix)]
            component.state = {key.removeprefix(prefix): state[key] for key in keys}

    def get_validation_error(
        self, hyperparameter_values: Hyperparameters, train_size: int
    ) -> str | None:
        for component in self._components:
            if len(component.select_train_rows(train_size)) < train_size:
                return "every term must be fitted on the whole training set, with alpha 1"
            if error := component.get_validation_error({}, train_size):
                return error
        return None

    def start(self, images: int) -> None:
        self.state = {}
        for component in self._components:
            component.start(images)

    def partial_fit(self, outputs: Outputs, labels: Tensor) -> None:
        for component in self._components:
            component.partial_fit(outputs, labels)

    def finish(self, data: FitData) -> None:
        state: dict[str, Tensor] = {}
        for index, component in enumerate(self._components):
            component.finish(data)
            state |= {f"{index}/{key}": value for key, value in component.state.items()}
        self.state = state

    def get_fit_metadata(self) -> Hyperparameters:
        metadata: Hyperparameters = {}
        for component in self._components:
            if isinstance(component, BlockDistances) and not component.has_early_blocks:
                metadata["early_blocks"] = 0
        if self.extra_backbone:
            metadata["extra_backbone"] = self.extra_backbone
        return metadata

    def fit_validation(self, validation: Outputs) -> None:
        scores = self._score_components(validation)
        self.state |= {"centre": scores.mean(0), "spread": scores.std(0).clamp(min=1e-12)}

    def _score_components(self, outputs: Outputs) -> Tensor:
        scores = [to_float64(component.score(outputs)) for component in self._components]
        return torch.stack(scores, 1)

    def score(self, outputs: Outputs) -> Tensor:
        return torch.stack(list(self.compute_contributions(outputs).values())).sum(0)

    def compute_contributions(self, outputs: Outputs) -> dict[str, Tensor]:
        z_scores = (self._score_components(outputs) - self.state["centre"]) / self.state["spread"]
        summands: dict[str, Tensor] = {}
        for term, index in zip(self.terms, self._component_indices, strict=True):
            name, z = term["score"], z_scores[:, index]
            if "knee" in term:
                name, z = f"{name}_knee", (z + term["knee"]).clamp(max=0)
            if name in summands:
                name = f"{name}_{len(summands) + 1}"
            summands[name] = term.get("weight", 1) * z
        return summands


def _create_components(terms: list[Term]) -> tuple[list[Detector], list[int]]:
    """Validate `terms`. Return their distinct detectors, and the index of each term's detector."""
    classes = DETECTORS | {"alignment": Alignment, "nearness": Nearness}
    components: list[Detector] = []
    indices = []
    for term in terms:
        if not isinstance(term, dict):
            raise UserError(
                f"Write each of fusion's terms as {{score: NAME, weight: NUMBER}}, got {term!r}."
            )
        validate_choices("score in fusion's terms", [term.get("score")], set(classes) - {"fusion"})
        validate_types("A term of fusion", term, weight=float, knee=float)
        cls = classes[term["score"]]
        arguments = {key: value for key, value in term.items() if key not in _TERM_KEYS}
        validate_choices(f"key of {term['score']}", arguments, [f.name for f in fields(cls)])
        component = cls(**arguments)
        if isinstance(component, BlockDistances):
            component.display_name = "The COD term of fusion"
        if component not in components:
            components.append(component)
        indices.append(components.index(component))
    return components, indices
