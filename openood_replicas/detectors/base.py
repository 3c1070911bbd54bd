"""The detector interface: what a detector receives, and what it must implement."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError

Hyperparameters = dict[str, Any]
DETECTORS: dict[str, type[Detector]] = {}


class Input(StrEnum):
    """What a detector can read."""

    LOGITS = "logits"
    FEATURES = "features"
    STAGES = "stages"  # the early blocks; a network may have none
    HEAD = "head"
    LABELS = "labels"
    IMAGES = "images"


@dataclass
class Outputs:
    """The network's outputs for a batch of images. Each tensor is (images, channels)."""

    logits: Tensor
    features: Tensor
    stages: Sequence[Tensor] = ()  # pooled; the last stage is `features` and is not repeated

    @classmethod
    def from_tensors(cls, tensors: Sequence[Tensor]) -> Outputs:
        """Return the outputs whose `tensors` these are."""
        return cls(tensors[0], tensors[1], tensors[2:])

    @classmethod
    def from_batches(cls, batches: Iterable[Outputs]) -> Outputs:
        """Concatenate `batches`."""
        columns = zip(*(batch.tensors for batch in batches), strict=True)
        return cls.from_tensors([torch.cat(column) for column in columns])

    @property
    def tensors(self) -> list[Tensor]:
        return [self.logits, self.features, *self.stages]

    def clone(self) -> Outputs:
        """Return a copy that shares no memory."""
        return Outputs.from_tensors([tensor.clone() for tensor in self.tensors])

    def __len__(self) -> int:
        return len(self.logits)

    def __getitem__(self, rows: Any) -> Outputs:
        return Outputs.from_tensors([tensor[rows] for tensor in self.tensors])


class FitData(Protocol):
    """What a detector may ask for once it has seen the training set."""

    def iter_outputs(self, split: str) -> Iterator[tuple[Outputs, Tensor]]:
        """Yield (outputs, labels) for each batch of a split, such as `val`."""

    def get_rotated_outputs(self, rows: np.ndarray) -> Outputs:
        """Return the outputs of these training images, rotated by 90 degrees."""

    def get_head_weight(self) -> Tensor | None:
        """Return the head's (classes, features) weight, or None if there is no head."""


def sample_indices(total: int, fraction: float, at_least: int = 500) -> np.ndarray:
    """Return sorted, seeded indices of a `fraction` of `total` rows, and at least `at_least`."""
    count = max(round(fraction * total), at_least)
    return np.sort(np.random.RandomState(0).permutation(total)[:count])


@dataclass
class Detector:
    """The base of a detector. Subclass it as a dataclass, whose fields are its hyperparameters.

    A fit is `start`, then `partial_fit` for each batch of the training set, then `finish`. Keep
    what the fit learns as tensors in the dictionary `self.state`.
    """

    name = ""
    sweepable: ClassVar[tuple[str, ...]] = ()  # the fields that may change after the fit
    default_reducer: ClassVar[str] = "median"
    needs_training_set: ClassVar[bool] = True
    needs_validation_set: ClassVar[bool] = False
    expects_cosine_head: ClassVar[bool] = False
    needs_linear_head: ClassVar[bool] = False  # whether it assumes that the logits are W f + b
    # The defaults for replicas, and for data other than OpenOOD's benchmarks.
    regularized_defaults: ClassVar[Hyperparameters] = {}
    required_inputs = frozenset[Input]()  # a run that lacks one is refused before any work
    tolerates_replicas = False  # whether its fit on clean images is known to suit replicas
    use_adaptive_defaults = False  # whether defaults may depend on the data
    explicit_keys = frozenset[str]()  # the fields that the user set
    reads_images = False  # whether it runs the network itself, and so scores inputs
    extra_backbone = ""  # the architecture of a frozen network whose fusion score is added
    source_hash = ""  # of the file that defines a custom method

    def __init_subclass__(cls, name: str = "") -> None:
        if not name:
            return
        if name in DETECTORS and DETECTORS[name].__module__.startswith("openood_replicas."):
            raise UserError(f'{cls.__name__} has name="{name}", which is built in. Choose another.')
        cls.name = name
        DETECTORS[name] = cls

    def __post_init__(self) -> None:
        self.state: dict[str, Tensor] = {}

    def select_train_rows(self, train_size: int) -> np.ndarray:
        """Return the indices of the training images to fit on."""
        return np.arange(train_size)

    def start(self, images: int) -> None:
        """Prepare for a fit.

        Args:
            images: The number of training images that will come.
        """

    def partial_fit(self, outputs: Outputs, labels: Tensor) -> None:
        """Learn from one batch of the training set.

        Args:
            outputs: The network's outputs for the batch.
            labels: The class of each image.
        """

    def finish(self, data: FitData) -> None:
        """Turn the accumulated statistics into `state`.

        Args:
            data: Gives the head's weights, or another pass over a split, to those that need them.
        """

    def score(self, outputs: Outputs) -> Tensor:
        """Return one score for each image. A higher score means in-distribution.

        Args:
            outputs: The network's outputs for a batch.
        """
        raise NotImplementedError

    def compute_contributions(self, outputs: Outputs) -> dict[str, Tensor]:
        """Return the summands (N,) of `score` by name, or nothing if the score is no sum."""
        return {}

    def get_validation_error(self, hyperparameters: Hyperparameters, train_size: int) -> str | None:
        """Return why `hyperparameters` cannot be used with `train_size` images, or None."""
        return None

    def adapt_hyperparameters(self, hyperparameters: Hyperparameters) -> Hyperparameters:
        """Return `hyperparameters`, with the defaults adapted to the fitted data."""
        return hyperparameters

    def fit_validation(self, validation: Outputs) -> None:
        """Fit on the reduced outputs of the ID `validation` set, if `needs_validation_set`."""

    @property
    def has_read_training_set(self) -> bool:
        """Whether the last fit read the training set."""
        return self.needs_training_set

    def check_recipe(self, recipe: Any) -> None:
        """Raise if the replicas of `recipe` would make the score meaningless."""

    def get_hyperparameters(self) -> Hyperparameters:
        """Return the configured hyperparameters."""
        return asdict(self)

    def get_fit_metadata(self) -> Hyperparameters:
        """Return what the fit selected, for the results file."""
        return {}

    def get_fit_hyperparameters(self, hyperparameters: Hyperparameters) -> Hyperparameters:
        """Return those of `hyperparameters` that change the fit."""
        fixed = {field.name for field in fields(self)} - set(self.sweepable)
        return {key: value for key, value in hyperparameters.items() if key in fixed}

    def set_hyperparameters(self, hyperparameters: Hyperparameters) -> None:
        """Assign `hyperparameters`, without fitting again."""
        for key, value in hyperparameters.items():
            setattr(self, key, value)

    def score_grid(self, outputs: Outputs, grid: Sequence[Hyperparameters]) -> Tensor:
        """Return (len(grid), images) scores. Override it where the values can share work."""
        scores = []
        for hyperparameters in grid:
            self.set_hyperparameters(hyperparameters)
            scores.append(self.score(outputs))
        return torch.stack(scores)
