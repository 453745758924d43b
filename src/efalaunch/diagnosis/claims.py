"""Weighs what the logs said against what each host went on to do."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

from efalaunch.diagnosis.hosts import HostEvidence, Span
from efalaunch.diagnosis.job import TCP_PROVIDERS, Claim, Job, claim, uses_another_fabric
from efalaunch.diagnosis.observations import UNNAMED
from efalaunch.diagnosis.signatures import Signature
from efalaunch.model.findings import Severity
from efalaunch.util.text import name_list, plural

_WHY_NO_EFA = ("plugin-missing", "no-efa-provider", "plugin-init-failed")
_BY_SPAN: dict[Span, Severity] = {"many nodes": "error", "maybe": "warning", "one node": "info"}


def claims_of(job: Job) -> Iterator[Claim]:
    """Everything that the logs show to be wrong."""
    sighted = list(_sighted(job))
    yield from sighted
    yield from _unexplained_plugin_failures(sighted, job)
    for source in (_off_efa, _without_gdr, _drift, _interfaces, _wrong_results):
        yield from source(job)


def _sighted(job: Job) -> Iterator[Claim]:
    for sightings in job.seen.sightings.values():
        signature = sightings.signature
        earliest = min(sightings.times.values(), default="")
        for who, count in sightings.counts.items():
            host = job.seen.host_name(who)
            if severity := _in_context(signature, host, job):
                lines = tuple(sightings.lines.get(who, ()))
                later = sightings.times.get(who, earliest) > earliest
                detail = "" if later else sightings.details.get(who, "")
                if severity == "info" and signature.cause.id in _WHY_NO_EFA:
                    detail = f"{detail} That does this job no harm.".strip()
                rank = who if isinstance(who, int) else None
                id = signature.cause.id
                yield Claim(id, severity, host, lines, count, detail, signature, rank)


def _unexplained_plugin_failures(sighted: list[Claim], job: Job) -> Iterator[Claim]:
    """A plugin that gave up before it selected any provider got no usable device."""
    if any(one.id == "no-efa-provider" for one in sighted):
        return
    for one in sighted:
        if one.id == "plugin-init-failed" and one.severity != "info" and not job.said("provider"):
            lines = [line for _, line in one.lines]
            found = claim("no-efa-provider", one.host, lines, "It failed before selecting one.")
            yield replace(found, severity="warning")


def _in_context(signature: Signature, host: str, job: Job) -> Severity | None:
    """How grave a line is, given what the host went on to do. None if it does not matter."""
    id, tables = signature.cause.id, job.seen.tables.tables
    if id == "gdr-disabled" and signature.severity != "error":
        evidence = job.hosts.get(host, HostEvidence())
        disproved = 0 < evidence.net_channels == evidence.gdr_channels
        moot = job.transport_of(host) in ("socket", "libfabric-other")
        return None if disproved or moot else _gdr_severity(job)
    if id == "topology-file-missing" and _needs_topology_file(job):
        # The file pairs GPUs with NICs, which one node does not use.
        return "warning" if job.span_of(host) == "one node" else "error"
    if id == "bootstrap-failed" and (signature.source, signature.severity) == (
        "PyTorch",
        "warning",
    ):
        return None if job.said("completed") else "warning"
    if id == "peer-exited" and tables and all(table.complete for table in tables):
        return "warning"  # The ranks of a finished test need not leave together.
    if signature.key == "Connection closed by remote peer" and _met_strangers(host, job):
        return "warning"  # A stranger that connects and leaves is logged like a lost rank.
    return _why_no_efa(signature, host, job) if id in _WHY_NO_EFA else signature.severity


def _met_strangers(host: str, job: Job) -> bool:
    return any(
        host in sightings.counts
        for sightings in job.seen.sightings.values()
        if sightings.signature.cause.id == "stray-connection"
    )


def _why_no_efa(signature: Signature, host: str, job: Job) -> Severity | None:
    id, transport = signature.cause.id, job.transport_of(host)
    record = job.seen.hosts.get(host)
    failed = record is not None and any(process.failed for process in record.processes.values())
    evidence = job.hosts.get(host, HostEvidence())
    if "ib" in (transport, job.transport) and not job.hardware:
        return None if id == "plugin-missing" else "info"
    if id == "plugin-missing" and evidence.plugin_version and transport != "mixed":
        return None
    if (signature.severity != "error" or id == "plugin-missing") and not failed:
        # NCCL tries several library names and the plugin several protocols before one works.
        if transport == "efa" or uses_another_fabric(evidence):
            return None
        if transport == "unknown":
            return None if evidence.networks else signature.severity
    return _BY_SPAN[job.span_of(host)]


def _needs_topology_file(job: Job) -> bool:
    types = [job.hardware.instance_type] if job.hardware else job.said("platform")
    return any(name.lower().startswith("p4d") for name in types)


def _gdr_severity(job: Job) -> Severity | None:
    if job.hardware is None:
        return "warning"
    return "error" if job.hardware.gpudirect else None


def _off_efa(job: Job) -> Iterator[Claim]:
    on_efa = sum(host.transport == "efa" for host in job.hosts.values())
    odd = [name for name, host in job.hosts.items() if host.transport not in ("efa", "unknown")]
    contrast = ""
    if on_efa:
        named = name_list(filter(None, odd)) or "It"
        contrast = f"{named} differ{'s' * (len(odd) == 1)} from {plural(on_efa, 'host')} on EFA."
    for name in odd:
        host, record = job.hosts[name], job.seen.hosts[name]
        severity = _BY_SPAN[job.span_of(name)]
        providers = {k: v for k, v in record.said("provider").items() if k != "efa"}
        if host.transport == "socket" or "Socket" in host.networks:
            line = record.said("network").get("Socket") or record.said("socket ready")[""]
            id = "socket-single-node" if severity == "info" else "socket-fallback"
            count = sum("Socket" in process.networks for process in record.processes.values())
            detail = contrast or _unsure(severity)
            yield replace(claim(id, name, [line], detail), severity=severity, count=count or 1)
        elif providers.keys() & TCP_PROVIDERS:
            detail = f"It selected {name_list(providers)} instead. {contrast}".strip()
            found = claim("no-efa-provider", name, providers.values(), detail)
            yield replace(found, severity=severity)
        elif on_efa or job.hardware or host.transport == "mixed":
            lines = [*providers.values(), *record.said("network").values()]
            found = claim("not-efa", name, lines or record.said("ib device").values(), contrast)
            yield replace(found, severity=severity)


def _unsure(severity: Severity) -> str:
    return "The log does not show whether the job spans nodes." if severity == "warning" else ""


def _without_gdr(job: Job) -> Iterator[Claim]:
    severity = _gdr_severity(job)
    others = sum(bool(host.gdr_channels) for host in job.hosts.values())
    detail = f"It is on for {plural(others, 'other host')}." if others else ""
    for name, host in job.hosts.items():
        if not severity or not host.net_channels or host.gdr_channels:
            continue
        lines = job.seen.hosts[name].said("plain channel").values()
        found = claim("gdr-disabled", name, lines, detail)
        if host.transport == "efa":
            yield replace(found, severity=severity)
        elif host.transport in ("ib", "unknown"):
            yield replace(found, severity="info")


def _odd_ones(job: Job, id: str, kind: str, label: str) -> Iterator[Claim]:
    """Claims on the hosts that depart from the most common value; on all, if there is a tie."""
    if len(job.hosts) < 2:
        return
    values = {
        v: named for v, hosts in job.said(kind).items() if (named := list(filter(None, hosts)))
    }
    hosts = {host for named in values.values() for host in named}
    if len(values) < 2 or all(len(named) == len(hosts) for named in values.values()):
        return
    if all(job.span_of(host) == "one node" for host in hosts):
        return
    parts = [f"{value} on {name_list(named, 3)}" for value, named in values.items()]
    detail = f"{label}: {'; '.join(parts[:4])}."
    sizes = Counter(map(len, values.values()))
    for value, named in list(values.items())[sizes[max(sizes)] == 1 :]:
        for host in named:
            yield claim(id, host, [job.line(host, kind, value)], detail)


def _drift(job: Job) -> Iterator[Claim]:
    yield from _odd_ones(job, "version-mismatch", "nccl", "NCCL")
    for kind, label in (("plugin", "aws-ofi-nccl"), ("libfabric", "Libfabric")):
        for one in _odd_ones(job, "version-mismatch", kind, label):
            yield replace(one, severity="warning")
    if job.hardware is None and job.transport == "efa":
        for one in _odd_ones(job, "nic-count", "nics", "NICs"):
            yield replace(one, severity="warning")
    loaded = job.said("nccl")
    for version, hosts in job.said("nccl quoted").items():
        if loaded and version not in loaded:
            detail = f"PyTorch reports {version}, and {name_list(loaded)} was loaded."
            yield claim(
                "bundled-nccl", hosts[0], [job.line(hosts[0], "nccl quoted", version)], detail
            )


def _is_local(interface: str) -> bool:
    return interface == "lo" or interface.startswith(("docker", "veth", "virbr", "br-"))


def _interfaces(job: Job) -> Iterator[Claim]:
    yield from _odd_ones(job, "interface-mismatch", "interface", "Interfaces")
    for interface, hosts in job.said("interface").items():
        if _is_local(interface):
            for host in _spanning(job, hosts):
                line = job.line(host, "interface", interface)
                yield claim("interface-local", host, [line], f"It chose {interface}.")


def _spanning(job: Job, hosts: Collection[str]) -> list[str]:
    """Those that are shown, not just assumed, to work with other nodes."""
    return [
        host
        for host in hosts
        if job.span_of(host) == "many nodes"
        and (len(job.hosts) - (UNNAMED in job.hosts) > 1 or job.seen.hosts[host].nodes > 1)
    ]


def _wrong_results(job: Job) -> Iterator[Claim]:
    for table in job.seen.tables.tables:
        if table.wrong_rows or table.out_of_bounds:
            found = claim("wrong-results", job.seen.only_host or UNNAMED, [table.wrong_line])
            yield replace(found, count=table.wrong_rows or 1)
