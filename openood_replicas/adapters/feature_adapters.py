"""The user's functions, estimators and `Detector` subclasses, which read outputs and no images."""

import copy
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..detectors.base import Detector, Hyperparameters, Input, Outputs
from ..errors import UserError
from ..introspection import get_parameters
from ..replicas.draws import restore_random_state, seed_globals

# A parameter receives the input that it is named after.
INPUT_PARAMETERS = {
    "features": Input.FEATURES,
    "logits": Input.LOGITS,
    "stages": Input.STAGES,
    "weight": Input.HEAD,
    "bias": Input.HEAD,
}
_PARAMETER_ALIASES = {"X": "features", "x": "features"}
_PARAMETER_ALIASES |= dict.fromkeys(("y", "Y", "label", "target", "targets"), "labels")


def get_named_parameters(function: Any) -> dict[str, inspect.Parameter]:
    """Return the parameters of `function`, without `*args` and `**kwargs`."""
    parameters = get_parameters(function.forward if isinstance(function, nn.Module) else function)
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return {name: value for name, value in parameters.items() if value.kind not in variadic}


def get_required_parameters(function: Any) -> list[str]:
    """Return the names of the parameters of `function` that have no default."""
    parameters = get_named_parameters(function)
    return [name for name, value in parameters.items() if value.default is value.empty]


def get_weight_and_bias(head: nn.Module | None, method_name: str) -> dict[str, Tensor]:
    """Return copies of the `weight` and `bias` of a linear `head`."""
    if not isinstance(head, nn.Linear):
        raise UserError(
            f"{method_name} reads the weight and bias of a linear head, and there is none."
        )
    weight = head.weight.detach().clone()
    bias = weight.new_zeros(len(weight)) if head.bias is None else head.bias.detach().clone()
    return {"weight": weight, "bias": bias}


def convert_scores(scores: Any, image_count: int, method_name: str) -> Tensor:
    """Return the user's `scores`, a row or a column, as a float tensor of shape (images,)."""
    if scores is None or isinstance(scores, tuple | dict):
        raise UserError(f"{method_name} must return its scores alone, not {type(scores).__name__}.")
    scores = scores.detach() if isinstance(scores, Tensor) else torch.tensor(scores)
    if scores.numel() != image_count or scores.squeeze().ndim > 1:
        raise UserError(
            f"{method_name} must give one score for each of {image_count} images, not an array of "
            f"shape {tuple(scores.shape)}."
        )
    return scores.flatten() * 1.0


class ScoreGuard:
    """Calls the user's scoring code with seeded generators, and checks it for batch effects."""

    def __init__(self) -> None:
        self._seeds = itertools.count()
        self._is_checked = False

    def __deepcopy__(self, memo: dict[int, Any]) -> ScoreGuard:
        return ScoreGuard()

    def compute_scores(self, score: Callable[[Any], Any], batch: Any, name: str) -> Tensor:
        """Return `score(batch)` as (images,). `batch` is a tensor of images, or `Outputs`."""

        def score_rows(rows: Any) -> Tensor:
            with restore_random_state():
                seed_globals(next(self._seeds))
                return convert_scores(score(rows), len(rows), name)

        scores = score_rows(batch)
        if not self._is_checked and len(batch) >= 4:
            self._is_checked = True
            half = len(batch) // 2
            tolerance = 0.01 * float(scores.std()) + 1e-4 * float(scores.abs().max())
            first, second = score_rows(batch[:half]), score_rows(batch[:half])
            is_deterministic = (first - second).abs().max() <= tolerance
            if is_deterministic and (first - scores[:half]).abs().max() > tolerance:
                raise UserError(
                    f"The score that {name} gives an image depends on the other images in its "
                    "batch, and a batch holds only ID or only OOD images.\nCompute statistics "
                    "such as a mean in `fit`, from the training set."
                )
        return scores


class FeatureAdapter(Detector):
    """The base of adapters whose method takes its inputs by parameter name.

    Args:
        create_method: Returns the function or the estimator, given hyperparameters.
        hyperparameters: The configured values, for the results.
        head: The network's head, if it has one.
    """

    def __init__(
        self,
        create_method: Callable[..., Any],
        hyperparameters: Hyperparameters,
        head: nn.Module | None,
    ) -> None:
        super().__init__()
        self.create_method, self.hyperparameters, self.head = create_method, hyperparameters, head
        self.guard = ScoreGuard()

    def get_hyperparameters(self) -> Hyperparameters:
        return dict(self.hyperparameters)

    def score_grid(self, outputs: Outputs, grid: Sequence[Hyperparameters]) -> Tensor:
        scorers = [self._get_scorer(hyperparameters) for hyperparameters in grid]
        scores = [self.guard.compute_scores(scorer, outputs, self.name) for scorer in scorers]
        return torch.stack(scores).to(outputs.logits.device)

    def _get_scorer(self, hyperparameters: Hyperparameters) -> Callable[[Outputs], Any]:
        raise NotImplementedError

    def _copy_input(self, name: str, outputs: Outputs) -> Any:
        """Return a copy, since other methods read the same tensors."""
        if name == "stages":
            return [stage.clone() for stage in outputs.stages]
        if name in ("weight", "bias"):
            return get_weight_and_bias(self.head, self.name)[name].to(outputs.features.device)
        return getattr(outputs, name).clone()


class FunctionAdapter(FeatureAdapter):
    """A function of tensors, such as `f(logits)` or `f(features, weight, bias)`."""

    needs_training_set = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.input_names = get_named_parameters(self.create_method()).keys() & INPUT_PARAMETERS
        self.required_inputs = frozenset(INPUT_PARAMETERS[name] for name in self.input_names)

    def _get_scorer(self, hyperparameters: Hyperparameters) -> Callable[[Outputs], Any]:
        function = self.create_method(**hyperparameters)
        return lambda outputs: function(
            **{name: self._copy_input(name, outputs) for name in self.input_names}
        )


def _map_parameters(method: Any, input_names: Sequence[str]) -> dict[str, str]:
    """Return the input of each parameter of `method` that is named after one."""
    inputs = {name: _PARAMETER_ALIASES.get(name, name) for name in get_named_parameters(method)}
    for name in get_required_parameters(method):
        if inputs[name] not in input_names:
            raise UserError(
                f"{method.__qualname__} takes `{name}`. Name it one of: {', '.join(input_names)}."
            )
    return {name: input_name for name, input_name in inputs.items() if input_name in input_names}


class EstimatorAdapter(FeatureAdapter):
    """An object with `fit(features, labels)` and `score_samples(features)`, on NumPy arrays.

    Any hyperparameter may change the fit, so each combination in a sweep is fitted separately.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        estimator = self.create_method()
        self.fit_inputs = _map_parameters(estimator.fit, [*INPUT_PARAMETERS, "labels"])
        self.score_inputs = _map_parameters(estimator.score_samples, [*INPUT_PARAMETERS])
        input_names = {*self.fit_inputs.values(), *self.score_inputs.values()} - {"labels"}
        self.required_inputs = frozenset(INPUT_PARAMETERS[name] for name in input_names)

    def start(self, images: int) -> None:
        self.batches: list[Outputs] = []
        self.labels: list[Tensor] = []
        self.estimators: dict[str, Any] = {}  # by the repr of their hyperparameters

    def partial_fit(self, outputs: Outputs, labels: Tensor) -> None:
        input_names = self.fit_inputs.values()
        logits = outputs.logits if "logits" in input_names else outputs.logits[:, :0]
        features = outputs.features if "features" in input_names else outputs.features[:, :0]
        stages = outputs.stages if "stages" in input_names else []
        self.batches.append(Outputs(logits.cpu(), features.cpu(), [x.cpu() for x in stages]))
        self.labels.append(labels.cpu())

    def _get_array(self, name: str, outputs: Outputs) -> Any:
        if name == "labels":
            return torch.cat(self.labels).numpy()
        if name == "stages":
            return [stage.cpu().numpy() for stage in self._copy_input(name, outputs)]
        return self._copy_input(name, outputs).cpu().numpy()

    def _fit_estimator(self, hyperparameters: Hyperparameters) -> Any:
        outputs = Outputs.from_batches(self.batches)
        arrays = {key: self._get_array(name, outputs) for key, name in self.fit_inputs.items()}
        del outputs
        with restore_random_state(), torch.inference_mode(False), torch.enable_grad():
            seed_globals(0)
            estimator = self.create_method(**hyperparameters)
            estimator.fit(**arrays)
        return estimator

    def _get_scorer(self, hyperparameters: Hyperparameters) -> Callable[[Outputs], Any]:
        key = repr(hyperparameters)
        if key not in self.estimators:
            self.estimators[key] = self._fit_estimator(hyperparameters)
        return lambda outputs: self.estimators[key].score_samples(
            **{k: self._get_array(name, outputs) for k, name in self.score_inputs.items()}
        )


def create_isolated_copy(detector: Detector) -> Detector:
    """Return a copy of `detector` whose in-place changes to its inputs reach no other method."""
    detector, cls = copy.deepcopy(detector), type(detector)
    if cls.__module__.startswith("openood_replicas."):
        return detector
    guard = ScoreGuard()

    class IsolatedDetector(cls):  # type: ignore[misc, valid-type]
        def __copy__(self) -> Any:
            return copy.deepcopy(self)

        def partial_fit(self, outputs: Outputs, labels: Tensor) -> None:
            super().partial_fit(outputs.clone(), labels.clone())

        def score(self, outputs: Outputs) -> Tensor:
            return guard.compute_scores(lambda x: cls.score(self, x.clone()), outputs, self.name)

        def score_grid(self, outputs: Outputs, grid: Sequence[Hyperparameters]) -> Tensor:
            return super().score_grid(outputs.clone(), grid)

    detector.__class__ = IsolatedDetector
    return detector
