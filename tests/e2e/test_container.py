"""--container, with the simulator's stand-in docker."""

G6 = ("--type", "g6e.12xlarge", "--count", 2)


def test_a_dry_run_warns_of_no_route_and_counts_the_image_and_the_burn(account):
    pulled, file = (
        account.accept(2, "--dry-run", *flags).json
        for flags in (("--container", "a/b", "--burn", "10m"), ("--container", "/fsx/a.sif"))
    )
    warned = ["no-registry-route" in [f["id"] for f in run["preflight"]] for run in (pulled, file)]
    assert warned == [True, False]
    assert pulled["estimate"]["seconds"] - file["estimate"]["seconds"] == 600 - 15


def test_one_image_passes_and_one_without_the_plugin_fails_with_no_node_blamed(account):
    account.may_leave_a_cluster = True
    up = account.run("up", *G6, "--container", "sim/train:efa")
    assert (up.code, up.ids()) == (0, [])
    assert "no-registry-route" not in up.ids("warning")
    assert "NCCL 2.27.5, plugin 1.18.0, libfabric 2.4" in up.finding("container-stack")["summary"]
    assert up.json["next_steps"][-1].startswith("docker run --gpus all --network host")
    tests = {test["name"]: (test["transport"], test["status"]) for test in up.json["tests"]}
    assert tests["container_split"] == tests["container_all_reduce"] == ("efa", "ok")

    run = account.run("verify", "--level", "quick", "--container", "sim/train:no-plugin")
    assert (run.code, run.ids(), len(run.nodes("good"))) == (1, ["container-no-plugin"], 2)
    assert account.shell('docker ps -a -q; ls "$EFALAUNCH_NODE_ROOT/tmp"') == ["", ""]
