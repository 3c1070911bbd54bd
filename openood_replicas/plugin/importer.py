"""Locating, importing and patching OpenOOD, with current packages and with or without CUDA."""

import importlib.util
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, update_wrapper
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import UserError, get_first_line

REPOSITORY_URL = "https://github.com/Jingkang50/OpenOOD"
INSTALL_HINT = f"Set OPENOOD_ROOT to a checkout of it, or install it from {REPOSITORY_URL}."
MISSING_CONFIGS_HINT = (
    f"pip installs OpenOOD without its YAML files and scripts: clone {REPOSITORY_URL}, "
    "and set OPENOOD_ROOT to the clone."
)


class OptionalPackage(NamedTuple):
    """A package that OpenOOD imports at start-up, but that only some of its methods use."""

    used_by: str
    submodules: tuple[str, ...] = ()


OPTIONAL_PACKAGES = {
    "cv2": OptionalPackage("DRAEM and PatchCore"),
    "diffdist": OptionalPackage("CSI training", ("functional",)),
    "faiss": OptionalPackage(
        "OpenOOD's knn, cider, npos and patchcore", ("contrib", "contrib.torch_utils")
    ),
    "foolbox": OptionalPackage("adversarial attacks", ("attacks", "criteria")),
    "imgaug": OptionalPackage("DRAEM", ("augmenters",)),
    "libmr": OptionalPackage("openmax"),
    "pandas": OptionalPackage("OpenOOD's Evaluator"),
    "statsmodels": OptionalPackage(
        "adascale", ("distributions", "distributions.empirical_distribution")
    ),
    "timm": OptionalPackage("adversarial attacks"),
}
# OpenMIBOOD imports these packages and submodules for its MRI volumes. OpenOOD does not.
_FORK_PACKAGES = {"monai": ("transforms",), "nibabel": (), "torchio": ()}
_NUMPY_SCALAR_TYPES = {
    "int": [np.int8, np.int16, np.int32, np.int64],
    "uint": [np.uint8, np.uint16, np.uint32, np.uint64],
    "float": [np.float16, np.float32, np.float64],
}
missing_packages: set[str] = set()


class _StubModule(ModuleType):
    """A stub for a missing package and all its attributes. Calling one raises a `UserError`."""

    def __getattr__(self, attribute: str) -> _StubModule:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise UserError(
            f"This method needs the package {self.__name__}, which cannot be imported. "
            "Install it, and check with `openood-replicas doctor`."
        )


def _create_stubs() -> dict[str, ModuleType]:
    for package in OPTIONAL_PACKAGES:
        try:
            importlib.import_module(package)
        except Exception:  # not installed, or built for another NumPy
            missing_packages.add(package)
    submodules = {package: OPTIONAL_PACKAGES[package].submodules for package in missing_packages}
    for package, names in _FORK_PACKAGES.items():
        if not importlib.util.find_spec(package):
            submodules[package] = names
    return {
        module: _StubModule(package)
        for package, names in submodules.items()
        for module in (package, *(f"{package}.{name}" for name in names))
    }


@contextmanager
def stub_missing_packages() -> Iterator[None]:
    """Temporarily define `np.sctypes`, which imgaug reads, and stub the missing packages."""
    defines_sctypes = not hasattr(np, "sctypes")
    if defines_sctypes:
        np.sctypes = _NUMPY_SCALAR_TYPES  # type: ignore[attr-defined]
    stubs = _create_stubs()
    sys.modules.update(stubs)
    try:
        yield
    finally:
        for name in stubs:
            sys.modules.pop(name, None)
        if defines_sctypes:
            del np.sctypes  # type: ignore[attr-defined]


class _CpuTorch:
    """A proxy for `torch` in the modules of OpenOOD that select CUDA without calling `.cuda()`."""

    cuda = SimpleNamespace(FloatTensor=torch.FloatTensor)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def ones(self, *size: int, device: object = None) -> torch.Tensor:
        return torch.ones(*size)

    def load(self, path: str, **options: Any) -> Any:
        options.setdefault("map_location", "cpu")
        return torch.load(path, **options)


def _patch_cuda_calls() -> None:
    # Process-wide, since scripts and users' postprocessors call `.cuda()` too.
    torch.Tensor.cuda = lambda self, *args, **kwargs: self  # type: ignore[method-assign]
    methods = ("gmm", "mds_ensemble", "temp_scaling")
    for name in ("networks.utils", *(f"postprocessors.{m}_postprocessor" for m in methods)):
        if module := sys.modules.get(f"openood.{name}"):  # a fork may have removed it
            module.torch = _CpuTorch()  # type: ignore[attr-defined]


def find_openood_root() -> Path | None:
    """Return the directory that contains the `openood` package, or None if there is none."""
    if "openood" not in sys.modules and (root := os.environ.get("OPENOOD_ROOT")):
        if not Path(root, "openood", "postprocessors").is_dir():
            raise UserError(f"OPENOOD_ROOT is {root}, which is not a checkout of OpenOOD.")
        return Path(root).resolve()
    spec = importlib.util.find_spec("openood")
    if spec is None:
        return None
    directories = map(Path, spec.submodule_search_locations or [])
    return next((path.parent for path in directories if (path / "postprocessors").is_dir()), None)


def find_openood_configs() -> Path | None:
    """Return the path of OpenOOD's `configs` directory, which only a checkout has."""
    root = find_openood_root()
    return root / "configs" if root else None


@cache
def import_openood() -> None:
    """Import OpenOOD's postprocessors, Evaluator and pipelines, once for the process."""
    if (root := find_openood_root()) is None:
        raise UserError(f"OpenOOD is not found. {INSTALL_HINT}")
    sys.path.insert(0, str(root))
    try:
        with stub_missing_packages():
            for subpackage in ("postprocessors", "evaluation_api", "pipelines"):
                importlib.import_module(f"openood.{subpackage}")
    except ImportError as error:
        raise UserError(
            f"OpenOOD does not import: {error}. Install the [openood] extra, "
            f"and any other package that the checkout in {root} needs."
        ) from error
    finally:
        sys.path.remove(str(root))
    # OpenOOD's scripts have no `__main__` guard, so a fork server's workers would rerun them.
    if multiprocessing.get_start_method() == "forkserver":
        multiprocessing.set_start_method("fork", force=True)
    if not torch.cuda.is_available():
        _patch_cuda_calls()


@contextmanager
def reject_incompatible_checkout() -> Iterator[None]:
    """Raise a `UserError` if the block looks up a name that this version of OpenOOD lacks."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise UserError(
            f"The OpenOOD checkout in {find_openood_root()} is not compatible: "
            f"{get_first_line(error)}.\nSet OPENOOD_ROOT to a checkout of {REPOSITORY_URL}."
        ) from error


def patch_function(original: Callable[..., Any], handler: Callable[..., Any]) -> None:
    """Replace `original` by `handler(original, ...)` in OpenOOD's modules and the main script.

    OpenOOD binds its factories with `from x import y`, so each importer has its own reference.
    """
    replacement = update_wrapper(partial(handler, original), original)
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] in ("openood", "__main__", "__mp_main__"):
            for name, value in list(vars(module).items()):
                if value is original:
                    setattr(module, name, replacement)


def patch_method(cls: type, name: str, handler: Callable[..., Any]) -> None:
    """Replace the method `name` of `cls` by `handler(original, self, ...)`."""
    original = getattr(cls, name)

    def call_handler(*args: Any, **kwargs: Any) -> Any:
        return handler(original, *args, **kwargs)

    setattr(cls, name, update_wrapper(call_handler, original))
