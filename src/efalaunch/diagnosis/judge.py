"""Merges claims into findings, each cause before its consequences."""

from collections.abc import Iterable
from dataclasses import replace

from efalaunch.diagnosis.claims import claims_of
from efalaunch.diagnosis.job import LAST, Claim, Job
from efalaunch.diagnosis.observations import UNNAMED, Observations
from efalaunch.diagnosis.signatures import STAGES, causes
from efalaunch.model.findings import SEVERITY_ORDER, Finding, Severity
from efalaunch.util.text import name_list, natural_key

_MAX_EVIDENCE = 3


def judge(job: Job, extra: Iterable[Claim] = ()) -> list[Finding]:
    """The findings of a job."""
    return findings_of([*claims_of(job), *extra], job)


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """The gravest first, and each cause before its consequences. Equals keep their order."""
    return sorted(
        findings, key=lambda f: (SEVERITY_ORDER[f.severity], STAGES.index(causes()[f.id].stage))
    )


def findings_of(claims: Iterable[Claim], job: Job) -> list[Finding]:
    """Merge claims, across hosts and ranks."""
    groups: dict[tuple[str, Severity], list[Claim]] = {}
    for one in claims:
        groups.setdefault((one.id, one.severity), []).append(one)
    _fold_milder(groups)
    _drop_explained(groups)
    _promote_first_warning(groups)
    ordered = sorted(groups.values(), key=lambda group: min(map(_first_seen, group)))
    return in_order(_finding(group, job) for group in ordered)


def _first_seen(one: Claim) -> int:
    return one.lines[0][0] if one.lines else LAST + 1


def _fold_milder(groups: dict[tuple[str, Severity], list[Claim]]) -> None:
    """Keep a milder form of a cause apart only where it names other hosts, so none is blamed."""
    for id, severity in sorted(groups, key=lambda key: -SEVERITY_ORDER[key[1]]):
        graver = next(groups[id, s] for s in SEVERITY_ORDER if (id, s) in groups)
        milder = groups[id, severity]
        hosts = {UNNAMED, *(one.host for one in graver)}
        if graver is not milder and all(one.host in hosts for one in milder):
            graver += (replace(one, lines=(), detail="") for one in groups.pop((id, severity)))


def _drop_explained(groups: dict[tuple[str, Severity], list[Claim]]) -> None:
    """One failure sets off a train of vague errors and warnings, which add nothing to it."""
    known = [
        (causes()[id].stage, min(map(_first_seen, group)))
        for (id, severity), group in groups.items()
        if severity == "error" and causes()[id].stage != "unexplained"
    ]
    if any(stage not in ("set-up", "fallback") for stage, _ in known):
        groups.pop(("nccl-error", "error"), None)
    warnings = groups.get(("nccl-warning", "warning"))
    if warnings and any(first < min(map(_first_seen, warnings)) for _, first in known):
        del groups["nccl-warning", "warning"]


def _promote_first_warning(groups: dict[tuple[str, Severity], list[Claim]]) -> None:
    """A warning that comes before a failure which nothing else explains is its likeliest cause."""
    failure, warnings = groups.get(("nccl-error", "error")), groups.get(("nccl-warning", "warning"))
    if failure and warnings and min(map(_first_seen, warnings)) < min(map(_first_seen, failure)):
        warnings[:] = [replace(one, severity="error") for one in warnings]


def _finding(group: list[Claim], job: Job) -> Finding:
    cause, severity = causes()[group[0].id], group[0].severity
    group = sorted(group, key=_first_seen)
    signature = group[0].signature
    nodes = tuple(sorted({one.host for one in group} - {UNNAMED}, key=natural_key))
    # One line from each claim first, so that the evidence shows different hosts and wordings.
    lines = [one.lines[i][1] for i in range(_MAX_EVIDENCE) for one in group if i < len(one.lines)]
    details = list(dict.fromkeys(one.detail for one in group if one.detail))[:3]
    if cause.id == "peer-unreachable" and job.seen.peers:
        details.insert(0, _peers(job.seen))
    if cause.id == "collective-timeout":
        details += _silent_hosts(nodes, job)
    return Finding(
        id=cause.id,
        severity=severity,
        summary=" ".join([cause.summary, *details]),
        remedy=(signature and signature.remedy) or cause.remedy,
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
