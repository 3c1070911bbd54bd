"""The argument parser, and the flags that it generates from the option groups."""

import argparse
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from ..config.option_fields import OptionFields
from ..config.options import OPTION_GROUPS
from ..config.resolver import RunConfig, create_argument_layer, resolve_config


class Parser(argparse.ArgumentParser):
    """A parser with one-line errors."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See --help.\n")

    def parse_options(self, arguments: Sequence[str] | None) -> argparse.Namespace:
        """Parse `arguments`. Unknown flags are an error, unless the command takes `overrides`."""
        flags, unknown = self.parse_known_args(arguments)
        if "overrides" in flags:
            flags.overrides = unknown
        elif unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return flags


def add_option_flags(parser: argparse.ArgumentParser, options: OptionFields) -> None:
    """Add a flag for each of `options`, in a help section for each group."""
    names = [name for name in options if name != "network"]  # only Python has module objects
    parser.set_defaults(option_names=names)
    for group in OPTION_GROUPS:
        section = parser.add_argument_group(group.model_config["title"])
        for name in (name for name in group.model_fields if name in names):
            _add_flag(section, name, options[name])


def _iter_types(annotation: Any) -> Iterator[Any]:
    """Yield `annotation` and the types inside it."""
    yield annotation
    for argument in get_args(annotation):
        yield from _iter_types(argument)


def _add_flag(section: Any, name: str, field: FieldInfo) -> None:
    flag, description = name.replace("_", "-"), field.description or ""
    keywords: dict[str, Any] = {"dest": name, "default": None, "help": description}
    if field.default is True:
        keywords["help"] = f"Do not {description[0].lower()}{description[1:]}"
        section.add_argument(f"--no-{flag}", action="store_false", **keywords)
        return
    if field.default is False:
        section.add_argument(f"--{flag}", action="store_true", **keywords)
        return
    for annotation in _iter_types(field.annotation):
        if get_origin(annotation) in (list, dict):
            keywords |= {"nargs": "+", "action": "extend"}
        elif get_origin(annotation) is Literal:
            keywords["choices"] = get_args(annotation)
        elif annotation is int or annotation is float:
            keywords["type"] = annotation
    extra: Any = field.json_schema_extra
    aliases = [extra["alias"]] if extra["alias"] else []
    section.add_argument(f"--{flag}", *aliases, metavar=extra["metavar"], **keywords)


def read_config(flags: argparse.Namespace) -> RunConfig:
    """Return the configuration of the flags that `add_option_flags` added."""
    values = {name: getattr(flags, name) for name in flags.option_names}
    return resolve_config(create_argument_layer(**values))
