"""Real ssh and rsync with the config that `ssh-config` makes, over every route."""

import os
import shlex
from pathlib import Path

import pytest

from tests.cluster.living import eventually, living
from tests.real.fetch import debian
from tests.real.hosts import need
from tests.simulator import Simulator
from tests.sshd import Sshds


@pytest.fixture(scope="module")
def rsync(tmp_path_factory):
    folder = debian("rsync", depends=True)
    libraries = ":".join(map(str, [*folder.glob("usr/lib/*-gnu"), *folder.glob("lib/*-gnu")]))
    path = tmp_path_factory.mktemp("rsync") / "rsync"
    path.write_text(f'#!/bin/sh\nLD_LIBRARY_PATH={libraries} exec {folder}/usr/bin/rsync "$@"\n')
    path.chmod(0o755)
    return path


@pytest.fixture(scope="module")
def cluster():
    need("ssh", "sshd")
    with Simulator() as sim:
        sim.env["EFALAUNCH_STATE_DIR"] += " 100%d"
        done = sim.run("efalaunch", "infra", "deploy", "--nat", "--connect-endpoint", "--yes")
        assert done.returncode == 0, done.stderr
        with living(sim, "train", 2) as running:
            yield running


def ssh(cluster, config, host, command="hostname"):
    return cluster.sim.run("ssh", "-F", config, "-o", "BatchMode=yes", host, command, cwd="/")


def host_name(cluster, number):
    return "ip-" + cluster.instances()[number]["PrivateIpAddress"].replace(".", "-") + "\n"


@pytest.mark.parametrize("route", ["public", "private", "jump", "ssm", "eice"])
def test_ssh_and_rsync(cluster, rsync, route, tmp_path):
    with Sshds(tmp_path / "bastion") as sshds:
        flags = ["--connect", route]
        if route == "jump":
            (cluster.sim.folder / "my config").write_text(
                f"Host edge\nHostName {sshds.start().address}\nPort {sshds.port}\n"
                f"IdentityFile {sshds.key}\nUserKnownHostsFile {sshds.known_hosts}\n"
            )
            flags = ["--jump", "edge", "--ssh-config", "my config"]
        made = cluster.json("ssh-config", *flags)
        assert [host["host"] for host in made["hosts"]] == ["train-0", "train-1"]
        (config := tmp_path / "config").write_text(made["include"] + "\n")

        done = ssh(cluster, config, "train-1", "hostname; echo $HOME")
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        name, home = done.stdout.splitlines(keepends=True)
        assert name == host_name(cluster, 1)
        (tmp_path / route).write_bytes(data := os.urandom(1 << 20))
        shell = shlex.join(["ssh", "-F", str(config)])
        words = ("-a", "-e", shell, "--rsync-path", rsync, tmp_path / route, "train-1:")
        done = cluster.sim.run(rsync, *words)
        assert (done.returncode, done.stderr) == (0, "")
        assert Path(home.strip(), route).read_bytes() == data
        assert [server.logins() for server in sshds.servers] == [2] * (route == "jump")
    # ssh does not wait for its proxy to end.
    ssm = cluster.sim.client("ssm")
    eventually(lambda: ssm.describe_sessions(State="Active")["Sessions"] == [])


def test_the_config_outlives_a_move_of_the_address_and_refuses_another_nodes_key(cluster):
    made = cluster.json("ssh-config")
    (address,) = cluster.ec2.describe_addresses(
        Filters=[{"Name": "tag:efalaunch:cluster", "Values": ["train"]}]
    )["Addresses"]
    cluster.ec2.associate_address(
        AllocationId=address["AllocationId"],
        NetworkInterfaceId=cluster.instances()[1]["NetworkInterfaces"][0]["NetworkInterfaceId"],
        AllowReassociation=True,
    )
    (config := cluster.sim.folder / "config").write_text(made["config"])
    done = ssh(cluster, config, "train-0")
    assert done.stdout == host_name(cluster, 0), done.stderr

    first, second = (host["address"] for host in made["hosts"])
    config.write_text(made["config"].replace(f"HostName {first}\n", f"HostName {second}\n"))
    done = ssh(cluster, config, "train-0")
    assert (done.returncode, done.stdout) == (255, "")
    assert "Host key verification failed" in done.stderr
