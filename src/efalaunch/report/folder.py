"""The run folder: claiming one, writing its reports, and reading it again."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote
from uuid import uuid4

from efalaunch.errors import UsageError
from efalaunch.model.record import RunRecord
from efalaunch.report.document import from_json, to_json
from efalaunch.report.junit import render_junit
from efalaunch.report.page import render_page
from efalaunch.report.summary import render_summary
from efalaunch.util.jsondata import read_json
from efalaunch.util.paths import expand_path

RUNS = Path("efalaunch-runs")
#: Created exclusively, so that of two runs given one folder only one goes on.
CLAIM = ".efalaunch-run"
MAX_REPORT_BYTES = 256 << 20

_SIGNS_OF_A_RUN = (CLAIM, "report.json", "run.json")


def create_run_folder(out: Path | None, label: str) -> Path:
    """Claim `out`, or a new folder under ./efalaunch-runs, for one run alone."""
    try:
        folder = _new_folder(label) if out is None else expand_path(out)
        folder.mkdir(parents=True, exist_ok=True)
        if any(os.path.lexists(folder / name) for name in _SIGNS_OF_A_RUN):
            raise _taken(folder)
        try:
            (folder / CLAIM).touch(exist_ok=False)
        except FileExistsError:
            raise _taken(folder) from None
    except (OSError, ValueError) as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else _reason(error)
        raise UsageError(
            f"Cannot make the run folder {out or RUNS}: {reason}.",
            "Give --out a folder that you can write to.",
        ) from None
    return folder


def release_run_folder(folder: Path) -> None:
    """Give up the claim on a folder in which nothing was recorded, so that it can be used again."""
    if not any((folder / name).exists() for name in _SIGNS_OF_A_RUN if name != CLAIM):
        (folder / CLAIM).unlink(missing_ok=True)
        if folder.parent == RUNS and not any(folder.iterdir()):
            folder.rmdir()


def _taken(folder: Path) -> UsageError:
    return UsageError(
        f"The folder {folder} already holds a run.",
        f"Give --out a new folder, or leave it out to get one under {RUNS}/.",
    )


def _new_folder(label: str) -> Path:
    slug = re.sub(r"[^A-Za-z0-9._-]+", "-", label).strip("-.")[:60] or "run"
    stem = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{slug}"
    RUNS.mkdir(exist_ok=True)
    attempts = count(2)
    folder = RUNS / stem
    while True:
        try:
            folder.mkdir()
        except FileExistsError:
            folder = RUNS / f"{stem}-{next(attempts)}"
        else:
            return folder


@lru_cache(maxsize=4096)
def file_name(name: str) -> str:
    """A node's name or a test's id as one component of a path, whatever it holds."""
    quoted = quote(name, safe="@", errors="replace")
    return f"%2E{quoted[1:]}" if quoted.startswith(".") else quoted or "%00"


def write_reports(record: RunRecord, folder: Path) -> None:
    """Write every report. Each file is replaced whole, so a reader never sees half of one."""
    _write(
        folder / "report.json",
        json.dumps(to_json(record), allow_nan=False, check_circular=False) + "\n",
    )
    _write(folder / "junit.xml", render_junit(record))
    _write(folder / "summary.md", render_summary(record))
    _write(folder / "report.html", render_page(record))


def _write(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole, and otherwise leaves no trace."""
    draft = path.with_name(f".{path.name}.{uuid4().hex[:8]}.tmp")
    try:
        try:
            with draft.open("xb") as file:
                yield file
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {_reason(error)}.",
            "Check that the folder is there, can be written to, and has free space.",
        ) from None


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error).rstrip(".")


def load_record(folder: Path) -> RunRecord:
    """The record in a run folder. The path of its report.json, or of a copy, does as well."""
    given = expand_path(folder)
    path = given / "report.json"
    if os.path.isfile(given):  # noqa: PTH113 (pathlib raises for a name that is too long)
        path = given.with_name("report.json") if given.name == "report.html" else given
    if not os.path.isfile(path):  # noqa: PTH113
        raise UsageError(
            f"There is no run in {folder}: {path.name} is missing.",
            f"Give a run folder, such as one of those under {RUNS}/.",
        )
    return from_json(read_json(path, "report", MAX_REPORT_BYTES), str(path))
