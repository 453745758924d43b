"""The text of a case for AWS Support."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from efalaunch.model.record import NodeRecord, RunRecord, TestRecord
from efalaunch.report import digest, gpus
from efalaunch.report.case import Case
from efalaunch.report.words import (
    TEST_STATUS,
    evidence,
    facts,
    history,
    measured,
    moment,
    node_ranges,
    one_line,
    rate,
    size,
)
from efalaunch.util.text import name_list, plural

#: The most that the Support API's CreateCase takes in communicationBody.
MAX_CHARACTERS = 8000


@dataclass(frozen=True)
class _Room:
    """How much of each list to give."""

    items: int
    suspects: int
    devices: bool
    line: int


_WHOLE = _Room(10**6, 10**6, True, 20_000)
_SHRINKING = (
    _Room(12, 100, True, 1500),
    _Room(6, 100, True, 1000),
    _Room(6, 100, False, 1000),
    _Room(3, 60, False, 500),
    _Room(2, 20, False, 300),
)


def render_ticket(record: RunRecord, case: Case) -> str:
    """Text that fits one case. What does not fit is left to details.txt."""
    for room in _SHRINKING:
        text = _render(record, case, room)
        if len(text) <= MAX_CHARACTERS:
            return text
    rest = "\n\nThe rest is in details.txt in the attached archive.\n"
    return text[: MAX_CHARACTERS - len(rest)].rpartition("\n")[0] + rest


def render_details(record: RunRecord, case: Case) -> str:
    """The same text with nothing left out."""
    return _render(record, case, _WHOLE)


def _render(record: RunRecord, case: Case, room: _Room) -> str:
    ids = {node.name: node.instance_id or node.name for node in record.nodes}
    sections = {
        "": _opening(record, case),
        "Request": [_request(record, case)],
        "Impact": _impact(record, case),
        "Where": _where(record),
        "Suspect instances" if case.blamed else "Instances": _suspects(case, room),
        "Their partners in pair tests": _some([_instance(n) for n in case.partners], room.items),
        "Findings": _findings(case, room),
        "Measured against expected bus bandwidth": _measurements(case, ids, room),
        "Compute test, with each figure's share of its peers'": _compute(record, case, ids, room),
        "Versions": _versions(record, case, room),
        "Exact command, with its environment": _some(_commands(case), room.items // 6 or 1),
        "Already tried": _tried(case, ids, room),
        "Attached": [
            "An archive with details.txt (this text in full, with GPU serials and EFA devices), "
            "report.json, and each of these nodes' probe, counters, compute test and NCCL logs."
        ],
    }
    blocks = []
    for title, content in sections.items():
        if lines := [_line(line, room.line) for line in content]:
            blocks.append("\n".join([title.upper(), *lines] if title else lines))
    return "\n\n".join(blocks) + "\n"


def _line(text: str, most: int) -> str:
    return ("  " if text.startswith("  ") else "") + one_line(text, most)


def _some(lines: Sequence[str], most: int) -> list[str]:
    left = len(lines) - most
    return [*lines[:most], *([f"({left:,} more in details.txt)"] if left > 0 else [])]


def _opening(record: RunRecord, case: Case) -> Iterator[str]:
    if note := digest.endpoint_note(record):
        yield f"{note}. Do not send this to AWS Support."
    count = len(case.suspects if case.blamed else digest.final_nodes(record))
    what = plural(count, f"{record.instance_type or 'GPU'} instance")
    place = record.context.get("zone_id") or record.context.get("region")
    verdict = "fail" if case.blamed else digest.standing(record)
    outcome = {"pass": "passed", "fail": "failed", "inconclusive": "inconclusive"}[verdict]
    yield f"Subject: EFA acceptance test {outcome} on {what}" + (f" in {place}" if place else "")


def _request(record: RunRecord, case: Case) -> str:
    if case.blamed:
        names = name_list([node.instance_id or node.name for node in case.suspects], 6)
        return (
            f"Please check the hardware and the EFA network of {names}, take any faulty host out "
            "of service, and tell us when healthy capacity can take its place."
        )
    if digest.standing(record) == "pass":
        return "This run passed. It is sent for comparison, and needs no action."
    return (
        "No single instance is to blame. Please check the EFA network between the instances "
        "below, and tell us whether the cause is on your side or in our set-up."
    )


def _impact(record: RunRecord, case: Case) -> Iterator[str]:
    yield f"{digest.headline(record)} ({digest.subject(record)})"
    if record.verdict == "fail":
        yield "The cluster cannot be signed off for distributed training."
    yield f"Run: {moment(record.started_at)} to {moment(record.finished_at)}"
    if starts := [t.started_at for t in case.tests if t.status != "ok" and t.started_at]:
        yield f"Failing tests started: {moment(min(starts))} to {moment(max(starts))}"
    if record.cluster_state:
        ended = record.cluster_state != "running"
        yield "The cluster " + ("was torn down after the run." if ended else "was left running.")


def _where(record: RunRecord) -> list[str]:
    about = {"instance_type": record.instance_type} | facts(record.context)
    return [f"{key.replace('_', ' ')}: {value}" for key, value in about.items() if value]


def _instance(node: NodeRecord) -> str:
    about = [node.name, node.address, " > ".join(node.topology)]
    return f"{node.instance_id or 'no instance id'} ({', '.join(filter(None, about))})"


def _suspects(case: Case, room: _Room) -> list[str]:
    if not room.devices:
        return _some([_instance(node) for node in case.suspects], room.suspects)
    lines = []
    for node in case.suspects:
        lines.append(_instance(node))
        lines += [
            f"  GPU {gpu.index}: {gpu.name}, bus {gpu.bus_id}, serial {gpu.serial}, {gpu.uuid}"
            for gpu in node.gpus
        ]
        lines += [f"  EFA devices: {' '.join(node.efa_devices)}"] if node.efa_devices else []
    return lines


def _findings(case: Case, room: _Room) -> Iterator[str]:
    for finding in case.findings[: room.items]:
        where = f" on {node_ranges(finding.nodes)}" if finding.nodes else ""
        kind = "waived" if finding.waived else finding.severity
        yield f"{kind} {finding.id}{where}: {finding.summary}"
        yield from _some([f"  {line}" for line in evidence(finding)], room.items)
    if (left := len(case.findings) - room.items) > 0:
        yield f"({left:,} more in details.txt)"


def _measurements(case: Case, ids: dict[str, str], room: _Room) -> Iterator[str]:
    yield from _some([_measurement(test, ids) for test in case.tests], room.items)
    if case.control:
        yield f"Healthy control: {_measurement(case.control, ids)}"
    else:
        yield "Healthy control: this run has no healthy pair apart from these instances."


def _measurement(test: TestRecord, ids: dict[str, str]) -> str:
    who = " and ".join(ids.get(name, name) for name in test.nodes[:2])
    who = who if len(test.nodes) <= 2 else plural(len(test.nodes), "instance")
    best = max((r for r in test.rows if measured(r.busbw)), key=lambda r: r.busbw, default=None)
    figure = f"{rate(test.peak_busbw)} GB/s" if measured(test.peak_busbw) else "no result"
    parts = [figure + (f" at {size(best.size)}" if best else ""), TEST_STATUS[test.status]]
    parts += [f"over {test.transport}"] if test.transport != "efa" else []
    parts += [f"our provisional floor {rate(test.floor)}"] if measured(test.floor) else []
    parts += [f"ceiling {rate(test.ceiling)}"] if measured(test.ceiling) else []
    label = test.name + (f" round {test.round}" if test.round else "")
    return f"{label}, {who}: {', '.join(parts)}"


def _compute(record: RunRecord, case: Case, ids: dict[str, str], room: _Room) -> list[str]:
    """The suspects' GPUs that stood out come first. Their others are for details.txt."""
    everyone = gpus.gpus_of(record.nodes)
    if not (usual := gpus.medians(everyone)):
        return []
    own = [(node, gpu) for node in case.suspects for gpu in node.compute]
    lines = [
        f"{ids[node.name]} GPU {gpu.index} ({gpu.uuid}), {gpus.STATUS[gpu.status]}: "
        + ", ".join(f"{m.name} {gpus.figure(m, gpu, unit=True)}" for m in gpus.METRICS)
        for node, gpu in sorted(own, key=lambda each: each[1].status == "ok")
        if gpu.status != "ok" or room is _WHOLE
    ]
    summary = f"Medians: {usual}. {gpus.vote_note(everyone)}."
    return [summary, *_some(lines, room.items)]


def _versions(record: RunRecord, case: Case, room: _Room) -> list[str]:
    usual = {
        name: counts.most_common(1)[0][0]
        for name, counts in digest.usual_versions(record.nodes).items()
    }
    odd = [
        f"{node.instance_id or node.name} differs: {name} {version}"
        for node in (*case.suspects, *case.partners)
        for name, version in node.versions.items()
        if version and version != usual[name]
    ]
    common = ", ".join(f"{name} {version}" for name, version in usual.items())
    return [common, *_some(odd, room.items)] if usual else []


def _commands(case: Case) -> list[str]:
    first: dict[str, str] = {}
    for test in case.tests:
        if test.command:
            first.setdefault(test.name, f"{test.id}: {test.command}")
    return list(first.values())


def _tried(case: Case, ids: dict[str, str], room: _Room) -> list[str]:
    lines = []
    for node in case.suspects:
        pairs = [test for test in case.tests if test.scope == "pair" and node.name in test.nodes]
        partners = {name for test in pairs for name in test.nodes} - {node.name}
        steps = []
        if pairs:
            amiss = sum(test.status != "ok" for test in pairs)
            tried = f"{plural(len(pairs), 'pair test')} with {plural(len(partners), 'partner')}"
            steps.append(f"{tried}, of which {amiss} fell short")
        if node.status == "replaced":
            heir = node.replaced_by and ids.get(node.replaced_by, node.replaced_by)
            steps.append(history(replace(node, replaced_by=heir)))
        lines += [f"{ids[node.name]}: {'; '.join(steps)}."] if steps else []
    return _some(lines, room.items)
