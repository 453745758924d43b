"""Judge one job by how it ended and the table that it printed."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from efalaunch.diagnosis.hosts import HostEvidence
from efalaunch.diagnosis.tables import Table
from efalaunch.jobs.job import JobRecord
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.model.record import Row, TestStatus
from efalaunch.nccl.catalog import Benchmark, ceiling, width_factor
from efalaunch.nccl.split import per_gpu, shared_devices, width_of
from efalaunch.nccl.thresholds import Floor, Thresholds
from efalaunch.util.durations import format_duration
from efalaunch.util.text import plural

# A split test this far above line rate was not carried by the network.
_IMPOSSIBLE = 1.25


@dataclass(frozen=True)
class Measurement:
    """A job's result, with nobody blamed yet."""

    status: TestStatus
    #: What is wrong, or worth a warning.
    finding: Finding | None = None
    #: At the largest size, which is what floors apply to. None unless the job ran cleanly.
    busbw: float | None = None
    peak_busbw: float | None = None
    rows: tuple[Row, ...] = ()
    floor: Floor | None = None
    ceiling: float | None = None


def measure_ending(job: JobRecord, last_lines: tuple[str, ...]) -> Measurement | None:
    """The result of a job that did not exit with 0."""
    if job.ending == "lost":
        summary = f"The {job.name} test could not be followed to its end."
        return _unproven(job, "test-lost", summary, "Run verify again.", (job.detail,))
    if job.ending == "deadline":
        summary = f"The {job.name} test hung, and was ended after {format_duration(job.timeout)}."
        remedy = (
            "Check that the security group allows all traffic to and from itself. If the test was "
            "only slow, raise --test-timeout."
        )
        return Measurement("hung", _error(job, "test-hung", summary, remedy, last_lines))
    if job.exit_code:
        summary = f"The {job.name} test failed with exit code {job.exit_code}."
        remedy = "Read its output, under tests/ in the run folder."
        return Measurement("failed", _error(job, "test-failed", summary, remedy, last_lines))
    return None


def measure(
    job: JobRecord,
    benchmark: Benchmark,
    tables: list[Table],
    last_lines: tuple[str, ...],
    hardware: Hardware | None,
    thresholds: Thresholds,
    logs: Iterable[HostEvidence] = (),
) -> Measurement:
    """`tables` are those in the job's output, of which there should be one.

    `logs` are its nodes' logs of it or, if it kept none, of another split test. A split test's
    figures come out as one GPU's share, whichever split it ran.
    """
    if benchmark.split:
        tables = [
            per_gpu(table, width_factor(benchmark, len(job.nodes), width_of(table) or 1))
            for table in tables
        ]
    floor = thresholds.floor(benchmark, hardware, len(job.nodes), job.bandwidth_share)
    most = ceiling(benchmark, hardware, len(job.nodes))
    shared = benchmark.split and len(tables) == 1 and shared_devices(tables[0], [*logs], hardware)
    if shared and floor and most:
        floor, most = replace(floor, fail=floor.fail / 2, warn=floor.warn / 2), most / 2
    wrong = next((table for table in tables if table.wrong_rows or table.out_of_bounds), None)
    if wrong:
        summary = f"The {job.name} test computed wrong values."
        remedy = "Do not train on these nodes. --level standard finds the one at fault."
        result = Measurement(
            "failed", _error(job, "wrong-results", summary, remedy, (wrong.wrong_line,))
        )
    elif ending := measure_ending(job, last_lines):
        result = ending
    elif gap := _gap(job, benchmark, tables, most):
        summary = f"The {job.name} test proves nothing: {gap}."
        result = _unproven(
            job,
            "test-unreadable",
            summary,
            "Read its output, under tests/ in the run folder.",
            last_lines,
        )
    else:
        result = _against_floor(job, tables[0], floor)
        if shared and result.status == "ok":
            result = replace(result, finding=_half_measured(job, tables[0]))
    return replace(
        result,
        peak_busbw=tables[0].peak_busbw if tables else None,
        rows=_rows(tables[0]) if tables else (),
        floor=floor,
        ceiling=most,
    )


def _gap(job: JobRecord, benchmark: Benchmark, tables: list[Table], most: float | None) -> str:
    """Why a job that exited with 0 is no evidence."""
    if len(tables) > 1:
        return "it printed several tables, as nccl-tests does when built without MPI"
    if not tables or not tables[0].complete or not tables[0].rows:
        return "its table is missing or cut off"
    table = tables[0]
    wanted = len(job.nodes) * job.ranks_per_node
    hosts = {rank.host for rank in table.ranks}
    if (len(table.ranks), len(hosts)) != (wanted, len(job.nodes)):
        found = f"{plural(len(table.ranks), 'rank')} on {plural(len(hosts), 'host')}"
        return f"it lists {found}, not {wanted} on {len(job.nodes)}"
    if table.rows[-1].size < job.max_bytes * 0.9:
        return "it stopped short of its largest size, perhaps for lack of GPU memory"
    if any(row.out_of_place.wrong is None for row in table.rows):
        return "it did not check its results"
    if benchmark.split and width_of(table) is None:
        return "this nccl-tests ignores the split mask, which needs version 2.13.4"
    if benchmark.split and most and table.rows[-1].busbw > most * _IMPOSSIBLE:
        return f"{table.rows[-1].busbw:.1f} GB/s is more than the network's {most:.1f}"
    return ""


def _against_floor(job: JobRecord, table: Table, floor: Floor | None) -> Measurement:
    row = table.rows[-1]
    if floor is None or row.busbw >= floor.warn:
        return Measurement("ok", busbw=row.busbw)
    kind = "provisional " if floor.provisional else ""
    evidence = (f"{job.id}: {row.busbw:.2f} GB/s at {row.size / (1 << 20):,.0f} MiB",)
    remedy = "--level standard looks for a slow node; --thresholds sets your own floors."
    if row.busbw >= floor.fail:
        summary = f"The {job.name} test is under the {floor.warn:.1f} GB/s of a healthy cluster."
        low = Finding(
            id="bandwidth-marginal",
            severity="warning",
            summary=summary,
            remedy=remedy,
            nodes=job.nodes,
            evidence=evidence,
        )
        return Measurement("ok", low, row.busbw)
    summary = (
        f"The {job.name} test reached {row.busbw:.1f} GB/s, under its {kind}floor of "
        f"{floor.fail:.1f}."
    )
    return Measurement("slow", _error(job, "bandwidth-low", summary, remedy, evidence), row.busbw)


def _half_measured(job: JobRecord, table: Table) -> Finding:
    return Finding(
        id="nics-shared",
        severity="warning",
        summary="NCCL put two GPUs on each network device that it used in the split tests. That "
        "halves their figures, and leaves the other devices unmeasured.",
        remedy="Run verify again, without NCCL_ALGO in --env. If it recurs, use an NCCL before "
        "2.30.7.",
        nodes=job.nodes,
        evidence=(f"{job.id}: {table.rows[-1].busbw:.2f} GB/s for each GPU",),
        action="retest",
        unproven=True,
    )


def _rows(table: Table) -> tuple[Row, ...]:
    halves = [(r.size, max(r.out_of_place, r.in_place, key=lambda h: h.busbw)) for r in table.rows]
    return tuple(Row(size, half.busbw, half.algbw, half.time) for size, half in halves[:64])


def _error(job: JobRecord, id: str, summary: str, remedy: str, lines: tuple[str, ...]) -> Finding:
    return Finding(
        id=id,
        severity="error",
        summary=summary,
        remedy=remedy,
        nodes=job.nodes,
        evidence=lines,
        action="fix",
    )


def _unproven(
    job: JobRecord, id: str, summary: str, remedy: str, lines: tuple[str, ...]
) -> Measurement:
    finding = Finding(
        id=id,
        severity="warning",
        summary=summary,
        remedy=remedy,
        nodes=job.nodes,
        evidence=lines,
        action="retest",
        unproven=True,
    )
    return Measurement("unproven", finding)
