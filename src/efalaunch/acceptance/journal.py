"""The run folder, kept up to date as the run goes, so that an interrupted run keeps what it had."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from efalaunch.acceptance.evidence import Evidence, now, save_evidence
from efalaunch.acceptance.raw import RawFiles
from efalaunch.acceptance.record import record_of
from efalaunch.acceptance.verdict import Judgement
from efalaunch.cluster.connect.hostfile import render_hostfile
from efalaunch.errors import EvidenceError, UsageError
from efalaunch.model.cluster import Node
from efalaunch.model.progress import Progress
from efalaunch.model.record import Phase, RunRecord
from efalaunch.report.folder import write_reports


class Journal(Progress):
    """Holds the evidence. As a `Progress` it times each phase, and passes everything on."""

    def __init__(self, folder: Path, evidence: Evidence, progress: Progress) -> None:
        self.folder, self.evidence = folder, evidence
        self.raw = RawFiles(folder)
        self._progress = progress
        self._open: tuple[str, datetime] | None = None
        self._billing: tuple[float, datetime] | None = None

    def phase(self, name: str, total: int | None = None) -> None:
        self._close_phase()
        self._open = (name, now())
        self._progress.phase(name, total)

    def advance(self, steps: int = 1) -> None:
        self._progress.advance(steps)

    def note(self, text: str) -> None:
        self._progress.note(text)

    def warn(self, text: str) -> None:
        self._progress.warn(text)

    def billing(self, hourly_usd: float | None, since: datetime) -> None:
        self._billing = None if hourly_usd is None else (hourly_usd, since)
        self.evidence.hourly_usd = hourly_usd
        self._progress.billing(hourly_usd, since)

    def _close_phase(self) -> None:
        if self._open is None:
            return
        (name, began), ended = self._open, now()
        cost = None
        if self._billing:
            hourly, since = self._billing
            cost = hourly * max(0.0, (ended - max(began, since)).total_seconds()) / 3600
        self.evidence.phases.append(Phase(name, (ended - began).total_seconds(), cost))
        self._open = None

    def judge(self) -> Judgement:
        """Judge the evidence so far, and write that down."""
        judgement = Judgement(self.evidence, self.raw)
        self._write(judgement)
        return judgement

    def close(self) -> RunRecord:
        """Write the final record."""
        self._close_phase()
        return self._write(Judgement(self.evidence, self.raw))

    def _write(self, judgement: Judgement) -> RunRecord:
        self.evidence.finished_at = now()
        record = record_of(judgement)
        with self.writing():
            save_evidence(self.evidence, self.folder)
            write_reports(record, self.folder)
            write_hostfile(record, self.folder)
        return record

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Evidence that cannot be kept proves nothing, so the run ends as inconclusive."""
        remedy = "Free some space, or give --out another folder, and test again."
        try:
            yield
        except UsageError as error:
            raise EvidenceError(error.message, remedy) from None
        except OSError as error:
            message = f"Cannot write to {self.folder}: {error.strerror or error}."
            raise EvidenceError(message, remedy) from None


def write_hostfile(record: RunRecord, folder: Path) -> None:
    """An Open MPI hostfile of the good nodes alone."""
    good = [node for node in record.nodes if node.status == "good"]
    nodes = [Node(node.name, node.address, topology=node.topology) for node in good]
    slots = min((len(node.gpus) for node in good), default=1)
    (folder / "hostfile").write_text(render_hostfile(nodes, "openmpi", slots), encoding="utf-8")
