"""What each EFA device's counters did across the tests."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from statistics import median

from efalaunch.checks.catalog.efa import COUNTERS, DEVICES
from efalaunch.checks.catalog.host import is_another_type
from efalaunch.checks.check import Check, Subject, error, fault, warning
from efalaunch.checks.readings import Answers, UnknownError
from efalaunch.model.findings import Finding
from efalaunch.util.text import name_list

#: Setting up connections sends a little. A test sends gigabytes.
IDLE_BYTES = 1 << 20
LOW_SHARE = 1 / 3
#: Retransmitting is how EFA balances paths, so only an outlier above this share is reported.
RETRANSMIT_SHARE = 0.01

TROUBLE = (
    "rx_drops",
    "retrans_timeout_events",
    "rdma_read_wr_err",
    "rdma_write_wr_err",
    "unresponsive_remote_events",
    "impaired_remote_conn_events",
)


def _growth(node: Subject) -> dict[str, dict[str, int]]:
    """By device and counter. One that is absent, or that went back, is left out."""
    return _growth_between(node.probe, node.latest)


@lru_cache(maxsize=1)
def _growth_between(first: Answers, last: Answers) -> dict[str, dict[str, int]]:
    """Several checks in a row ask about one node."""
    before, after = first[DEVICES].by_name, last[DEVICES].by_name
    return {
        name: {
            counter: new - old
            for counter, old, new in zip(COUNTERS, was.counters, after[name].counters, strict=True)
            if old is not None and new is not None and new >= old
        }
        for name, was in before.items()
        if name in after
    }


def _idle(node: Subject, moved: dict[str, int]) -> Iterator[Finding]:
    idle = [name for name, count in moved.items() if count < IDLE_BYTES]
    evidence = [f"{name}: {moved[name]:,} bytes" for name in idle]
    if idle and len(idle) == len(moved):
        yield error(
            "efa-idle",
            "No EFA device carried the tests' traffic.",
            "NCCL used another network: see the findings from its logs.",
            evidence,
        )
    elif idle:
        summary = f"EFA device {name_list(idle)} carried no traffic while the others did."
        # Only on GPUDirect types does each device sit beside a GPU that is bound to use it.
        if is_another_type(node) or (node.hardware and not node.hardware.gpudirect):
            remedy = "NCCL may choose fewer devices than this type has. Check the bandwidth."
            yield warning("efa-idle", summary, remedy, evidence)
        else:
            remedy = "Replace the node, unless FI_EFA_IFACE or a topology file hides the device."
            yield fault("efa-idle", summary, "replace", remedy, evidence)


def _judge_traffic(node: Subject) -> Iterator[Finding]:
    growth = _growth(node)
    if gone := [name for name in node.probe[DEVICES].by_name if name not in growth]:
        summary = f"EFA device {name_list(gone)} disappeared during the tests."
        present = ", ".join(growth) or "none"
        yield fault("efa-missing", summary, "replace", "Replace the node.", [f"present: {present}"])
    if not node.crossed:
        return
    moved = {
        name: min(counts["tx_bytes"], counts["rx_bytes"])
        for name, counts in growth.items()
        if "tx_bytes" in counts and "rx_bytes" in counts
    }
    yield from _idle(node, moved)
    usual = median(moved.values()) if moved else 0
    if low := [name for name, count in moved.items() if IDLE_BYTES <= count < LOW_SHARE * usual]:
        yield warning(
            "efa-uneven",
            f"EFA device {name_list(low)} carried far less traffic than the others.",
            "Replace the node if its split bandwidth is low too.",
            (f"{name}: {moved[name]:,} bytes, against a median of {usual:,.0f}" for name in low),
        )
    if silent := [name for name in growth if name not in moved]:
        raise UnknownError(f"the byte counters of {name_list(silent)} are absent or were reset")
    if not growth:
        raise UnknownError("the node has no EFA device")


def _retransmitted(node: Subject) -> list[float]:
    rows = [c for c in _growth(node).values() if "retrans_pkts" in c and c.get("tx_pkts")]
    if not rows:
        return []
    return [round(sum(c["retrans_pkts"] for c in rows) / sum(c["tx_pkts"] for c in rows), 3)]


def _judge_errors(node: Subject) -> Iterator[Finding]:
    grown = [
        (name, counter, counts[counter])
        for name, counts in _growth(node).items()
        for counter in TROUBLE
        if counts.get(counter)
    ]
    if grown:
        counters = name_list(dict.fromkeys(counter for _, counter, _ in grown), len(TROUBLE))
        finding = warning(
            "efa-errors",
            f"EFA error counters grew during the tests: {counters}.",
            "Run the tests again. A peer, or a test that was ended, may be the cause.",
            (f"{name} {counter}: +{count:,}" for name, counter, count in grown),
        )
        yield replace(finding, action="retest")
    for share in _retransmitted(node):
        if share > RETRANSMIT_SHARE:
            usual = median(node.peers.tally(_retransmitted).elements())
            if share > 10 * usual:
                yield warning(
                    "efa-retransmits",
                    "The node retransmitted far more of its EFA packets than most.",
                    "Run the tests again, and replace the node if its bandwidth is low too.",
                    [f"{share:.1%} of packets, against a median of {usual:.1%}"],
                )


TRAFFIC = Check(
    "the traffic on each EFA device",
    (DEVICES,),
    _judge_traffic,
    {
        "efa-missing": "Error: a device disappeared.",
        "efa-idle": f"Error: a device sent or received under {IDLE_BYTES >> 20} MiB although a "
        "split test finished. A warning where others worked and the type has no GPUDirect.",
        "efa-uneven": f"Warning: a device carried under {LOW_SHARE:.0%} of the node's median.",
    },
)
ERRORS = Check(
    "EFA's error counters",
    (DEVICES,),
    _judge_errors,
    {
        "efa-errors": f"Warning: growth in {', '.join(f'`{name}`' for name in TROUBLE)}, of "
        "those that the driver has.",
        "efa-retransmits": f"Warning: over {RETRANSMIT_SHARE:.0%} of packets sent again, and ten "
        "times the median node's share.",
    },
    decisive=False,
)
