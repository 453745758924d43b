"""Dataclasses to JSON and back, through pydantic, which is imported on first use.

A field that is stored under another key says so: `field(metadata={"alias": "notes"})`.
"""

import json
import math
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from efalaunch.errors import UsageError
from efalaunch.util.text import read_bytes

Value = TypeVar("Value")

AS_WRITTEN = "Give a run folder as efalaunch wrote it."

#: pydantic's error types, in JSON's words. Any other keeps pydantic's message.
_COMPLAINTS = {
    "missing": "is missing",
    "string_type": "should be text",
    "int_type": "should be a whole number",
    "float_type": "should be a number",
    "bool_type": "should be true or false",
    **dict.fromkeys(("list_type", "tuple_type"), "should be a list"),
    **dict.fromkeys(("dict_type", "dataclass_type"), "should be an object"),
    **dict.fromkeys(("less_than", "greater_than"), "should be a smaller number"),
}


def read_json(path: Path, what: str, limit: int, remedy: str = AS_WRITTEN) -> Any:
    """The JSON in a file of at most `limit` bytes. `what` names the file in an error."""
    try:
        return json.loads(read_bytes(path, what, limit))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.", remedy) from None


def from_data(kind: type[Value], data: object, source: object, remedy: str = AS_WRITTEN) -> Value:
    """Parsed JSON as a dataclass. Unknown keys are ignored; a bad value's error gives its place."""
    from pydantic_core import ValidationError

    try:
        value: Value = _validator(kind).validate_python(data)  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        place = "".join(f"[{p}]" if isinstance(p, int) else f".{p[:40]}" for p in first["loc"])
        message = first["msg"].removeprefix("Input ").removeprefix("Value error, ")
        complaint = _COMPLAINTS.get(first["type"], message)
        raise UsageError(f"{source} is damaged: {place[1:] or 'it'} {complaint}.", remedy) from None
    return value


def to_data(value: object, clean: Callable[[str], str] | None = None) -> dict[str, Any]:
    """A dataclass as JSON's types. `clean`, a module-level function, rewrites every string."""
    data: dict[str, Any] = _serializer(type(value), clean).to_python(  # type: ignore[arg-type]
        value, mode="json", by_alias=True, warnings=False
    )
    return data


def to_bytes(value: object, clean: Callable[[str], str] | None = None) -> bytes:
    """A dataclass as a JSON file's content."""
    return json.dumps(to_data(value, clean)).encode()


@cache
def _validator(kind: type) -> Any:
    from pydantic_core import SchemaValidator
    from pydantic_core import core_schema as core

    number = core.float_schema(strict=True, gt=-1e30, lt=1e30)
    leaves = {
        "str": core.str_schema(strict=True),
        "bool": core.bool_schema(strict=True),
        "int": core.int_schema(strict=True, gt=-(2**64), lt=2**64),
        # Null stands for a figure that was not finite, which JSON cannot hold.
        "float": core.no_info_wrap_validator_function(
            lambda value, check: math.nan if value is None or _infinite(value) else check(value),
            number,
        ),
        "datetime": core.no_info_plain_validator_function(_moment),
    }
    return SchemaValidator(_with_leaves(_schema(kind), leaves))


@cache
def _serializer(kind: type, clean: Callable[[str], str] | None) -> Any:
    from pydantic_core import SchemaSerializer
    from pydantic_core import core_schema as core

    writers: dict[str, Callable[[Any], Any]] = {
        "float": lambda value: value if math.isfinite(value) else None,
        "datetime": lambda value: value.astimezone(UTC).isoformat(),
        **({"str": clean} if clean else {}),
    }
    leaves = {
        name: core.any_schema(serialization=core.plain_serializer_function_ser_schema(write))
        for name, write in writers.items()
    }
    # pydantic cannot write a key that holds half of a surrogate pair.
    leaves["key"] = core.any_schema(
        serialization=core.plain_serializer_function_ser_schema(
            lambda key: (clean or str)(key).encode(errors="replace").decode()
        )
    )
    return SchemaSerializer(_with_leaves(_schema(kind), leaves))


@cache
def _schema(kind: type) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind).core_schema


def _with_leaves(schema: Any, leaves: dict[str, Any]) -> Any:
    """The schema with our rules for plain values, so that the model need not import pydantic."""
    if isinstance(schema, list):
        return [_with_leaves(part, leaves) for part in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.keys() == {"type"} or schema.get("type") == "datetime":
        return leaves.get(schema["type"], schema)
    parts = {key: _with_leaves(part, leaves) for key, part in schema.items()}
    if "key" in leaves and schema.get("keys_schema") == {"type": "str"}:
        parts["keys_schema"] = leaves["key"]
    return parts


def _infinite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _moment(value: Any) -> datetime:
    try:
        moment = datetime.fromisoformat(value)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("should be an ISO 8601 time") from None
