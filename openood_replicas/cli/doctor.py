"""The `doctor` command."""

import argparse
from importlib.metadata import packages_distributions

from .. import __version__
from ..config.options import get_options
from ..errors import UserError
from .parser import add_option_flags

_INSTALL_HINTS = {
    "cv2": "pip install opencv-python-headless",
    "faiss": "pip install faiss-cpu",
    "imgaug": "pip install --no-deps imgaug, then pip install six shapely",
    "libmr": "pip install Cython, then pip install --no-build-isolation libmr",
}


def add_doctor_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `doctor` to `parser`."""
    add = parser.add_argument
    add("--gpu", action="store_true", help="Compare a device's scores with the CPU's.")
    add_option_flags(parser, get_options("device"))


def run_doctor(flags: argparse.Namespace) -> int:
    """Check the installation, and say how to install what is missing."""
    import numpy
    import torch

    from ..device import choose_device, get_fastest_precision
    from ..files import get_default_cache_directory

    device = choose_device(flags.device)
    if flags.gpu and device.type == "cpu" and not flags.device:
        raise UserError("PyTorch finds no GPU here. To check the CPU alone, add --device cpu.")
    print(f"openood-replicas {__version__}, torch {torch.__version__}, numpy {numpy.__version__}")
    print(f"Device: {device}, where the fastest precision is {get_fastest_precision(device)}")
    print(f"Cache: {get_default_cache_directory()}")
    _print_conflicting_builds()
    _print_openood_status()
    if not flags.gpu:
        return 0
    from ..api.device_check import check_device

    return 0 if check_device(device) else 1


def _print_conflicting_builds() -> None:
    distributions = packages_distributions()
    for package in ("cv2", "faiss"):
        builds = sorted(set(distributions.get(package, ())))
        if len(builds) > 1:
            print(f"Conflict: {' and '.join(builds)} overwrite each other's {package} package.")
            print(f"  Run `pip uninstall {' '.join(builds)}`, then install one of them.")


def _print_openood_status() -> None:
    import torch

    from ..plugin import factory, importer, registration

    if not (root := importer.find_openood_root()):
        print("OpenOOD: not found. Only its own postprocessors and scripts need it.")
        print(f"  {importer.INSTALL_HINT}")
        return
    registration.register()
    print(f"OpenOOD: {root}, with {len(factory.builtin)} postprocessors")
    if not (root / "configs").is_dir():
        print(f"  It has no configs directory. {importer.MISSING_CONFIGS_HINT}")
    if not torch.cuda.is_available():
        print("  There is no CUDA, so its .cuda() calls leave tensors on the CPU.")
    for package in sorted(importer.missing_packages):
        hint = _INSTALL_HINTS.get(package, "install the [openood] extra")
        print(f"  Missing {package}, for {importer.OPTIONAL_PACKAGES[package].used_by}: {hint}.")
