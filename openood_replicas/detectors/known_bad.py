"""A detector that is trained to separate the known classes from a few known-bad examples."""

from dataclasses import dataclass

from torch import Tensor

from .base import Detector, Outputs
from .gaussian import to_float64
from .neighbors import l2_normalize


@dataclass
class KnownBad(Detector):
    """score = scale * (the log odds against the examples' class) + offset.

    `weight` and `bias` in `state` are a linear head on f / |f|, whose last class is the examples.
    """

    def match_scale(self, validation: Outputs, reference_scores: Tensor) -> None:
        """Give the scores of `validation` the mean and standard deviation of `reference_scores`."""
        log_odds = self._compute_log_odds(validation)
        reference_scores = reference_scores.to(log_odds)
        scale = reference_scores.std() / log_odds.std().clamp(min=1e-12)
        self.state |= {"scale": scale, "offset": reference_scores.mean() - scale * log_odds.mean()}

    def _compute_log_odds(self, outputs: Outputs) -> Tensor:
        features = l2_normalize(to_float64(outputs.features))
        logits = features @ self.state["weight"].T + self.state["bias"]
        return logits[:, :-1].logsumexp(1) - logits[:, -1]

    def score(self, outputs: Outputs) -> Tensor:
        return self.state["scale"] * self._compute_log_odds(outputs) + self.state["offset"]
