"""A stack of the first release: its commands still work, and an upgrade replaces nothing."""

import json

import pytest
from typer.main import get_command

from efalaunch.aws.stack_deploy import template_body
from efalaunch.cli.main import build_app
from tests.infra.templates import TEMPLATE, assert_replaces_nothing, released, zones
from tests.simulator import Simulator

RELEASED = released("template-1")
#: The cheapest node to simulate that can pass.
LAUNCH = "--type g4dn.8xlarge --count 2"


def test_no_property_has_changed_that_cloudformation_would_replace_a_resource_for():
    assert_replaces_nothing(RELEASED, TEMPLATE)


@pytest.fixture(scope="module")
def sim():
    with Simulator("--bare") as simulator:
        chosen = {**zones(6), "Nat": "true", "ConnectEndpoint": "true"}
        simulator.client("cloudformation").create_stack(
            StackName="efalaunch",
            TemplateBody=json.dumps(RELEASED, separators=(",", ":")),
            Parameters=[{"ParameterKey": k, "ParameterValue": v} for k, v in chosen.items()],
            Capabilities=["CAPABILITY_IAM"],
        )
        yield simulator


def test_released_commands_work_under_the_old_policy_and_the_upgrade_keeps_everything(
    sim, capfd, monkeypatch
):
    for name, value in sim.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(sim.folder)
    app = get_command(build_app())

    def efalaunch(command, expect=0):
        """In this process, which saves a second of imports each time."""
        monkeypatch.setattr("sys.argv", ["efalaunch", *command.split()])
        code = app.main(command.split(), standalone_mode=False)
        said = "".join(capfd.readouterr())
        assert code == expect, said
        assert expect or not any(word in said for word in ("denied", "not authorized")), said
        return said

    def physical_ids():
        found = sim.client("cloudformation").describe_stack_resources(StackName="efalaunch")
        return {r["LogicalResourceId"]: r["PhysicalResourceId"] for r in found["StackResources"]}

    sim.enforce_operator_policy()
    for command in (
        "infra status",
        "ami",
        "types g4dn",
        f"accept {LAUNCH} --level quick --connect eice --spot",
        f"up {LAUNCH} --name old --ttl 1h --no-verify",
        "verify old --level quick --out run",
        "report run",
        "ls",
        "status old",
        "exec old --connect ssm -- true",
        "hostfile old",
        "allow old --ssh-cidr 127.0.0.2/32",
        "ttl old off",
    ):
        efalaunch(command)
    assert sim.run("efalaunch", "ssh", "old", "--", "true").returncode == 0
    offers = "capacity --type p5.48xlarge --count 2"
    assert "efalaunch infra deploy" in efalaunch(offers, expect=2)
    assert "efalaunch infra deploy" in efalaunch("replace old --node 0", expect=2)

    sim.enforce_operator_policy(False)
    before = physical_ids()
    assert "was updated" in efalaunch("infra deploy")
    assert physical_ids() == before
    deployed = sim.client("cloudformation").get_template(StackName="efalaunch")["TemplateBody"]
    assert deployed == json.loads(template_body())

    sim.enforce_operator_policy()
    assert "purchase-capacity-block" in efalaunch(offers)
    efalaunch("down old --yes")
    assert sim.ledger()["alive"] == []
