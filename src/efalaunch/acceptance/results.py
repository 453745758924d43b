"""Each job's measurement, together with what its nodes' logs show."""

from dataclasses import dataclass, field, replace

from efalaunch.acceptance.raw import RawFiles
from efalaunch.diagnosis.hosts import HostEvidence, combined
from efalaunch.diagnosis.signatures import STAGES, causes
from efalaunch.jobs.job import JobRecord
from efalaunch.model.findings import Finding, Transport
from efalaunch.model.hardware import Hardware
from efalaunch.model.record import Scope
from efalaunch.nccl import training
from efalaunch.nccl.catalog import BENCHMARKS
from efalaunch.nccl.measure import Measurement, measure, measure_ending
from efalaunch.nccl.proof import faults_in, gap_in
from efalaunch.nccl.thresholds import Thresholds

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

    @property
    def scope(self) -> Scope:
        """How much of the cluster it covers."""
        return BENCHMARKS[self.job.name].scope if self.job.name in BENCHMARKS else "cluster"

    @property
    def split(self) -> bool:
        """Whether all its bytes cross the network."""
        return self.job.name in BENCHMARKS and BENCHMARKS[self.job.name].split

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


def measure_job(
    job: JobRecord, raw: RawFiles, hardware: Hardware | None, thresholds: Thresholds
) -> Measurement:
    """What a job's own output says."""
    output = raw.output(job.id)
    if job.name not in BENCHMARKS:
        return measure_ending(job, output.last_lines) or Measurement("ok")
    benchmark = BENCHMARKS[job.name]
    return measure(job, benchmark, output.tables, output.last_lines, hardware, thresholds)


def read_job(
    job: JobRecord, raw: RawFiles, hardware: Hardware | None, thresholds: Thresholds
) -> JobResult:
    """Read a job's output and its nodes' logs."""
    result = JobResult(job, measure_job(job, raw, hardware, thresholds))
    finished = result.measured.status in ("ok", "slow")
    if not finished:
        result.symptoms.extend(
            replace(finding, nodes=job.nodes, blames=False)
            for finding in raw.output(job.id).findings
            if finding.severity == "error" and finding.id not in _JUDGED_HERE
        )
    proven = set()
    for node in job.nodes:
        log = raw.log(node, job.id, hardware)
        own: list[Finding] = []
        if log:
            result.logs[node] = log.evidence
            said = [replace(f, nodes=(node,)) for f in log.findings if f.id not in _JUDGED_HERE]
            shown = faults_in(node, log.evidence, hardware, split=result.split)
            if log.evidence.transport not in ("efa", "unknown"):
                said = [_as_fault(f) if f.id in _WHY_OFF_EFA else f for f in said]
            own = [finding for finding in said if finding.blames]
            own += [fault for fault in shown if fault.id not in {f.id for f in own}]
            result.faults.extend(own)
            seen = {finding.id for finding in own}
            result.symptoms.extend(f for f in said if f.id not in seen and f.severity != "info")
        if job.name == training.NAME:
            result.symptoms.extend(_training(job, node, raw, result.logs.get(node), finished))
        if own or not (finished and job.logged and len(job.nodes) > 1):
            continue
        if gap := gap_in(log.evidence if log else None, job.ranks_per_node, hardware):
            summary = f"EFA is not proven on {node}: {gap}."
            remedy = "Run verify again, with nothing in --env or nccl.conf that quietens NCCL."
            result.symptoms.append(
                Finding(
                    id="efa-unproven",
                    severity="warning",
                    summary=summary,
                    remedy=remedy,
                    nodes=(node,),
                    evidence=(job.id,),
                    action="retest",
                    unproven=True,
                )
            )
        else:
            proven.add(node)
    return replace(result, symptoms=sorted(result.symptoms, key=_stage), proven=frozenset(proven))


def _stage(finding: Finding) -> int:
    """A cause in one node's log goes before its consequences in another's."""
    cause = causes().get(finding.id)
    return STAGES.index(cause.stage) if cause else 0


def _as_fault(finding: Finding) -> Finding:
    return replace(finding, severity="error", blames=True, summary=causes()[finding.id].summary)


def _training(
    job: JobRecord, node: str, raw: RawFiles, log: HostEvidence | None, finished: bool
) -> list[Finding]:
    reported = raw.training_result(node, job.id)
    if not (reported or finished):
        return []
    facts = raw.facts(node)
    return training.judge_result(
        node, reported, log or HostEvidence(), facts.toolchain, dict(facts.versions), len(job.nodes)
    )
