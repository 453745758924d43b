"""Merges claims into findings, each cause before its consequences."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from efalaunch.diagnosis.citation import safe
from efalaunch.diagnosis.job import LAST, Claim, Job
from efalaunch.diagnosis.observations import UNNAMED, Observations, file_of
from efalaunch.diagnosis.remedies import remedy_for
from efalaunch.diagnosis.signatures import STAGES, causes
from efalaunch.model.findings import SEVERITY_ORDER, Finding, Severity
from efalaunch.util.text import name_list, natural_key

_MAX_EVIDENCE = 3
#: Of these, only the first to be logged is news; the rest are the same failure again.
_TOLD_ONCE = (
    "job-died", "process-killed", "process-crashed", "nvshmem-failed", "deepep-failed",
    "nccl-warning", "bootstrap-failed", "peer-exited",
)  # fmt: skip
#: What peers log, sooner than the launcher does, when a process dies.
_ECHOES = ("peer-exited", "peer-unreachable")
_OFTEN_FATAL = (
    "memory-registration", "out-of-memory", "network-error", "nvshmem-failed", "deepep-failed",
    "mpi-failed", "peer-unreachable", "topology-mismatch", "no-efa-provider", "below-minimum",
    "nccl-warning",
)  # fmt: skip

Groups = dict[tuple[str, Severity], list[Claim]]


def findings_of(claims: Iterable[Claim], job: Job, others: Sequence[Finding] = ()) -> list[Finding]:
    """Merge claims across hosts and ranks, and list the findings with `others` among them.

    The gravest come first, and each cause before its consequences.
    """
    groups: Groups = {}
    for one in claims:
        groups.setdefault((one.id, one.severity), []).append(one)
    if not (groups or others):
        return []
    _fold_milder(groups)
    _promote_before_death(groups)
    stages = _stages(groups)
    _promote_before_echo(groups, stages)
    _drop_explained(groups, stages)
    ordered = sorted(groups.values(), key=lambda group: min(map(_first_seen, group)))
    explained = bool(set(stages.values()) - {"set-up", "fallback", "ending"})
    findings = [_finding(group, job, explained) for group in ordered]
    return sorted(
        [*findings, *others],
        key=lambda f: (
            SEVERITY_ORDER[f.severity],
            STAGES.index(stages.get(f.id, causes()[f.id].stage)),
        ),
    )


def _promote_before_death(groups: Groups) -> None:
    """If nothing explains a failure, a library's warning before it is the likeliest cause."""
    errors = {id for id, severity in groups if severity == "error"}
    if not errors or errors - {"job-died", "nccl-error"}:
        return
    died = min(_first_seen(one) for id in errors for one in groups[id, "error"])
    for id in _OFTEN_FATAL:
        if min(map(_first_seen, groups.get((id, "warning"), [])), default=died) < died:
            groups[id, "error"] = [
                replace(c, severity="error") for c in groups.pop((id, "warning"))
            ]
            return


def _promote_before_echo(groups: Groups, stages: dict[str, str]) -> None:
    """A host whose call failed before others saw a peer leave is that peer, whatever its reason."""
    known = {id for id, stage in stages.items() if stage not in ("unexplained", "ending")}
    if known != {"peer-exited"}:
        return
    echoes = groups["peer-exited", "error"]
    first, hosts = min(map(_first_seen, echoes)), {UNNAMED, *(one.host for one in echoes)}
    failed = groups.get(("nccl-error", "error"), [])
    if earlier := [one for one in failed if one.host not in hosts and _first_seen(one) < first]:
        groups["nccl-error", "error"], stages["nccl-error"] = earlier, "communication"


def _stages(groups: Groups) -> dict[str, str]:
    """Each error's stage. An exception or a signal is a cause only if nothing failed before it."""
    firsts = {
        id: min(map(_first_seen, group))
        for (id, severity), group in groups.items()
        if severity == "error"
    }
    stages = {id: causes()[id].stage for id in firsts}
    for id, first in firsts.items():
        if causes()[id].stage != "stop" and id != "program-exception":
            continue
        # The files of different ranks are in no order of time.
        earlier = {
            other
            for other, seen in firsts.items()
            if seen < first
            and file_of(seen) == file_of(first)
            and causes()[other].stage not in ("set-up", "fallback")
        }
        # Launchers announce the end of a job before its reason, unless a task's exit is the reason.
        exits = (_first_seen(one) for one in groups.get(("job-died", "error"), []) if one.detail)
        if id != "job-cancelled" or min(exits, default=LAST) > first:
            earlier.discard("job-died")
        if id not in ("time-limit", "job-cancelled"):
            earlier -= set(_ECHOES)
        if earlier:
            stages[id] = "ending"
    return stages


def _first_seen(one: Claim) -> int:
    return one.lines[0][0] if one.lines else LAST + 1


def _fold_milder(groups: Groups) -> None:
    """Keep a milder form of a cause apart only where it names other hosts, so none is blamed."""
    for id, severity in sorted(groups, key=lambda key: -SEVERITY_ORDER[key[1]]):
        graver = next(groups[id, s] for s in SEVERITY_ORDER if (id, s) in groups)
        milder = groups[id, severity]
        hosts = {UNNAMED, *(one.host for one in graver)}
        if graver is not milder and all(one.host in hosts for one in milder):
            graver += (replace(one, lines=(), detail="") for one in groups.pop((id, severity)))


def _drop_explained(groups: Groups, stages: dict[str, str]) -> None:
    """One failure sets off a train of vague errors and warnings, which add nothing to it."""
    known = [
        (stages[id], min(map(_first_seen, group)))
        for (id, severity), group in groups.items()
        if severity == "error" and stages[id] not in ("unexplained", "ending")
    ]
    if any(stage not in ("set-up", "fallback") for stage, _ in known):
        if stages.get("nccl-error") == "unexplained":
            groups.pop(("nccl-error", "error"), None)
        # What the launcher adds to a known cause is the node.
        died = groups.pop(("job-died", "error"), [])
        if placed := [one for one in died if one.host and _names_host(one)]:
            groups["job-died", "error"] = placed
    warnings = groups.get(("nccl-warning", "warning"))
    if warnings and any(first < min(map(_first_seen, warnings)) for _, first in known):
        del groups["nccl-warning", "warning"]


def _names_host(one: Claim) -> bool:
    return one.signature is not None and "{host}" in one.signature.detail


def _finding(group: list[Claim], job: Job, explained: bool) -> Finding:
    cause, severity = causes()[group[0].id], group[0].severity
    group = sorted(group, key=lambda one: (not one.leads, _first_seen(one)))
    signature = next((one.signature for one in group if not one.leads), None)
    nodes = tuple(sorted({one.host for one in group} - {UNNAMED}, key=natural_key))
    # One line from each claim first, so that the evidence shows different hosts and wordings.
    lines = [one.lines[i][1] for i in range(_MAX_EVIDENCE) for one in group if i < len(one.lines)]
    if group[0].leads:
        lines[:0] = (line for _, line in group[0].lines)
    details = list(dict.fromkeys(one.detail for one in group if one.detail))[:3]
    if cause.id in _TOLD_ONCE:
        # Only torchrun knows the global rank that failed first.
        root = [one.detail for one in group if one.signature and one.signature.global_rank]
        placed = [one.detail for one in group if _names_host(one)]
        details = list(dict.fromkeys([*details[:1], *[*filter(None, root + placed)][:1]]))
    if cause.id == "peer-unreachable" and job.seen.peers:
        details.insert(0, _peers(job.seen))
    if cause.id == "collective-timeout" and not group[0].names_culprit:
        details += _silent_hosts(nodes, job)
    return Finding(
        id=cause.id,
        severity=severity,
        summary=" ".join([cause.summary, *map(safe, details)]),
        remedy=remedy_for(group, job, explained),
        nodes=nodes,
        evidence=tuple(dict.fromkeys(lines))[:_MAX_EVIDENCE],
        action=(signature and signature.action) or cause.action,
        blames=cause.blames and severity == "error" and bool(nodes),
        count=sum(one.count for one in group) or 1,
    )


def _silent_hosts(waiting: tuple[str, ...], job: Job) -> list[str]:
    """When most hosts time out, the few that do not are likely what the others waited for."""
    silent = sorted(set(job.seen.rank_hosts.values()) - {UNNAMED, *waiting}, key=natural_key)
    if not silent or len(waiting) < 2 * len(silent):
        return []
    return [f"Only {name_list(silent)} did not report it, so look there first."]


def _peers(seen: Observations) -> str:
    named = [
        f"{peer} ({seen.instances[peer]})" if peer in seen.instances else peer
        for peer, _ in seen.peers.most_common()
    ]
    if len(named) == 1:
        return f"The peer is {named[0]}."
    return f"The peers, most often named first, are {name_list(named)}."
