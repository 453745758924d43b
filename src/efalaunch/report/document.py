"""report.json: the run record as a document, and back."""

import json
import math
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from typing import Any

from efalaunch.errors import UsageError
from efalaunch.model.record import RunRecord
from efalaunch.model.shapes import MisshapenError, reader_of
from efalaunch.report.digest import standing
from efalaunch.util.secrets import REDACTED, is_secret_name, redact

SCHEMA_VERSION = 1


def schema() -> dict[str, Any]:
    """The JSON Schema of report.json."""
    text = files("efalaunch.report").joinpath("report.schema.json").read_text(encoding="utf-8")
    return dict(json.loads(text))


def to_json(record: RunRecord) -> dict[str, Any]:
    """The published form, with secrets redacted. An unfinished run is never a pass."""
    document = _plain(record, cache(redact))
    return {"schema_version": SCHEMA_VERSION, **document, "verdict": standing(record)}


def from_json(document: object, source: str = "The report") -> RunRecord:
    """Read the published form, ignoring keys that a later release added."""
    remedy = "Give a run folder as efalaunch wrote it."
    version = document.get("schema_version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise UsageError(f"{source} is not an efalaunch report: it has no schema_version.", remedy)
    if version > SCHEMA_VERSION:
        raise UsageError(
            f"{source} has schema version {version}, and this efalaunch reads up to "
            f"{SCHEMA_VERSION}.",
            "Upgrade efalaunch to open it.",
        )
    try:
        record: RunRecord = reader_of(RunRecord)(document)
    except MisshapenError as error:
        raise UsageError(f"{source} is damaged: {error.where[1:]} {error}.", remedy) from None
    return record


def _plain(value: Any, clean: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return clean(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, tuple | list):
        return [_plain(item, clean) for item in value]
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat()
    if isinstance(value, dict):
        return {
            clean(key): REDACTED if is_secret_name(key) else _plain(item, clean)
            for key, item in value.items()
        }
    return {name: _plain(item, clean) for name, item in vars(value).items()}
