"""The measured time of the network and of each detector, from their first calls on a test set."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..detectors.base import Outputs
from .scoring import Candidate

_TIMED_CALL_COUNT = 8  # Only these calls synchronize with the device, whatever the sets' sizes.


class TimedProxy:
    """A backbone or a detector that records the milliseconds per image of its first calls."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.timings: list[float] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name)

    def __call__(self, inputs: Tensor) -> Outputs:
        return self._time_call(self.target, inputs)

    def score_grid(self, inputs: Outputs | Tensor, grid: Any) -> Tensor:
        return self._time_call(self.target.score_grid, inputs, grid)

    def _time_call(self, function: Callable[..., Any], inputs: Any, *arguments: Any) -> Any:
        if len(self.timings) == _TIMED_CALL_COUNT:
            return function(inputs, *arguments)
        batch = inputs.logits if isinstance(inputs, Outputs) else inputs
        synchronize = torch.get_device_module(batch.device).synchronize
        synchronize()
        start_time = time.perf_counter()
        result = function(inputs, *arguments)
        synchronize()
        self.timings.append(1000 * (time.perf_counter() - start_time) / len(batch))
        return result


def compute_cost(
    candidate: Candidate, network_timings: list[float], detector_timings: list[float]
) -> dict[str, float]:
    """Return the cost of `candidate` by itself for one image. An unmeasured time is omitted.

    The fastest call counts, which excludes warm-up, compilation and a padded last batch.
    """
    spec = candidate.spec.deduplicate_replicas()
    pass_count = 1  # for the predicted class
    if not candidate.detector.reads_images:
        pass_count += sum(not spec.sampler.is_clean(index) for index in range(spec.count))
    cost: dict[str, float] = {"forward_passes": pass_count}
    if candidate.extra_detector:  # the extra backbone is not timed
        cost["forward_passes"] += 1
    elif network_timings:
        cost["network_ms"] = pass_count * min(network_timings)
    if detector_timings:
        call_count = 1 if spec.reduce == "features" else max(1, spec.count)
        cost["detector_ms"] = call_count * min(detector_timings)
    return cost
