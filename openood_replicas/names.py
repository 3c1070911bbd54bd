"""Method names: `knn`, `replica_knn`, `replica_knn_n32` for 32 replicas, and `mine:Class`."""

import re
from typing import Any

DEFAULT_REPLICAS = 8
MAX_REPLICAS = 1024
MAX_IMAGE_SIZE = 4096
Variant = dict[str, Any]  # one combination of `--grid`, as {"reduce": "mean", "augment": "flip"}
# OpenOOD's names that this package implements differently, with the reason.
REPLACED = {
    "ssd": "OpenOOD's crashes, and this one follows the SSD paper",
    "nnguide": "it is fitted on a random sample of the training list, not on its first images",
}


def is_import_path(name: str) -> bool:
    """Return whether `name` has the form `module:attribute`."""
    return ":" in name


def sanitize_file_name(name: str) -> str:
    """Convert `mine:Class` to `mine-Class`, since Windows allows no colon in a file name."""
    return re.sub(r"[^\w.]", "-", name)


def split_name(name: str) -> tuple[str, bool, int | None]:
    """Return the base name, whether `name` takes replicas, and their count if it gives one."""
    if is_import_path(name):  # a function may be called `score_n2`
        return name.removeprefix("replica_"), name.startswith("replica_"), None
    match = re.fullmatch(r"replica_(.+?)(?:_n(\d+))?", name)
    if not match:
        return name, False, None
    return match[1], True, int(match[2]) if match[2] else None


def get_variant_suffix(variant: Variant) -> str:
    """Return the end of a method's name for `variant`, such as `-mean-flip-seed1`, or ""."""
    labels = (f"seed{label}" if key == "seed" else label for key, label in variant.items())
    return "".join(f"-{sanitize_file_name(label)}" for label in labels)


def get_file_stem(base: str, replicas: int) -> str:
    """Return the stem of the files of the method `base` with this many `replicas`."""
    base = sanitize_file_name(base)
    if not replicas:
        return base
    return f"replica_{base}" if replicas == DEFAULT_REPLICAS else f"replica_{base}_n{replicas}"
