"""From a judgement to the record that reports are rendered from."""

from dataclasses import replace

from efalaunch.acceptance.results import JobResult
from efalaunch.acceptance.roster import NodeEntry
from efalaunch.acceptance.stages import STAGES
from efalaunch.acceptance.stages.compute import figures_of
from efalaunch.acceptance.verdict.judgement import Judgement
from efalaunch.acceptance.verdict.waivers import waive
from efalaunch.model.findings import verdict_of, worst_first
from efalaunch.model.record import NodeRecord, NodeStatus, RunRecord, TestRecord, TestStatus
from efalaunch.report.baseline import compare


def record_of(judgement: Judgement) -> RunRecord:
    """The record of the run as it stands."""
    evidence, findings, run = judgement.evidence, judgement.findings, judgement.run
    doubted = {n for f in findings if f.severity == "error" or f.unproven for n in f.nodes}
    good = run.proven() - doubted if evidence.complete else set()
    witness: dict[str, JobResult] = {}
    for result in sorted(run.results, key=lambda r: (r.split, r.scope == "cluster")):
        witness |= dict.fromkeys(result.proven, result)
    statuses = {id: status for stage in STAGES for id, status in stage.statuses(run).items()}
    final = {result.job.id for result in run.final}
    tests = (
        _test(r, statuses.get(r.job.id), current=r.scope != "cluster" or r.job.id in final)
        for r in run.results
    )
    last = {result.job.round for result in run.final}
    in_image = (
        replace(
            _test(r, None, current=r.job.round in last),
            name="container_split" if r.split else f"container_{r.job.name}",
            status=statuses[r.job.id],
        )
        for r in run.in_image
    )
    return RunRecord(
        verdict=judgement.verdict,
        endpoint=evidence.endpoint,
        nodes=tuple(
            _node(entry, _status(entry, judgement, good), judgement, witness.get(name))
            for name, entry in evidence.nodes.items()
        ),
        tests=(*tests, *in_image),
        pair_rounds=len({r.job.round for r in run.results if r.scope == "pair"}),
        findings=tuple(worst_first([*findings, *evidence.advisories])),
        level=evidence.level,
        started_at=evidence.started_at,
        finished_at=evidence.finished_at,
        complete=evidence.complete,
        cluster=evidence.cluster,
        instance_type=run.expected.instance_type if run.expected else None,
        context=dict(evidence.context),
        phases=tuple(evidence.phases),
        hourly_usd=evidence.hourly_usd,
        cluster_state=evidence.cluster_state,
        next_steps=tuple(evidence.next_steps),
        tool_version=evidence.tool_version,
    )


def against_baseline(record: RunRecord, baseline: RunRecord, waived: list[str]) -> RunRecord:
    """The record with what changed since the baseline. UsageError if they cannot be compared."""
    changes = [waive(finding, waived) for finding in compare(record, baseline)]
    worse = verdict_of(changes)
    return replace(
        record,
        findings=tuple(worst_first([*record.findings, *changes])),
        verdict=record.verdict if worse == "pass" or record.verdict == "fail" else worse,
    )


def _status(entry: NodeEntry, judgement: Judgement, good: set[str]) -> NodeStatus:
    if entry.retired:
        return "replaced"
    if entry.name in judgement.bad:
        return "bad"
    return "good" if entry.name in good else "unknown"


def _node(
    entry: NodeEntry, status: NodeStatus, judgement: Judgement, witness: JobResult | None
) -> NodeRecord:
    findings = judgement.findings if entry.retired else ()
    causes = (f.id for f in findings if f.blames and entry.name in f.nodes)
    record = NodeRecord(
        name=entry.name,
        instance_id=entry.instance_id,
        status=status,
        address=entry.address,
        topology=entry.topology,
        replaced_by=entry.replaced_by,
        replaced_for=tuple(dict.fromkeys(causes)),
    )
    if not (facts := judgement.run.facts.get(entry.name)):
        return record
    return replace(
        record,
        instance_id=entry.instance_id or facts.instance_id,
        versions=dict(facts.versions),
        proof=witness.logs[entry.name].proof if witness else (),
        gpus=tuple(facts.gpus),
        efa_devices=tuple(facts.efa_devices),
        compute=figures_of(judgement.run, entry.name),
    )


def _test(result: JobResult, by_stage: TestStatus | None, *, current: bool) -> TestRecord:
    job, measured = result.job, result.measured
    status: TestStatus = measured.status
    if measured.busbw is not None and result.faults and result.scope != "node":
        status = "failed"
    elif status == "ok" and by_stage:
        status = by_stage
    elif status == "ok" and any(finding.severity == "error" for finding in result.symptoms):
        status = "failed"
    elif status == "ok" and any(finding.unproven for finding in result.symptoms):
        status = "unproven"
    return TestRecord(
        name=job.name,
        nodes=job.nodes,
        transport=result.transport,
        peak_busbw=measured.peak_busbw,
        id=job.id,
        scope=result.scope,
        status=status,
        round=job.round if result.scope == "pair" else None,
        split=result.split,
        floor=measured.floor.fail if measured.floor else None,
        ceiling=measured.ceiling,
        rows=measured.rows,
        command=job.command,
        started_at=job.started_at,
        seconds=job.seconds,
        current=current,
    )
