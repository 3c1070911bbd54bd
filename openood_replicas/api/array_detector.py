"""The built-in detectors on plain arrays, with scikit-learn's interface."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from ..adapters.factory import create_builtin_detector, create_method
from ..config.postprocessors import MethodConfig, find_section
from ..config.resolver import create_argument_layer, resolve_config
from ..config.yaml_files import merge_configs
from ..data.feature_files import check_consistent_arrays, validate_feature_set
from ..detectors.base import Detector, Input
from ..device import choose_device
from ..engine.arrays import ArraySource
from ..engine.scoring import Candidate
from ..engine.selection import fit_and_select_methods, score_set
from ..errors import UserError
from .linear_probe import select_validation_rows
from .stored_features import Features, load_features


class ArrayDetector(BaseEstimator):
    """A built-in detector for features and logits that you have. A higher score means ID.

    Arrays are NumPy's or torch's, with one row for each image.

    Args:
        name: The detector, such as `knn`, `mds`, `rmds`, `ebo`, `cod` or `fusion`.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. By default it is the best one found.
        **hyperparameters: Values such as `K=5`. The others follow the data, as they do in `eval`.

    Attributes:
        hyperparameters_: After `fit`, all the values that are used.
    """

    def __init__(self, name: str = "knn", device: str | None = None, **hyperparameters: Any):
        self.name, self.device, self.hyperparameters = name, device, hyperparameters

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {"name": self.name, "device": self.device} | self.hyperparameters

    def set_params(self, **params: Any) -> ArrayDetector:
        self.name, self.device = params.pop("name", self.name), params.pop("device", self.device)
        self.hyperparameters = self.hyperparameters | params
        return self

    def fit(
        self,
        features: Any = None,
        labels: Any = None,
        *,
        logits: Any = None,
        stages: Any = (),
        head: Any = None,
        validation: Any = None,
    ) -> ArrayDetector:
        """Learn from ID training images. `msp`, `mls`, `ebo` and `cod_norm` need no fit.

        Args:
            features: (images, channels), the input of the network's last layer.
            labels: Each image's class. Without them, all images count as one class.
            logits: (images, classes), for `nnguide` and `fusion`. Without them, they come from
                `head`, or else from a linear probe.
            stages: A list with (images, channels) for each early block, for `cod` and `fusion`.
            head: The last layer, as an `nn.Linear` or as `{"weight": ..., "bias": ...}`.
            validation: For `fusion`, ID images that the network was not trained on, as
                `{"features": ..., "logits": ...}`. By default some training images are set aside.
        """
        train = _convert_to_arrays(features, logits, stages) | {"labels": labels}
        arrays = {"train": train, "val": validation, "head": head}
        stored, detector = (
            load_features(arrays, choose_device(self.device)),
            self._create_detector(),
        )
        if detector.needs_validation_set and validation is None:
            rows = stored.sets["train"]
            is_validation = select_validation_rows(rows.labels)
            stored.sets = {
                "train": rows.select_rows(~is_validation),
                "val": rows.select_rows(is_validation),
            }
        if Input.LOGITS in detector.required_inputs:
            stored.add_probe()
        self._candidate, self._head = self._fit_candidate(stored), stored.first_set.head
        self._example = {key: np.array(rows[:1]) for key, rows in stored.first_set.arrays.items()}
        self.hyperparameters_ = self._candidate.to_dict()["hyperparameters"]
        return self

    def score_samples(
        self, features: Any = None, *, logits: Any = None, stages: Any = ()
    ) -> np.ndarray:
        """A score for each image. A higher one means in-distribution.

        Args:
            features: (images, channels).
            logits: (images, classes), if the detector reads them and `fit` was given them.
            stages: A list with (images, channels) for each early block, if `fit` was given them.
        """
        arrays = validate_feature_set("the input", _convert_to_arrays(features, logits, stages))
        indices, device = np.arange(len(next(iter(arrays.values())))), choose_device(self.device)
        rows = ArraySource("the input", arrays, indices, np.full_like(indices, -1), None, device)
        if hasattr(self, "_candidate"):
            candidate, rows = self._candidate, replace(rows, head=self._head)
            unread = {"features", "logits"} - candidate.detector.required_inputs
            if self._head and "features" in arrays:
                unread = {"logits"}
            sets = {"The training set": self._example, "the input": arrays}
            check_consistent_arrays(
                {name: {k: x[k] for k in x if k not in unread} for name, x in sets.items()}
            )
        elif self._create_detector().needs_training_set:
            raise UserError(f"{self.name} learns from training images. Call fit first.")
        else:
            candidate = self._fit_candidate(Features({"test": rows}, 0))
        return score_set(rows, [candidate], "scoring")[0][0]

    def _get_method_config(self) -> MethodConfig:
        values = {
            key: value.item() if isinstance(value, np.generic) else value
            for key, value in self.hyperparameters.items()
        }
        changes = {"APS_mode": False, "postprocessor_args": values}
        section = merge_configs(find_section(self.name, []), changes)
        return MethodConfig(self.name, self.name, section, frozenset(values))

    def _create_detector(self) -> Detector:
        return create_builtin_detector(self.name, self._get_method_config().section)[0]

    def _fit_candidate(self, stored: Features) -> Candidate:
        config = resolve_config(create_argument_layer(augment="identity", bank="clean"))
        context = stored.create_context()
        method = create_method(self._get_method_config(), config, context)
        selected, _ = fit_and_select_methods(
            [method], lambda _: stored.sets, "fp32", context.device
        )
        return next(iter(selected))


def _convert_to_arrays(features: Any, logits: Any, stages: Any) -> dict[str, Any]:
    stage_arrays = {f"stage{index}": stage for index, stage in enumerate(stages)}
    return {"features": features, "logits": logits} | stage_arrays
