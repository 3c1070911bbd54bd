"""A checkpoint's record, from the config.yml that OpenOOD saves in a run directory."""

import logging
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from ..config.resolver import GEOMETRY_KEYS
from ..config.yaml_files import OPENOOD_TAG, read_yaml
from ..data.benchmark_config import find_named_normalization, match_builtin_benchmark
from ..data.preprocessing import Normalization, ResizeCrop
from ..errors import UserError
from .base import list_architectures

RUN_CONFIG_NAME = "config.yml"
_ARCHITECTURE_ALIASES = {"densenet": "densenet3"}


def read_run_config(checkpoint: Path) -> dict[str, Any]:
    """Return the record in the config.yml beside `checkpoint`; empty unless OpenOOD wrote one."""
    path = checkpoint.parent / RUN_CONFIG_NAME
    if not path.is_file() or OPENOOD_TAG.encode() not in path.read_bytes():
        return {}
    config = read_yaml(path)
    try:
        record = _get_architecture(config["network"]) | _get_data_settings(config, path)
        settings = _get_training_settings(config)
        return record | {"openood_settings": settings} if settings else record
    except KeyError as error:
        raise UserError(f"{path} lacks the key {error}. Restore the file, or remove it.") from error
    except (TypeError, AttributeError, UserError) as error:
        raise UserError(f"{path} is not as OpenOOD wrote it: {error}") from error


def _get_training_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings in which the seeds of one experiment must agree."""
    return {
        f"{section}.{key}": value
        for section in ("optimizer", "trainer")
        for key, value in (config.get(section) or {}).items()
    }


def _get_architecture(network: dict[str, Any]) -> dict[str, Any]:
    """Return `arch` only for a built-in architecture, so that the file cannot name code."""
    name = network["name"]
    if (arch := _ARCHITECTURE_ALIASES.get(name, name)) in list_architectures():
        return {"arch": arch}
    return _get_architecture(network["backbone"]) if "backbone" in network else {}


def _get_data_settings(config: dict[str, Any], path: Path) -> dict[str, Any]:
    dataset = config["dataset"]
    if dataset.get("train", {}).get("dataset_class") in (None, "BenchmarkDataset"):
        return {}  # features, or a plugin benchmark, which defines its own preprocessing
    record = {"id_data": str(path.resolve()), "recipe": _get_recipe(config, path)}
    type_name = dataset["normalization_type"]
    if not (normalization := find_named_normalization(type_name, path)):
        _warn_once(
            f"{path} has the normalization_type '{type_name}', whose mean and std were not found "
            "in any OpenOOD checkout. Set OPENOOD_ROOT to the one that wrote it, or give --mean "
            "and --std."
        )
        return record
    geometry = {key: dataset[key] for key in GEOMETRY_KEYS}
    return record | {
        "id_data": match_builtin_benchmark(dataset) or record["id_data"],
        "framing": asdict(ResizeCrop(**geometry, exif=False, pixel_rules="openood")),
        "normalisation": asdict(Normalization(**normalization)),
    }


def _get_recipe(config: dict[str, Any], path: Path) -> str | None:
    """Return the recipe name, or None for the benchmark's default."""
    if (name := config["preprocessor"]["name"]) != "base":
        _warn_once(
            f"{path} names the training augmentation '{name}', for which there is no recipe. "
            "Replicas use the benchmark's augmentation, unless you give --augment."
        )
        return None
    # For these, `base` takes crops of the full image, which a replica does not have.
    is_large = any(word in config["dataset"]["name"] for word in ("imagenet", "aircraft", "cub"))
    return None if is_large else "crop_flip"


@cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)
