"""--container, with the simulator's stand-in docker."""

G6 = ("--type", "g6e.12xlarge", "--count", 2)


def test_one_image_passes_and_one_without_the_plugin_fails_with_no_node_blamed(account):
    account.may_leave_a_cluster = True
    up = account.run("up", *G6, "--container", "sim/train:efa")
    assert (up.code, up.ids()) == (0, [])
    assert "NCCL 2.27.5, plugin 1.18.0, libfabric 2.4" in up.finding("container-stack")["summary"]
    assert up.json["next_steps"][-1].startswith("docker run --gpus all --network host")
    tests = {test["name"]: (test["transport"], test["status"]) for test in up.json["tests"]}
    assert tests["container_split"] == tests["container_all_reduce"] == ("efa", "ok")

    run = account.run("verify", "--level", "quick", "--container", "sim/train:no-plugin")
    assert (run.code, run.ids(), len(run.nodes("good"))) == (1, ["container-no-plugin"], 2)
    assert account.shell('docker ps -a -q; ls "$EFALAUNCH_NODE_ROOT/tmp"') == ["", ""]
