"""Each way in to a cluster, and what happens when its first node is no way in."""

import json
import sys

import pytest

from tests.cluster.living import living
from tests.simulator import Simulator
from tests.sshd import Sshds

QUICK = ("--connect-timeout", "6s")

MID_RUN = """
import json, os, sys
from efalaunch.aws.session import Aws
from efalaunch.cluster.connect.access import open_cluster
from efalaunch.cluster.lifecycle.inventory import find_cluster
from efalaunch.model.options import AccessOptions, AwsOptions
from efalaunch.model.progress import Progress

aws = Aws(AwsOptions())
cluster = find_cluster(aws, sys.argv[1])
access = AccessOptions(
    ssh_port=int(os.environ["EFALAUNCH_SSH_PORT"]), ssh_cidr="127.0.0.1", connect_timeout=6
)
with open_cluster(aws, cluster, access, Progress()) as shell:
    def kill_the_first(_):
        aws.ec2.terminate_instances(InstanceIds=[cluster.nodes[0].instance_id])

    loop = "while echo; do sleep 0.2; done"
    during = shell.run("node-2", loop, timeout=60, sink=kill_the_first)
    print(json.dumps([during.trouble, shell.run("node-2", "echo back", timeout=60).stdout]))
"""


@pytest.fixture(scope="module")
def sim():
    with Simulator() as simulator:
        done = simulator.run("efalaunch", "infra", "deploy", "--nat", "--connect-endpoint", "--yes")
        assert done.returncode == 0, done.stderr
        yield simulator


def open_to_the_internet(cluster):
    names = [group["GroupId"] for group in cluster.instances()[0]["SecurityGroups"]]
    groups = cluster.ec2.describe_security_groups(GroupIds=names)["SecurityGroups"]
    ranges = [r for group in groups for rule in group["IpPermissions"] for r in rule["IpRanges"]]
    return bool(ranges or cluster.holders())


@pytest.mark.parametrize("route", ["public", "ssm", "eice"])
def test_a_first_node_that_never_answers_loses_no_other(sim, route):
    with living(sim, route, 3, "--connect", route, *QUICK, faults=[("unreachable", 0)]) as cluster:
        document = cluster.json("exec", *QUICK, "--", "echo in", code=1)
        assert [node["stdout"] for node in document["nodes"]] == ["", "in\n", "in\n"]
        assert document["nodes"][0]["trouble"] == "unreachable"
        assert open_to_the_internet(cluster) == (route == "public")
        assert 0 not in cluster.holders()
    assert sim.client("ssm").describe_sessions(State="Active")["Sessions"] == []


def test_the_address_moves_when_its_holder_dies_in_mid_run(sim):
    with living(sim, "mid-run", 3) as cluster:
        done = sim.run(sys.executable, "-c", MID_RUN, cluster.name)
        assert json.loads(done.stdout) == ["dropped", "back\n"], done.stderr
        assert cluster.holders() == [1]


def test_the_address_returns_when_no_node_answers(sim):
    faults = [("unreachable", 0), ("unreachable", 1)]
    with living(sim, "dark", 2, "--connect-timeout", "2s", faults=faults) as cluster:
        done = cluster.run("ssh", "--connect-timeout", "2s", "--trust-on-first-use")
        assert done.returncode == 4
        assert "Tried node-0 and node-1" in done.stderr
        assert cluster.holders() == [0]


def test_more_nodes_than_an_endpoint_has_connections(sim):
    with living(sim, "many", 22, "--connect", "eice") as cluster:
        assert cluster.outputs("echo in", "--connect-timeout", "60s") == ["in"] * 22
        done = cluster.run(
            "ssh", "--connect", "ssm", "--node", "21", "--", "cat", input="x" * 10**6
        )
        assert len(done.stdout) == 10**6


def test_private_addresses_directly_and_through_a_jump(sim, tmp_path):
    with living(sim, "inside", 2, "--connect", "private", "--ssh-cidr", "127.0.0.0/8") as cluster:
        assert cluster.outputs("echo in") == ["in"] * 2
        assert not cluster.holders()
        with Sshds(tmp_path) as sshds:
            bastion = sshds.start()
            config = tmp_path / "config"
            config.write_text(
                f"Host edge\nHostName {bastion.address}\nPort {sshds.port}\n"
                f"IdentityFile {sshds.key}\nUserKnownHostsFile {sshds.known_hosts}\n"
            )
            assert (
                cluster.outputs("echo in", "--jump", "edge", "--ssh-config", config) == ["in"] * 2
            )
            assert bastion.logins() == 1
        plain = {"PATH": str(tmp_path)}
        program = sys.executable.rpartition("/")[0] + "/efalaunch"
        done = sim.run(program, "ssh", "inside", "--connect", "ssm", env=plain)
        assert done.returncode == 2
        assert "session-manager-plugin" in done.stderr
