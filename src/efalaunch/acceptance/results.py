"""Each job's measurement, together with what its nodes' logs show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from efalaunch.acceptance import provenance
from efalaunch.acceptance.store.evidence import Evidence
from efalaunch.acceptance.store.raw import JobOutput, NodeLog, RawFiles
from efalaunch.diagnosis.hosts import HostEvidence, combined
from efalaunch.diagnosis.signatures import STAGES, causes
from efalaunch.jobs.job import JobRecord
from efalaunch.model.findings import Finding, Transport
from efalaunch.model.hardware import Hardware
from efalaunch.model.record import Scope
from efalaunch.nccl.catalog import BENCHMARKS
from efalaunch.nccl.measure import Measurement, measure, measure_ending
from efalaunch.nccl.proof import faults_in, gap_in

# What `diagnose` infers from a job's output or one node's log, and a run knows for certain.
_JUDGED_HERE = {"wrong-results", "socket-single-node", "no-nccl-lines"}
# Harmless to a job on one node, but not to the cluster that the node is meant for.
_WHY_OFF_EFA = {"plugin-missing", "no-efa-provider", "plugin-init-failed"}


@dataclass(frozen=True)
class JobResult:
    """All that is known of one job."""

    job: JobRecord
    measured: Measurement
    logs: dict[str, HostEvidence] = field(default_factory=dict)
    #: What the logs hold against the nodes that wrote them.
    faults: list[Finding] = field(default_factory=list)
    #: What else they show, which may be another node's doing.
    symptoms: list[Finding] = field(default_factory=list)
    #: Nodes whose logs prove that this job used EFA.
    proven: frozenset[str] = frozenset()
    #: It failed before any rank had started.
    never_started: bool = False

    @property
    def scope(self) -> Scope:
        """How much of the cluster it covers."""
        return BENCHMARKS[self.job.name].scope if self.job.name in BENCHMARKS else "cluster"

    @property
    def split(self) -> bool:
        """Whether all its bytes cross the network."""
        return self.job.name in BENCHMARKS and BENCHMARKS[self.job.name].split

    @property
    def finished(self) -> bool:
        """Whether it ran to its end, at whatever speed."""
        return self.measured.status in ("ok", "slow")

    @property
    def broke(self) -> bool:
        """Whether it failed or hung, which is worse than being slow."""
        return self.measured.status in ("failed", "hung")

    @property
    def transport(self) -> Transport:
        """EFA only if every node's log says so."""
        found = combined(log.transport for log in self.logs.values())
        on_efa = sum(log.transport == "efa" for log in self.logs.values())
        return "unknown" if found == "efa" and on_efa < len(self.job.nodes) else found


def read_job(
    job: JobRecord,
    evidence: Evidence,
    raw: RawFiles,
    hardware: Mapping[str, Hardware | None],
    hostnames: Mapping[str, str],
    like: Sequence[HostEvidence] = (),
) -> JobResult:
    """Read a job's output and its nodes' logs. For a job that keeps no log, `like` stands in."""
    output = raw.output(job.id)
    names = [hostnames.get(node, "") for node in job.nodes]
    if reason := provenance.output_is_foreign(evidence.run_id, job, output, names):
        finding = provenance.misplaced(job.nodes, f"the output of {job.id}", reason)
        return JobResult(job, Measurement("unproven", finding))

    logs, foreign = {}, []
    for node, hostname in zip(job.nodes, names, strict=True):
        if log := raw.log(node, job.id, hardware[node]):
            if why := provenance.log_is_foreign(evidence.run_id, job, node, hostname, log, output):
                foreign.append(provenance.misplaced([node], f"{node}'s log of {job.id}", why))
            else:
                logs[node] = log
    hosts = {node: log.evidence for node, log in logs.items()}
    measured = _measure(job, output, hardware[job.nodes[0]], evidence, [*hosts.values()] or like)
    result = JobResult(job, measured, hosts, symptoms=foreign)
    if not result.finished:
        result.symptoms.extend(
            replace(finding, nodes=job.nodes, blames=False)
            for finding in output.findings
            if finding.severity == "error" and finding.id not in _JUDGED_HERE
        )
    proven = [node for node in job.nodes if _add_log(result, node, logs.get(node), hardware[node])]
    return replace(
        result,
        symptoms=sorted(result.symptoms, key=_causes_first),
        proven=frozenset(proven),
        never_started=result.broke and not (logs or foreign or output.from_ranks),
    )


def _measure(
    job: JobRecord,
    output: JobOutput,
    hardware: Hardware | None,
    evidence: Evidence,
    logs: Sequence[HostEvidence],
) -> Measurement:
    if job.name not in BENCHMARKS:
        return measure_ending(job, output.last_lines) or Measurement("ok")
    benchmark, thresholds = BENCHMARKS[job.name], evidence.thresholds
    return measure(job, benchmark, output.tables, output.last_lines, hardware, thresholds, logs)


def _add_log(result: JobResult, node: str, log: NodeLog | None, hardware: Hardware | None) -> bool:
    """Add what one node's log shows to the result, and say whether it proves EFA."""
    job = result.job
    own: list[Finding] = []
    if log:
        said = [replace(f, nodes=(node,)) for f in log.findings if f.id not in _JUDGED_HERE]
        if log.evidence.transport not in ("efa", "unknown"):
            said = [_as_fault(f) if f.id in _WHY_OFF_EFA else f for f in said]
        own = [finding for finding in said if finding.blames]
        shown = faults_in(node, log.evidence, hardware, split=result.split)
        own += [fault for fault in shown if fault.id not in {f.id for f in own}]
        result.faults.extend(own)
        seen = {finding.id for finding in own}
        result.symptoms.extend(f for f in said if f.id not in seen and f.severity != "info")
    if not (result.finished and job.logged and len(job.nodes) > 1):
        return False
    gap = gap_in(log.evidence if log else None, job.ranks_per_node, hardware)
    # A fault that can be waived must not hide the lack of proof, which cannot.
    if gap and (log is None or log.evidence.transport in ("efa", "unknown")):
        result.symptoms.append(
            Finding(
                id="efa-unproven",
                severity="warning",
                summary=f"EFA is not proven: {gap}.",
                remedy="Test again, with nothing in --env or nccl.conf that quietens NCCL.",
                nodes=(node,),
                evidence=(job.id,),
                action="retest",
                unproven=True,
            )
        )
    return not gap


def as_tooling_failure(result: JobResult, output: JobOutput) -> JobResult:
    """The result of a job that never started, where no job like it did either."""
    job = result.job
    ending = "hung" if job.ending == "deadline" else f"exited with {job.exit_code}"
    said = f": {output.first_lines[0].rstrip('.')}." if output.first_lines else ", in silence."
    finding = Finding(
        id="tooling-failed",
        severity="warning",
        summary=f"No test could be started, which says nothing of the hardware. The launcher "
        f"{ending}{said}",
        remedy="Mend what it reports, and test again. Its whole output is under tests/.",
        nodes=job.nodes,
        evidence=output.first_lines,
        action="retest",
        unproven=True,
    )
    return JobResult(job, Measurement("unproven", finding), never_started=True)


def _causes_first(finding: Finding) -> int:
    """A cause in one node's log goes before its consequences in another's."""
    cause = causes().get(finding.id)
    return STAGES.index(cause.stage) if cause else 0


def _as_fault(finding: Finding) -> Finding:
    return replace(finding, severity="error", blames=True, summary=causes()[finding.id].summary)
