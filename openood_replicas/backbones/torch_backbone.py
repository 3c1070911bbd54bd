"""A backbone in PyTorch, with layer optimizations that preserve the network's outputs."""

import hashlib
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.utils.weak import WeakIdKeyDictionary

from ..data.preprocessing import Normalization
from ..detectors.base import Outputs
from ..device import (
    DTYPES,
    create_autocast,
    get_default_batch_size,
    map_in_threads,
    set_cudnn_flags,
)
from ..errors import UserError
from ..networks.base import Rectifier
from ..networks.copies import copy_for_inference, list_hooks
from ..networks.frozen import FrozenClassifier
from .extractor import FeatureExtractor

_SIX_IN_BF16_BITS = int(torch.tensor(6, dtype=torch.bfloat16).view(torch.int16))


class _BitwiseReLU(nn.Module):
    """ReLU or ReLU6. A CPU widens bf16 to compare it, but its bits, as int16, clamp the same."""

    inplace: bool

    def forward(self, x: Tensor) -> Tensor:
        clamp, is_relu6 = torch.clamp_ if self.inplace else torch.clamp, hasattr(self, "max_val")
        if x.dtype != torch.bfloat16 or not x.is_cpu:
            return clamp(x, 0, 6 if is_relu6 else None)
        return clamp(x.view(torch.int16), 0, _SIX_IN_BF16_BITS if is_relu6 else None).view(
            torch.bfloat16
        )


def replace_relu_modules[Module: nn.Module](network: Module) -> Module:
    """Replace each ReLU and ReLU6 of `network` in place by one that is faster in bf16."""
    for module in network.modules():
        if type(module) in (nn.ReLU, nn.ReLU6, Rectifier):
            module.__class__ = _BitwiseReLU  # a new module would lose the user's hooks
    return network


def fold_batch_norms[Module: nn.Module](network: Module, probe: Tensor) -> Module:
    """Fold each BatchNorm into the sibling convolution whose output it takes for `probe`."""
    names = {module: name for name, module in network.named_modules()}
    producers = WeakIdKeyDictionary()  # each convolution, by its output
    pairs: dict[nn.Conv2d, nn.BatchNorm2d] = {}

    def record_call(module: Any, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, nn.Conv2d):
            producers[output] = module
        elif arguments[0] in producers and module.running_mean is not None:
            pairs[producers[arguments[0]]] = module

    with ExitStack() as hooks:
        for module in names:
            if type(module) in (nn.Conv2d, nn.BatchNorm2d) and not list_hooks(module):
                hooks.enter_context(module.register_forward_hook(record_call))
        network(probe.contiguous())
    for conv, norm in pairs.items():
        if names[conv].rpartition(".")[0] == names[norm].rpartition(".")[0]:
            network.set_submodule(names[conv], fuse_conv_bn_eval(conv, norm))
            network.set_submodule(names[norm], nn.Identity())
    return network


_FORWARD_LOCK = threading.Lock()  # an extractor serves one thread, and cuDNN's flags are global
_MAX_THREADED_AREA = 512**2  # pixels; a larger image keeps all cores busy, and takes much memory


def hash_network(network: nn.Module, suffix: str = "") -> str:
    """Return a hash of the weights, of `repr(network)` and of `suffix`."""
    digest = hashlib.sha256(f"{network!r}{suffix}".encode())
    for name, tensor in (*network.named_parameters(), *network.named_buffers()):
        digest.update(f"{name}{tensor.shape}{tensor.dtype}".encode())
        digest.update(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class TorchBackbone:
    """Folded BatchNorm, channels-last, low precision with an fp32 head, and its own batch size.

    The optimized copy is used only if it gives the original's outputs on the first images.

    Attributes:
        is_pipelined: Whether every forward pass is padded to one batch size, and non-finite
            outputs raise only in `check_outputs`. A call then never waits for the device.
        normalization: If set, a call also takes uint8 pixels. Each forward pass then normalizes
            its own batch, which stays in a CPU's cache and has one shape on a GPU.
        is_compiled: Whether that unit runs through `torch.compile`. It needs `is_pipelined`.
    """

    is_pipelined = is_compiled = False
    normalization: Normalization | None = None

    def __init__(
        self,
        network: nn.Module,
        device: torch.device,
        precision: str,
        layers: tuple[str, ...] | None = None,
        max_batch_size: int | None = None,
        code: str | None = None,
    ) -> None:
        """`code` identifies the code of `forward`. Without it, the outputs are not cached."""
        self.network, self.layers, self.code = network, layers, code
        self._has_hooks = bool(list_hooks(network))
        self.device, self.precision, self.max_batch_size = device, precision, max_batch_size
        self._weight_count = sum(p.numel() for p in network.parameters())
        self.layout = torch.contiguous_format
        self._thread_extractors: dict[int, FeatureExtractor] = {}
        self._is_finite: Tensor | None = None  # of all outputs since `check_outputs`

    @cached_property
    def key(self) -> str | None:
        """A hash of all that the outputs depend on, or None without `code`."""
        suffix = str((self.code, self.layers, self.precision, self.device.type))
        suffix += " compiled" if self.is_compiled else ""  # fused kernels round differently
        # Under a probe only the features are cached, so the probe's weights are not in the key.
        if isinstance(self.network, FrozenClassifier):
            return self.code and hash_network(self.network.backbone, f"{suffix} features")
        return self.code and hash_network(self.network, suffix)

    @torch.no_grad()
    def __call__(self, inputs: Tensor) -> Outputs:
        inputs = inputs.to(self.device)
        # Clamping bits could hide a NaN.
        if inputs.is_cpu and inputs.is_floating_point() and not inputs.sum().isfinite():
            raise UserError("The images hold NaN or infinity.")
        with _FORWARD_LOCK:
            if not self._thread_extractors:
                probe_size = min(2, get_default_batch_size(self.device, *inputs.shape[2:]))
                with set_cudnn_flags(self.device):
                    self._create_extractor(self._normalize_pixels(inputs[:probe_size]))
            with set_cudnn_flags(self.device, benchmark=True):
                outputs = Outputs.from_batches(self._run_batches(inputs))
            is_finite = outputs.logits.isfinite().all() & outputs.features.isfinite().all()
            self._is_finite = is_finite if self._is_finite is None else is_finite & self._is_finite
            if not self.is_pipelined:
                self.check_outputs()
        return outputs

    def check_outputs(self) -> None:
        """Raise `NonFiniteOutputError` if an output since the last check was NaN or infinite."""
        is_finite, self._is_finite = self._is_finite, None
        if is_finite is not None and not is_finite:
            hint = "" if self.precision == "fp32" else ", or use --precision fp32"
            raise NonFiniteOutputError(
                f"The network yields NaN or infinity in {self.precision}. Check its weights{hint}."
            )

    def _run_batches(self, inputs: Tensor) -> list[Outputs]:
        height, width = inputs.shape[2:]
        weight_count = 0 if self.precision == "fp32" else self._weight_count
        default_size = get_default_batch_size(self.device, height, width, weight_count)
        while True:
            size = min(default_size, self.max_batch_size or default_size)
            try:
                if self.is_pipelined:
                    return [self._run_padded_batch(batch, size) for batch in inputs.split(size)]
                size = min(size, len(inputs))
                # A user's hook may pass values through a global.
                if self._has_hooks or height * width > _MAX_THREADED_AREA:
                    return [self._run_network(batch, 0) for batch in inputs.split(size)]
                return map_in_threads(self._run_network, inputs, size)
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
                self.max_batch_size = size // 2

    def _run_padded_batch(self, batch: Tensor, size: int) -> Outputs:
        """Pad `batch` to `size`, since cuDNN benchmarks its kernels again for each new shape."""
        if len(batch) == size:
            return self._run_network(batch, 0)
        padding = batch[:1].expand(size - len(batch), -1, -1, -1)
        return self._run_network(torch.cat([batch, padding]), 0)[: len(batch)]

    @torch.no_grad()
    def _run_network(self, batch: Tensor, worker_index: int) -> Outputs:
        if (extractor := self._thread_extractors.get(worker_index)) is None:
            extractor = self.extractor.clone_with_shared_weights()
            self._thread_extractors[worker_index] = extractor
            if extractor.head and self.precision != "fp32":
                _disable_autocast(extractor.head)
        forward = self._compiled_forward if self.is_compiled else self._forward
        return Outputs.from_tensors(forward(extractor, batch.contiguous(memory_format=self.layout)))

    @cached_property
    def _compiled_forward(self) -> Callable[[FeatureExtractor, Tensor], list[Tensor]]:
        return torch.compile(self._forward, dynamic=False)

    def _forward(self, extractor: FeatureExtractor, batch: Tensor) -> list[Tensor]:
        batch = self._normalize_pixels(batch)
        with create_autocast(self.device, self.precision):
            return extractor(batch)

    def _normalize_pixels(self, inputs: Tensor) -> Tensor:
        if self.normalization and inputs.dtype == torch.uint8:
            return self.normalization(inputs)
        return inputs

    def _create_extractor(self, probe: Tensor) -> None:
        original = copy_for_inference(self.network).to(self.device, torch.float32)
        self.extractor = FeatureExtractor(original, self.layers)
        expected = self.extractor(probe.contiguous())
        try:
            optimized = replace_relu_modules(fold_batch_norms(copy_for_inference(original), probe))
            extractor = FeatureExtractor(
                optimized.to(memory_format=torch.channels_last), self.layers
            )
            actual = extractor(probe.contiguous(memory_format=torch.channels_last))
            if all(
                (a - b).norm() <= 1e-4 * a.norm() for a, b in zip(expected, actual, strict=True)
            ):
                self.extractor, self.layout = extractor, torch.channels_last
        except RuntimeError:
            pass  # such as a `view` that needs the contiguous layout
        for module in self.extractor.network.modules():
            if isinstance(module, nn.Conv2d):
                module.to(DTYPES[self.precision])  # or autocast converts them on every call


class NonFiniteOutputError(UserError):
    """The network gave NaN or infinity. In low precision, this can be an overflow."""


def _disable_autocast(head: nn.Module) -> None:
    forward = head.forward

    def forward_in_fp32(features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return forward(features.float())

    head.forward = forward_in_fp32
