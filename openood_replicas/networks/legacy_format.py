"""A reader for the checkpoint format from before torch 1.6 that cannot run code.

The file holds five pickles (magic number, version, system information, content and storage keys),
followed by the element count and the raw bytes of each storage.
"""

import pickle
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import torch
from torch import Tensor

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
# NumPy's unpickling trusts the file, and no NumPy value is needed.
IGNORED_GLOBALS = (
    "builtins.bytes",
    "numpy.ndarray",
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray.scalar",
    "numpy._core.multiarray._reconstruct",
)


class IgnoredValue:
    """An inert replacement for a pickled value that is not needed."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class ForbiddenGlobalError(pickle.UnpicklingError):
    """The pickle names a class or function that is not on the allowlist."""


def _rebuild_tensor(storage: Tensor, offset: int, shape: Any, stride: Any, *_: Any) -> Tensor:
    return Tensor.as_strided(storage, shape, stride, Tensor.storage_offset(storage) + offset)


def _rebuild_parameter(tensor: Tensor, *_: Any) -> Tensor:
    return tensor


_ALLOWED_GLOBALS: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "argparse.Namespace": SimpleNamespace,
    "builtins.set": set,
    "__builtin__.set": set,
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": _rebuild_parameter,
    "torch.nn.parameter.Parameter": _rebuild_parameter,
    **dict.fromkeys(IGNORED_GLOBALS, IgnoredValue),
    **dict.fromkeys(("__builtin__.bytes", "_codecs.encode", "torch.device"), IgnoredValue),
    **dict.fromkeys(("pathlib.PosixPath", "pathlib.WindowsPath"), IgnoredValue),
    **{f"torch.{name}": dtype for name, dtype in _STORAGE_DTYPES.items()},
    **{f"torch.cuda.{name}": dtype for name, dtype in _STORAGE_DTYPES.items()},
}


class _RestrictedUnpickler(pickle.Unpickler):
    """Builds only tensors and plain containers. The tensors are views of empty `storages`."""

    def __init__(self, file: BinaryIO, max_bytes: int = 0) -> None:
        super().__init__(file, encoding="latin1")  # for Python 2's strings
        self.remaining_bytes = max_bytes
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ALLOWED_GLOBALS:
            raise ForbiddenGlobalError(f"{module}.{name}")
        return _ALLOWED_GLOBALS[f"{module}.{name}"]

    def persistent_load(self, identifier: Any) -> Tensor:
        _, dtype, key, _, element_count, view = identifier
        if key not in self.storages:
            self.remaining_bytes -= element_count * dtype.itemsize
            if self.remaining_bytes < 0:
                raise pickle.UnpicklingError("The storages are larger than the file.")
            self.storages[key] = torch.empty(element_count, dtype=dtype)
        return self.storages[key].narrow(0, *view[1:]) if view else self.storages[key][:]


def read_legacy_checkpoint(path: Path) -> Any:
    """Return the content of the file at `path`, with its tensors on the CPU.

    Raises:
        ForbiddenGlobalError: If it holds anything but tensors and plain containers.
    """
    with path.open("rb") as file:
        if _RestrictedUnpickler(file).load() != _MAGIC_NUMBER:
            raise pickle.UnpicklingError("The file lacks torch's magic number.")
        for _ in ("version", "system information"):
            _RestrictedUnpickler(file).load()
        unpickler = _RestrictedUnpickler(file, path.stat().st_size)
        content = unpickler.load()
        keys = _RestrictedUnpickler(file).load()
        if set(keys) != unpickler.storages.keys():
            raise pickle.UnpicklingError("The storage keys differ from those of the tensors.")
        for key in keys:
            storage = unpickler.storages[key]
            element_count = int.from_bytes(file.read(8), "little")
            byte_count = file.readinto(storage.view(torch.uint8).numpy().data)
            if (element_count, byte_count) != (len(storage), storage.nbytes):
                raise pickle.UnpicklingError("A storage is truncated.")
    return content
