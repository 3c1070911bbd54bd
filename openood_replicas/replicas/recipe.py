"""Recipes: a list of steps from YAML, or the user's own transform."""

from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..config.yaml_files import find_yaml, import_callable, parse_yaml, read_yaml
from ..device import map_in_threads
from ..errors import UserError, validate_choices
from . import augmix  # noqa: F401  (registers its step)
from .draws import Draws, restore_random_state, seed_globals
from .steps import STEPS, Step, to_uint8

# Pixel values to augment at once: what fits a CPU's cache, or a modest part of a GPU's memory.
_CPU_VALUES, _GPU_VALUES = 2_500_000, 50_000_000


class StepRecipe:
    """A recipe of built-in steps. `steps` has the YAML form [{"crop": {"padding": 4}}, "flip"]."""

    def __init__(self, name: str, steps: list[Any]) -> None:
        self.name = name
        self.steps = [_parse_step(step, name) for step in steps]
        self.rotates = any(step.rotates for _, step in self.steps)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StepRecipe) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.name)

    def to_dict(self) -> dict[str, Any]:
        """Return the complete description, which `load_recipe` accepts."""
        return {"name": self.name, "steps": [{name: asdict(step)} for name, step in self.steps]}

    def __call__(self, pixels: Tensor, draws: Draws) -> Tensor:
        def apply_steps(rows: Tensor, worker_index: int) -> Tensor:
            batch, batch_draws = pixels[rows], draws.select_rows(rows)
            for _, step in self.steps:
                batch = step(batch, batch_draws)
            return batch

        if torch.compiler.is_exporting():  # a symbolic batch size cannot be split
            return apply_steps(torch.arange(pixels.shape[0]), 0)
        max_value_count = _CPU_VALUES if pixels.device.type == "cpu" else _GPU_VALUES
        rows = torch.arange(len(pixels), device=pixels.device)
        batches = map_in_threads(apply_steps, rows, max(1, max_value_count // pixels[0].numel()))
        return batches[0] if len(batches) == 1 else torch.cat(batches)


def _parse_step(entry: Any, recipe: str) -> tuple[str, Step]:
    entry = {entry: {}} if isinstance(entry, str) else entry
    if not isinstance(entry, dict) or len(entry) != 1:
        raise UserError(f"Recipe {recipe}: write each step as `- crop: {{padding: 4}}`.")
    [(step_name, arguments)] = entry.items()
    validate_choices(f"step in recipe {recipe}", [step_name], STEPS)
    if not isinstance(arguments, dict | None):
        raise UserError(f"Recipe {recipe}: name the setting, as in `- crop: {{padding: 4}}`.")
    validate_choices(
        f"setting of step {step_name}", arguments or {}, [f.name for f in fields(STEPS[step_name])]
    )
    return step_name, STEPS[step_name](**(arguments or {}))


class TransformRecipe:
    """A torchvision transform, or any function of a PIL image, seeded for each replica."""

    def __init__(self, transform: Callable[[Image.Image], Any]) -> None:
        self.transform = transform
        self.name = getattr(transform, "__name__", " ".join(repr(transform).split()))
        self.rotates = "Rotation" in self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TransformRecipe) and self.transform is other.transform

    def __hash__(self) -> int:
        return id(self.transform)

    def to_dict(self) -> dict[str, Any]:
        return {"transform": self.name}

    def __call__(self, pixels: Tensor, draws: Draws) -> Tensor:
        replicas = []
        with restore_random_state():
            for image, key in zip(pixels.cpu(), draws.replica_keys.tolist(), strict=True):
                seed_globals(key)
                result = self.transform(Image.fromarray(image.permute(1, 2, 0).numpy()))
                replicas.append(_convert_to_pixels(result, image.shape))
        return torch.stack(replicas).to(pixels.device)


def _convert_to_pixels(result: Any, shape: torch.Size) -> Tensor:
    if isinstance(result, Image.Image):
        result = torch.from_numpy(np.array(result.convert("RGB"))).permute(2, 0, 1)
    if not isinstance(result, Tensor) or result.shape != shape:
        raise UserError(f"The transform must return an image of the size it got, {tuple(shape)}.")
    if not result.is_floating_point():
        return result
    if result.min() < -0.01 or result.max() > 1.01:
        raise UserError("The transform left the range 0 to 1. Take Normalize out of it.")
    return to_uint8(result * 255)


Recipe = StepRecipe | TransformRecipe


def load_recipes(source: Any) -> list[Recipe]:
    """Load recipes from a name, a YAML file, a dict, a transform or `module:transform`.

    `name@step.setting=1,2,3` gives one recipe for each value.
    """
    if isinstance(source, Recipe):
        return [source]
    if isinstance(source, dict):
        validate_choices("key of a recipe", source, ["name", "steps"])
        if not isinstance(source.get("steps"), list):
            raise UserError("A recipe needs `steps:`, with a list under it.")
        return [StepRecipe(source.get("name", "custom"), source["steps"])]
    if callable(source):
        return [TransformRecipe(source)]
    if not isinstance(source, str | Path):
        raise UserError(f"A recipe is a name, a YAML file or a transform, not {source!r}.")
    name, at, change = str(source).rpartition("@")
    if at and "=" in change:
        return _create_variants(load_recipe(name), change)
    if ":" in str(source) and Path(source).suffix not in (".yml", ".yaml"):
        return [TransformRecipe(import_callable(str(source)))]
    path = find_yaml(source, "recipes", "recipe")
    return load_recipes({"name": path.stem} | read_yaml(path))


def load_recipe(source: Any) -> Recipe:
    """Load `source` as `load_recipes` does. It must name one recipe."""
    recipes = load_recipes(source)
    if len(recipes) > 1:
        raise UserError(f"{source} names several recipes. Give one here.")
    return recipes[0]


def _create_variants(recipe: Recipe, change: str) -> list[Recipe]:
    target, _, values = change.partition("=")
    step_name, _, setting = target.partition(".")
    if not values.strip():
        raise UserError(f"Give {target} a value, or several with commas between them.")
    steps = recipe.to_dict().get("steps", [])
    validate_choices(
        f"step of {recipe.name}", [step_name], [name for step in steps for name in step]
    )
    return [
        StepRecipe(
            f"{recipe.name}@{target}={value}",
            [
                {step_name: step[step_name] | {setting: value}} if step_name in step else step
                for step in steps
            ],
        )
        for value in parse_yaml(f"[{values}]", change)
    ]
