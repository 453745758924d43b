"""`accept` on healthy clusters, and on clusters whose fault is in every node."""

import json
import signal

import pytest

from tests.e2e.account import P5

OLD_IMAGE = "Deep Learning AMI GPU PyTorch 2.0.? (Amazon Linux 2) ????????"


def test_a_healthy_cluster_passes_with_proof_and_nothing_is_left(account):
    done = account.simulator.run("efalaunch", "accept", *P5, "--count", 2, cwd=account.folder)
    assert done.returncode == 0, done.stdout + done.stderr
    (folder,) = (account.folder / "efalaunch-runs").iterdir()
    for expected in ("PASS", "Not real AWS", "provider is efa", "GDRDMA", "GB/s", folder.name):
        assert expected in done.stdout
    assert len(done.stdout.splitlines()) < 24
    assert (account.launched, account.alive) == (2, [])

    report = json.loads((folder / "report.json").read_text())
    assert (report["verdict"], report["pair_rounds"], report["findings"]) == ("pass", 2, [])
    assert {test["transport"] for test in report["tests"]} == {"efa"}
    assert {"all_reduce", "all_gather", "reduce_scatter", "all_reduce_split", "alltoall"} <= {
        test["name"] for test in report["tests"]
    }
    for node in ("node-0", "node-1"):
        assert "found 32 nics" in (folder / "nodes" / node / "all_reduce.nccl.log").read_text()
    everything = "".join(path.read_text() for path in folder.rglob("*") if path.is_file())
    assert "PRIVATE KEY" not in everything
    assert account.simulator.env["AWS_SECRET_ACCESS_KEY"] not in everything


def test_the_2023_image_passes_on_its_own_log_lines_with_a_warning(account):
    run = account.accept(2, "--ami", OLD_IMAGE, "--python", "none")
    assert run.code == 0
    assert "deprecated" in run.stderr
    assert any("AWS Libfabric" in line for line in run.json["nodes"][0]["proof"])


@pytest.mark.parametrize("type", ["p4d.24xlarge", "p6-b200.48xlarge", "g5.12xlarge"])
def test_other_gpu_types_pass(account, type):
    run = account.run("accept", "--type", type, "--count", 2, "--level", "quick")
    assert (run.code, run.nodes("good")) == (0, ["node-0", "node-1"])


def test_a_type_without_gpus_launches_and_says_what_was_not_tested(account):
    run = account.run("accept", "--type", "c5n.18xlarge", "--count", 2)
    assert (run.code, run.json["tests"], account.launched) == (3, [], 2)
    assert run.ids("warning").count("no-nvidia-gpu") == 1


def test_nccl_exiting_0_over_sockets_is_a_fail_that_blames_no_node(account):
    account.fault("plugin-missing")
    run = account.accept(2, "--level", "quick", "--keep")
    assert (run.code, run.ids()[0], run.nodes("bad")) == (1, "plugin-missing", [])
    assert {test["transport"] for test in run.json["tests"]} == {"socket"}


def test_a_missing_egress_rule_is_refused_before_any_spend(account):
    account.fault("no-egress-rule")
    run = account.accept(2)
    assert (run.code, run.ids(), account.launched) == (2, ["no-egress-rule"], 0)
    assert not list(run.folder.iterdir())


def test_a_dry_run_models_the_time_and_creates_nothing(account):
    run = account.accept(512, "--dry-run")
    estimate = run.json["estimate"]
    assert (run.code, estimate["basis"], account.launched) == (0, "modelled", 0)
    assert estimate["cost_usd"] == round(run.json["hourly_usd"] * estimate["seconds"] / 3600, 2)
    assert run.json["request"]["InstanceInitiatedShutdownBehavior"] == "terminate"


def test_a_dry_run_counts_the_pytorch_test_where_the_image_will_run_it(account):
    run, skipped = (
        account.accept(2, "--dry-run", "--ami", "pytorch", *flags).json["estimate"]["seconds"]
        for flags in ((), ("--python", "none"))
    )
    assert run - skipped == 45


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_in_a_test_removes_the_cluster_and_keeps_the_evidence(account, number):
    account.fault("hang")
    out = account.folder / "out"
    argv = ("efalaunch", "accept", *P5, "--count", 2, "--level", "quick", "--out", out)
    with account.simulator.start(*argv) as process:
        assert any("Testing" in line for line in process.stderr)
        process.send_signal(number)
        _, rest = process.communicate(timeout=120)
    assert (process.returncode, account.alive) == (130, [])
    assert "Traceback" not in rest
    report = json.loads((out / "report.json").read_text())
    assert (report["verdict"], report["cluster_state"]) == ("inconclusive", "removed")
    assert (out / "nodes/node-1/probe.txt").stat().st_size


def test_a_teardown_that_leaves_something_exits_4_though_the_cluster_passed(account):
    account.may_leave_a_cluster = True
    account.simulator.deny("ec2:ReleaseAddress")
    run = account.accept(2, "--level", "quick", "--name", "x", "--owner", "team")
    assert run.code == 4
    assert "efalaunch down x --owner team" in run.stderr
    account.simulator.allow_all()
    assert account.simulator.run("efalaunch", "down", "x", "--owner", "team").returncode == 0
    assert json.loads((run.folder / "report.json").read_text())["cluster_state"] == "leftovers"


def test_conda_is_installed_behind_nat_and_its_pytorch_is_tested(account):
    specs = ("--conda", "python=3.9 pytorch=1.13.1", "--ami", OLD_IMAGE, "--level", "quick")
    assert account.accept(2, *specs).code == 2
    assert account.simulator.run("efalaunch", "infra", "deploy", "--nat").returncode == 0
    run = account.accept(2, *specs, "--connect", "private")
    assert (run.code, run.json["tests"][-1]["name"]) == (0, "pytorch")
    assert "PyTorch 1.13.1" in run.finding("pytorch-own-stack")["summary"]
    assert "conda-deprecated" in run.ids("warning")


def test_advice_to_run_down_names_the_region_that_was_typed(account):
    taken = ("--name", "taken", "--region", account.simulator.env["AWS_REGION"], "--no-verify")
    assert account.up(1, *taken).code == 0
    refused = account.up(1, *taken)
    assert (refused.code, account.launched) == (2, 1)
    assert f"Add --region={taken[3]} to that command." in refused.stderr
