"""Made-up run records of any size, with seeded noise."""

import random
from dataclasses import fields, is_dataclass, replace
from datetime import UTC, datetime, timedelta

from efalaunch.model import record as model
from efalaunch.model.findings import Finding, verdict_of
from efalaunch.model.record import Gpu, GpuFigures, NodeRecord, Phase, Row, RunRecord

START = datetime(2026, 3, 1, 9, 30, tzinfo=UTC)
VERSIONS = {
    "kernel": "6.8.0-1029-aws",
    "driver": "570.172.08",
    "cuda": "12.8",
    "nccl": "2.27.7",
    "plugin": "1.16.2",
    "libfabric": "2.1.0",
}
PROOF = (
    "NET/OFI Initializing aws-ofi-nccl 1.16.2",
    "NET/OFI Selected provider is efa, fabric is efa-direct (found 32 nics)",
    "Using network Libfabric",
    "Channel 00/0 : 8[0] -> 0[0] [receive] via NET/Libfabric/0/GDRDMA",
)
#: Name, split, healthy peak, floor and ceiling.
COLLECTIVES = (
    ("all_reduce", False, 365.0, 280.0, 400.0),
    ("all_gather", False, 360.0, 280.0, 400.0),
    ("reduce_scatter", False, 358.0, 280.0, 400.0),
    ("alltoall", False, 48.0, None, 56.0),
    ("all_reduce_split", True, 46.0, 35.0, 50.0),
    ("alltoall_split", True, 43.0, 30.0, 50.0),
)
AWKWARD = (
    '<img id="made" src="x"></title></svg></pre>]]>&amp; "\' {{7*7}} [red]x[/b] '
    "| `tick` *star* [a](b) @you :tada:\n# line\r\x00\x1b[2J\x07\u202e\ud800 \u65e5\u672c"
)


def node(index, status="good", **changes):
    fields = {
        "address": f"10.0.{index // 250}.{index % 250 + 4}",
        "topology": ("nn-top", f"nn-spine{index // 128}", f"nn-leaf{index // 16:013x}"),
        "versions": dict(VERSIONS),
        "proof": tuple(f"ip-10-0-0-{index}:41:97 [0] NCCL INFO {line}" for line in PROOF),
        "gpus": tuple(
            Gpu(g, "NVIDIA H100", f"0000:{g + 0x53:x}:00.0", f"GPU-{index}-{g}", f"16{index}0{g}")
            for g in range(8)
        ),
        "efa_devices": tuple(f"rdmap{79 + d}s0" for d in range(32)),
    }
    return NodeRecord(f"node-{index}", f"i-{index + 0xA0:017x}", status, **fields | changes)


def job(name, nodes, peak, test_id=None, scope="cluster", status="ok", powers=(33,), **more):
    shares = {2**power: 2**power / (2**power + 2**25) for power in powers}
    top = max(shares.values(), default=1)
    rows = tuple(
        Row(size, round(peak * share / top, 2), peak * share / 2, 900.0)
        for size, share in shares.items()
        if peak is not None
    )
    return model.TestRecord(
        name=name,
        nodes=tuple(nodes),
        transport=more.pop("transport", "efa"),
        peak_busbw=peak,
        id=test_id or name,
        scope=scope,
        status=status,
        rows=rows,
        command=f"mpirun -N 8 -x FI_PROVIDER=efa {name}_perf -b 8 -e 8G -a 3",
        started_at=START + timedelta(minutes=3),
        seconds=12.5,
        **more,
    )


def slow_finding(index):
    return Finding(
        "slow-node",
        "error",
        f"node-{index} is 20% slower than its peers with every partner.",
        "Replace it, and send AWS the support bundle.",
        (f"node-{index}",),
        ("36.8 GB/s against 46.0 GB/s for the upper quartile",),
        "replace",
        blames=True,
    )


def run(count=4, slow=(), rounds=None, findings=(), **changes):
    """A standard run in which the nodes numbered in `slow` were found out."""
    noise = random.Random(count)
    names = [f"node-{index}" for index in range(count)]
    bad = {f"node-{index}" for index in slow}
    rounds = rounds or (4 if slow else 2)
    tests = [
        job("node_all_reduce", [n], round(noise.gauss(470, 3), 2), f"one-{n}", "node", floor=380.0)
        for n in names
    ]
    for number in range(1, rounds + 1):
        order = noise.sample(names, count)
        for pair in zip(order[::2], order[1::2], strict=False):
            hurt = not bad.isdisjoint(pair)
            if number not in (3, 4) or hurt:
                peak = round(noise.gauss(46, 0.4) * (0.8 if hurt else 1), 2)
                test_id, status = f"pair-{number}-{pair[0]}", "slow" if hurt else "ok"
                limits = {"round": number, "split": True, "floor": 35.0, "ceiling": 50.0}
                tests.append(job("pair", pair, peak, test_id, "pair", status, **limits))
    good = [name for name in names if name not in bad]
    tests += [
        job(name, good, peak, powers=range(3, 34, 2), split=split, floor=floor, ceiling=ceiling)
        for name, split, peak, floor, ceiling in COLLECTIVES
    ]
    found = (*map(slow_finding, slow), *findings)
    hourly = 55.04 * count
    record = RunRecord(
        verdict=verdict_of(found),
        endpoint=None,
        nodes=tuple(node(i, "bad" if i in slow else "good") for i in range(count)),
        tests=tuple(tests),
        pair_rounds=rounds,
        findings=found,
        level="standard",
        started_at=START,
        finished_at=START + timedelta(seconds=520),
        cluster="train",
        instance_type="p5.48xlarge",
        context={
            "account": "123456789012",
            "region": "us-east-2",
            "zone_id": "use2-az1",
            "image_id": "ami-0aaa",
            "image_name": "Deep Learning Base AMI 20260220",
        },
        phases=tuple(
            Phase(name, seconds, hourly * seconds / 3600)
            for name, seconds in (("launch", 190), ("checks", 20), ("tests", 250), ("down", 60))
        ),
        hourly_usd=hourly,
        cluster_state="removed",
        next_steps=("efalaunch report efalaunch-runs/train --support-bundle",) if slow else (),
        tool_version="0.1.0",
    )
    return replace(record, **changes)


def with_gpus(record, shares=None, speed=1.0, end_over_start=1.0):
    """The record with figures for every GPU. `shares` slows some, by node number and index."""
    noise = random.Random(0)

    def figures(number, gpu):
        usual, memory, host = (round(noise.uniform(0.975, 1.025), 3) for _ in range(3))
        share = (shares or {}).get((number, gpu.index), usual)
        return GpuFigures(
            index=gpu.index,
            uuid=gpu.uuid,
            status="slow" if share < 0.85 else "suspect" if share < 0.9 else "ok",
            results="agreed",
            precision="bf16",
            tflops=700 * share * speed,
            memory_gbs=2900 * memory,
            host_gbs=14 * host,
            tflops_share=share,
            memory_share=memory,
            host_share=host,
            load_seconds=15.0,
            end_over_start=end_over_start,
        )

    nodes = (
        replace(each, compute=tuple(figures(number, gpu) for gpu in each.gpus))
        for number, each in enumerate(record.nodes)
    )
    return replace(record, nodes=tuple(nodes))


_CHOICES = {
    "verdict",
    "status",
    "results",
    "severity",
    "action",
    "transport",
    "scope",
    "cluster_state",
}


def with_text(value, text):
    """The same record with `text` added to every free string, keys included."""
    if isinstance(value, str):
        return value + text
    if isinstance(value, tuple):
        return tuple(with_text(item, text) for item in value)
    if isinstance(value, dict):
        return {key + text: item + text for key, item in value.items()} | value
    if is_dataclass(value):
        free = [field.name for field in fields(value) if field.name not in _CHOICES]
        return replace(value, **{name: with_text(getattr(value, name), text) for name in free})
    return value


def awkward(text=AWKWARD):
    record = run(6, slow=[1], endpoint="http://127.0.0.1:5000")
    return with_text(with_gpus(record, {(1, 3): 0.8}), text)


def unfinished():
    return run(complete=False, cluster_state="running")


def inconclusive():
    gap = Finding(
        "unreachable",
        "warning",
        "node-2 did not answer over SSH within 300s.",
        "Check the node, then verify again.",
        ("node-2",),
        action="retest",
        unproven=True,
    )
    nodes = (node(0), node(1), node(2, "unknown", proof=(), versions={}), node(3))
    return run(findings=[gap], nodes=nodes)


def replaced():
    record = run(7, slow=[1])
    nodes = list(record.nodes)
    nodes[1] = node(1, "replaced", replaced_by="node-6")
    history = replace(record.findings[0], severity="info", remedy="", action=None)
    return replace(record, verdict="pass", nodes=tuple(nodes), findings=(history,))


def empty():
    return RunRecord("inconclusive", None, (), (), 0, (), "quick", START, START, complete=False)
