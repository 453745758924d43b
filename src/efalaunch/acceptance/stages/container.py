"""Two all-reduces through PyTorch inside --container's image, set against the host's.

Its jobs are kept apart from the host's, and its findings name no node. So nothing that an image
does can blame a node, replace one, or take from the host's proof.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from efalaunch.acceptance.plan import Plan
from efalaunch.acceptance.results import JobResult
from efalaunch.acceptance.run import Run
from efalaunch.acceptance.session import Session
from efalaunch.acceptance.stages.collectives import benchmark_seconds
from efalaunch.acceptance.stages.image import Ready, about_the_image, in_image, readiness
from efalaunch.acceptance.stages.stage import GATHER_SECONDS, ClusterStage
from efalaunch.containers.causes import first_complaint, why_not_efa, why_ranks_raised
from efalaunch.containers.reference import parse_reference
from efalaunch.containers.runtimes import command_for
from efalaunch.containers.survey import Survey, not_started
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.model.record import TestStatus
from efalaunch.nccl.catalog import QUICK
from efalaunch.nccl.launches import logging_environment, torch_files
from efalaunch.nccl.sizing import COLD_SECONDS
from efalaunch.nccl.training import read_result
from efalaunch.util.durations import format_duration
from efalaunch.util.secrets import redact
from efalaunch.util.text import printable

#: The split test loads every network device, and the plain one adds the paths within a node.
BENCHMARKS = QUICK[:2]
#: Shares of the host's bandwidth. Another NCCL tunes itself otherwise, so the margins are wide.
WARN_BELOW, FAIL_BELOW = 0.9, 0.7
#: Modelled seconds to start a container and import torch.
_START_SECONDS = 10.0
_INTERFACE = "NCCL_SOCKET_IFNAME"
_LIBRARIES = (("NCCL", "libnccl"), ("plugin", "plugin"), ("libfabric", "libfabric"))


class Container(ClusterStage):
    """One container a node, with a rank for each GPU."""

    name = "container"
    needs_host = True
    finding_ids = ("container-degraded", "container-slow", "container-marginal", "container-stack")

    def applies(self, plan: Plan) -> bool:
        return plan.options.container is not None

    def seconds(self, plan: Plan, hardware: Hardware, nodes: int) -> float:
        each = (benchmark_seconds(benchmark, hardware, nodes) for benchmark in BENCHMARKS)
        return sum(_START_SECONDS + seconds + GATHER_SECONDS for seconds in each) * (nodes > 1)

    def longest(self, plan: Plan) -> float:
        """The whole cluster may be tested twice."""
        return 2 * len(BENCHMARKS) * (plan.longest_job + COLD_SECONDS)

    def run(self, session: Session, nodes: Sequence[str]) -> bool:
        session.gather_all(nodes)
        run, container = session.so_far(), session.journal.evidence.container
        ready = {node: state for node, state in readiness(run).items() if isinstance(state, Ready)}
        # Where the host is not on EFA, a failure would say nothing of the image.
        if not (container and ready.keys() & run.proven() >= set(nodes)):
            return True
        first, environment = ready[nodes[0]], session.workspace.environment
        if _INTERFACE in first.survey.settings:
            # The tests replace the image's own choice, which may not work here.
            ours = logging_environment(session.roster.member(nodes[0]).tools)
            environment = {k: v for k, v in ours.items() if k == _INTERFACE} | environment
        container.command = redact(
            command_for(parse_reference(container.reference), first.pulled, environment)
        )
        for benchmark in BENCHMARKS:
            session.journal.phase(f"Testing {benchmark.name} in the image on {len(nodes)} nodes")
            session.run_benchmark(
                session.job_id(f"{self.name}-{benchmark.name}"),
                benchmark,
                nodes,
                session.attempt,
                in_image=lambda job: in_image(session, job, torch_files(), ready),
            )
            session.gather_all(nodes)
            latest = session.so_far().in_image[-1:]
            if not (latest and latest[0].proven >= set(nodes)):
                return True
        session.journal.note(f"The image is on EFA when started so: {container.command}")
        return True

    def judge(self, run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
        results = [r for r in _final(run) if run.culprits(earlier).isdisjoint(r.job.nodes)]
        seen = [each for result in results for each in _faults(run, result)]
        yield from about_the_image(seen)
        found = [finding for result in results for finding in _outcome(run, result)]
        too_slow = any(finding.id == "container-slow" for finding in found)
        yield from (f for f in found if not (too_slow and f.id == "container-marginal"))
        if results and results[0].logs:
            yield _stack(run, results[0])

    def statuses(self, run: Run) -> dict[str, TestStatus]:
        statuses: dict[str, TestStatus] = {}
        for result in run.in_image:
            found = [*(each for _, each in _faults(run, result)), *_outcome(run, result)]
            errors = {finding.id for finding in found if finding.severity == "error"}
            status: TestStatus = "hung" if result.job.ending == "deadline" else "failed"
            if errors == {"container-slow"}:
                status = "slow"
            elif not errors:
                status = "unproven" if any(f.unproven for f in found) else result.measured.status
            statuses[result.job.id] = status
        return statuses

    def lacking(self, run: Run) -> set[str]:
        """Where a finding that cannot be waived already says why, no node is doubted too."""
        found = [each for each in readiness(run).values() if isinstance(each, Finding)]
        found += self.judge(run, ())
        return set() if any(f.id not in self.finding_ids for f in found) else _unproven(run)

    def next_steps(self, run: Run) -> list[str]:
        container = run.evidence.container
        return [container.command] if container and run.present and not _unproven(run) else []


def _final(run: Run) -> list[JobResult]:
    """The jobs of the attempt that the verdict is about."""
    return [r for r in run.in_image if run.final and r.job.round == run.final[0].job.round]


def _unproven(run: Run) -> set[str]:
    proofs = {result.job.name: result.proven for result in _final(run)}
    return {n for n in run.present for b in BENCHMARKS if n not in proofs.get(b.name, ())}


def _reported(run: Run, result: JobResult, node: str) -> dict[str, object]:
    """What one of a node's ranks said of itself; an error, if any did."""

    def read() -> dict[str, object]:
        lines = run.raw.log_text(node, result.job.id).splitlines()
        return read_result(line for line in lines if '"error"' in line) or read_result(lines)

    subject = (node, result.job.id, "log")
    return run.raw.remember(subject, "reported", read) if node in result.logs else {}


def _complaint(run: Run, result: JobResult, node: str) -> str:
    def read() -> str:
        return printable(first_complaint(run.raw.log_text(node, result.job.id)))

    return run.raw.remember((node, result.job.id, "log"), "complaint", read)


def _loaded(run: Run, result: JobResult, node: str, key: str) -> list[str]:
    libraries = _reported(run, result, node).get("libraries")
    paths = libraries.get(key) if isinstance(libraries, dict) else None
    return [str(path)[:300] for path in paths[:3]] if isinstance(paths, list) else []


def _faults(run: Run, result: JobResult) -> Iterator[tuple[str, Finding]]:
    """What each node's log holds against the image."""
    no_plugin = {n for f in result.faults if f.id == "plugin-missing" for n in f.nodes}
    off_efa = [
        node
        for node, log in result.logs.items()
        if log.transport not in ("efa", "unknown") or (log.transport != "efa" and node in no_plugin)
    ]
    states = readiness(run) if off_efa else {}
    for node in off_efa:
        state = states.get(node)
        survey = state.survey if isinstance(state, Ready) else Survey()
        loaded, complaint = _loaded(run, result, node, "plugin"), _complaint(run, result, node)
        yield node, why_not_efa(survey, result.logs[node], loaded, complaint)
    on_the_host = {(f.id, f.nodes) for each in run.final for f in each.faults}
    for fault in result.faults if result.finished and not off_efa else ():
        if fault.severity == "error" and (fault.id, fault.nodes) not in on_the_host:
            degraded = Finding(
                id="container-degraded",
                severity="error",
                summary=f"In the image, but not on the host: {fault.summary}",
                remedy="Install the image's libfabric and plugin with a current EFA installer, and "
                "remove any NCCL_ or FI_ setting that the host does not have.",
                evidence=fault.evidence,
                action="fix",
            )
            yield fault.nodes[0], degraded


def _outcome(run: Run, result: JobResult) -> Iterator[Finding]:
    """How a job ended and how fast it was, unless its logs already explain that."""
    job, measured = result.job, result.measured
    if any(_faults(run, result)):
        return
    said = measured.finding.evidence if measured.finding else ()
    if result.never_started and job.ending == "exited":
        yield not_started(said)
    elif result.never_started and job.ending == "deadline":
        yield replace(
            not_started(said),
            summary=f"The image was not tested, as its ranks had not all started after "
            f"{format_duration(job.timeout)}.",
            remedy="A large image can take that long to unpack. Raise --test-timeout.",
        )
    elif result.broke:
        yield _failure(run, result)
    elif gaps := [f for f in (measured.finding, *result.symptoms) if f and f.unproven]:
        yield Finding(
            id="container-unproven",
            severity="warning",
            summary=f"The image is not proven. {gaps[0].summary}",
            remedy=f"Read tests/{job.id}.out and the nodes' logs of it, in the run folder.",
            evidence=gaps[0].evidence,
            action="retest",
            unproven=True,
        )
    else:
        yield from _against_the_host(run, result)


def _failure(run: Run, result: JobResult) -> Finding:
    job, ending = result.job, result.measured.finding
    errors = (_reported(run, result, node).get("error") for node in job.nodes)
    # One rank's failure breaks its peers' connections, and the output ends with the first.
    last = "\n".join(ending.evidence) if ending else ""
    raised = sorted({str(e)[:300] for e in errors if e}, key=lambda e: (e[:80] not in last, e))
    if known := why_ranks_raised(raised):
        return known
    causes = [f for f in (*result.faults, *result.symptoms) if f.severity == "error"]
    how = f"failed with exit code {job.exit_code}"
    if ending and ending.id == "wrong-results":
        how = "computed wrong values"
    elif job.ending == "deadline":
        how = f"hung, and was ended after {format_duration(job.timeout)}"
    where = f"Its whole output is tests/{job.id}.out in the run folder."
    return Finding(
        id="container-failed",
        severity="error",
        summary=f"In the image the {job.name} test {how}, though the host's ran on EFA.",
        remedy=f"{causes[0].remedy} {where}" if causes and causes[0].action == "fix" else where,
        evidence=(
            *raised[:2],
            *(cause.summary for cause in causes[:1]),
            *(ending.evidence[-3:] if ending and not raised else ()),
        ),
        action="fix",
    )


def _host_figure(run: Run, result: JobResult) -> float | None:
    return next((r.measured.busbw for r in run.final if r.job.name == result.job.name), None)


def _against_the_host(run: Run, result: JobResult) -> Iterator[Finding]:
    own, host = result.measured.busbw, _host_figure(run, result)
    if own is None or not host or own >= WARN_BELOW * host:
        return
    slow = Finding(
        id="container-slow",
        severity="error",
        summary=f"In the image the {result.job.name} test reached {own:.1f} GB/s, "
        f"{own / host:.0%} of the host's {host:.1f}.",
        remedy="Bring the image's NCCL, plugin and libfabric up to the host's versions, and remove "
        "any NCCL_ or FI_ setting that the host does not have.",
        action="fix",
    )
    fails = result.measured.status == "slow" or (result.split and own < FAIL_BELOW * host)
    yield slow if fails else replace(slow, id="container-marginal", severity="warning")


def _stack(run: Run, first: JobResult) -> Finding:
    """What the ranks really loaded, beside what the host's did, and the figures of both."""
    node, log = next(iter(first.logs.items()))
    host = next((r.logs[node] for r in run.final if node in r.logs), None)
    root = run.facts[node].toolchain.root if node in run.facts else ""
    versions, evidence = [], []
    for label, key in _LIBRARIES:
        field = f"{label.lower()}_version"
        own, paths = getattr(log, field), _loaded(run, first, node, key)
        versions.append(f"{label} {own}" if own else f"no {label}" if not paths else label)
        place = ", ".join(path.removeprefix(root) for path in paths) or "linked statically"
        loads = f"{own or 'an unknown version'} ({place})" if own or paths else "none"
        hosts = getattr(host, field, None) or "an unknown version"
        evidence.append(f"{label}: the image loads {loads}; the host loads {hosts}")
    for result in _final(run):
        if (figure := result.measured.busbw) is not None and (theirs := _host_figure(run, result)):
            share = f"{figure / theirs:.0%} of the host's {theirs:.1f}"
            evidence.append(f"{result.job.name}: {figure:.1f} GB/s, {share}")
    image = run.evidence.container.reference if run.evidence.container else "the image"
    torch = str(_reported(run, first, node).get("torch", "of an unknown version"))[:40]
    return Finding(
        id="container-stack",
        severity="info",
        summary=f"In {image}, PyTorch {torch} loads {', '.join(versions)}.",
        evidence=tuple(evidence),
    )
