"""The run folder, kept up to date as the run goes, so that an interrupted run keeps what it had."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from efalaunch.acceptance.store.evidence import Evidence, now, save_evidence
from efalaunch.acceptance.store.raw import RawFiles
from efalaunch.errors import EvidenceError, UsageError
from efalaunch.model.progress import Progress
from efalaunch.model.record import Phase


class Journal(Progress):
    """Holds the evidence. As a `Progress` it times each phase, and passes everything on."""

    def __init__(self, folder: Path, evidence: Evidence, progress: Progress) -> None:
        self.folder, self.evidence = folder, evidence
        self.raw = RawFiles(folder)
        self._progress = progress
        self._open: tuple[str, datetime] | None = None
        self._billing: tuple[float, datetime] | None = None

    def phase(self, name: str, total: int | None = None) -> None:
        self.end_phase()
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

    def end_phase(self) -> None:
        """Record the time and cost of the phase that is under way."""
        if self._open is None:
            return
        (name, began), ended = self._open, now()
        cost = None
        if self._billing:
            hourly, since = self._billing
            cost = hourly * max(0.0, (ended - max(began, since)).total_seconds()) / 3600
        self.evidence.phases.append(Phase(name, (ended - began).total_seconds(), cost))
        self._open = None

    def save(self) -> None:
        """Write run.json, with which `efalaunch report` can judge the run so far."""
        self.evidence.finished_at = now()
        with self.writing():
            save_evidence(self.evidence, self.folder)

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
