"""The simulator's GPU faults are named exactly."""

import json
from dataclasses import replace

import pytest
from moto.ec2.models.instance_types import INSTANCE_TYPES

from efalaunch.compute.judge import Assessment
from efalaunch.compute.output import parse_output
from efalaunch.compute.subject import Subject
from efalaunch.model.record import Gpu
from efalaunch.sim.contract import Machine
from efalaunch.sim.node.compute import lines_of
from efalaunch.sim.node.gpus import gpu_uuid
from efalaunch.sim.node.node import Node
from tests.sim.nodes import BASE

FAULTS = {"slow-gpu": "gpu-slow", "slow-hbm": "gpu-slow", "silent-corruption": "gpu-wrong-results"}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "usr/local/cuda-13.0/lib64").mkdir(parents=True)
    (tmp_path / "usr/local/cuda-13.0/lib64/libcublas.so.13").touch()
    return tmp_path


def unbooted(root, seed, index, fault, kind):
    machine = Machine(
        instance_id=f"i-{index}",
        index=index,
        type_info=INSTANCE_TYPES[kind],
        image_name=BASE,
        addresses=("127.0.0.1",),
        efa_interfaces=1,
        public_key="",
        user_data=b"",
        faults=frozenset([fault] if fault else []),
        bad_paths=frozenset(),
    )
    return Node(machine, root, seed)


def measure(node, attempt):
    model = node.hardware.gpu.name
    gpus = [Gpu(n, model, "", gpu_uuid(node, n), "") for n in range(node.hardware.gpus)]
    lines = lines_of(node, {"seconds": 15, "gpus": [vars(gpu) for gpu in gpus]}, attempt)
    text = "".join(f"efalaunch-compute {json.dumps(line)}\n" for line in lines)
    return dict(zip(gpus, parse_output(text, gpus).values(), strict=True))


def check(root, count, faults, seed=0, kind="p5.48xlarge"):
    """The findings are those of the faults, which are given by node number, and no others."""
    nodes = {str(n): unbooted(root, seed, n, faults.get(n), kind) for n in range(count)}
    subjects = [Subject(n, *pair) for n in nodes for pair in measure(nodes[n], "first").items()]
    again = {name: measure(nodes[name], "again") for name in Assessment(subjects).to_retest()}
    subjects = [replace(s, retest=again[s.node][s.gpu]) if s.node in again else s for s in subjects]
    found = {(f.id, f.nodes, f.summary.partition(" (")[0]) for f in Assessment(subjects).findings()}
    weak = {n: f"GPU {nodes[str(n)].weak_gpu}" for n in faults}
    assert found == {(FAULTS[fault], (str(n),), weak[n]) for n, fault in faults.items()}


@pytest.mark.parametrize("fault", FAULTS)
def test_on_2_nodes(root, fault):
    for seed in range(10):
        check(root, 2, {seed % 2: fault}, seed)


def test_on_512_nodes(root):
    check(root, 512, dict(zip((7, 300, 511), FAULTS, strict=True)))


@pytest.mark.parametrize("kind", ["p4d.24xlarge", "p5en.48xlarge", "g5.8xlarge", "g4dn.12xlarge"])
def test_healthy_gpus_of_other_types_give_no_finding(root, kind):
    check(root, 2, {}, kind=kind)
