"""A pretended GPU. Tensors stay on the CPU, claim to be on CUDA, and mix only as CUDA allows.

It checks where tensors are, and counts the calls that would make the host wait for the device.
It says nothing about CUDA's kernels, rounding, memory or speed.
"""

import sys
import threading
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CUDA = torch.device("cuda", 0)
_GPU_ATTRIBUTES = {"device": CUDA, "is_cuda": True, "is_cpu": False, "get_device": 0}
_ANY_DEVICES = {"device", "_parse_to", "_has_compatible_shallow_copy_type", "__set__", "copy_"}
_ANY_DEVICES |= {"view_as", "expand_as"}
_NO_CPU_SCALARS = {"cat", "stack", "index_select", "gather"}
_BLOCKING = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__", "equal"}
_BLOCKING |= {"allclose", "nonzero", "masked_select", "bincount", "unique", "new_tensor"}


def is_on_gpu(value):
    """The tag is on the storage, so views and parameters share it."""
    return isinstance(value, Tensor) and hasattr(value.untyped_storage(), "is_on_gpu")


def _list_tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _list_tensors(part)]
    return [value] if isinstance(value, Tensor) else []


def _mark_on_gpu(result):
    for tensor in _list_tensors(result):
        tensor.untyped_storage().is_on_gpu = True
    return result


def _move_tensor(name, tensor, *args, **kwargs):
    if name == "cpu":
        args = ("cpu",)
    other = args[0] if args and isinstance(args[0], Tensor) else None
    copy = kwargs.pop("copy", False)
    device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
    to_gpu = is_on_gpu(tensor) if device is None else is_on_gpu(other) or device.type == "cuda"
    copy = copy or to_gpu != is_on_gpu(tensor)
    moved = tensor.to("cpu", dtype, copy=copy, memory_format=layout or torch.preserve_format)
    return _mark_on_gpu(moved) if to_gpu else moved


def _list_operands(name, args, kwargs):
    """The tensors that must share a device."""
    if name in ("__getitem__", "__setitem__"):
        indices = [index for index in _list_tensors(args[1]) if index.ndim]
        # Indices may be on the CPU, and filling a plain slice is a copy.
        return _list_tensors([args[0], *filter(is_on_gpu, indices), args[2:] if indices else ()])
    if name in ("tensor", "as_tensor", "new_tensor"):
        return [value for value in args[:1] if isinstance(value, Tensor)]
    return _list_tensors([args, *kwargs.values()])


def _is_blocking(name, args, kwargs):
    """Return whether CUDA synchronizes in this call. Copies between devices are counted apart."""
    if name in ("tensor", "as_tensor") and not isinstance(args[0], Tensor):
        return torch.device(kwargs.get("device") or "cpu").type == "cuda"
    if not (args and is_on_gpu(args[0])):
        return False
    if name in ("__getitem__", "__setitem__"):
        indices = args[1] if isinstance(args[1], tuple) else [args[1]]
        if any(isinstance(index, list | np.ndarray) for index in indices):
            return True
        return any(t.dtype == torch.bool or not is_on_gpu(t) for t in _list_tensors(indices))
    return name in _BLOCKING


class PretendCuda(TorchFunctionMode):
    def __init__(self, synchronizations):
        super().__init__()
        self.synchronizations = synchronizations

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        name = getattr(func.__self__, "__name__", name) if name == "__get__" else name
        if _is_blocking(name, args, kwargs):
            self.synchronizations[name] += 1
        if name in _GPU_ATTRIBUTES and args and is_on_gpu(args[0]):
            return _GPU_ATTRIBUTES[name]
        if name in _ANY_DEVICES:
            return func(*args, **kwargs)
        if name in ("to", "cpu", "type_as"):
            moved = _move_tensor(name, *args, **kwargs)
            if is_on_gpu(moved) != is_on_gpu(args[0]) and not kwargs.get("non_blocking"):
                self.synchronizations[name] += 1
            return moved
        if name in ("numpy", "__array__") and is_on_gpu(args[0]) and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "pin_memory":
            return args[0]
        kwargs.pop("pin_memory", None)
        tensors = _list_operands(name, args, kwargs)
        if gpu := any(map(is_on_gpu, tensors)):
            is_inplace = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
            strict = tensors if name in _NO_CPU_SCALARS else tensors[:1] if is_inplace else []
            if not all(map(is_on_gpu, [*strict, *(tensor for tensor in tensors if tensor.ndim)])):
                raise RuntimeError(f"Expected all tensors to be on the same device in {name}")
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
            if name == "as_tensor" and tensors:
                return _move_tensor("to", tensors[0], CUDA if gpu else "cpu", kwargs.get("dtype"))
        if gpu and kwargs.get("generator"):
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        result = func(*args, **kwargs)
        return _mark_on_gpu(result) if gpu else result


class _Autocast(torch.autocast):
    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu", *args, **kwargs)


@contextmanager
def pretend_cuda():
    """Simulate one GPU in this thread and in new ones. Yield the blocking calls, by name."""
    ended, synchronizations = threading.Event(), Counter()

    def install_mode(first_frame, *_):  # modes are per thread, and this hook runs in each new one
        def remove_mode(frame, event, _):
            if ended.is_set() or (frame is first_frame and event == "return"):
                sys.setprofile(None)
                mode.__exit__(None, None, None)

        mode = PretendCuda(synchronizations).__enter__()
        sys.setprofile(remove_mode)

    return_values = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
    }
    return_values |= {"get_device_capability": (8, 0), "synchronize": None}
    return_values |= {
        "current_stream": mock.Mock(),
        "get_device_properties": mock.Mock(total_memory=2**36),
    }
    functions = {name: mock.Mock(return_value=value) for name, value in return_values.items()}
    previous_hook = threading.getprofile()
    with (
        mock.patch.multiple(torch.cuda, **functions),
        mock.patch.object(torch, "autocast", _Autocast),
        mock.patch.object(Tensor, "cuda", lambda tensor, *_, **__: tensor.to(CUDA)),
        PretendCuda(synchronizations),
    ):
        threading.setprofile(install_mode)
        try:
            yield synchronizations
        finally:
            threading.setprofile(previous_hook)
            ended.set()
