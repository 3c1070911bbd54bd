"""The methods that a job names, with their YAML, their `--set` values and their replica counts."""

import itertools
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..adapters.factory import create_method, get_method_name, import_method
from ..adapters.postprocessor_adapter import FitContext, report_failure
from ..config.postprocessors import (
    NETWORK_KEYS,
    MethodConfig,
    apply_assignments,
    create_section_layer,
    find_explicit_keys,
    find_section,
    get_replica_counts,
    group_assignments,
    strip_list_suffixes,
)
from ..config.resolver import ConfigLayer, ConfigSource, RunConfig, create_argument_layer
from ..detectors.base import DETECTORS
from ..engine.selection import Method
from ..errors import UserError, validate_choices
from ..names import Variant, is_import_path, sanitize_file_name, split_name
from ..plugin.evaluator import require_openood
from ..plugin.factory import from_section
from ..plugin.importer import find_openood_configs
from ..plugin.postprocessors import DetectorPostprocessor
from ..plugin.protocol import is_openood_imported
from ..replicas.sampler import Sampler
from .grid import expand_grid, parse_grid

_JOB_KEYS = (*NETWORK_KEYS, "mean", "std")  # all methods share the network's forward passes
Assignments = dict[str, dict[str, Any]]  # the values of `--set`, by method name


def is_builtin(method: MethodConfig) -> bool:
    """Return whether `method` names a built-in detector."""
    return isinstance(method.source, str) and method.source in DETECTORS


def is_openood(method: MethodConfig) -> bool:
    """Return whether `method` names one of OpenOOD's postprocessors."""
    source = method.source
    return isinstance(source, str) and source not in DETECTORS and not is_import_path(source)


def resolve_methods(config: RunConfig) -> tuple[list[MethodConfig], RunConfig]:
    """Return the methods of `config`, and `config` with the network settings of their YAML.

    A method with replicas always has its clean form too. The two are separate entries only if
    their hyperparameters differ.
    """
    if config.config_root and not (config.config_root / "postprocessors").is_dir():
        raise UserError(f"--config-root {config.config_root} has no `postprocessors` directory.")
    assignments = group_assignments(config.set)
    names = [entry for entry in config.postprocessor if isinstance(entry, str)]
    used_names = [split_name(name)[0] for name in names]
    forms: dict[str, list[MethodConfig]] = {}
    for entry in config.postprocessor:
        if isinstance(entry, str):
            base = split_name(entry)[0]
            new_forms = [_configure_name(name, config, assignments) for name in (base, entry)]
        else:
            method = _configure_object(entry, used_names, assignments)
            new_forms = [replace(method, replica_counts=(0,)), method]
        forms.setdefault(new_forms[0].name, []).extend(new_forms)
    methods = [method for group in forms.values() for method in _merge_forms(group)]

    replica_names = [f"replica_{x.name}" for x in methods if any(x.replica_counts)]
    validate_choices("postprocessor in --set", assignments, [*forms, *replica_names])
    if config.get_source("replicas") == ConfigSource.ARGUMENT and not replica_names:
        logging.getLogger(__name__).warning("--replicas applies only to replica_ names.")
    config = _add_grid_settings(config, methods)
    openood_names = [method.name for method in methods if is_openood(method)]
    if openood_names or (is_openood_imported() and not all(map(is_builtin, methods))):
        require_openood(openood_names)
    return methods, _add_job_settings(config, methods)


def _has_bank(method: MethodConfig) -> bool:
    return not is_builtin(method) or DETECTORS[method.source].needs_training_set


def _add_grid_settings(config: RunConfig, methods: list[MethodConfig]) -> RunConfig:
    """Validate `config.grid`. Its recipes count as the user's, so that none is guessed."""
    grid, replicated = parse_grid(config.grid), [x for x in methods if any(x.replica_counts)]
    if grid and not replicated:
        raise UserError(f"--grid varies replicas. Add --postprocessor replica_{methods[0].name}.")
    for key in grid:
        if config.get_source(key) == ConfigSource.ARGUMENT:
            raise UserError(f"Give --{key} or --grid {key}=..., not both.")
    if "bank" in grid and not any(map(_has_bank, replicated)):
        raise UserError(f"--grid bank cannot apply: {replicated[0].name} fits no training images.")
    if "augment" not in grid:
        return config
    return config.with_layers(create_argument_layer(augment=list(grid["augment"].values())))


def list_combinations(method: MethodConfig, config: RunConfig) -> list[tuple[Variant, ConfigLayer]]:
    """Return the combinations of `config.grid` that apply to `method`, or one that is empty."""
    return expand_grid({k: v for k, v in config.grid.items() if k != "bank" or _has_bank(method)})


def list_result_keys(
    methods: list[MethodConfig], config: RunConfig
) -> list[tuple[str, int, Variant]]:
    """Return the name, the replica count and the variant of each result, before the run."""
    return [
        (method.name, count, variant)
        for method in methods
        for count in method.replica_counts
        for variant, _ in (list_combinations(method, config) if count else expand_grid({}))
    ]


def _configure_name(name: str, config: RunConfig, assignments: Assignments) -> MethodConfig:
    base, has_replicas, _ = split_name(name)
    method = MethodConfig(base, base, {})
    if is_import_path(base):
        import_method(base)  # so that an error shows before any data is opened
    roots = [config.config_root or Path("configs")]
    published_roots = [find_openood_configs()]
    section = find_section(
        sanitize_file_name(name), [*roots, *published_roots] if is_openood(method) else roots
    )
    layer = create_section_layer(name, section)
    section = {key: value for key, value in section.items() if key != "replica_args"}
    section["name"] = base
    explicit_keys = find_explicit_keys(section, published_roots)
    for target in [base, f"replica_{base}"] if has_replicas else [base]:
        values = assignments.get(target, {})
        if not config.sweep and (swept := [key for key in values if key.endswith("_list")]):
            raise UserError(f"--set {target}.{swept[0]} needs a sweep. Remove --no-sweep.")
        section = apply_assignments(section, values, is_openood(method))
        explicit_keys |= strip_list_suffixes(values).keys()
    counts = get_replica_counts(name, config.with_layers(layer))
    return MethodConfig(base, base, section, frozenset(explicit_keys), counts, (layer,))


def _configure_object(entry: Any, used_names: list[str], assignments: Assignments) -> MethodConfig:
    """Name the class, function or instance `entry`, and add its name to `used_names`."""
    if isinstance(entry, DetectorPostprocessor):
        method = entry.get_method_config()
    else:
        method = MethodConfig(get_method_name(entry), entry, {})
    numbered_names = (f"{method.name}_{number}" for number in itertools.count(2))
    name = next(x for x in itertools.chain([method.name], numbered_names) if x not in used_names)
    used_names.append(name)
    values = assignments.get(name, {})
    section = apply_assignments(method.section | {"name": name}, values, False)
    explicit_keys = method.explicit_keys.union(strip_list_suffixes(values))
    return replace(method, name=name, section=section, explicit_keys=explicit_keys)


def _merge_forms(forms: list[MethodConfig]) -> list[MethodConfig]:
    """Merge the clean and replica forms of one method. `forms` begins with the clean one."""
    clean, last = forms[0], max(forms, key=lambda form: any(form.replica_counts))
    counts = sorted({count for form in forms for count in form.replica_counts})
    if (clean.section, clean.explicit_keys) == (last.section, last.explicit_keys):
        return [replace(last, replica_counts=tuple(counts))]
    return [replace(clean, layers=last.layers), replace(last, replica_counts=tuple(counts[1:]))]


def _add_job_settings(config: RunConfig, methods: list[MethodConfig]) -> RunConfig:
    layers = [x for method in methods for x in method.layers if x.source != ConfigSource.DEFAULT]
    for key in (key for key in _JOB_KEYS if not config.is_explicit(key)):
        sources = [layer for layer in layers if key in layer.values]
        if len({str(layer.values[key]) for layer in sources}) > 1:
            raise UserError(f"The postprocessors differ in `{key}`, which they share. Add --{key}.")
        config = config.with_layers(*(replace(x, values={key: x.values[key]}) for x in sources[:1]))
    return config


def create_methods(
    methods: list[MethodConfig],
    config: RunConfig,
    context: FitContext,
    samplers: list[Sampler] | None = None,
) -> list[Method]:
    """Build each of `methods`. The other arguments are those of `create_method`."""
    built = []
    for method in methods:
        combinations = list_combinations(method, config)
        if is_openood(method):
            with report_failure(method.name):
                source = from_section(method.section, context.dataset["name"])
            method = replace(method, source=source, section={"name": method.name})
        built.append(create_method(method, config, context, samplers, combinations))
    return built
