"""`accept` names the node at fault, and replaces it."""

import json


def causes(run):
    found = {}
    for finding in run.json["findings"]:
        for node in finding["nodes"] if finding["blames"] else ():
            found.setdefault(node, finding["id"])
    return found


def test_every_fault_that_a_node_shows_alone_is_named_and_the_rest_are_proven(account):
    expected = {
        "efa-missing": "efa-missing",
        "gpu-missing": "gpu-missing",
        "xid": "gpu-xid",
        "ecc": "gpu-ecc",
        "row-remap": "row-remap",
        "nvlink": "nvlink-error",
        "fabric-manager": "fabric-manager",
        "version-drift": "version-drift",
        "plugin-missing": "plugin-missing",
        "wrong-results": "wrong-results",
    }
    account.fault(*(f"{fault}@{index}" for index, fault in enumerate(expected)))
    run = account.accept(len(expected) + 2)
    assert (run.code, run.nodes("good")) == (1, ["node-10", "node-11"])
    for index, id in enumerate(expected.values()):
        named = [f["id"] for f in run.json["findings"] if f"node-{index}" in f["nodes"]]
        assert id in named
    assert len((run.folder / "hostfile").read_text().splitlines()) == 2


def test_faults_that_show_only_under_load_are_named_in_four_rounds(account):
    account.fault("slow-node@2", "slow-rail@3", "gdr-off@5", "throttle@8")
    run = account.accept(9)
    assert (run.code, run.json["pair_rounds"]) == (1, 4)
    assert causes(run) == {
        "node-2": "slow-node",
        "node-3": "slow-node",
        "node-5": "gdr-disabled",
        "node-8": "throttle",
    }
    assert len(run.nodes("good")) == 5


def test_a_soak_catches_a_flaky_node(account):
    account.fault("flaky@2")
    run = account.accept(4, "--level", "deep", "--soak", "6s")
    assert (run.code, run.nodes("bad")) == (1, ["node-2"])
    assert (run.folder / "nodes/node-0/dcgm.txt").exists()


def test_bad_nodes_and_a_bad_replacement_are_replaced_and_the_cluster_is_kept(account):
    account.may_leave_a_cluster = True
    account.fault("xid@0", "slow-rail@2", "slow-node@5")
    run = account.accept(5, "--replace", 4, "--keep")
    assert (run.code, account.launched) == (0, 8)
    assert causes(run) == {"node-0": "gpu-xid", "node-2": "slow-node", "node-5": "slow-node"}
    assert run.nodes("replaced") == ["node-0", "node-2", "node-5"]
    final = [test for test in run.json["tests"] if test["name"] == "all_reduce"][-1]
    assert sorted(final["nodes"]) == run.nodes("good")

    status = json.loads(account.simulator.run("efalaunch", "status", "--json").stdout)
    assert ([node["name"] for node in status["nodes"]], status["deadline"]) == (
        run.nodes("good"),
        None,
    )
    listed = {line.split()[0] for line in (run.folder / "hostfile").read_text().splitlines()}
    assert listed == {node["address"] for node in status["nodes"]}


def test_min_good_keeps_the_rest_when_a_slow_node_is_in_every_screening_pair(account):
    account.may_leave_a_cluster = True
    account.fault("slow-node@1")
    run = account.run("accept", "--type", "g6e.48xlarge", "--count", 3, "--keep", "--min-good", 2)
    assert (run.code, causes(run), len(account.alive) > 0) == (0, {"node-1": "slow-node"}, True)
    status = json.loads(account.simulator.run("efalaunch", "status", "--json").stdout)
    assert [node["name"] for node in status["nodes"]] == run.nodes("good") == ["node-0", "node-2"]
    assert account.run("verify", "--level", "quick").code == 0


def test_a_healthy_node_that_ec2_ends_during_a_replacement_is_replaced_too(account):
    account.fault("xid@0")
    simulator, out = account.simulator, account.folder / "out"
    argv = ("accept", "--type", "g4dn.8xlarge", "--count", 3, "--replace", 2, "--level", "quick")
    with simulator.start("efalaunch", *argv, "--out", out) as process:
        assert any("Checking each node" in line for line in process.stderr)
        healthy = simulator.ledger()["instances"][-1]
        simulator.hold(1)
        simulator.wait_held()
        simulator.client("ec2").terminate_instances(InstanceIds=[healthy])
        simulator.release()
        _, said = process.communicate(timeout=300)
    report = json.loads((out / "report.json").read_text())
    good = [node["name"] for node in report["nodes"] if node["status"] == "good"]
    assert (process.returncode, good) == (0, ["node-1", "node-3", "node-4"]), said
