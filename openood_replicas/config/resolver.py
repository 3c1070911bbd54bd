"""The one place where a setting gets its value, by the precedence of its sources."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from pydantic import PrivateAttr

from ..errors import StrictModel, parse_model
from .options import (
    CalibrationOptions,
    DataOptions,
    EvaluationOptions,
    MethodOptions,
    NetworkOptions,
    ReplicaOptions,
    RuntimeOptions,
    TestSetOptions,
)

log = logging.getLogger(__name__)
GEOMETRY_KEYS = ("pre_size", "image_size", "interpolation")


class ConfigSource(IntEnum):
    """Where a value comes from. A lower number takes precedence."""

    ARGUMENT = 0  # a flag, or an argument in Python
    USER_YAML = 1
    RECORD = 2  # the metadata of a checkpoint, a hub model or stored features
    BENCHMARK = 3
    DEFAULT = 4


@dataclass(frozen=True)
class ConfigLayer:
    """The validated `values` of one source. `origin` names it in messages."""

    source: ConfigSource
    origin: str
    values: Mapping[str, Any]


class DerivedSettings(StrictModel):
    """The settings that benchmarks and records give, and that have no flag."""

    pre_size: int | None = None
    image_size: int | None = None
    interpolation: str | None = None
    use_adaptive_defaults: bool = True  # false where OpenOOD's numbers must be reproduced
    is_recipe_known: bool = False  # whether the network was trained with the benchmark's recipe


class RunConfig(
    CalibrationOptions,
    MethodOptions,
    ReplicaOptions,
    NetworkOptions,
    DataOptions,
    TestSetOptions,
    RuntimeOptions,
    EvaluationOptions,
    DerivedSettings,
):
    """The value of every setting, with the layers that it was resolved from."""

    _layers: tuple[ConfigLayer, ...] = PrivateAttr(())

    def with_layers(self, *layers: ConfigLayer) -> RunConfig:
        """Resolve again with more `layers`. Each yields to the present ones of its source."""
        return resolve_config(*self._layers, *layers)

    def with_overrides(self, *layers: ConfigLayer) -> RunConfig:
        """Resolve again with more `layers`. Each precedes the present ones of its source."""
        return resolve_config(*layers, *self._layers)

    def remove_keys(self, keys: Iterable[str]) -> RunConfig:
        """Resolve again as if no layer gave `keys`."""
        layers = (
            replace(layer, values={k: v for k, v in layer.values.items() if k not in keys})
            for layer in self._layers
        )
        return resolve_config(*layers)

    def get_source(self, key: str) -> ConfigSource:
        """Return the source of the value of `key`."""
        return next(
            (layer.source for layer in self._layers if key in layer.values), ConfigSource.DEFAULT
        )

    def is_explicit(self, key: str) -> bool:
        """Return whether the user gave `key`, as an argument or in their own YAML."""
        return self.get_source(key) <= ConfigSource.USER_YAML

    def describe_sources(self) -> dict[str, str]:
        """Return the source of each setting that a layer gives, for the results file."""
        keys = sorted({key for layer in self._layers for key in layer.values})
        return {key: self.get_source(key).name.lower() for key in keys}

    def log_conflicts(self, keys: Iterable[str]) -> None:
        """Warn about each of `keys` whose value overrides the user's YAML or a record."""
        for key in filter(self.is_explicit, keys):
            value = getattr(self, key)
            for layer in self._layers:
                overridden = layer.values.get(key, value)
                if layer.source <= ConfigSource.RECORD and not _is_same_value(value, overridden):
                    log.warning(f"Using your {key} {value}, where {layer.origin} has {overridden}.")

    @property
    def has_network(self) -> bool:
        """Whether an option names a network."""
        sources = self.network, self.root, self.checkpoint, self.arch
        return self.tvs_pretrained or any(source is not None for source in sources)

    @property
    def is_recipe_guessed(self) -> bool:
        """Whether nothing says that the network was trained with the recipe `augment`."""
        return self.get_source("augment") > ConfigSource.RECORD and not self.is_recipe_known

    @property
    def loader_batch_size(self) -> int:
        """The batch size for OpenOOD's own code, whose default is 200."""
        return self.batch_size or 200


def _is_same_value(first: Any, second: Any) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):  # files round a mean differently
        return all(math.isclose(a, b, abs_tol=1e-4) for a, b in zip(first, second, strict=True))
    return first == second


def resolve_config(*layers: ConfigLayer) -> RunConfig:
    """Take each value from the first of `layers` that gives it, in the order of their sources."""
    ordered = tuple(sorted(layers, key=lambda layer: layer.source))
    values = {key: value for layer in reversed(ordered) for key, value in layer.values.items()}
    config = RunConfig.model_construct(**values)
    config._layers = ordered
    return config


def create_layer(source: ConfigSource, origin: str, values: Mapping[str, Any]) -> ConfigLayer:
    """Validate `values`. One that is None is left to the next source."""
    present = {key: value for key, value in values.items() if value is not None}
    parsed = parse_model(RunConfig, present, None if source == ConfigSource.ARGUMENT else origin)
    return ConfigLayer(source, origin, {key: getattr(parsed, key) for key in present})


def create_argument_layer(**values: Any) -> ConfigLayer:
    """Return the layer of flags or Python arguments."""
    return create_layer(ConfigSource.ARGUMENT, "your arguments", values)


def create_default_layer(**values: Any) -> ConfigLayer:
    """Return a layer of defaults that depend on other settings."""
    return create_layer(ConfigSource.DEFAULT, "the defaults", values)


def create_record_layer(record: Mapping[str, Any]) -> ConfigLayer:
    """Return the layer of a network's `record`."""
    resize_crop = record.get("framing") or {}
    values = {key: resize_crop.get(key) for key in (*GEOMETRY_KEYS, "pixel_range")}
    values |= record.get("normalisation") or {}
    values |= {"augment": record.get("recipe"), "layers": record.get("layers") or None}
    values["classes"] = record.get("classes")
    if "framing" in record:
        values["interpolation"] = resize_crop.get("interpolation", "bilinear")
    if record.get("published"):
        values["is_recipe_known"] = False
    return create_layer(ConfigSource.RECORD, "the network's record", values)
