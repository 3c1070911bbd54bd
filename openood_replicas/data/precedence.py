"""A network's settings, from the arguments, the user's YAML, its record and the benchmark."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..config.resolver import (
    GEOMETRY_KEYS,
    ConfigSource,
    RunConfig,
    create_default_layer,
    create_record_layer,
    resolve_config,
)
from ..errors import UserError
from .benchmark import Benchmark
from .pixel_range import infer_pixel_range
from .preprocessing import Normalization, ResizeCrop

Record = Mapping[str, Any]


def add_network_layers(config: RunConfig, record: Record, benchmark: Benchmark) -> RunConfig:
    """Return `config` with the settings of the network's `record` and of `benchmark`."""
    return config.with_layers(create_record_layer(record), *benchmark.get_config_layers())


def add_default_recipe(config: RunConfig, record: Record, image_size: int) -> RunConfig:
    """Return `config` with a guessed recipe, for the case that no other source gives one."""
    recipe = "crop_flip"
    if image_size > 64:
        # Crops lowered most detectors' AUROC on a published network (docs/results.md).
        recipe = "flip" if record.get("published") else "resized_crop_flip"
    return config.with_layers(create_default_layer(augment=recipe))


def get_network_recipe(record: Record, benchmark: Benchmark, image_size: int) -> Any:
    """Return the recipe that replicas use when no argument gives one."""
    config = add_network_layers(resolve_config(), record, benchmark)
    return add_default_recipe(config, record, image_size).augment[0]


def resolve_normalization(config: RunConfig, benchmark: Benchmark) -> Normalization:
    """Return the mean and std of `config`, or raise if no source gives them."""
    if config.mean and config.std:
        return Normalization(config.mean, config.std)
    reason = "The network's normalization is not known"
    if name := benchmark.normalization_type:
        reason = f"No OpenOOD checkout was found that defines the normalization_type '{name}'"
    raise UserError(
        f"{reason}. Add --mean and --std (for `train`, --dataset.mean and --dataset.std)."
    )


def resolve_resize_crop(config: RunConfig, record: Record, benchmark: Benchmark) -> ResizeCrop:
    """Return the geometry of `config`. The benchmark decides how its files are read."""
    recorded = ResizeCrop.from_record(record["framing"]) if "framing" in record else None
    resize_crop = _apply_config(config, recorded, benchmark) if recorded else benchmark.resize_crop
    size = config.input_size
    if not size and recorded and record.get("published") and not config.is_explicit("image_size"):
        is_small = (resize_crop and resize_crop.source_size) or _has_thumbnails(benchmark)
        size = recorded.image_size if is_small else None
    if size:
        resize_crop = _rescale_input(resize_crop or ResizeCrop(size, size), size, benchmark)
    if resize_crop is None:
        raise UserError(
            "The network's input size is not known. Add --size, or `image_size:` in the YAML."
        )
    pixel_range: Any = config.pixel_range
    resize_crop = replace(resize_crop, pixel_range=pixel_range, pixel_rules=benchmark.pixel_rules)
    return infer_pixel_range(resize_crop, benchmark, "optimisation" in record)


def _has_thumbnails(benchmark: Benchmark) -> bool:
    """Return whether the benchmark's ID images are as small as CIFAR's."""
    resize_crop = benchmark.resize_crop
    return bool(benchmark.is_builtin and resize_crop and resize_crop.image_size <= 64)


def _rescale_input(resize_crop: ResizeCrop, size: int, benchmark: Benchmark) -> ResizeCrop:
    """Change the input size. A margin is cropped only if the benchmark crops one too."""
    default, source_size = benchmark.resize_crop, resize_crop.source_size
    pre_size = size
    if default and default.pre_size > default.image_size and not source_size:
        pre_size = round(size * resize_crop.pre_size / resize_crop.image_size)
    if default and _has_thumbnails(benchmark) and size > default.image_size:
        source_size = source_size or default.image_size  # or sharpness would reveal OOD images
    return replace(
        resize_crop, pre_size=pre_size, image_size=size, source_size=source_size, framed_size=None
    )


def _apply_config(config: RunConfig, recorded: ResizeCrop, benchmark: Benchmark) -> ResizeCrop:
    if (default := benchmark.resize_crop) is None:
        return recorded
    source_size = default.source_size or recorded.source_size
    is_explicit = benchmark.sources.get("source_size") == ConfigSource.USER_YAML
    if recorded.source_size not in (None, source_size) and not is_explicit:
        raise UserError(
            f"The network was trained on images of {recorded.source_size} px, and these have "
            f"{source_size}. Add --size {recorded.source_size}."
        )
    geometry = {key: getattr(config, key) for key in GEOMETRY_KEYS}
    if config.image_size != recorded.image_size:  # the recorded margin was for another size
        geometry["pre_size"] = default.pre_size
    return replace(recorded, **geometry, exif=default.exif, source_size=source_size)
