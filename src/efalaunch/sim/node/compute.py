"""What the compute test would print on a node. tests/real holds it against the real program."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from efalaunch.sim.node.calls import Call
from efalaunch.sim.node.gpus import gpu_uuid
from efalaunch.sim.node.images import release
from efalaunch.sim.node.node import Node

#: Streaming multiprocessors, sustained TFLOPS, and GB/s within the GPU, by a word of its name.
#: Speeds are published for the A100-80, H100 and H200; the others are estimates.
_MODELS = {
    "V100": (80, 95, 780),
    "A100-SXM4-40GB": (108, 265, 1350),
    "A100": (108, 270, 1700),
    "H100": (132, 730, 2970),
    "H200": (132, 730, 4150),
    "T4": (40, 25, 240),
    "A10G": (80, 62, 480),
    "L40S": (142, 210, 650),
    "L4": (58, 55, 230),
    "RTX": (188, 400, 1400),
}
_NEWER = (148, 1500, 6500)
#: Healthy GPUs lie within this share of the usual figure, either way, and repeat theirs closely.
_SPREAD, _NOISE = 0.025, 0.003
#: A burn passes this many times faster than the clock.
_HASTE = 60


def gpu_compute(call: Call) -> int:
    """Be the node program, whose one argument is its settings."""
    node, settings = call.node, json.loads(call.argv[1])
    indexes = range(len(node.gpu_slots))
    seconds = settings["warm_up"] + settings["seconds"]
    if seconds >= _HASTE:
        with node.gpus.held(call.pid, "python3", indexes):
            if call.killed(seconds / _HASTE):
                return 143
    lines = list(lines_of(node, settings, attempt=call.cwd.name))
    if any("tflops" in line for line in lines):
        node.gpus.ran(indexes, seconds)
    call.out("".join(f"efalaunch-compute {json.dumps(line)}\n" for line in lines))
    return 0


def lines_of(node: Node, settings: dict[str, Any], attempt: str) -> Iterator[dict[str, object]]:
    """Its output. Each `attempt` has noise of its own."""
    yield {"format": 1}
    libraries = node.root.glob("usr/local/cuda-*/lib64/libcublas.so.*")
    library = max(libraries, key=lambda path: release(path.parts[-3][5:]), default=None)
    if library is None:
        yield {"error": "no folder has libcudart and libcublas"}
        return
    major, minor = release(library.parts[-3][5:])
    yield {"cuda": 1000 * major + 10 * minor, "library": str(library)}
    own = {gpu_uuid(node, index): index for index in range(len(node.gpu_slots))}
    for gpu in settings["gpus"]:
        about = {"gpu": gpu["uuid"], "step": "start"}
        if gpu["uuid"] not in own:
            yield about | {"error": "cudaSetDevice failed: cudaErrorNoDevice"}
        elif node.fabric_manager == "failed":
            yield about | {"error": "cudaSetDevice failed: cudaErrorSystemNotReady"}
        else:
            cublas = 10000 * major + 100 * minor
            steps = _steps(node, own[gpu["uuid"]], cublas, settings["seconds"], attempt)
            yield from (about | {"step": step} | found for step, found in steps.items())


def _steps(
    node: Node, index: int, cublas: int, seconds: float, attempt: str
) -> dict[str, dict[str, object]]:
    model = node.hardware.gpu
    assert model
    processors, tflops, memory = next((v for k, v in _MODELS.items() if k in model.name), _NEWER)
    # A p5's GPUs reach the host through eight lanes of PCIe 4.
    narrow = node.hardware.instance_type.startswith(("p5.", "p5e."))
    host = 14.2 if narrow else 0.1 * 2**model.pcie_generation * model.pcie_width
    nature, luck = node.dice("compute", index), node.dice("compute", index, attempt)

    def has(fault: str) -> bool:
        return index == node.weak_gpu and node.has(fault)

    def measured(usual: float) -> float:
        return usual * (1 + nature.uniform(-_SPREAD, _SPREAD) + luck.uniform(-_NOISE, _NOISE))

    def hashes(*problems: str) -> dict[str, list[str]]:
        return {name: [_hash(model.name, cublas, name)] for name in problems}

    ampere = release(model.capability) >= (8, 0)
    precisions = ("bf16", "fp16", "tf32", "fp32", "fp64") if ampere else ("fp16", "fp32", "fp64")
    products = hashes(*(f"{each}-{spread}" for each in precisions for spread in ("narrow", "wide")))
    if has("silent-corruption"):
        # One unit gets one bit wrong, in one of the two products of the inputs that provoke it.
        provoking = node.dice("corruption").choice(list(products))
        products[provoking] = sorted([*products[provoking], _hash(luck.random())])
    start = measured(tflops) * (0.8 if has("slow-gpu") else 1)
    # Slowdowns come in bursts, and more often as the heat builds.
    fade = (0.89 if seconds >= _HASTE else 0.97) if has("throttle") else 0.995
    return {
        "start": {"processors": processors, "cublas": cublas, "precision": precisions[0]},
        "host": {"host_gbs": measured(host)},
        "memory": {
            "memory_gbs": measured(memory) * (0.75 if has("slow-hbm") else 1),
            "hashes": hashes("copy"),
        },
        "load": {
            "start_tflops": start,
            "tflops": start * fade,
            "seconds": seconds,
            "hashes": hashes("load"),
        },
        "products": {"hashes": products},
    }


def _hash(*inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
