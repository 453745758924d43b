"""report.json: the run record as a document, and back."""

import json
from importlib.resources import files
from typing import Any

from efalaunch.errors import UsageError
from efalaunch.model.record import RunRecord
from efalaunch.report.digest import standing
from efalaunch.report.words import evidence, facts
from efalaunch.util.jsondata import AS_WRITTEN, from_data, to_data
from efalaunch.util.secrets import redact, redact_field

SCHEMA_VERSION = 1


def schema() -> dict[str, Any]:
    """The JSON Schema of report.json."""
    text = files("efalaunch.report").joinpath("report.schema.json").read_text(encoding="utf-8")
    return dict(json.loads(text))


def to_json(record: RunRecord) -> dict[str, Any]:
    """The published form, with secrets redacted. An unfinished run is never a pass."""
    document = to_data(record, redact_field)
    document["context"] = facts(document["context"])
    for finding, written in zip(record.findings, document["findings"], strict=True):
        written["evidence"] = list(map(redact, evidence(finding)))
    return {"schema_version": SCHEMA_VERSION, **document, "verdict": standing(record)}


def from_json(document: object, source: str = "The report") -> RunRecord:
    """Read the published form, ignoring keys that a later release added."""
    version = document.get("schema_version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise UsageError(
            f"{source} is not an efalaunch report: it has no schema_version.", AS_WRITTEN
        )
    if version > SCHEMA_VERSION:
        raise UsageError(
            f"{source} has schema version {version}, and this efalaunch reads up to "
            f"{SCHEMA_VERSION}.",
            "Upgrade efalaunch to open it.",
        )
    return from_data(RunRecord, document, source)
