"""From a run's evidence to its findings."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from efalaunch.acceptance.merging import blamed_by, merge
from efalaunch.acceptance.plan import Plan
from efalaunch.acceptance.run import Run
from efalaunch.acceptance.stages import STAGES, stages_of
from efalaunch.acceptance.stages.stage import ClusterStage, Stage
from efalaunch.acceptance.store.evidence import Evidence
from efalaunch.acceptance.store.raw import RawFiles
from efalaunch.acceptance.verdict import jobs, nodes
from efalaunch.acceptance.verdict.remedies import fit_remedy
from efalaunch.acceptance.verdict.waivers import unused_waivers, waive
from efalaunch.checks.confined import NOT_MADE
from efalaunch.model.findings import Finding, Verdict, verdict_of, worst_first
from efalaunch.model.options import VerifyOptions
from efalaunch.util.text import name_list


class Judgement:
    """The findings of a run so far."""

    def __init__(self, evidence: Evidence, raw: RawFiles) -> None:
        self.evidence = evidence
        self.run = run = Run(evidence, raw)
        self._found: list[Finding] = []

        # What a node shows by itself comes first, since it explains failures in its company.
        self._judge_stages(None)
        self._add(nodes.roster_findings(run, self._found))
        self._add(jobs.faults_in_logs(run))
        self._judge_stages("after")
        self._add(run.misplaced())
        self._add(evidence.findings)
        self._judge_stages("pairs")
        self._judge_stages("together")
        #: The present nodes that are at fault.
        self.bad = blamed_by(self._found) - run.retired
        self._add(jobs.job_findings(run, self._found))
        self._add(evidence.thresholds.doubts(run.expected, len(run.present)))

        found = nodes.retire(run, self._found)
        found += _gaps(run, found)
        if evidence.strict:
            found = [replace(f, severity="error") if _fails_strict(f) else f for f in found]
        found += unused_waivers(self._found, evidence.waived)
        self.findings = worst_first(merge(fit_remedy(finding, evidence) for finding in found))

    def _judge_stages(self, phase: str | None) -> None:
        """Those of one phase; with None, those that test each node alone."""
        for stage in STAGES:
            if (stage.phase if isinstance(stage, ClusterStage) else None) == phase:
                self._add(stage.judge(self.run, self._found))

    def _add(self, findings: Iterable[Finding]) -> None:
        self._found += [waive(finding, self.evidence.waived) for finding in findings]

    @property
    def verdict(self) -> Verdict:
        """What follows from the findings."""
        return verdict_of(self.findings)

    def against(self, node: str) -> list[Finding]:
        """Why a node is bad, or could not be tested."""
        own = [f for f in self._found if f.nodes == (node,) and not f.waived]
        return [f for f in own if f.blames] or [f for f in own if f.unproven][:1]


def _fails_strict(finding: Finding) -> bool:
    """The list of checks that could not be made holds nothing against the nodes."""
    return finding.severity == "warning" and not finding.waived and finding.id != NOT_MADE


def _required(evidence: Evidence) -> list[Stage]:
    if evidence.stages is None:
        return stages_of(Plan(evidence.level, VerifyOptions(python="none")))
    return [stage for stage in STAGES if stage.name in evidence.stages or stage.always]


def _gaps(run: Run, found: Sequence[Finding]) -> Iterator[Finding]:
    """The backstop against a false pass: whatever else was found, the evidence must be there."""
    if not run.evidence.complete:
        yield _gap("incomplete", "The run stopped before its tests were done.", "Run it again.", ())
        return
    if len(run.present) == 1:
        summary = "One node alone cannot prove EFA: none of its traffic crosses the network."
        yield _gap("single-node", summary, "Test two nodes or more.", run.present)
        return
    lacking = {node for stage in _required(run.evidence) for node in stage.lacking(run)}
    # The jobs that such a node was in are not judged, so a waiver must not let it pass.
    lacking |= run.lost | run.excluded
    explained = {n for f in found if f.severity == "error" or f.unproven for n in f.nodes}
    untested = [name for name in run.present if name in lacking and name not in explained]
    if untested or not run.present:
        summary = f"{name_list(untested) or 'No node'} did not finish the tests."
        yield _gap("not-tested", summary, "Mend the other findings and test again.", untested)


def _gap(id: str, summary: str, remedy: str, nodes: Sequence[str]) -> Finding:
    return Finding(
        id=id,
        severity="warning",
        summary=summary,
        remedy=remedy,
        nodes=tuple(nodes),
        action="retest",
        unproven=True,
    )
