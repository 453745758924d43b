"""The raw output in a run folder: where each piece is, and what it says once parsed."""

import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from efalaunch.checks.probe import NodeFacts, parse_probe
from efalaunch.diagnosis.hosts import HostEvidence
from efalaunch.diagnosis.reader import read_log
from efalaunch.diagnosis.tables import Table
from efalaunch.errors import UsageError
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.model.remote import MAX_OUTPUT_BYTES
from efalaunch.nccl.training import read_result
from efalaunch.report.folder import file_name
from efalaunch.util.text import printable

_TELLING_LINES = 6
# Every node has a thread, and a process may have as few as 256 open files.
_OPEN = threading.Semaphore(16)


@dataclass(frozen=True)
class JobOutput:
    """What mpirun printed."""

    tables: list[Table]
    findings: list[Finding]
    last_lines: tuple[str, ...]


@dataclass(frozen=True)
class NodeLog:
    """What one node's ranks logged in one job."""

    evidence: HostEvidence
    findings: list[Finding]


class RawFiles:
    """A run is judged again after every phase, so each file is parsed only once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._facts: dict[str, NodeFacts] = {}
        self._outputs: dict[str, JobOutput] = {}
        self._logs: dict[tuple[str, str], NodeLog] = {}

    def node_path(self, node: str, kind: str) -> Path:
        """Where a script's output goes."""
        return self.folder / "nodes" / file_name(node) / f"{file_name(kind)}.txt"

    def log_path(self, node: str, job_id: str) -> Path:
        """Where a node's NCCL log of a job goes."""
        return self.folder / "nodes" / file_name(node) / f"{file_name(job_id)}.nccl.log"

    def output_path(self, job_id: str) -> Path:
        """Where a job's output goes."""
        return self.folder / "tests" / f"{file_name(job_id)}.out"

    def save(self, path: Path, text: str) -> None:
        """Keep a piece of output."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with _OPEN:
            path.write_text(text, encoding="utf-8", errors="replace")

    def text(self, node: str, kind: str) -> str:
        """A script's output; empty if it is not there."""
        return _read(self.node_path(node, kind))

    def facts(self, node: str) -> NodeFacts:
        """What a node's probe found."""
        if node not in self._facts:
            self._facts[node] = parse_probe(self.text(node, "probe"))
        return self._facts[node]

    def forget_facts(self, node: str) -> None:
        """The node has been probed again."""
        self._facts.pop(node, None)

    def output(self, job_id: str) -> JobOutput:
        """A job's output, parsed."""
        if job_id not in self._outputs:
            path = self.output_path(job_id)
            lines = [printable(line).strip() for line in _read(path)[-20_000:].splitlines()]
            last = tuple(line[:300] for line in lines if line.strip("-# "))[-_TELLING_LINES:]
            try:
                reading = read_log(path)
            except UsageError:
                return JobOutput([], [], last)
            self._outputs[job_id] = JobOutput(
                [
                    replace(table, wrong_line=self._relative(table.wrong_line))
                    for table in reading.tables
                ],
                self._portable(reading.findings),
                last,
            )
        return self._outputs[job_id]

    def log(self, node: str, job_id: str, hardware: Hardware | None) -> NodeLog | None:
        """A node's log of a job, parsed; None if it is missing or is not text."""
        key = (node, job_id)
        if key not in self._logs:
            try:
                reading = read_log(self.log_path(*key), node, hardware=hardware)
            except UsageError:
                return None
            evidence = reading.hosts[node]
            # Proof is quoted as NCCL wrote it, without the file and line.
            proof = tuple(self._relative(line).partition(": ")[2] for line in evidence.proof)
            self._logs[key] = NodeLog(
                replace(evidence, proof=proof), self._portable(reading.findings)
            )
        return self._logs[key]

    def _portable(self, findings: list[Finding]) -> list[Finding]:
        return [replace(f, evidence=tuple(map(self._relative, f.evidence))) for f in findings]

    def _relative(self, cited: str) -> str:
        """A line cited as file:line, with the file named from the run folder."""
        return cited.removeprefix(f"{self.folder}/")

    def training_result(self, node: str, job_id: str) -> dict[str, Any]:
        """What the PyTorch test added to a node's log."""
        return read_result(_read(self.log_path(node, job_id)).splitlines())


def _read(path: Path) -> str:
    try:
        with _OPEN, path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(MAX_OUTPUT_BYTES)
    except OSError:
        return ""
