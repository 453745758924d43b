"""Names the culprits of a hang: joins ranks to hosts, and to what else went wrong there."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from efalaunch.diagnosis.citation import safe
from efalaunch.diagnosis.hang import ras_stalls, timeouts, waiting
from efalaunch.diagnosis.hang.groups import groups_of, world_of
from efalaunch.diagnosis.hang.stall import Kind, Stall, Suspect, rank_list
from efalaunch.diagnosis.job import Claim, Job, claim
from efalaunch.diagnosis.observations import UNNAMED
from efalaunch.diagnosis.places import Places
from efalaunch.diagnosis.remedies import on_aws
from efalaunch.util.text import name_list, plural

PointsTo = Literal["hardware", "program", "unknown"]

_HARDWARE = {
    "gpu-ecc": "an uncorrectable GPU memory error",
    "nvlink-error": "an NVLink error",
    "gpu-xid": "a GPU error",
    "efa-device-hung": "a hung EFA device",
    "node-failure": "a node failure",
    "node-unreachable": "no answer over SSH",
}
#: These also follow from a fault elsewhere.
_SIGNS = {
    "network-error": "an error of the network device",
    "efa-counters": "growing EFA error counters",
    "cuda-error": "a CUDA error",
}
_PROGRAM = {
    "program-exception": "an exception",
    "out-of-memory": "that memory ran out",
    "process-crashed": "a crash",
    "process-killed": "a killed process",
}
_VERDICTS: dict[Kind, tuple[PointsTo, str]] = {
    "mismatch": ("program", "That points to the program."),
    "absent": ("program", "That points to the program: the call was never made."),
    "stuck": ("unknown", "The call was made, so it may be the GPU, the network or a hung kernel."),
    "silent": ("unknown", "Nothing here points to hardware, and most time-outs are the program's."),
}
_REMEDIES: dict[Kind, str] = {
    "mismatch": "Make every rank call the same collectives in the same order, with the same sizes "
    "and types. Look for a branch that depends on the rank or on its data.",
    "absent": "Find what that rank did instead: its own log, or `py-spy dump` while it hangs. The "
    "usual causes are data loading, a checkpoint, compilation and a branch on the rank or its "
    "data. A longer time-out helps only if it was just slow.",
    "stuck": "Look for an Xid in that host's `dmesg` and for an earlier error in that rank's log. "
    "If the same host is named in another job, test it with `efalaunch verify`.",
    "silent": "Read that rank's own log, and its host's `dmesg` for an Xid or the out-of-memory "
    "killer. If it still runs, `py-spy dump` shows where it is.",
}
_REMEDY_FOR_HARDWARE = "Take that host out of the job, and follow the remedy for its own error."
_WITH_DUMPS = (
    "To settle it, give the logs of all ranks and their flight-recorder dumps "
    "(TORCH_FR_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1; before PyTorch 2.8, "
    "TORCH_NCCL_TRACE_BUFFER_SIZE)."
)
_SECOND_READING = (
    "A running job shows this for a moment too. Ask RAS again after some seconds, and give both "
    "reports: what has not changed holds the job up."
)
_MAX_SUSPECTS_TOLD = 3


@dataclass(frozen=True)
class Culprit:
    """A rank that the others wait for."""

    #: Its rank in the whole job.
    rank: int
    host: str | None
    reason: str
    instance_id: str | None
    points_to: PointsTo

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        return asdict(self)


@dataclass(frozen=True)
class Hang:
    """What to add to the findings."""

    claims: list[Claim]
    culprits: list[Culprit]
    #: The sentence that names the first culprits, and the id of the finding that has it.
    headline: str = ""
    id: str = ""


def hang_of(job: Job, claims: list[Claim]) -> Hang:
    """Weigh dumps, RAS reports and watchdog lines, which are trusted in that order."""
    seen, places = job.seen, Places(job.seen)
    timed_out = any(one.id == "collective-timeout" and one.severity == "error" for one in claims)
    found: list[ras_stalls.RasStall] = []
    extra = []
    if seen.dumps:
        damaged = frozenset(seen.damaged_dumps)
        if not seen.moved and (stall := waiting.stall_in(seen.dumps, damaged)):
            differ = stall.doubt == "split" or any(s.kind == "mismatch" for s in stall.suspects)
            id = "collective-mismatch" if differ and not timed_out else "collective-timeout"
            found.append(ras_stalls.RasStall(id, stall, lasting=True))
        else:
            extra += _inconclusive(job)
    if seen.ras.readings and (
        ras := ras_stalls.stall_in(seen.ras.readings, places.rank_of, timed_out or bool(found))
    ):
        found.append(ras)
    world = max(
        [seen.world_size, seen.stated_size, *(reading.gpus for reading in seen.ras.readings)]
    )
    world = len(world_of(seen.dumps)) if seen.dumps else world
    if stall := timeouts.stall_in(seen.watchdog, world, places.hosts):
        found.append(ras_stalls.RasStall("collective-timeout", stall, lasting=True))
    if not found:
        return Hang(extra, [])
    best = min(found, key=lambda one: _weakness(one.stall))
    # The others are findings in their own right, but only one names culprits.
    extra += (
        _claim(one, one.stall.note if not one.stall.suspects else "", "", places)
        for one in found
        if one.id != best.id and not (one.stall.suspects and one.id == "collective-timeout")
    )
    if not best.stall.suspects:
        detail, remedy = _nobody(best, job, claims)
        return Hang([*extra, _claim(best, detail, remedy, places)], [])
    return _named(best, extra, claims, places, job)


def _weakness(stall: Stall) -> int:
    if stall.suspects:
        return int(all(suspect.kind == "silent" for suspect in stall.suspects))
    return 2 + (stall.doubt == "fragment")


def _inconclusive(job: Job) -> list[Claim]:
    dumps = job.seen.dumps
    if not any(dump.entries or dump.idle for dump in dumps.values()):
        detail = "They hold no entries."
    elif job.seen.moved or any(group.moving for group in groups_of(dumps)):
        detail = "They were taken at different moments of a job that was still moving."
    elif lacking := world_of(dumps) - dumps.keys():
        detail = (
            f"No rank waits in those that were read, but there is none of {rank_list(lacking)}."
        )
    else:
        return []
    return [claim("dumps-inconclusive", UNNAMED, [], detail)]


def _claim(found: ras_stalls.RasStall, detail: str, remedy: str, places: Places) -> Claim:
    stall = found.stall
    lines = [line for suspect in stall.suspects for line in suspect.evidence] or stall.evidence
    host = places.name_of(found.hosts[0]) if len(found.hosts) == 1 else UNNAMED
    return replace(
        claim(found.id, host, dict.fromkeys(lines), detail),
        severity="error" if found.lasting else "warning",
        remedy=remedy,
        count=0,
        leads=True,
        names_culprit=bool(stall.suspects),
    )


def _nobody(found: ras_stalls.RasStall, job: Job, claims: list[Claim]) -> tuple[str, str]:
    stall = found.stall
    if not found.lasting:
        return stall.note, _SECOND_READING
    if found.id in ("rank-unresponsive", "nccl-error"):
        return stall.note, ""
    detail = f"{stall.note} No rank can be named."
    if stall.doubt == "split":
        return detail, _REMEDIES["mismatch"] + f" {_WITH_DUMPS}" * (not job.seen.dumps)
    network = (
        "the security group's rules to and from itself"
        if on_aws(job, claims)
        else "that the nodes can reach each other"
    )
    at_the_start = (
        f"If this is the first collective across nodes, check {network}. On one node, try "
        "NCCL_P2P_DISABLE=1: broken peer-to-peer access hangs with no error."
    )
    if stall.doubt == "fragment" and job.seen.dumps:
        return detail, "To settle it, give the dumps of all ranks."
    if stall.doubt == "fragment":
        return detail, f"{_WITH_DUMPS} {at_the_start}"
    faults = [one for one in claims if one.id in _HARDWARE and one.severity == "error"]
    if faults:
        where = f" on {faults[0].host}" * bool(faults[0].host)
        detail += f" The logs show {_HARDWARE[faults[0].id]}{where}, which points to hardware."
    else:
        detail += " That points to a GPU, the network or a hung kernel, not to the order of calls."
    settle = "To settle it, add each node's `dmesg` and two RAS reports (`ncclras -v`)."
    return detail, f"{settle} {at_the_start}"


def _named(
    found: ras_stalls.RasStall, extra: list[Claim], claims: list[Claim], places: Places, job: Job
) -> Hang:
    culprits: dict[int, Culprit] = {}
    told: list[str] = []
    headline = remedy = ""
    by_host: dict[str, list[Claim]] = {}
    for one in claims:
        if one.id in _HARDWARE or one.id in _SIGNS or one.id in _PROGRAM:
            by_host.setdefault(places.key_of(one.host), []).append(one)
    for number, suspect in enumerate(found.stall.suspects):
        hosts = {rank: places.host_of(rank) for rank in suspect.ranks}
        verdicts = {
            host: _verdict(suspect, host, by_host, places, job) for host in set(hosts.values())
        }
        for rank, host in hosts.items():
            reason = safe(_sentence(suspect, [rank], [host]))
            culprit = Culprit(rank, host, reason, places.instance_of(host), verdicts[host][0])
            culprits.setdefault(rank, culprit)
        if number >= _MAX_SUSPECTS_TOLD:
            continue
        named = list(dict.fromkeys(hosts.values()))
        points_to, verdict = min((verdicts[host] for host in named), key=lambda v: v[0])
        sentence = f"Culprit: {_sentence(suspect, list(hosts), named)}."
        instances = [f"{h} is {i}." for h in named[:3] if (i := places.instance_of(h)) and i != h]
        told += (sentence, *instances, suspect.where, verdict)
        headline = headline or sentence
        remedy = remedy or (
            _REMEDY_FOR_HARDWARE if points_to == "hardware" else _REMEDIES[suspect.kind]
        )
    # A sentence that several suspects share is said once, after the last of them.
    detail = " ".join(reversed(dict.fromkeys(filter(None, reversed(told)))))
    ordered = sorted(culprits.values(), key=lambda culprit: culprit.rank)
    return Hang([*extra, _claim(found, detail, remedy, places)], ordered, headline, found.id)


def _sentence(suspect: Suspect, ranks: list[int], hosts: list[str | None]) -> str:
    where = f" on {name_list(filter(None, hosts), 3)}" if all(hosts) else ""
    waits = f"wait{'s' * (suspect.waiting == 1)} for {'it' if len(ranks) == 1 else 'them'}"
    tail = f"; {plural(suspect.waiting, 'rank')} {waits}" if suspect.waiting else ""
    return f"{rank_list(ranks)}{where} {suspect.deed}{tail}"


def _verdict(
    suspect: Suspect, host: str | None, by_host: dict[str, list[Claim]], places: Places, job: Job
) -> tuple[PointsTo, str]:
    """Whether the evidence points to hardware or to the program, and a sentence that says so."""
    there = by_host.get(places.key_of(host), []) if host else []
    there = [*there, *(one for one in by_host.get("", []) if one.rank in suspect.ranks)]
    source = f"The logs of {host}" if host else "Its logs"
    if suspect.kind == "mismatch":
        return _VERDICTS["mismatch"]
    grave = [one for one in there if one.severity == "error"]
    for id, what in _HARDWARE.items():
        if same := [one for one in grave if one.id == id]:
            codes = " ".join(dict.fromkeys(one.detail for one in same if id == "gpu-xid"))
            xids = codes or next((one.detail for one in grave if one.id == "gpu-xid"), "")
            return "hardware", f"{source} show {what}, which points to hardware. {xids}".strip()
    for one in grave:
        if one.id in _PROGRAM and one.rank in (None, *suspect.ranks):
            return "program", f"{source} show {_PROGRAM[one.id]}, which points to the program."
    signs = [_SIGNS[one.id] for one in there if one.id in _SIGNS]
    signs += ("an Xid that programs cause" for one in there if one.id == "gpu-xid")
    if places.instance_of(host) in job.seen.peers:
        signs.append("that its peers' EFA devices got no answer from it")
    if signs:
        shown = name_list(dict.fromkeys(signs))
        return "unknown", f"{source} show {shown}; that can be the program or the hardware."
    return _VERDICTS[suspect.kind]
