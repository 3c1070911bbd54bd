"""User errors, the validation that raises them, and captured warnings."""

import difflib
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

# What a value must be, by the type of pydantic's error.
_EXPECTATIONS = {
    "bool_type": "true or false, without quotes",
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "path_type": "a path",
    "list_type": "a list, as in [a, b]",
    "dict_type": "`key: value` lines",
    "too_short": "at least one value",
    "greater_than_equal": "at least {ge}",
    "less_than_equal": "at most {le}",
    "value_error": "{error}",
}


class UserError(ValueError):
    """Invalid input or settings. The message gives the cause and the fix. It is a `ValueError`."""


class StrictModel(BaseModel):
    """A schema that converts no text to numbers. YAML's "False" in quotes would count as true."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", defer_build=True)


def parse_model[Model: BaseModel](
    schema: type[Model], values: Mapping[str, Any], origin: str | None = None
) -> Model:
    """Validate `values`, and raise the first error as a `UserError`.

    `origin` names the file that holds them. Without it, a key is named as its flag.
    """
    validate_choices(f"key in {origin}" if origin else "option", values, schema.model_fields)
    try:
        return schema.model_validate(dict(values))
    except ValidationError as validation_error:
        error = validation_error.errors()[0]
    key, context = str(error["loc"][0]), error.get("ctx", {})
    name = f"{origin}: `{key}`" if origin else "--" + key.replace("_", "-")
    if error["type"] == "missing":
        raise UserError(f"{origin} needs the key `{key}`.")
    if isinstance(context.get("error"), UserError):
        raise context["error"]
    if error["type"] == "literal_error":
        choices = context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        validate_choices(f"{key} in {origin}" if origin else key, [error["input"]], choices)
    expected = _EXPECTATIONS.get(error["type"], f"valid ({error['msg']})").format(**context)
    raise UserError(f"{name} must be {expected}, not {error['input']!r}.")


def validate_choices(description: str, names: Iterable[object], choices: Iterable[str]) -> None:
    """Raise for the first of `names` that is not in `choices`, and suggest the closest choice."""
    choices = sorted(choices)
    for name in names:
        if name not in choices:
            by_lowercase = {choice.lower(): choice for choice in choices}
            matches = difflib.get_close_matches(str(name).lower(), by_lowercase, n=1)
            if matches:
                hint = f"Did you mean '{by_lowercase[matches[0]]}'?"
            else:
                hint = f"Choose from: {', '.join(choices) or 'nothing'}."
            raise UserError(f"Unknown {description}: '{name}'. {hint}")


@cache
def _create_schema(**types: Any) -> type[StrictModel]:
    fields: dict[str, Any] = {key: (expected | None, None) for key, expected in types.items()}
    return create_model("Schema", __base__=StrictModel, **fields)


def validate_types(origin: object, values: Mapping[str, Any], /, **types: Any) -> None:
    """Check the keys of `values` that `types` names. Only plain data types are checked."""
    types = {key: cls for key, cls in types.items() if cls in (bool, int, float, str, list, dict)}
    present = {key: values[key] for key in types if key in values}
    present |= {k: list(v) for k, v in present.items() if isinstance(v, tuple | range)}
    parse_model(_create_schema(**types), present, str(origin))


def validate_range(name: str, value: Any, low: float, high: float, *, whole: bool = False) -> None:
    """Raise unless `value` is a number from `low` to `high`, and an integer if `whole`."""
    is_number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):
        expected = _EXPECTATIONS["int_type" if whole else "float_type"]
        raise UserError(f"{name} must be {expected} from {low} to {high}, not {value!r}.")


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or else the name of its type."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


@contextmanager
def suppress_logged_warnings() -> Iterator[None]:
    """Drop log records up to WARNING inside the block."""
    previous_level = logging.root.manager.disable
    logging.disable(max(previous_level, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(previous_level)


@contextmanager
def capture_warnings() -> Iterator[list[str]]:
    """Yield a list that collects the package's warnings. They are still logged as usual."""
    messages: list[str] = []

    class ListHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            messages.append(record.getMessage())

    logger = logging.getLogger("openood_replicas")
    handlers: list[logging.Handler] = [ListHandler(logging.WARNING)]
    if not logger.hasHandlers() and logging.lastResort:  # any handler disables lastResort
        handlers.append(logging.lastResort)
    for handler in handlers:
        logger.addHandler(handler)
    try:
        yield messages
    finally:
        for handler in handlers:
            logger.removeHandler(handler)
