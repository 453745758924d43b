"""EFALAUNCH_* variables for the Python interface, which say whose nodes and how to reach them."""

import dataclasses
import os
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from efalaunch.errors import UsageError
from efalaunch.model.options import AccessOptions, AwsOptions

Options = TypeVar("Options", AccessOptions, AwsOptions)


def with_variables(options: Options) -> Options:
    """The options, with each field that is None taken from its variable, as boto3 does."""
    found = {}
    for field in dataclasses.fields(options):
        variable = f"EFALAUNCH_{field.name.upper()}"
        text = os.environ.get(variable, "").strip()
        if text and getattr(options, field.name) is None:
            try:
                found[field.name] = _value(field, text)
            except UsageError as error:
                raise UsageError(f"{variable}: {error.message}", error.remedy) from None
    return dataclasses.replace(options, **found)


def _value(field: dataclasses.Field[Any], text: str) -> Any:
    if parse := field.metadata["parse"]:
        return parse(text)
    kind = get_args(field.type)[0]
    if get_origin(kind) is Literal:
        if text.lower() not in get_args(kind):
            choices = ", ".join(get_args(kind))
            raise UsageError(f"{text[:60]!r} is not a choice.", f"Give one of {choices}.")
        return text.lower()
    if kind is int:
        try:
            return int(text)
        except ValueError:
            raise UsageError(f"{text[:60]!r} is not a number.", "Give a whole number.") from None
    return Path(text) if kind is Path else text
