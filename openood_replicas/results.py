"""The per-image scores that every engine returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .names import Variant, get_file_stem, get_variant_suffix


class SetScores(NamedTuple):
    """OpenOOD's arrays for one set: the predicted class, the score and the label of each image."""

    pred: np.ndarray
    conf: np.ndarray
    label: np.ndarray


@dataclass
class Result:
    """One postprocessor at one replica count, on one checkpoint."""

    base: str
    replicas: int  # 0 is the clean image
    sets: dict[str, SetScores]  # by "test", "csid/NAME", "near/NAME" and "far/NAME"
    settings: dict[str, Any] = field(default_factory=dict)
    sweep: list[dict[str, Any]] = field(default_factory=list)  # validation AUROC of each candidate
    replica_accuracy: float | None = None  # the accuracy on the test set's replicas, in percent
    # The clean image's scores at this fit and hyperparameters, if the plain result has others.
    matched: dict[str, SetScores] | None = None
    paths: dict[str, list[str]] = field(default_factory=dict, repr=False)  # image names by set
    classes: list[str] | None = None  # the class names, if known
    variant: Variant = field(default_factory=dict)
    cost: dict[str, float] = field(default_factory=dict)  # see `engine.cost.compute_cost`

    @property
    def postprocessor(self) -> str:
        return f"replica_{self.base}" if self.replicas else self.base

    @property
    def file_stem(self) -> str:
        return get_file_stem(self.base, self.replicas) + get_variant_suffix(self.variant)


def attach_image_names(
    results: Sequence[Result], sets: Mapping[str, Any], classes: list[str] | None
) -> None:
    """Set `paths` and `classes` on each of `results`, from the image sets `sets`."""
    paths = {
        key: list(map(sets[key].get_image_name, range(len(sets[key])))) for key in results[0].sets
    }
    for result in results:
        result.paths, result.classes = paths, classes
