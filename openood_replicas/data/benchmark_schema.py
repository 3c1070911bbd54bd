"""The keys of a benchmark's YAML file, and the settings that they give."""

import logging
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from ..config.option_fields import Bank, Channels, ImageSize, PathValue, PixelLevels
from ..config.resolver import GEOMETRY_KEYS
from ..errors import StrictModel, UserError
from .array_readers import MEDMNIST_SIZES
from .preprocessing import ResizeCrop
from .sources import MAX_CLASSES

log = logging.getLogger(__name__)


class BenchmarkSchema(StrictModel):
    """The keys of a benchmark's YAML file. docs/data.md describes them."""

    name: Any = "custom"
    base: PathValue = Path()
    num_classes: Annotated[int, Field(ge=1, le=MAX_CLASSES)] | None = None
    classes: Annotated[list[Any], Field(strict=False)] | None = None
    mean: Channels | None = None
    std: Channels | None = None
    augment: Any = None
    bank: Bank = "auto"
    pre_size: ImageSize | None = None
    image_size: ImageSize | None = None
    source_size: ImageSize | None = None
    medmnist_size: ImageSize | None = None
    interpolation: str = "bilinear"
    exif: bool = True
    pixel_range: PixelLevels | None = None
    pixel_rules: Literal["v1", "v2", "openood"] = "v2"
    normalization_type: str | None = None  # from OpenOOD's dataset files
    defaults: list[str] = Field([])  # the keys that the user did not write
    train: Any = None
    val: Any = None
    test: Any = None
    ood_val: Any = None
    near: dict[Any, Any] = Field({})
    far: dict[Any, Any] = Field({})
    csid: dict[Any, Any] = Field({})


def get_recipe(schema: BenchmarkSchema, base: Path) -> Any:
    """Return the recipe of `schema`. The path of a YAML file is relative to `base`."""
    if str(schema.augment).endswith((".yml", ".yaml")):
        return str(base / str(schema.augment))
    if isinstance(schema.augment, str) and ":" in schema.augment:
        raise UserError(f"A benchmark names no code. Give {schema.augment} as --augment.")
    return schema.augment


def is_medmnist(schema: BenchmarkSchema) -> bool:
    """Return whether an ID split of `schema` is a MedMNIST set."""
    entries = (schema.train, schema.val, schema.test)
    return any(isinstance(entry, dict) and "medmnist" in entry for entry in entries)


def get_resize_crop(schema: BenchmarkSchema, size: int | None) -> ResizeCrop | None:
    """Return the geometry of `schema` at `--size`, or None if neither gives a size."""
    pre_size, image_size, source_size = schema.pre_size, schema.image_size, schema.source_size
    if size and image_size and size != image_size:
        log.warning(f"Using your image_size {size}, where the benchmark has {image_size}.")
        pre_size, image_size = round(size * (pre_size or image_size) / image_size), size
    image_size = image_size or size
    options = schema.model_dump(include={"pixel_range", "pixel_rules"})
    if schema.medmnist_size or (is_medmnist(schema) and not image_size):
        size = size or schema.medmnist_size or 28
        crop_size = 192 if size == 224 else size  # as in the replica paper
        return ResizeCrop(size, crop_size, source_size=size, **options)
    if not image_size:
        if unused := schema.model_fields_set & {*GEOMETRY_KEYS, "exif", "source_size"}:
            raise UserError(f"`{min(unused)}` needs `image_size` beside it, or --size.")
        return None
    if is_medmnist(schema) and not source_size:  # OOD images must not be sharper than ID images
        source_size = image_size if image_size in MEDMNIST_SIZES else 28
    pre_size = pre_size or image_size
    return ResizeCrop(
        pre_size, image_size, schema.interpolation, source_size, schema.exif, **options
    )
