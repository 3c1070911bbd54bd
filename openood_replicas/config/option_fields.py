"""The types of the options' values, and the functions that select and document options."""

import copy
import functools
import inspect
import textwrap
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    Strict,
    ValidationError,
    ValidationInfo,
    WrapValidator,
)
from pydantic.fields import FieldInfo

from ..errors import StrictModel, UserError, validate_choices
from ..names import MAX_IMAGE_SIZE
from .yaml_files import ensure_list, parse_yaml

OptionFields = dict[str, FieldInfo]  # by name


def _expand_channels(value: Any, validate: Callable[[Any], list[float]]) -> tuple[float, ...]:
    with suppress(ValidationError):
        if len(values := validate(value)) in (1, 3):
            return tuple(values * 3 if len(values) == 1 else values)
    raise ValueError("one number or three, as [0.5, 0.5, 0.5]")


def _add_black_level(values: list[float]) -> list[float]:
    """One number is the value of white."""
    return [0.0, *values] if len(values) == 1 else values


def _parse_assignments(entries: Any, info: ValidationInfo) -> Any:
    """Convert `["knn.K=5"]` to `{"knn.K": 5}`."""
    if isinstance(entries, Mapping):
        return dict(entries)
    assignments = {}
    for entry in ensure_list(entries):
        key, _, text = str(entry).partition("=")
        if key.strip() in assignments:
            raise UserError(f"--{info.field_name} gives {key} twice.")
        assignments[key.strip()] = parse_yaml(text, f"--{info.field_name} {entry}")
    return assignments


def _parse_named_sets(entries: Any) -> Any:
    """Convert `["NAME=PATH", "PATH"]` to a dict by name. A bare path is named by its stem."""
    if isinstance(entries, Mapping):
        return dict(entries)
    sets = {}
    for entry in ensure_list(entries):
        if not isinstance(entry, str | Path):
            raise UserError('An OOD set in memory needs a name, as in far={"NAME": images}.')
        entry = str(entry)
        name, separator, path = entry.partition("=")
        if not separator or Path(entry).exists():
            name, path = Path(entry).resolve().stem, entry
        if not (name and path):
            raise UserError(f"Write an OOD set as PATH or NAME=PATH, not {entry}.")
        if name in sets:
            raise UserError(f"Two OOD sets are called {name}. Name them as NAME=PATH.")
        sets[name] = path
    return sets


AS_LIST = BeforeValidator(ensure_list)  # one value may stand for a list of one
PathValue = Annotated[Path, Strict(False)]
ImageSize = Annotated[int, Field(ge=1, le=MAX_IMAGE_SIZE)]
Channels = Annotated[list[float], AS_LIST, WrapValidator(_expand_channels)]
PixelLevels = Annotated[list[float], AS_LIST, AfterValidator(_add_black_level)]
Names = Annotated[list[str], AS_LIST]
NamedSets = Annotated[dict[str, Any], BeforeValidator(_parse_named_sets)]
Assignments = Annotated[dict[str, Any], BeforeValidator(_parse_assignments)]
Bank = Literal["auto", "clean", "augmented"]


def create_option(
    metavar: str | None, description: str, default: Any = None, alias: str | None = None
) -> Any:
    """Return the field of an option. `metavar` and `alias` are for the command line."""
    extra = {"metavar": metavar, "alias": alias}
    return Field(default, description=description, json_schema_extra=extra)  # type: ignore[arg-type]


def select_options(*groups: type[StrictModel], exclude: tuple[str, ...] = ()) -> OptionFields:
    """Return the fields of `groups`, without the names in `exclude`."""
    fields = {name: field for group in groups for name, field in group.model_fields.items()}
    return {name: field for name, field in fields.items() if name not in exclude}


def replace_description(group: type[StrictModel], name: str, description: str) -> OptionFields:
    """Return the field `name` of `group`, with another `description`."""
    field = copy.copy(group.model_fields[name])
    field.description = description
    return {name: field}


def accept_options[Function: Callable[..., Any]](
    options: OptionFields,
) -> Callable[[Function], Function]:
    """Decorate a function that takes `**options`: check their names, and document each.

    Their descriptions replace the line `**options: The options.` in the function's docstring.
    """

    def wrap_function(function: Any) -> Any:
        *positional, _ = inspect.signature(function).parameters.values()
        names = [parameter.name for parameter in positional]
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=_get_default(field))
            for name, field in options.items()
            if name not in names
        ]

        @functools.wraps(function)
        def call_function(*arguments: Any, **values: Any) -> Any:
            validate_choices(f"option of {function.__name__}", values, [*names, *options])
            return function(*arguments, **values)

        call_function.__signature__ = inspect.Signature([*positional, *keywords])  # type: ignore[attr-defined]
        call_function.__doc__ = _add_argument_lines(function.__doc__ or "", options)
        return call_function

    return wrap_function


def _get_default(field: FieldInfo) -> bool | None:
    """None leaves an option to the next source, so it is the default of all but the switches."""
    return field.default if isinstance(field.default, bool) else None


def _add_argument_lines(docstring: str, options: OptionFields) -> str:
    lines = [
        textwrap.fill(
            f"{name}: {field.description}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8
        )
        for name, field in options.items()
    ]
    before, _, after = inspect.cleandoc(docstring).partition("    **options: The options.")
    return before + "\n".join(lines) + after
