"""The CDK app itself, and the real CDK command line against the simulator."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.infra.templates import TEMPLATE, assert_replaces_nothing, released
from tests.real import fetch
from tests.simulator import Simulator

ROOT = Path(__file__).parents[2]
CDK = ROOT / "node_modules" / ".bin" / "cdk"


def run(*argv, cwd, env=os.environ):
    fetch.installed("node")
    fetch.installed(argv[0])
    env = {**env, "JSII_SILENCE_WARNING_END_OF_LIFE_NODE_VERSION": "20"}
    done = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True, timeout=480)
    assert done.returncode == 0, done.stdout + done.stderr


def read(path):
    return json.loads(path.read_text())


@pytest.fixture
def project(tmp_path):
    """A copy, so that neither cdk.out nor the simulator's zones land in the checkout."""
    shutil.copytree(ROOT / "infra", tmp_path / "infra")
    for name in ("app.py", "cdk.json"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def test_the_app_synthesizes_offline_to_the_packaged_template(project):
    for extra in ("cdk_nag", "moto"):  # The app's own folder comes first on the import path.
        (project / f"{extra}.py").write_text("raise ImportError('not in the cdk extra')")
    bare = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "CDK_DEFAULT"))}
    run(sys.executable, "app.py", cwd=project, env=bare)

    template = read(project / "cdk.out" / "efalaunch.template.json")
    assert template == TEMPLATE, "The packaged template is stale: run `make templates`."


def test_the_constructs_can_be_reused_and_cdk_nag_is_clean(tmp_path):
    run(sys.executable, "-m", "tests.infra.own_app", tmp_path, cwd=ROOT)

    reports = read(tmp_path / "validation-report.json")["pluginReports"]
    assert [report for report in reports if report["pluginName"] == "AwsSolutions"] == []
    own = read(tmp_path / "own.template.json")
    counts = Counter(resource["Type"].split("::")[-1] for resource in own["Resources"].values())
    assert (counts["Subnet"], counts["NatGateway"], counts["SecurityGroupEgress"]) == (4, 1, 4)
    assert "Conditions" not in own
    assert_replaces_nothing(released("own-app-1"), own)


def test_cdk_deploy_then_up_and_each_tool_updates_the_others_stack(project):
    with Simulator("--bare") as sim:

        def cdk_deploy(*flags):
            quiet = ("--require-approval", "never", "--no-notices")
            run(CDK, "deploy", *quiet, *flags, cwd=project, env=sim.env)

        def efalaunch(command):
            done = sim.run("efalaunch", *command.split(), "--json", timeout=300)
            assert done.returncode == 0, done.stdout + done.stderr
            return json.loads(done.stdout)

        cdk_deploy()
        first = efalaunch("infra status")
        offered = sim.client("ec2").describe_availability_zones()["AvailabilityZones"]
        regular = [z["ZoneName"] for z in offered if z["ZoneType"] == "availability-zone"]
        assert [zone["name"] for zone in first["zones"]] == sorted(regular)[:6]

        sim.enforce_operator_policy()
        efalaunch(f"up --type p5.48xlarge --count 2 --out {project / 'run'}")
        assert read(project / "run" / "report.json")["verdict"] == "pass"
        efalaunch("down --yes")
        assert sim.ledger()["alive"] == []
        sim.enforce_operator_policy(False)

        efalaunch("infra deploy --nat")
        cdk_deploy("--app", "cdk.out", "--parameters", "ConnectEndpoint=true")
        last = efalaunch("infra status")
        assert last["connect_endpoint_id"]
        assert all(zone["private_subnet_id"] for zone in last["zones"])
        assert [{**zone, "private_subnet_id": None} for zone in last["zones"]] == first["zones"]
