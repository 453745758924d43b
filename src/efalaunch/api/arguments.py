"""Check the arguments of a public function, and let it take its options as plain keywords."""

import dataclasses
import difflib
import functools
import inspect
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, get_args

from efalaunch.errors import UsageError
from efalaunch.model.conversion import convert, convert_duration
from efalaunch.util.durations import parse_duration


def with_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that `up(count=2)` means `up(LaunchOptions(count=2))`.

    Every argument is converted to its annotated type, or refused with a UsageError.
    """
    signature = inspect.signature(function, eval_str=True)
    parameters = signature.parameters
    classes = {name: cls for name, p in parameters.items() if (cls := _options_class(p))}
    #: For each plain keyword, the parameter whose options it belongs to.
    homes = {
        field.name: name
        for name, cls in reversed(classes.items())
        for field in dataclasses.fields(cls)
        if field.name not in parameters
    }

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        _refuse_unknown(function.__name__, keywords, [*parameters, *homes])
        plain = {key: keywords.pop(key) for key in list(keywords) if key in homes}
        try:
            bound = signature.bind_partial(*args, **keywords)
            given = bound.arguments
            given.update({name: _checked(parameters[name], given[name]) for name in given})
            for name, cls in classes.items():
                own = {key: value for key, value in plain.items() if homes[key] == name}
                if given.get(name) is not None:
                    given[name] = dataclasses.replace(given[name], **own) if own else given[name]
                elif own or parameters[name].default is inspect.Parameter.empty:
                    given[name] = cls(**own)
            signature.bind(*bound.args, **bound.kwargs)
        except TypeError as error:
            name = function.__name__
            raise UsageError(f"{name}(): {error}.", f"See help(efalaunch.{name}).") from None
        return function(*bound.args, **bound.kwargs)

    return call


def _options_class(parameter: inspect.Parameter) -> Any:
    for kind in (parameter.annotation, *get_args(parameter.annotation)):
        if dataclasses.is_dataclass(kind) and any(
            "help" in field.metadata for field in dataclasses.fields(kind)
        ):
            return kind
    return None


def _refuse_unknown(function: str, keywords: Mapping[str, Any], known: list[str]) -> None:
    for key in keywords:
        if key not in known:
            near = [name for name in known if key.endswith(f"_{name}")]
            near += difflib.get_close_matches(key, known)
            remedy = f"Did you mean {near[0]}?" if near else f"It takes {', '.join(sorted(known))}."
            raise UsageError(f"{function}() takes no {key[:60]!r}.", remedy)


def _checked(parameter: inspect.Parameter, value: Any) -> Any:
    name, declared = parameter.name, parameter.annotation
    if parameter.kind is parameter.VAR_POSITIONAL:
        return tuple(convert(name, item, declared) for item in value)
    if value is None and parameter.default is not parameter.empty:
        return parameter.default
    if value is None and _options_class(parameter):
        return None
    # A parameter that takes only a float is a duration in seconds.
    if declared in (float, float | None) and isinstance(value, str | timedelta):
        return convert_duration(name, value, parse_duration)
    return convert(name, value, declared)
