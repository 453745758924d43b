"""--container under real Docker and real Apptainer. With no GPU, the image runs gloo."""

import _thread
import base64
import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from efalaunch.containers.pull import Pulled, pull_script, read_pull
from efalaunch.containers.reference import parse_reference
from efalaunch.diagnosis.reader import read_log
from tests.real.image import TAG
from tests.real.runtimes import ECR, NODES, PASSWORD, Nodes, RealCluster


@pytest.fixture(scope="module")
def nodes():
    with closing(Nodes()) as started:
        yield started


@pytest.fixture(params=["docker", "apptainer"])
def image(request, nodes):
    return nodes.sif() if request.param == "apptainer" else request.getfixturevalue("in_docker")


@pytest.fixture(scope="module")
def in_docker(nodes):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda node: nodes.sh(node, f"docker load -qi '{nodes.archive}'"), NODES))
    return TAG


@pytest.fixture(scope="module")
def registry(nodes):
    program = Path(__file__).with_name("registry.py")
    argv = ["nsenter", f"--target={nodes.pid}", "--net", sys.executable, program, PASSWORD]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"up\n"
        yield
        process.terminate()


@contextmanager
def once_ranks_run(nodes, act):
    """Gives a list, which has the ranks once both nodes have one and `act` has been called."""
    seen, over = [], threading.Event()

    def watch():
        while not over.wait(0.2):
            if len(ranks := nodes.processes("torch_perf.py")) == len(NODES):
                seen.extend(ranks)
                return act()
        return None

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield seen
    finally:
        over.set()
        watcher.join()


def freeze(nodes):
    """Stop what starts the ranks, so that no container can end by itself."""
    for node, pid in nodes.processes("ranks.py"):
        nodes.run(node, f"grep -q python /proc/{pid}/comm && kill -STOP {pid}", root=True)


def test_ranks_meet_across_containers_and_gloo_proves_nothing(nodes, image, tmp_path):
    cluster = RealCluster(tmp_path, nodes)
    run = cluster.test(image)
    found = [finding for finding in run.record.findings if finding.severity != "info"]
    assert (run.verdict, [f.id for f in found]) == ("inconclusive", ["container-unproven"]), found
    assert (run.nodes("good"), run.record.next_steps) == ([0, 1], ())
    (table,) = read_log(cluster.folder / "tests/container-all_reduce_split.out").tables
    assert [rank.host for rank in table.ranks] == ["ip-10-1-0-1", "ip-10-1-0-2"]
    assert (table.complete, table.out_of_bounds, len(table.rows)) == (True, 0, 2)
    assert "PyTorch 2.13.0" in run.finding("container-stack").summary
    assert nodes.left_over() == []


def test_nothing_outlives_a_time_out(nodes, in_docker, tmp_path):
    # The shortest deadline by which the ranks have started depends on the load.
    for seconds in (5, 25, 125):
        with once_ranks_run(nodes, lambda: None) as ranks:
            cluster = RealCluster(tmp_path / str(seconds), nodes)
            run = cluster.test(in_docker, env=("HANG=1",), test_timeout=seconds)
        assert nodes.left_over() == []
        if ranks:
            break
    assert ranks
    assert (run.verdict, run.nodes("good")) == ("inconclusive", [0, 1])
    assert "had not all started" in run.finding("container-not-started").summary


def test_nothing_outlives_an_interrupt_even_if_it_has_stopped(nodes, image, tmp_path):
    def interrupt():
        freeze(nodes)
        _thread.interrupt_main()

    # A shell starts its background jobs with this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with once_ranks_run(nodes, interrupt), pytest.raises(KeyboardInterrupt):
        RealCluster(tmp_path, nodes).test(image, env=("HANG=1",))
    assert nodes.left_over() == []


def test_an_interpreter_that_the_image_lacks_is_named(nodes, image, tmp_path):
    run = RealCluster(tmp_path, nodes).test(image, container_python="/opt/conda/bin/python")
    assert (run.verdict, run.ids("warning")) == ("inconclusive", ["container-no-pytorch"])
    assert "/opt/conda/bin/python" in run.finding("container-no-pytorch").evidence[0]


@pytest.mark.parametrize("runtime", ["docker", "apptainer"])
@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        (f"{ECR}/train:v1", None),
        (f"{ECR}/train:v2", "name and tag"),
        ("localhost/train:v1", "log in on the nodes"),
        ("localhost:1/train:v1", "a route to the registry"),
    ],
)
def test_a_pull_from_a_private_registry(nodes, registry, runtime, name, remedy):
    node, script = NODES[0], pull_script(parse_reference(name), [runtime], "/home/work")
    nodes.sh(node, "rm -rf /home/work; mkdir /home/work")
    outcome = nodes.run(node, script)
    pulled = read_pull(str(outcome.exit_code), outcome.stdout, outcome.stderr)
    if remedy:
        assert remedy in pulled.remedy, outcome
    else:
        assert isinstance(pulled, Pulled), outcome
    login = base64.b64encode(f"AWS:{PASSWORD}".encode()).decode()
    for secret in (PASSWORD, login):
        assert secret not in json.dumps([script, outcome.stdout, outcome.stderr])
        assert nodes.run(node, f"grep -rlF {secret} /home").stdout == ""
