"""Reading of OpenOOD-style YAML, and the built-in config files."""

import importlib.util
import os
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

import yaml

from ..errors import UserError, validate_choices

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a clone.
CONFIG_DIRECTORY = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
)
# OpenOOD's dataset files refer to these, which its pipeline files give.
OPENOOD_LAUNCH = {"num_workers": 0, "num_gpus": 1, "num_machines": 1}
OPENOOD_TAG = "python/object/new:openood.utils.config.Config"  # in a run directory's config.yml


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number, and rejects a repeated key instead of dropping the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"'{key.value}' is repeated", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _construct_openood_config(loader: _Loader, node: yaml.MappingNode) -> Any:
    """Return plain data. The dump holds each section twice, and a user may edit only one."""
    parts = loader.construct_mapping(node, deep=True)
    state = parts.get("state") or {}
    items = parts.get("dictitems") or state
    if changed := [key for key in (*state, *items) if state.get(key) != items.get(key)]:
        problem = f"the file holds `{changed[0]}` several times, and the copies differ"
        raise yaml.MarkedYAMLError(None, None, problem, node.start_mark)
    return state


_Loader.add_constructor(f"tag:yaml.org,2002:{OPENOOD_TAG}", _construct_openood_config)
_Loader.add_constructor(
    "tag:yaml.org,2002:python/tuple", yaml.SafeLoader.yaml_constructors["tag:yaml.org,2002:seq"]
)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def parse_yaml(text: str | bytes, origin: object) -> Any:
    """Parse `text`. `origin` names it in errors."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise UserError(f"{origin}, line {line}: not valid YAML ({error.problem}).") from error
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not readable text. Save it as UTF-8.") from error


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping in the file `path`."""
    content = parse_yaml(path.read_bytes(), path)
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold `key: value` lines.")
    return content


def list_builtin_configs(directory: str) -> dict[str, Path]:
    """Return the YAML files in `directory` of the built-in configs, by stem."""
    return {path.stem: path for path in sorted((CONFIG_DIRECTORY / directory).glob("*.yml"))}


def find_yaml(name: str | Path, directory: str, description: str) -> Path:
    """Return `name` if it is a YAML file, or else the built-in file of that name."""
    if Path(name).suffix.lower() in (".yml", ".yaml"):
        if not Path(name).is_file():
            raise UserError(f"The {description} file {name} does not exist.")
        return Path(name)
    validate_choices(description, [name], list_builtin_configs(directory))
    return list_builtin_configs(directory)[str(name)]


def merge_configs(*configs: dict[str, Any]) -> dict[str, Any]:
    """Merge `configs` recursively. Later values take precedence."""
    merged: dict[str, Any] = {}
    for config in configs:
        for key, value in config.items():
            nested = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = merge_configs(merged[key], value) if nested else value
    return merged


def parse_default_marker(value: Any) -> Any:
    """Return None for `default`, which keeps a key present for OpenOOD's command line."""
    return None if value == "default" else value


def ensure_list(value: Any) -> list[Any]:
    """Return `value` as a list. None gives an empty one, and a single value a list of one."""
    if hasattr(value, "tolist"):  # an array or a tensor
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return list(value)
    return [] if value is None else [value]


def resolve_references(value: Any, root: dict[str, Any], depth: int = 0) -> Any:
    """Fill in OpenOOD's `@{a.b}`, which is a whole value or stands quoted inside a string."""
    if isinstance(value, dict):
        return {key: resolve_references(item, root, depth) for key, item in value.items()}
    if not isinstance(value, str):
        return value

    def get_referenced_value(dotted: str) -> Any:
        node: Any = root
        for key in dotted.split("."):
            if depth > 10 or not isinstance(node, dict) or key not in node:
                raise UserError(f"The YAML refers to @{{{dotted}}}, but no config sets that key.")
            node = node[key]
        return resolve_references(node, root, depth + 1)

    if whole := re.fullmatch(r"@\{([^}]+)\}", value):
        return get_referenced_value(whole[1])
    return re.sub(r"'@\{([^}]+)\}'", lambda match: str(get_referenced_value(match[1])), value)


def _resolve_name(name: str) -> Any:
    """Import `name`. A top-level file with relative imports joins OpenOOD's `postprocessors`."""
    try:
        return pkgutil.resolve_name(name)
    except ImportError as error:
        package = sys.modules.get("openood.postprocessors")
        if package is None or "no known parent package" not in str(error):
            raise
    module_name = name.partition(":")[0]
    path = Path(importlib.util.find_spec(module_name).origin)  # type: ignore[arg-type,union-attr]
    package.__path__.append(str(path.parent))  # for the other files that were copied with it
    # The prefix keeps an edited copy of one of OpenOOD's files apart from the original.
    spec: Any = importlib.util.spec_from_file_location(
        f"{package.__name__}.copied_{path.stem}", path
    )
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[module_name] = module
    return pkgutil.resolve_name(name)


def import_callable(name: str, allow_instance: bool = False) -> Any:
    """Import `package.module:attribute`, from the working directory too."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        imported = _resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import {name}: {error}.") from error
    if not (callable(imported) or allow_instance):
        raise UserError(f"{name} is a {type(imported).__name__}, which cannot be called.")
    return imported
