"""Works out how a job ended: whose exception it was, and whether the job outlived it."""

import re
from bisect import bisect
from collections.abc import Iterator
from dataclasses import replace

from efalaunch.diagnosis.citation import safe
from efalaunch.diagnosis.job import Claim, Job
from efalaunch.diagnosis.observations import UNNAMED, Death, file_of
from efalaunch.diagnosis.signatures import Signature, causes
from efalaunch.diagnosis.tables import Table
from efalaunch.model.findings import Severity

#: Exceptions that pass on another process's failure, or follow from it.
_SECOND_HAND = re.compile(
    r"ChildFailed|ProcessRaised|ProcessExited|CalledProcess|Signal|Dist(?:Backend|Network|Store)?Error"
    r"|Rendezvous|Ray(?:Actor|Task)|ActorDied|EngineDead|BrokenPipe|ConnectionReset|SystemExit"
    r"|TrainingFailed|UnexpectedStatus|(?i:nccl)"
)
_SECOND_HAND_TEXT = re.compile(
    r"(?i)nccl|gloo|exited unexpectedly|initialization failed|failed to start|see root cause"
    r"|connection (?:closed|reset) by|broken pipe"
)
_MAX_TEXT = 200


def deaths_of(job: Job) -> Iterator[Claim]:
    """The exceptions that no signature explains, and runs that pose as one."""
    for death in job.seen.deaths.values():
        yield _claim(death, job)
    yield from _separate_runs(job.seen.tables.tables)


def _claim(death: Death, job: Job) -> Claim:
    host = job.seen.host_name(death.who)
    id = "program-exception"
    if death.name.endswith("KeyboardInterrupt"):
        id = "job-cancelled"
    elif not death.name or _SECOND_HAND.search(death.name) or _SECOND_HAND_TEXT.search(death.text):
        id = "job-died"
    who = "It" if death.rank is None else f"Rank {death.rank}" + f" on {host}" * bool(host)
    what = safe(f"{death.name}: {death.text}" if death.text else death.name)
    what = what[:_MAX_TEXT] + "..." * (len(what) > _MAX_TEXT) or "an exception that is cut off"
    where = f" ({death.frame})" * bool(death.frame)
    detail = "" if "ChildFailed" in death.name else f"{who} raised {what.rstrip('.')}{where}."
    survived = not death.uncaught and _went_on(death.order, job)
    lines = ((death.order, death.line),)
    severity: Severity = "warning" if survived else "error"
    return Claim(id, severity, host, lines, death.count, detail, rank=death.rank)


def outlived(claims: list[Claim], job: Job) -> list[Claim]:
    """The claims, with those that the job went on from, or had finished before, as warnings."""
    seen = job.seen
    latest: dict[Signature | None, int] = {
        one.signature: one.last for one in seen.sightings.values()
    }

    tables = seen.tables.tables
    finished = seen.finished_at or seen.run_closed or (tables and tables[-1].complete)

    def harmless(one: Claim) -> bool:
        first = one.lines[0][0] if one.lines else 0
        last = latest.get(one.signature, first)
        if one.signature and one.signature.survivable and (finished or _went_on(last, job)):
            return True
        if not causes()[one.id].about_job or one.id == "separate-runs":
            return False
        # A launcher may try ssh again, and a script may run a tool that fails.
        started = one.id in ("launch-failed", "mpi-failed") and _went_on(last, job)
        return started or seen.run_closed or last < seen.finished_at

    claims = [replace(one, severity="warning") if harmless(one) else one for one in claims]
    claims = _left_behind(claims, job)
    if any(one.id == "launch-failed" and one.severity == "error" for one in claims):
        # mpirun says that it lost a daemon even of one that it never started.
        claims = [one for one in claims if not _lost_daemon(one)]
    return claims


def _left_behind(claims: list[Claim], job: Job) -> list[Claim]:
    """An exception that progress follows is a warning, if the next error is a cause of its own.

    Progress alone proves little, since a dying process flushes what it had printed before.
    """
    outrun = {death.order for death in job.seen.deaths.values() if death.outrun}
    errors = sorted(
        (one.lines[0][0], one.id)
        for one in claims
        if one.severity == "error" and one.lines and one.lines[0][0] not in outrun
    )

    def left(order: int) -> bool:
        at = bisect(errors, (order, ""))
        following = errors[at : at + 1]
        return any(id == "time-limit" or causes()[id].stage == "fault" for _, id in following)

    return [
        replace(one, severity="warning")
        if one.lines and one.lines[0][0] in outrun and left(one.lines[0][0])
        else one
        for one in claims
    ]


def _lost_daemon(one: Claim) -> bool:
    return one.id == "node-failure" and bool(one.signature and one.signature.source == "Open MPI")


def _went_on(order: int, job: Job) -> bool:
    """Whether the log shows the job at work after this place in it."""
    started = order < job.seen.last_init and file_of(order) == file_of(job.seen.last_init)
    return started or file_of(order) in job.seen.went_on


def _separate_runs(tables: list[Table]) -> Iterator[Claim]:
    for index, table in enumerate(tables):
        leaders = dict(table.leaders)
        if table.interrupts and len({rank.host for rank in table.ranks}) == 1:
            earlier = tables[index - 1]
            hosts = {rank.host for rank in earlier.ranks}
            closes_later = any(not later.ranks for later in tables[index + 1 : index + 2])
            if len(hosts) == 1 and table.ranks[0].host not in hosts:
                leaders |= earlier.leaders if closes_later or not earlier.rows else {}
        rivalled = table.rival and len({rank.host for rank in table.ranks}) <= 1
        if rivalled:
            yield Claim("separate-runs", "error", UNNAMED, ((1, table.rival),))
        if len(leaders) > 1 or table.led_by_another_rank or rivalled:
            for (host, _), line in leaders.items():
                yield Claim("separate-runs", "error", host or UNNAMED, ((0, line),))
