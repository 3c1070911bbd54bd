"""Extraction of logits, features and pooled stage outputs from any classifier."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import UserError, validate_choices
from ..introspection import get_parameters
from ..networks.base import Network, to_grayscale
from ..networks.copies import copy_for_inference
from ..networks.cosine import CosineHead
from ..networks.frozen import FrozenClassifier, get_first_output
from ..networks.openood_models import DenseNet3, ResNet
from ..networks.torchvision_models import MobileNetV2

_MATRIX_PRODUCTS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)
# Suffixes of the names of block lists in the transformers library.
_BLOCK_LISTS = (".stages", ".layer", ".layers")


def get_default_stages(network: nn.Module) -> tuple[str, ...]:
    """Return the early stage names of a built-in network, or of one with the same layout."""
    if isinstance(network, Network):
        return network.early_stages
    if isinstance(network, FrozenClassifier):
        stage_names = get_default_stages(network.backbone) or find_library_stages(network.backbone)
        return tuple(f"backbone.{name}" for name in stage_names)
    modules = dict(network.named_modules())
    families: list[type[Network]] = [ResNet, DenseNet3]
    if type(network).__name__ == "MobileNetV2":  # many other networks have `features` too
        families.append(MobileNetV2)
    for prefix in ("", "module.", "backbone."):
        for family in families:
            names = tuple(prefix + name for name in family.early_stages)
            if all(name in modules for name in names):
                return names
    return ()


def find_library_stages(network: nn.Module) -> tuple[str, ...]:
    """Return the three stages before the last one of a timm or transformers model.

    The stages of a single-resolution model end at each quarter of its depth.
    """
    modules = dict(network.named_modules())
    if isinstance(feature_info := getattr(network, "feature_info", None), list):
        names = [entry["module"] for entry in feature_info]
        is_single_resolution = len({entry["reduction"] for entry in feature_info}) == 1
    else:
        names = _list_transformers_blocks(modules)
        is_single_resolution = len(names) > 5
    if is_single_resolution and len(names) >= 4:
        names = [names[len(names) * quarter // 4 - 1] for quarter in (1, 2, 3, 4)]
    return tuple(name for name in names[-4:-1] if name in modules)


def _list_transformers_blocks(modules: dict[str, nn.Module]) -> list[str]:
    for name, module in modules.items():
        parent = modules[name.rpartition(".")[0]]
        is_encoder = name.rpartition(".")[0].endswith(("encoder", "model", "vit"))
        is_encoder |= type(parent).__module__.startswith("transformers.")
        if is_encoder and name.endswith(_BLOCK_LISTS) and list(module.children()):
            return [f"{name}.{child_name}" for child_name, _ in module.named_children()]
    return []


class _HeadCall(NamedTuple):
    """One call of a candidate head. `module` is None for a matrix product."""

    module: nn.Module | None
    inputs: Tensor
    output: Tensor
    weight: Tensor | None = None  # of a matrix product, (outputs, inputs)


class _Recorder(TorchFunctionMode):
    """Holds the hooks and their results. As a context manager, it also records matrix products."""

    def __init__(self, is_channels_last: bool) -> None:
        super().__init__()
        self.is_channels_last = is_channels_last
        self.is_input_square = True
        self.stages: dict[str, Tensor] = {}
        self.calls: list[_HeadCall] = []

    def record_stage(self, name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        output = get_first_output(output)
        # For a square input, the two equal dimensions are the spatial ones.
        is_square_map = self.is_input_square and output.ndim == 4
        if self.is_channels_last or (
            is_square_map and output.shape[1] == output.shape[2] != output.shape[3]
        ):
            output = output.flatten(1, -2)
        self.stages[name] = _pool_positions(output)

    def record_call(self, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if output.ndim == 2 or isinstance(module, nn.Conv2d):
            self.calls.append(_HeadCall(module, inputs[0], output))

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = function(*args, **(kwargs or {}))
        is_linear = function is nn.functional.linear
        is_product = (is_linear or function in _MATRIX_PRODUCTS) and len(args) >= 2
        if is_product and args[0].ndim == args[1].ndim == 2:
            self.calls.append(_HeadCall(None, args[0], output, args[1] if is_linear else args[1].T))
        return output


class FeatureExtractor:
    """Runs a copy of `network` that shares its weights and carries the extraction hooks.

    The features are the second result of `forward(x, return_feature=True)`, or else the input of
    the head: a linear layer, a 1x1 convolution or a matrix product. They have width 0 if there is
    none. The first call finds the head; later calls do not synchronize and can be compiled.
    An instance serves one thread at a time.

    Attributes:
        network: The copy, in eval mode.
        layers: The names of the stages.
        head: The copy's last linear or cosine layer, if it has one. Set by the first call.
        head_weight: The (logits, features) matrix of any kind of head. Set by the first call.
        is_grayscale: Whether the network takes one channel. Set by the first call.
        is_binary: Whether its one logit z is returned as (-z/2, z/2). Set by the first call.
    """

    def __init__(self, network: nn.Module, layers: Sequence[str] | None = None) -> None:
        self.layers = tuple(get_default_stages(network) if layers is None else layers)
        validate_choices("layer", self.layers, dict(network.named_modules()))
        self.network = copy_for_inference(network, _create_weight_memo(network))
        self.head: nn.Module | None = None
        self.head_weight: Tensor | None = None
        self.is_grayscale: bool | None = None
        self.is_binary = False
        has_feature_flag = "return_feature" in get_parameters(network.forward)
        self._keywords = {"return_feature": True} if has_feature_flag else {}
        # CIDER's and PALM's networks squeeze the batch dimension of a single image.
        self._needs_two_images = type(network).__module__.startswith("openood.")
        self._records_products = False
        self._call_index: int | None = None  # of the head's call, among the recorded calls
        self._recorder = _Recorder(getattr(network, "output_fmt", None) == "NHWC")
        for name in self.layers:
            hook = partial(self._recorder.record_stage, name)
            self.network.get_submodule(name).register_forward_hook(hook)

    def clone_with_shared_weights(self) -> FeatureExtractor:
        """Return an extractor with separate modules and the same weights, for another thread."""
        memo = _create_weight_memo(self.network)
        memo[id(self.head_weight)] = self.head_weight
        copy_for_inference(self.network, memo)
        return copy.deepcopy(self, memo)

    def __call__(self, inputs: Tensor) -> list[Tensor]:
        """Return [logits, features, *stages], each (images, channels) in float32."""
        if self._needs_two_images and len(inputs) == 1:
            return [output[:1] for output in self(inputs.repeat(2, 1, 1, 1))]
        if self.is_grayscale is not None:
            inputs = to_grayscale(inputs) if self.is_grayscale else inputs
            return self._collect_outputs(*self._run_network(inputs))
        try:
            outputs, self.is_grayscale = self._find_head(inputs), False
        except torch.OutOfMemoryError:
            raise
        except RuntimeError, AssertionError:
            # The layers do not determine this: a network may flatten or repeat its one channel.
            with suppress(RuntimeError, AssertionError):
                outputs, self.is_grayscale = self._find_head(to_grayscale(inputs)), True
            if not self.is_grayscale:
                raise
        return outputs

    def _run_network(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the logits, and the features if `forward` returns them."""
        recorder = self._recorder
        recorder.stages, recorder.calls = {}, []
        recorder.is_input_square = inputs.shape[2] == inputs.shape[3]
        if self._records_products:
            with recorder:
                result = self.network(inputs, **self._keywords)
        else:
            result = self.network(inputs, **self._keywords)
        logits = get_first_output(result)
        if not isinstance(logits, Tensor) or logits.ndim not in (1, 2):
            actual = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise UserError(f"The network must give logits as (images, classes), got {actual}.")
        if logits.shape[0] != inputs.shape[0]:
            raise RuntimeError(f"{len(inputs)} images give {len(logits)} rows of logits")
        logits = logits[:, None] if logits.ndim == 1 else logits
        has_features = self._keywords and isinstance(result, tuple | list)
        # OpenOOD's DenseNet3 returns a list as its second result.
        return logits, result[1] if has_features and isinstance(result[1], Tensor) else None

    def _collect_outputs(self, logits: Tensor, features: Tensor | None) -> list[Tensor]:
        recorder = self._recorder
        if features is None and self._call_index is not None:
            features = recorder.calls[self._call_index].inputs
        stages = [recorder.stages[name] for name in self.layers]
        recorder.stages, recorder.calls = {}, []
        logits = logits.float()
        if self.is_binary:
            logits = torch.cat([-logits / 2, logits / 2], 1)
        return [logits, logits[:, :0] if features is None else _pool_positions(features), *stages]

    def _find_head(self, inputs: Tensor) -> list[Tensor]:
        """Run the first batch, register the head's hook, and return the outputs."""
        recorder, modules = self._recorder, list(self.network.modules())
        candidates: list[nn.Module] = [m for m in modules if isinstance(m, nn.Linear | CosineHead)]
        convolutions = [m for m in modules if isinstance(m, nn.Conv2d)]
        candidates += [m for m in convolutions[-1:] if m.kernel_size == (1, 1)]
        self._records_products = False
        with ExitStack() as hooks:
            for module in candidates:
                hooks.enter_context(module.register_forward_hook(recorder.record_call))
            logits, features = self._run_network(inputs)
        if unused := [name for name in self.layers if name not in recorder.stages]:
            raise UserError(f"The network never calls its layer '{unused[0]}'. Name another.")
        call = _select_head_call(recorder.calls, logits)
        if call is None and features is not None:
            call = next((c for c in reversed(recorder.calls) if c.output.ndim == 2), None)
        elif call is None:
            self._records_products = True
            logits, features = self._run_network(inputs)
            call = next((c for c in recorder.calls[-1:] if c.output.shape == logits.shape), None)
            self._records_products = call is not None
        if call is not None:
            recorder.calls = [other for other in recorder.calls if other.module is call.module]
            self._call_index = [other is call for other in recorder.calls].index(True)
            weight: Any = call.weight if call.module is None else call.module.weight
            self.head_weight = weight.detach().flatten(1)
            if call.module is not None:
                call.module.register_forward_hook(recorder.record_call)
            if not isinstance(call.module, nn.Conv2d):
                self.head = call.module
        # A probe that was fitted on one class has one softmax logit.
        has_probe = any(isinstance(module, FrozenClassifier) for module in modules)
        keeps_single_logit = has_probe or hasattr(self.network, "keeps_single_logit")
        self.is_binary = logits.shape[1] == 1 and not keeps_single_logit
        return self._collect_outputs(logits, features)


def _create_weight_memo(network: nn.Module) -> dict[int, Any]:
    """Return a `deepcopy` memo under which the parameters and buffers are shared."""
    return {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())}


def _select_head_call(calls: list[_HeadCall], logits: Tensor) -> _HeadCall | None:
    """Return the call that most likely produced `logits`, preferring later calls."""
    linear_calls = [call for call in reversed(calls) if call.output.ndim == 2]
    for call in reversed(calls):
        if call.output.shape == logits.shape or _is_pooled_to_logits(call.output, logits):
            return call
    for call in linear_calls:
        if call.output.shape[1] == 1:  # G-ODIN's divisor, since its head is not a layer
            return call
    for call in linear_calls:  # the logits may be a subset of the classes, or concatenated heads
        if len(call.output) == len(logits) and (call.output == logits[:, -1:]).all(0).any():
            return call
    return None


def _is_pooled_to_logits(feature_map: Tensor, logits: Tensor) -> bool:
    """Return whether `logits` is the spatial mean of `feature_map`, before or after a ReLU."""
    if feature_map.ndim != 4 or feature_map.shape[:2] != logits.shape:
        return False
    means = _pool_positions(feature_map), _pool_positions(feature_map.relu())
    return any((mean - logits).norm() <= 1e-2 * logits.float().norm() for mean in means)


def _pool_positions(values: Tensor) -> Tensor:
    """Average the positions of (N, C, H, W) maps or (N, tokens, C) sequences, in float32."""
    if values.ndim == 2:
        return values.float()
    return values.float().mean((2, 3) if values.ndim == 4 else 1)
