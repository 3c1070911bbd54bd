"""A `DataSource` of stored outputs, so that the engine runs with no network."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.feature_files import Arrays, count_stages, get_output_names
from ..detectors.base import Outputs
from ..device import copy_to_device
from ..errors import UserError
from ..progress import track_progress
from ..replicas.sampler import Sampler
from .views import BatchFunction, Views


@dataclass(frozen=True)
class StoredSampler(Sampler):
    """The description of replicas that are stored, and so cannot be drawn."""

    metadata: dict[str, Any] = field(default_factory=dict, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return self.metadata


@dataclass(frozen=True, eq=False)
class ArraySource:
    """A `DataSource` over selected rows of stored `arrays`."""

    name: str
    arrays: Arrays  # of any dtype, possibly memory-mapped
    rows: np.ndarray  # the indices into the arrays that belong to the set
    labels: np.ndarray  # one for each row of the arrays; -1 where there is none
    head: nn.Module | None  # computes the logits if the arrays have none
    device: torch.device

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def replica_count(self) -> int:
        return next((array.shape[1] for array in self.arrays.values() if array.ndim == 3), 0)

    def select_rows(self, rows: np.ndarray) -> ArraySource:
        return replace(self, rows=self.rows[rows])

    def get_image_name(self, index: int) -> str:
        row = self.rows[index]
        return str(self.arrays["paths"][row]) if "paths" in self.arrays else f"row {row}"

    def map_batches(self, function: BatchFunction, description: str) -> Iterator[list[Tensor]]:
        size = 512 if self.device.type == "cpu" else 4096
        with track_progress(description, len(self)) as advance:
            for start in range(0, len(self), size):
                subset = replace(self, rows=self.rows[start : start + size])
                yield function(ArrayViews(subset))
                advance(len(subset))

    def read_tensor(self, key: str, *replica: int) -> Tensor:
        """Return a float32 copy of the set's rows of the array `key`, on the device."""
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(self.arrays[key][(self.rows, *replica)], np.float32)
        if not (finite := np.isfinite(values)).all():
            raise UserError(
                f"The {key} of {self.name} hold NaN or infinity, first at "
                f"{self.get_image_name(int(finite.all(1).argmin()))}. "
                "Compute them again, or leave it out."
            )
        return copy_to_device(torch.from_numpy(values), self.device)


class ArrayViews(Views):
    """The stored outputs of the rows of `subset`."""

    replicas_per_call = 1

    def __init__(self, subset: ArraySource) -> None:
        self.subset, self.labels = subset, torch.from_numpy(subset.labels[subset.rows])

    def get_inputs(self, sampler: Sampler | None = None, indices: Sequence[int] = (0,)) -> Tensor:
        raise UserError("A method reads images, and features hold none. Run it on the network.")

    @cached_property
    def clean(self) -> Outputs:
        return self._read_outputs("")

    def get_rotated_outputs(self) -> Outputs:
        raise UserError("select_layers rotates images, and features hold none. Set it to false.")

    def get_replica_outputs(self, sampler: Sampler, indices: Sequence[int]) -> Outputs:
        [index] = indices
        return self._read_outputs("replica_", index)

    def get_head_weight(self) -> list[Tensor]:
        head: Any = self.subset.head
        return [head.weight.detach()] if head else []

    def _read_outputs(self, prefix: str, *replica: int) -> Outputs:
        subset = self.subset
        # A missing array is NaN, so that a method that reads it fails instead of scoring.
        missing = torch.full((len(subset), 1), torch.nan, device=subset.device)
        logits, features, *stages = (
            subset.read_tensor(prefix + key, *replica) if key in subset.arrays else missing
            for key in get_output_names(count_stages(subset.arrays))
        )
        if subset.head and logits is missing:
            logits = subset.head(features)
        return Outputs(logits, features, stages)
