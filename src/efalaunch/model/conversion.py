"""Convert what a Python caller passes to the type that is declared, or refuse it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from efalaunch.errors import UsageError
from efalaunch.util.durations import MAX_SECONDS
from efalaunch.util.paths import expand_path

_WORDS = {
    bool: "True or False",
    float: "a number",
    int: "a whole number",
    str: "a string",
    Path: "a path",
    os.PathLike: "a path",
    Callable: "a function",
}
_MISFIT = object()


def convert(name: str, value: Any, declared: Any) -> Any:
    """The value as the declared type. A path may be a string, and a tuple may be one item."""
    kinds = _alternatives(declared)
    if value is None and NoneType in kinds:
        return None
    for kind in kinds:
        if (converted := _convert(name, value, kind)) is not _MISFIT:
            return converted
    wanted = dict.fromkeys(_describe(kind) for kind in kinds if kind is not NoneType)
    raise _refusal(name, value, " or ".join(wanted))


def convert_duration(name: str, value: Any, parse: Callable[[str], float]) -> float:
    """Seconds, from text such as '8h', a timedelta or a number of seconds."""
    if isinstance(value, str):
        try:
            return parse(value)
        except UsageError as error:
            raise UsageError(f"{name}: {error.message}", error.remedy) from None
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not _is_number(seconds) or not 0 <= seconds <= MAX_SECONDS:
        raise _refusal(name, value, "up to 366 days: text such as '8h', a timedelta or seconds")
    return float(seconds)


def key_value_pairs(name: str, pairs: Mapping[Any, Any]) -> list[str]:
    """A mapping in the form that flags take, KEY=VALUE."""
    for key, value in pairs.items():
        if not isinstance(key, str) or "=" in key:
            raise _refusal(f"A key of {name}", key, "a string with no '=' in it")
        if not (isinstance(value, str | os.PathLike) or _is_number(value)):
            raise _refusal(f"{name}[{key!r}]", value, "a string or a number")
    return [f"{key}={value}" for key, value in pairs.items()]


def _alternatives(declared: Any) -> tuple[Any, ...]:
    return get_args(declared) if get_origin(declared) in (Union, UnionType) else (declared,)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _convert(name: str, value: Any, declared: Any) -> Any:
    kind = get_origin(declared) or declared
    if kind is Any or getattr(kind, "_is_protocol", False):
        return value
    if kind is Literal:
        choice = value.strip().lower() if isinstance(value, str) else None
        return choice if choice in get_args(declared) else _MISFIT
    if kind in (tuple, Sequence, Iterable):
        many = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
        items = value if many else [value]
        return tuple(convert(name, item, get_args(declared)[0]) for item in items)
    if kind is Path:
        return expand_path(value) if isinstance(value, str | os.PathLike) else _MISFIT
    if kind is bool:
        return bool(value) if isinstance(value, int) and value in (0, 1) else _MISFIT
    if kind is int:
        return int(value) if _is_number(value) and isinstance(value, Integral) else _MISFIT
    if kind is float:
        return value if _is_number(value) else _MISFIT
    return value if isinstance(value, kind) else _MISFIT


def _describe(declared: Any) -> str:
    kind = get_origin(declared) or declared
    if kind is Literal:
        return "one of " + ", ".join(get_args(declared))
    return _WORDS.get(kind) or f"an instance of {kind.__name__}"


def _refusal(name: str, value: Any, wanted: str) -> UsageError:
    # A container or bytes may hold a secret, so only its type is named.
    shown = f"of type {type(value).__name__}"
    if isinstance(value, str | float | None) or (isinstance(value, int) and abs(value) < 1 << 64):
        shown = repr(value)[:60]
    return UsageError(f"{name} cannot be {shown}.", f"Give {wanted}.")
