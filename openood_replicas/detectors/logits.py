"""Detectors that read only the logits."""

from dataclasses import dataclass

from torch import Tensor

from .base import Detector, Hyperparameters, Input, Outputs


@dataclass
class MSP(Detector, name="msp"):
    """score = max_c softmax(logits)_c (Hendrycks and Gimpel, 2017)."""

    needs_training_set = False
    required_inputs = frozenset({Input.LOGITS})

    def score(self, outputs: Outputs) -> Tensor:
        return outputs.logits.softmax(1).amax(1)


@dataclass
class MCM(Detector, name="mcm"):
    """score = max_c softmax(cosines / tau)_c, maximum concept matching (Ming et al., 2022).

    The cosines are logits / `logit_scale`. A zero-shot head sets that to its model's scale.
    """

    tau: float = 1
    logit_scale: float = 1
    sweepable = ("tau",)
    needs_training_set = False
    required_inputs = frozenset({Input.LOGITS})

    def get_validation_error(
        self, hyperparameter_values: Hyperparameters, train_size: int
    ) -> str | None:
        for key, value in (self.get_hyperparameters() | hyperparameter_values).items():
            if value <= 0:
                return f"{key} must be above 0, got {value}"
        return None

    def score(self, outputs: Outputs) -> Tensor:
        return (outputs.logits / (self.logit_scale * self.tau)).softmax(1).amax(1)


@dataclass
class MaxLogit(Detector, name="mls"):
    """score = max_c logits_c (Hendrycks et al., 2022)."""

    needs_training_set = False
    required_inputs = frozenset({Input.LOGITS})

    def score(self, outputs: Outputs) -> Tensor:
        return outputs.logits.amax(1)


@dataclass
class Energy(Detector, name="ebo"):
    """score = T * logsumexp(logits / T), the negative energy (Liu et al., 2020)."""

    temperature: float = 1
    sweepable = ("temperature",)
    needs_training_set = False
    required_inputs = frozenset({Input.LOGITS})

    def get_validation_error(
        self, hyperparameter_values: Hyperparameters, train_size: int
    ) -> str | None:
        temperature = hyperparameter_values.get("temperature", self.temperature)
        return None if temperature > 0 else f"the temperature must be above 0, got {temperature}"

    def score(self, outputs: Outputs) -> Tensor:
        return self.temperature * (outputs.logits / self.temperature).logsumexp(1)
