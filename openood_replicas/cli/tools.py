"""The commands `list`, `cache` and `openood`."""

import argparse
import textwrap
from pathlib import Path

from ..config.options import get_options
from ..config.yaml_files import list_builtin_configs
from .parser import add_option_flags, read_config

_CONFIG_DIRECTORIES = {
    "Detectors, each with a replica_NAME form (OpenOOD's own work too)": "postprocessors",
    "Recipes, the augmentations that make replicas (--augment)": "recipes",
    "Benchmarks (or any 2D MedMNIST set, or a YAML file)": "benchmarks",
    "Architectures (or timm:NAME, hf:NAME, torchvision:NAME or module:factory)": "networks",
    "Training configs, for `train --config`": "pipelines/train",
    "Tasks, for `suite`": "suite",
    "Experiments, for `reproduce`": "experiments",
}


def run_list(flags: argparse.Namespace) -> None:
    """List the detectors, recipes, benchmarks, architectures, training configs and experiments."""
    # From the YAML files, since the registries import torch. A test keeps the two consistent.
    for heading, directory in _CONFIG_DIRECTORIES.items():
        names = [
            name for name in list_builtin_configs(directory) if name.split("_")[0] != "replica"
        ]
        print(f"{heading}:\n{textwrap.indent(textwrap.fill(' '.join(names), 90), '  ')}")


def add_cache_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `cache`."""
    parser.add_argument(
        "--clear", action="store_true", help="Delete all cached features and unpacked arrays."
    )
    add_option_flags(parser, get_options("cache_dir"))


def run_cache(flags: argparse.Namespace) -> None:
    """Show the size of the feature cache, or clear it."""
    from ..engine.cache import Cache, get_cache_limit_bytes
    from ..files import get_default_cache_directory

    cache = Cache(read_config(flags).cache_dir or get_default_cache_directory())
    if flags.clear:
        cache.prune(0)
    limit_gb = get_cache_limit_bytes() / 1e9
    print(f"{cache.directory}: {cache.get_size() / 1e9:.2f} GB of at most {limit_gb:g} GB")


def add_openood_flags(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `openood`."""
    parser.add_argument(
        "script", type=Path, help="Its path, from the working directory or from OPENOOD_ROOT."
    )
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="The script's own flags.")


def run_openood(flags: argparse.Namespace) -> None:
    """Run OpenOOD's main.py, or one of its scripts, with the replica_ postprocessors added."""
    from ..plugin.launcher import run_script

    run_script(flags.script, flags.arguments)
