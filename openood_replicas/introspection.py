"""Inspection of the user's code: its signatures, and the origin of an exception."""

import inspect
import traceback
from annotationlib import Format
from collections.abc import Callable, Mapping
from typing import Any


def get_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters. Annotations stay text, since their names may not be imported."""
    return inspect.signature(function, annotation_format=Format.STRING).parameters


USER_PACKAGES: set[str] = set()  # those that a method was imported from


def is_from_user_code(error: BaseException) -> bool:
    """Return whether `error` passed through a custom method. Such errors keep their traceback."""
    modules = (f.f_globals.get("__name__", "") for f, _ in traceback.walk_tb(error.__traceback__))
    return any(module.partition(".")[0] in USER_PACKAGES for module in modules)
