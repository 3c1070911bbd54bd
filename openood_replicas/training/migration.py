"""Load-time conversion of the runs that earlier versions saved.

Version 0.1.0 resolved the preprocessing by other rules, so its runs resume with the preprocessing
that they stored. Their identity is recognized by a `framing` without `pixel_rules`.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..backbones.model import Model
from ..backbones.torch_backbone import hash_network
from ..data.preprocessing import Normalization, ResizeCrop
from ..networks.cosine import CosineHead
from .run_directory import RECORD_KEY, Identity, RunDirectory, summarize_benchmark, to_json_values


def migrate_benchmark_config(config: dict[str, Any], run_path: Path) -> dict[str, Any]:
    """Add the stored mean and std, since 0.1.0 took 0.5 for an unknown `normalization_type`."""
    progress = RunDirectory(run_path).read_progress()
    if progress and _is_from_version_0_1(progress["settings"]):
        return config | progress["settings"][RECORD_KEY]["normalisation"] | {"pixel_rules": "v1"}
    return config


def restore_preprocessing(model: Model, saved: Identity) -> None:
    """Give `model` the preprocessing, recipe and temperature of a run that 0.1.0 saved."""
    if not _is_from_version_0_1(saved):
        return
    logging.getLogger(__name__).warning(
        "Version 0.1.0 began this run, so it resumes with its stored preprocessing and recipe."
    )
    record = saved[RECORD_KEY]
    model.resize_crop = ResizeCrop.from_record(record["framing"])
    model.normalization = Normalization(**record["normalisation"])
    model.recipe = record["recipe"]
    for module in model.network.modules():
        if isinstance(module, CosineHead) and record["temperature"]:
            module.temperature = record["temperature"]


def migrate_identity(saved: Identity, current: Identity, model: Model) -> Identity:
    """Return `saved` in the format of `current`, which is the identity of the untrained `model`."""
    resize_crop = ResizeCrop.from_record(saved[RECORD_KEY]["framing"])
    fields = replace(model, resize_crop=resize_crop).to_record()["framing"]
    record = saved[RECORD_KEY] | {"framing": to_json_values(fields)}
    migrated = saved | {RECORD_KEY: record, "id_data": summarize_benchmark(saved["id_data"])}
    if _is_from_version_0_1(saved):
        if "classes" in current[RECORD_KEY]:  # 0.1.0 recorded no class names
            record["classes"] = current[RECORD_KEY]["classes"]
        modules = model.network.modules()
        floats = [value for m in modules for value in vars(m).values() if type(value) is float]
        if saved["start"] and saved["start"] == hash_network(model.network, str(floats)):
            migrated["start"] = current["start"]  # its hash also covered the float attributes
    return migrated


def _is_from_version_0_1(saved: Identity) -> bool:
    return "pixel_rules" not in saved[RECORD_KEY]["framing"]
