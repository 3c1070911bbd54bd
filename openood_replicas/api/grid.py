"""`eval --grid`: the combinations of replica settings that each get a row."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from ..config.resolver import ConfigLayer, create_argument_layer
from ..config.yaml_files import ensure_list, parse_yaml
from ..errors import UserError, validate_choices
from ..names import Variant, sanitize_file_name
from ..replicas.recipe import StepRecipe, load_recipes

GRID_KEYS = ("augment", "reduce", "sampling", "bank", "seed")
# In `flip,crop@crop.padding=1,3` the last comma belongs to the second recipe.
_VALUE = re.compile(r"[^,]*@[^,]*(?:, ?[-\d\[][^,]*)*|[^,]+")


def parse_grid(grid: Mapping[str, Any]) -> dict[str, dict[Any, Any]]:
    """Return the validated values of each key of `grid`, by the label that they have in results."""
    validate_choices("key of --grid", grid, GRID_KEYS)
    return {key: _parse_values(key, values) for key, values in grid.items()}


def _parse_values(key: str, values: Any) -> dict[Any, Any]:
    if isinstance(values, str):
        values = [text.strip() for text in _VALUE.findall(values)]
        if key != "augment":
            values = [parse_yaml(text, f"--grid {key}") for text in values]
    values = ensure_list(values)
    if not values or any(value is None for value in values):
        raise UserError(f"--grid {key} needs values, as in --grid reduce=median,mean.")
    labels = values = [create_argument_layer(**{key: value}).values[key] for value in values]
    if key == "augment":
        values = [recipe for sources in values for x in sources for recipe in load_recipes(x)]
        labels = [
            x.name if isinstance(x, StepRecipe) or x.name.isidentifier() else f"transform{number}"
            for number, x in enumerate(values, 1)
        ]
    names = [sanitize_file_name(str(label)) for label in labels]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise UserError(f"--grid {key} has two values named {duplicates[0]}. Expected each once.")
    return dict(zip(labels, values, strict=True))


def expand_grid(grid: Mapping[str, Any]) -> list[tuple[Variant, ConfigLayer]]:
    """Return the labels and the settings of each combination. The last key varies fastest."""
    values, combinations = parse_grid(grid), []
    for labels in itertools.product(*values.values()):
        variant = dict(zip(values, labels, strict=True))
        settings = {key: values[key][label] for key, label in variant.items()}
        combinations.append((variant, create_argument_layer(**settings)))
    return combinations
