"""Keeping a run folder's reports up to date as the run goes."""

import time
from dataclasses import replace
from pathlib import Path

from efalaunch.acceptance.store.journal import Journal
from efalaunch.acceptance.store.judging import save_baseline
from efalaunch.acceptance.verdict.judgement import Judgement
from efalaunch.acceptance.verdict.record import against_baseline, record_of
from efalaunch.cluster.connect.hostfile import render_hostfile
from efalaunch.errors import UsageError
from efalaunch.model.cluster import Node
from efalaunch.model.findings import Finding, worst_first
from efalaunch.model.record import RunRecord
from efalaunch.report.folder import replacing, write_reports

#: Seconds between reports of a run that is under way. run.json is saved after every phase.
_INTERVAL = 300.0


class Reporter:
    """Judges a run that is under way, and writes its reports."""

    def __init__(self, journal: Journal, baseline: RunRecord | None = None) -> None:
        self.journal, self._baseline = journal, baseline
        self._written: float | None = None

    def judge(self) -> Judgement:
        """Judge the evidence so far, and save enough that a killed run can be judged again."""
        journal = self.journal
        judgement = Judgement(journal.evidence, journal.raw)
        if self._written is None or time.monotonic() - self._written > _INTERVAL:
            self.write(judgement)
        else:
            journal.save()
        return judgement

    def write(self, judgement: Judgement | None = None) -> RunRecord:
        """Write every report of the run as it stands."""
        journal = self.journal
        journal.save()
        record = self.record(judgement or Judgement(journal.evidence, journal.raw))
        with journal.writing():
            if self._baseline and self._written is None:
                save_baseline(self._baseline, journal.folder)
            write_folder(record, journal.folder)
        self._written = time.monotonic()
        return record

    def record(self, judgement: Judgement) -> RunRecord:
        """The record, set against the baseline once the tests are done."""
        return with_own_baseline(record_of(judgement), self._baseline, judgement.evidence.waived)


def with_own_baseline(
    record: RunRecord, baseline: RunRecord | None, waived: list[str]
) -> RunRecord:
    """A baseline that turns out not to fit its run leaves the run inconclusive."""
    if baseline is None or not record.complete:
        return record
    try:
        return against_baseline(record, baseline, waived)
    except UsageError as error:
        finding = Finding(
            id="baseline-not-compared",
            severity="warning",
            summary=error.message,
            remedy=error.remedy,
            unproven="baseline-not-compared" not in waived,
            waived="baseline-not-compared" in waived,
        )
    return replace(
        record,
        findings=tuple(worst_first([*record.findings, finding])),
        verdict="inconclusive" if finding.unproven and record.verdict == "pass" else record.verdict,
    )


def write_folder(record: RunRecord, folder: Path) -> None:
    """The four reports, and an Open MPI hostfile of the good nodes alone."""
    write_reports(record, folder)
    good = [node for node in record.nodes if node.status == "good"]
    nodes = [Node(node.name, node.address, topology=node.topology) for node in good]
    slots = min((len(node.gpus) for node in good), default=1)
    with replacing(folder / "hostfile") as file:
        file.write(render_hostfile(nodes, "openmpi", slots).encode())
