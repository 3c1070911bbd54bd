"""The `postprocessor` sections of OpenOOD-style YAML, and the `--set` values that change them."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import StrictModel, UserError, parse_model, validate_choices
from ..names import sanitize_file_name, split_name
from .resolver import ConfigLayer, ConfigSource, RunConfig, create_argument_layer, create_layer
from .yaml_files import (
    CONFIG_DIRECTORY,
    merge_configs,
    parse_default_marker,
    read_yaml,
    resolve_references,
)

Section = dict[str, Any]
SearchSpace = dict[str, list[Any]]  # the values to sweep, by hyperparameter
NETWORK_KEYS = ("precision", "layers")  # they concern the network, not the detector
REPLICA_KEYS = ("replicas", "augment", "sampling", "reduce", "seed", "bank", "mean", "std")
_FILE_STEMS = {"temperature_scaling": "temp_scaling"}


class SectionSchema(StrictModel):
    """The keys of a `postprocessor` section that this package reads."""

    name: str | None = None
    APS_mode: bool | None = None
    postprocessor_args: dict[Any, Any] | None = None
    postprocessor_sweep: dict[Any, Any] | None = None
    replica_args: dict[Any, Any] | None = None


@dataclass(frozen=True)
class MethodConfig:
    """One method of a run, before a network is known.

    Attributes:
        name: The name in results, without `replica_`.
        source: A built-in detector's name, or a class, function or instance.
        section: Its `postprocessor` section.
        explicit_keys: The hyperparameters that the user gave. Defaults never replace those.
        replica_counts: The counts to score it with, where 0 is the clean image.
        layers: The settings that hold for this method alone.
        search_space: Values to sweep that replace those of `section`.
    """

    name: str
    source: Any
    section: Section
    explicit_keys: frozenset[str] = frozenset()
    replica_counts: tuple[int, ...] = (0,)
    layers: tuple[ConfigLayer, ...] = ()
    search_space: SearchSpace | None = None


def find_section(name: str, config_roots: Sequence[Path | None]) -> Section:
    """Read the section of `name`. Each file is the first of its name in `config_roots`.

    A built-in file stands in for a missing `x.yml`. `replica_x` merges `x.yml`, `replica.yml` and
    `replica_x.yml`, and the later file takes precedence. The method `x_postprocessor:Class`
    without a file of its own reads `x.yml`, as in a fork of OpenOOD.
    """
    base, has_replicas, _ = split_name(name)
    section = _read_section(_FILE_STEMS.get(base, base), [*config_roots, CONFIG_DIRECTORY])
    if not section and (match := re.fullmatch(r"(\w+)_postprocessor-\w+", base)):
        section = _read_section(match[1], config_roots)
    if (base, section.get("name")) == ("ssd", "mds"):  # OpenOOD's ssd.yml is for another method
        section = {}
    stems = ["replica", f"replica_{base}"] if has_replicas else []
    replica_sections = [_read_section(stem, config_roots) for stem in stems]
    return merge_configs(section, *replica_sections, {"name": name})


def _read_section(stem: str, config_roots: Sequence[Path | None]) -> Section:
    for root in filter(None, config_roots):
        path = root / "postprocessors" / f"{stem}.yml"
        if path.is_file():
            config = read_yaml(path)
            if not isinstance(config.get("postprocessor"), dict):
                raise UserError(f"{path} needs a `postprocessor:` section.")
            section = resolve_references(config["postprocessor"], config)
            known = {key: section.get(key) for key in SectionSchema.model_fields}
            parse_model(SectionSchema, known, str(path))
            return section
    return {}


def _drop_default_markers(arguments: Section | None) -> Section:
    items = (arguments or {}).items()
    return {key: value for key, value in items if parse_default_marker(value) is not None}


def strip_list_suffixes(search_space: Any) -> SearchSpace:
    """Rename each key `K_list` to `K`."""
    return {str(key).removesuffix("_list"): values for key, values in (search_space or {}).items()}


def get_hyperparameters(section: Section) -> dict[str, Any]:
    """Return the configured hyperparameters of `section`."""
    arguments = _drop_default_markers(section.get("postprocessor_args"))
    return {key: value for key, value in arguments.items() if key not in NETWORK_KEYS}


def get_search_space(section: Section) -> SearchSpace:
    """Return the values that `section` sweeps."""
    if not section.get("APS_mode"):
        return {}
    search_space = strip_list_suffixes(section.get("postprocessor_sweep"))
    for key, values in search_space.items():
        if not isinstance(values, list) or not values or None in values:
            raise UserError(
                f"The sweep of {section.get('name')} needs a list of values for {key}, as in "
                f"[1, 2], not {values!r}."
            )
    return search_space


def expand_search_space(search_space: SearchSpace) -> list[dict[str, Any]]:
    """Return every combination, in OpenOOD's order: the first list varies fastest."""
    combinations = itertools.product(*reversed(search_space.values()))
    return [dict(zip(search_space, reversed(values), strict=True)) for values in combinations]


def create_section_layer(name: str, section: Section) -> ConfigLayer:
    """Return the run settings in the `section` of `name`: its `replica_args`, precision and layers.

    A value that equals the one in the built-in replica.yml is a default, not the user's choice.
    """
    values = _drop_default_markers(section.get("replica_args"))
    validate_choices("key of replica_args", values, (*REPLICA_KEYS, *NETWORK_KEYS))
    defaults = _read_section("replica", [CONFIG_DIRECTORY])["replica_args"]
    values = {key: value for key, value in values.items() if value != defaults.get(key)}
    arguments = _drop_default_markers(section.get("postprocessor_args"))
    values = {key: arguments[key] for key in NETWORK_KEYS if key in arguments} | values
    return create_layer(ConfigSource.USER_YAML, f"the YAML of {name}", values)


def get_replica_counts(name: str, config: RunConfig) -> tuple[int, ...]:
    """Return the replica counts of `name`: 0, the count in the name, or those of `config`."""
    _, has_replicas, count = split_name(name)
    if not has_replicas:
        return (0,)
    return tuple(config.with_overrides(create_argument_layer(replicas=count)).replicas)


def find_explicit_keys(section: Section, published_roots: Sequence[Path | None]) -> frozenset[str]:
    """Return the hyperparameters whose value or sweep in `section` is in no published file.

    The published files are the built-in one and those in `published_roots`.
    """

    def get_values(section: Section, key: str) -> tuple[Any, Any]:
        return get_hyperparameters(section).get(key), get_search_space(section).get(key)

    base = sanitize_file_name(split_name(section["name"])[0])
    published = [find_section(base, [root]) for root in (None, *published_roots)]
    return frozenset(
        key
        for key in (*get_hyperparameters(section), *get_search_space(section))
        if all(get_values(section, key) != get_values(other, key) for other in published)
    )


def group_assignments(assignments: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Convert `{"knn.K": 5}`, the values of `--set`, to `{"knn": {"K": 5}}`."""
    grouped: dict[str, dict[str, Any]] = {}
    for target, value in assignments.items():
        name, _, key = target.rpartition(".")
        if not (name and key) or value is None:
            raise UserError(f"Write --set as NAME.KEY=VALUE, as in knn.K=5, not {target}.")
        if key.endswith("_list") and not (isinstance(value, list | tuple) and value):
            raise UserError(f"--set {target} needs a list of values, as in [1,2], not {value!r}.")
        base, has_replicas, _ = split_name(name)
        values = grouped.setdefault(f"replica_{base}" if has_replicas else base, {})
        if key.removesuffix("_list") in strip_list_suffixes(values):
            raise UserError(f"--set gives {target} twice.")
        values[key] = value
    return grouped


def apply_assignments(section: Section, values: dict[str, Any], is_openood: bool) -> Section:
    """Return `section` with `values`, in which `KEY` fixes a value and `KEY_list` sweeps several.

    OpenOOD's methods ignore unknown keys, so `is_openood` checks them against `section`.
    """
    if not values:
        return section
    name, arguments = section["name"], dict(section.get("postprocessor_args") or {})
    sweep = section.get("postprocessor_sweep") or {}
    search_space = strip_list_suffixes(sweep)
    fixed = {key: value for key, value in values.items() if not key.endswith("_list")}
    swept = {k: list(v) for k, v in strip_list_suffixes(values).items() if k not in fixed}
    if is_openood:
        validate_choices(f"hyperparameter of {name}", fixed, arguments)
        validate_choices(f"swept hyperparameter of {name}", swept, search_space)
        for key, value in fixed.items():
            if isinstance(arguments[key], int | float) and not isinstance(value, int | float):
                raise UserError(f"--set {name}.{key} needs a number, not {value!r}.")
    if swept and not section.get("APS_mode"):
        search_space |= {key: [arguments[key]] for key in search_space if key in arguments}
    # A fixed key stays in the sweep, since OpenOOD's `set_hyperparam` takes values by position.
    search_space |= {key: [value] for key, value in fixed.items() if key in search_space} | swept
    # Without validation sets the configured value is used, so it must be one of the user's.
    arguments |= {k: v[0] for k, v in swept.items() if k in arguments and arguments[k] not in v}
    section = section | {"postprocessor_args": arguments | fixed}
    if search_space:
        spelling = {str(key).removesuffix("_list"): key for key in sweep}
        section["postprocessor_sweep"] = {
            spelling.get(key, f"{key}_list"): values for key, values in search_space.items()
        }
        still_sweeps = section.get("APS_mode") and search_space.keys() - fixed
        section["APS_mode"] = bool(swept or still_sweeps)
    return section
