"""Error counters that grew between two sweeps."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from efalaunch.checks.catalog.efa import COUNTERS, DEVICES
from efalaunch.checks.catalog.nvlink import LINK_ERRORS
from efalaunch.checks.catalog.traffic import RETRANSMIT_SHARE, TROUBLE
from efalaunch.checks.check import warning
from efalaunch.checks.probe import NodeFacts
from efalaunch.errors import UsageError
from efalaunch.model.findings import Finding
from efalaunch.util.jsondata import from_data, read_json

FINDING_IDS = ("efa-errors", "efa-retransmits", "nvlink-errors-growing")
FORMAT_VERSION = 1

# The allowances of aws/eks-node-monitoring-agent: a burst, and one more for each second.
ERROR_BURST = 100
RETRANSMIT_BURST = 1000

_MOST_BYTES = 64 << 20

Counts = dict[str, dict[str, int]]


@dataclass(frozen=True)
class Sample:
    """One node's counters, by device and then by name."""

    #: Seconds since 1970.
    at: float
    #: Another machine under the same name has other counters.
    instance_id: str | None
    efa: Counts
    #: By GPU. Those that stand at 0 are left out.
    nvlink: Counts


def sample_of(facts: NodeFacts, at: float) -> Sample:
    """The counters that the node reported."""
    devices = facts.answers.get(DEVICES)
    efa = {
        name: {c: n for c, n in zip(COUNTERS, device.counters, strict=True) if n is not None}
        for name, device in (devices.by_name.items() if devices else ())
    }
    links = {f"GPU {i}": counts for i, counts in (facts.answers.get(LINK_ERRORS) or {}).items()}
    return Sample(at, facts.instance_id, efa, links)


def judge_growth(before: Sample, now: Sample) -> Iterator[Finding]:
    """Only warnings: these counters also rise on the peers of a faulty node, and when a job dies.

    A counter that went back, as after a reboot, has not grown.
    """
    if before.instance_id != now.instance_id:
        return
    seconds = max(now.at - before.at, 0)
    errors, resent = [], []
    for device in filter(before.efa.__contains__, now.efa):
        old = before.efa[device]
        grown = {name: n - old[name] for name, n in now.efa[device].items() if name in old}
        errors += [
            f"{device} {name}: +{grown[name]:,} in {seconds:.0f} s"
            for name in TROUBLE
            if grown.get(name, 0) > ERROR_BURST + seconds
        ]
        again, sent = grown.get("retrans_pkts", 0), grown.get("tx_pkts", 0)
        if again > max(RETRANSMIT_BURST + seconds, RETRANSMIT_SHARE * sent):
            resent.append(f"{device}: {again:,} of {max(sent, again):,} packets")
    remedy = "A peer, or a job that died, may be the cause. If it goes on, verify these nodes."
    if errors:
        yield warning("efa-errors", "EFA's error counters are growing.", remedy, errors)
    if resent:
        summary = f"EFA is sending over {RETRANSMIT_SHARE:.0%} of its packets again."
        yield warning("efa-retransmits", summary, remedy, resent)
    links = [
        f"{gpu} {name}: +{more:,} in {seconds:.0f} s"
        for gpu in filter(before.nvlink.__contains__, now.nvlink)
        for name, count in now.nvlink[gpu].items()
        if (more := count - before.nvlink[gpu].get(name, 0)) > 0
    ]
    if links:
        remedy = "Replace the node if they keep growing."
        yield warning("nvlink-errors-growing", "NVLink's error counters grew.", remedy, links)


@dataclass(frozen=True)
class _Stored:
    version: int
    nodes: dict[str, Sample]


def load_samples(path: Path) -> dict[str, Sample]:
    """What the last command on this machine saw. A file that cannot be used is as good as none."""
    if not path.exists():
        return {}
    try:
        stored = from_data(_Stored, read_json(path, "counters", _MOST_BYTES), path)
    except UsageError:
        return {}
    return stored.nodes if stored.version == FORMAT_VERSION else {}


def save_samples(path: Path, samples: Mapping[str, Sample]) -> None:
    """Keep them for the next command, if there is room."""
    nodes = {name: vars(sample) for name, sample in samples.items()}
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text(json.dumps({"version": FORMAT_VERSION, "nodes": nodes}))
