"""The raw output in a run folder: where each piece is, and what it says once parsed."""

import io
import os
import re
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar, cast

from efalaunch.checks.probe import NodeFacts, parse_probe
from efalaunch.diagnosis.alike import NodeLogs
from efalaunch.diagnosis.hosts import HostEvidence
from efalaunch.diagnosis.reader import read_log
from efalaunch.diagnosis.tables import Table
from efalaunch.errors import UsageError
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.model.remote import MAX_OUTPUT_BYTES
from efalaunch.report.folder import file_name
from efalaunch.util.paths import write_file
from efalaunch.util.text import printable

T = TypeVar("T")

#: A process, by its host's short name and its id.
Process = tuple[str, str]

_HEADING = "# efalaunch evidence:"
_LAST_LINES = 6
#: A byte of output that was not text is stored as three.
_MOST_BYTES = 3 * MAX_OUTPUT_BYTES
_RANK = re.compile(r"(?m)^#\s+Rank +\d+ (?:Group +\d+ )?Pid +(\d+) on +(\S+)")
_READY = re.compile(r"([^\s:\]]+):(\d+):\d+ \[\d+\] NCCL INFO ")
_COMPLETE = re.compile("Init COMPLETE")
_FROM_A_RANK = re.compile(
    r"# (?:nThread|nccl-tests version|Collective test)|Test (?:CUDA|NCCL) failure"
    r"|NCCL (?:INFO|WARN|version)"
)
# Every node has a thread, and a process may have as few as 256 open files.
_OPEN = threading.Semaphore(16)


def heading(run_id: str | None, *, node: str = "", job: str = "") -> str:
    """The first line of a raw file, which ties it to its run, its node and its job."""
    words = (run_id or "", node and file_name(node), job and file_name(job))
    return f"{' '.join([_HEADING, *filter(None, words)])}\n"


def heading_of(text: str) -> str | None:
    """That line, where a file has it."""
    return text[: text.find("\n") + 1] if text.startswith(_HEADING) else None


def short_name(host: str) -> str:
    """A host's name as NCCL and nccl-tests print it."""
    return host.partition(".")[0].lower()


@dataclass(frozen=True)
class JobOutput:
    """What a job printed."""

    tables: list[Table]
    findings: list[Finding]
    last_lines: tuple[str, ...]
    #: Lines of the launcher's own, which say most where no rank started.
    first_lines: tuple[str, ...]
    heading: str | None
    #: The ranks that it lists.
    processes: frozenset[Process]
    #: Whether any of it comes from a rank.
    from_ranks: bool


@dataclass(frozen=True)
class NodeLog:
    """What one node's ranks logged in one job."""

    evidence: HostEvidence
    findings: list[Finding]
    heading: str | None
    #: Those that logged that NCCL was ready.
    processes: frozenset[Process]


class RawFiles:
    """A run is judged several times as it goes, so each file is parsed only once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._parsed: dict[Hashable, dict[Hashable, Any]] = {}
        self._logs = NodeLogs()

    def remember(self, subject: Hashable, key: Hashable, parse: Callable[[], T]) -> T:
        """The result of `parse`, kept until the subject's files change."""
        known = self._parsed.setdefault(subject, {})
        if key not in known:
            known[key] = parse()
        return cast(T, known[key])

    def node_path(self, node: str, kind: str) -> Path:
        """Where a script's output goes."""
        return self.folder / f"nodes/{file_name(node)}/{file_name(kind)}.txt"

    def log_path(self, node: str, job_id: str) -> Path:
        """Where a node's NCCL log of a job goes."""
        return self.folder / _log_name(node, job_id)

    def save_text(self, node: str, kind: str, text: str) -> None:
        """Keep a script's output."""
        stored = _write(self.node_path(node, kind), text)
        self._parsed[node, kind] = {"text": _decoded(stored)}

    def save_output(self, job_id: str, text: str) -> None:
        """Keep a job's output."""
        _write(self.folder / _output_name(job_id), text)

    def log_arrived(self, node: str, job_id: str) -> None:
        """A file is now at `log_path`."""
        self._parsed.pop((node, job_id, "log"), None)
        self._parsed.pop(job_id, None)

    def text(self, node: str, kind: str) -> str:
        """A script's output; empty if it is not there."""
        return self.remember((node, kind), "text", lambda: _read(self.node_path(node, kind)))

    def facts(self, node: str) -> NodeFacts:
        """What a node's probe found."""
        return self.remember(
            (node, "probe"), "facts", lambda: parse_probe(self.text(node, "probe"))
        )

    def log_text(self, node: str, job_id: str) -> str:
        """A node's log of a job; empty if it is not there."""
        return _read(self.log_path(node, job_id))

    def output(self, job_id: str) -> JobOutput:
        """A job's output, parsed."""
        return self.remember((job_id,), "output", lambda: self._output(_output_name(job_id)))

    def _output(self, name: str) -> JobOutput:
        text = _read(self.folder / name)
        top = heading_of(text)
        body = text.removeprefix(top or "")
        try:
            reading = read_log(self.folder / name, name=name)
            tables, findings = list(reading.tables), reading.findings
        except UsageError:
            tables, findings = [], []
        return JobOutput(
            tables=tables,
            findings=findings,
            last_lines=_telling(reversed(body[-20_000:].splitlines()))[::-1],
            first_lines=_telling(body[:2000].splitlines()),
            heading=top,
            processes=frozenset((short_name(host), pid) for pid, host in _RANK.findall(body)),
            from_ranks=bool(tables or _FROM_A_RANK.search(body)),
        )

    def log(self, node: str, job_id: str, hardware: Hardware | None) -> NodeLog | None:
        """A node's log of a job, parsed; None if it is missing or is not text."""
        return self.remember(
            (node, job_id, "log"), hardware, lambda: self._log(node, job_id, hardware)
        )

    def _log(self, node: str, job_id: str, hardware: Hardware | None) -> NodeLog | None:
        name = _log_name(node, job_id)
        path = self.folder / name
        data = _read_bytes(path)
        if not (text := _decoded(data)):
            return None
        try:
            reading = self._logs.read(path, data, node, hardware, name)
        except UsageError:
            return None
        processes = frozenset(_ready_processes(text))
        return NodeLog(reading.hosts[node], reading.findings, heading_of(text), processes)


def _ready_processes(text: str) -> Iterator[Process]:
    done = 0
    for complete in _COMPLETE.finditer(text):
        start = max(done, text.rfind("\n", done, complete.start()) + 1)
        if found := _READY.search(text, start, min(complete.start(), start + 400)):
            yield short_name(found[1]), found[2]
        done = complete.end()


def _log_name(node: str, job_id: str) -> str:
    return f"nodes/{file_name(node)}/{file_name(job_id)}.nccl.log"


def _output_name(job_id: str) -> str:
    return f"tests/{file_name(job_id)}.out"


def _telling(lines: Iterable[str]) -> tuple[str, ...]:
    clean = (printable(line).strip() for line in lines)
    return tuple(islice((line[:300] for line in clean if line.strip("-# ")), _LAST_LINES))


def _write(path: Path, text: str) -> bytes:
    data = text.encode(errors="replace")
    with _OPEN:
        write_file(path, data)
    return data


def _read(path: Path) -> str:
    return _decoded(_read_bytes(path))


def _read_bytes(path: Path) -> bytes:
    try:
        with _OPEN, path.open("rb", buffering=io.DEFAULT_BUFFER_SIZE) as file:
            # Asking for the limit itself would have Python set that much memory aside.
            return file.read(min(os.fstat(file.fileno()).st_size, _MOST_BYTES))
    except OSError:
        return b""


def _decoded(data: bytes) -> str:
    text = data.decode("utf-8-sig", "replace")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text[:MAX_OUTPUT_BYTES]
