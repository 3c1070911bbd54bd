"""Postprocessors by name: OpenOOD's, the built-in ones, and the `replica_` form of each."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..config.postprocessors import (
    MethodConfig,
    Section,
    create_section_layer,
    find_section,
    get_replica_counts,
)
from ..config.resolver import resolve_config
from ..detectors.base import DETECTORS
from ..errors import UserError, validate_choices
from ..names import REPLACED, is_import_path, sanitize_file_name, split_name
from .importer import MISSING_CONFIGS_HINT, find_openood_configs
from .postprocessors import DetectorPostprocessor, configure_method

YAML_ONLY = ("rts", "temperature_scaling")
ALIASES = {"palm": "mds"}  # as in OpenOOD's eval_ood.py, where the name also picks the network
# OpenOOD's YAML files name these, which it does not register.
_UNREGISTERED = {
    "rot": "is not a postprocessor that OpenOOD registers. Its rotation method is named rotpred",
}
# OpenOOD's own, saved by `register()` before it changes them.
builtin: dict[str, Any] = {}
builtin_yaml_factory: list[Callable[[Any], Any]] = []


def get_registry() -> dict[str, Any]:
    """Return the Evaluator's table of postprocessor classes."""
    from openood.evaluation_api.postprocessor import postprocessors

    return postprocessors


def check_registered(name: str) -> None:
    """Raise unless OpenOOD has a postprocessor `name`."""
    if name in _UNREGISTERED and name not in get_registry():
        raise UserError(f"{name} {_UNREGISTERED[name]}.")
    validate_choices("postprocessor", [name], [*get_registry(), *YAML_ONLY, *ALIASES])


def is_plugin_postprocessor(name: str) -> bool:
    """Return whether this package, and not OpenOOD or the user, provides `name`."""
    if is_import_path(name):
        return True
    entry = get_registry().get(name)
    if entry is not builtin.get(name) and getattr(entry, "func", None) is not from_config:
        return False  # the user has registered their own
    return split_name(name)[1] or name in REPLACED or (name in DETECTORS and name not in builtin)


def from_name(name: str, id_name: str, config_roots: Sequence[Path | None]) -> Any:
    """Return the postprocessor `name` as the Evaluator builds it, but download no YAML file."""
    section = find_section(sanitize_file_name(name), [*config_roots, find_openood_configs()])
    return from_section(section | {"name": name}, id_name)


def from_section(section: Section, id_name: str) -> Any:
    """Return the postprocessor that `section` names, for the benchmark `id_name`."""
    from openood.utils.config import Config

    config = Config({"postprocessor": section, "dataset": {"name": id_name}})
    return from_config(section["name"], config)


def from_config(name: str, config: Any) -> Any:
    """Return the postprocessor `name`, built from OpenOOD's `config`."""
    base, has_replicas, _ = split_name(name)
    if not (has_replicas or is_plugin_postprocessor(base)):
        return _create_openood_postprocessor(base, config)
    section = config.postprocessor.__getstate__()  # plain dicts
    # A built-in detector gives OpenOOD's scores faster, unless the user has replaced OpenOOD's.
    is_builtin = base in DETECTORS and get_registry().get(base) is builtin.get(base)
    if is_builtin or is_plugin_postprocessor(base):
        if base in REPLACED:
            logging.getLogger(__name__).warning(
                f"{base} is openood-replicas' own version, not OpenOOD's: {REPLACED[base]}."
            )
        method = configure_method(base, section)
    else:
        source, layer = (
            _create_openood_postprocessor(base, config),
            create_section_layer(name, section),
        )
        method = MethodConfig(base, source, {"name": base}, layers=(layer,))
    counts = get_replica_counts(name, resolve_config(*method.layers))
    if len(counts) > 1:
        raise UserError(f"`replicas` of {name} must be one number here, not {list(counts)}.")
    return DetectorPostprocessor(replace(method, replica_counts=counts), config)


def _create_openood_postprocessor(name: str, config: Any) -> Any:
    from openood.utils.config import merge_configs

    check_registered(name)
    config = merge_configs(config)
    config.postprocessor.name = name
    try:
        postprocessor = get_registry().get(ALIASES.get(name, name), builtin_yaml_factory[0])(config)
    except (AttributeError, KeyError) as error:
        if config.postprocessor.get("postprocessor_args") is not None:
            raise
        raise UserError(
            f"{name} needs its YAML file, postprocessors/{name}.yml. {MISSING_CONFIGS_HINT}"
        ) from error
    postprocessor.APS_mode = bool(config.postprocessor.get("APS_mode"))
    postprocessor.hyperparam_search_done = False
    return postprocessor
