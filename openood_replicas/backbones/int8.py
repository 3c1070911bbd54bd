"""int8 inference on a CPU with OpenVINO. The head stays in fp32."""

import hashlib
import io
import logging
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import cache, cached_property, partial
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from ..detectors.base import Outputs
from ..device import get_default_batch_size
from ..errors import UserError, get_first_line, suppress_logged_warnings
from .extractor import FeatureExtractor
from .inspection import ModelInfo, inspect_model, run_example
from .torch_backbone import NonFiniteOutputError, TorchBackbone

_FORMAT_VERSION = 3  # increment on any change to the conversion
Store = Callable[[str, Callable[[], list[Tensor]]], list[Tensor]]  # a cache's `get` method


def _import_offline(name: str) -> Any:
    """Import OpenVINO or NNCF without telemetry, which also writes to the home directory."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return import_module(name)


@cache
def _get_core() -> Any:
    """Return the process's only `openvino.Core`.

    Each Core installs an alternate signal stack, and restores the previous one when it is freed.
    Two that are freed in creation order leave an unmapped stack, and the next signal segfaults.
    """
    return _import_offline("openvino").Core()


def get_library_versions() -> list[str]:
    """Return the installed versions of OpenVINO and NNCF."""
    try:
        return [version("openvino"), version("nncf")]
    except PackageNotFoundError as error:
        raise UserError(
            "int8 needs OpenVINO and NNCF. Install the `openvino` extra: pip install openvino nncf"
        ) from error


def check_int8_available(device: torch.device) -> None:
    """Raise a UserError unless `device` is a CPU and the libraries are installed."""
    if device.type != "cpu":
        raise UserError("int8 runs on a CPU only. Add --device cpu, or leave out --precision.")
    get_library_versions()


@contextmanager
def _suppress_output() -> Iterator[None]:
    """Hide progress bars and warnings. Restore the root logger, which a failed conversion mutes."""
    root = logging.getLogger()
    saved_state = root.level, root.handlers[:], root.filters[:]
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), suppress_logged_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        level, root.handlers, root.filters = saved_state
        root.setLevel(level)


class _HeadlessNetwork(nn.Module):
    def __init__(self, extractor: FeatureExtractor) -> None:
        super().__init__()
        self.network, self.extractor = extractor.network, extractor

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.extractor(inputs)[1:])


@torch.no_grad()
def quantize_network(extractor: FeatureExtractor, batches: Sequence[Tensor]) -> list[Tensor]:
    """Return the bytes of an int8 graph and its weights, with activation ranges from `batches`.

    The graph maps one batch of that shape to its features and stages.
    """
    ov, nncf = _import_offline("openvino"), _import_offline("nncf")
    advanced_parameters = nncf.AdvancedQuantizationParameters(
        # 7-bit weights, so that no sum saturates on a CPU without VNNI.
        overflow_fix=nncf.OverflowFix.ENABLE,
        disable_bias_correction=True,  # it doubles the time, and did not improve the features
    )
    # NNCF would create a Core for each model that it calibrates.
    with _suppress_output(), mock.patch.object(ov, "Core", return_value=_get_core()):
        exported = torch.export.export(_HeadlessNetwork(extractor).eval(), (batches[0],))
        model = ov.convert_model(exported, input=list(batches[0].shape))
        op_types = {op.get_friendly_name(): op.get_type_name() for op in model.get_ordered_ops()}
        has_attention = {"ScaledDotProductAttention", "Softmax"} & set(op_types.values())
        convolutions = [name for name, op_type in op_types.items() if op_type == "Convolution"]
        model = nncf.quantize(
            model,
            nncf.Dataset([batch.numpy() for batch in batches]),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(batches),
            model_type=nncf.ModelType.TRANSFORMER if has_attention else None,
            # Requantizing the pixels costs accuracy, and the first convolution takes little time.
            ignored_scope=nncf.IgnoredScope(names=convolutions[:1]),
            advanced_parameters=advanced_parameters,
        )
    with tempfile.TemporaryDirectory(prefix="openood-replicas-") as directory:
        paths = Path(directory, "model.xml"), Path(directory, "model.bin")
        ov.save_model(model, paths[0], compress_to_fp16=False)
        return [torch.from_numpy(np.fromfile(path, np.uint8)) for path in paths]


def compile_queue(converted: Sequence[Tensor]) -> Any:
    """Return an inference queue for `converted`, with one stream for each of torch's threads."""
    core, thread_count = _get_core(), torch.get_num_threads()
    model = core.read_model(*(part.numpy().tobytes() for part in converted))
    options = {
        "INFERENCE_PRECISION_HINT": "f32",  # for unquantized operations, so that all CPUs agree
        "INFERENCE_NUM_THREADS": thread_count,
        "NUM_STREAMS": thread_count,
        "ENABLE_CPU_PINNING": False,  # other jobs would pin to the same cores
    }
    compiled = core.compile_model(model, "CPU", options)
    return _import_offline("openvino").AsyncInferQueue(compiled, 2 * thread_count)


class Int8Network:
    """An int8 backbone. Fixed shapes and ranges make an image's outputs independent of its batch.

    Args:
        reference: The fp32 backbone, which supplies the head.
        converted: The bytes of its int8 graph and weights, from `quantize_network`.
    """

    def __init__(self, reference: TorchBackbone, converted: Sequence[Tensor]) -> None:
        check_int8_available(reference.device)
        self.reference, self.network, self.converted = reference, reference.network, converted
        self._lock = threading.Lock()

    @classmethod
    def from_calibration_inputs(
        cls, reference: TorchBackbone, inputs: Tensor, store: Store | None = None
    ) -> Int8Network:
        """Quantize `reference` with the calibration `inputs`, unless `store` has the result."""
        check_int8_available(reference.device)
        inputs = inputs.float().contiguous()
        convert = partial(_convert_network, reference, inputs)
        if not (store and reference.key):
            return cls(reference, convert())
        return cls(reference, store(f"{_compute_key(reference, [inputs])} {inputs.shape}", convert))

    @cached_property
    def key(self) -> str | None:
        return self.reference.key and _compute_key(self.reference, self.converted)

    @cached_property
    def _queue(self) -> Any:
        try:
            queue = compile_queue(self.converted)
        except RuntimeError as error:
            raise _create_error(_get_error_reason(error)) from error
        queue.set_callback(_collect_outputs)
        return queue

    @cached_property
    def _input_shape(self) -> list[int]:
        return list(self._queue[0].get_input_tensor().shape)

    @cached_property
    def _head(self) -> nn.Module:
        return _require_head(inspect_model(self.network, self._input_shape[-1], ()))

    @torch.no_grad()
    def __call__(self, inputs: Tensor) -> Outputs:
        if not inputs.sum().isfinite():  # quantization would hide it
            raise UserError("The images hold NaN or infinity.")
        with self._lock:
            batch_size, *image_shape = self._input_shape
            if list(inputs.shape[1:]) != image_shape:
                raise _create_error("the images differ in size from the calibration images")
            batches = _split_into_full_batches(inputs.detach().float(), batch_size)
            results: list[list[Tensor]] = [[] for _ in batches]
            for batch, outputs in zip(batches, results, strict=True):
                self._queue.start_async(batch.numpy(), outputs)
            self._queue.wait_all()
            features, *stages = (torch.cat(t)[: len(inputs)] for t in zip(*results, strict=True))
            logits = self._head(features)
        if not logits.isfinite().all():
            raise NonFiniteOutputError(
                "The network yields NaN or infinity in int8. Check its weights."
            )
        return Outputs(logits, features, stages)


def _compute_key(reference: TorchBackbone, tensors: Sequence[Tensor]) -> str:
    digests = [hashlib.sha256(tensor.numpy().data).hexdigest() for tensor in tensors]
    return f"int8 {_FORMAT_VERSION} {get_library_versions()} {reference.key} {digests}"


def _convert_network(reference: TorchBackbone, inputs: Tensor) -> list[Tensor]:
    image_size = inputs.shape[-1]
    _require_head(inspect_model(reference.network, image_size, ()))
    extractor, outputs = run_example(reference.network, image_size, reference.layers)
    if not all(output.isfinite().all() for output in outputs):
        raise NonFiniteOutputError("The network yields NaN or infinity in fp32. Check its weights.")
    batch_size = min(8, get_default_batch_size(inputs.device, *inputs.shape[2:]))
    try:
        return quantize_network(extractor, _split_into_full_batches(inputs, batch_size))
    except Exception as error:  # the three libraries raise many exception types
        raise _create_error(_get_error_reason(error)) from error


def _require_head(info: ModelInfo) -> nn.Module:
    if info.head is None:
        raise _create_error("its logits are not a linear or cosine function of its features")
    return info.head


def _create_error(reason: str) -> UserError:
    return UserError(f"The network cannot run in int8: {reason}.\nUse another --precision.")


def _get_error_reason(error: Exception) -> str:
    """Return the informative line of `error`. OpenVINO's first lines name only source files."""
    lines = (line.strip("-. ") for line in str(error).splitlines())
    return next((line for line in lines if "No conversion rule" in line), get_first_line(error))


def _split_into_full_batches(inputs: Tensor, batch_size: int) -> list[Tensor]:
    """Split `inputs`, and pad the last batch with copies of its first image."""
    *batches, last = inputs.split(batch_size)
    return [*batches, torch.cat([last, last[:1].expand(batch_size - len(last), -1, -1, -1)])]


def _collect_outputs(request: Any, outputs: list[Tensor]) -> None:
    outputs += (torch.from_numpy(tensor.data.copy()) for tensor in request.output_tensors)
