"""`up`, and `verify` on what it leaves running."""

import json

from efalaunch.cluster.connect.keys import generate_key_pair

STATE = 'cat ~/.ssh/authorized_keys; ls -A ~ ~/.ssh "$EFALAUNCH_NODE_ROOT/tmp"'
ON_GPUS = "nvidia-smi --query-compute-apps=pid --format=csv,noheader"


def test_up_passes_and_verify_leaves_the_nodes_as_they_were(account):
    up = account.up(2, "--name", "train")
    assert (up.code, up.json["level"], up.json["cluster_state"]) == (0, "quick", "running")
    before = account.shell(STATE)
    assert before[0].endswith("/tmp:\n")

    run = account.run("verify", "-v", "--env", "HF_TOKEN=hunter2", "--env", "NCCL_X=a 'b' $c=d")
    assert (run.code, run.json["level"], run.json["pair_rounds"]) == (0, "standard", 2)
    assert account.shell(STATE) == before
    kept = "".join(path.read_text() for path in run.folder.rglob("*") if path.is_file())
    assert "DescribeInstances" in run.stderr
    assert "mpirun" in run.stderr
    for secret in ("hunter2", "PRIVATE KEY"):
        assert secret not in kept + run.stderr

    # A rule that goes missing after launch is past preflight, and has to show in the tests.
    account.fault("no-egress-rule")
    broken = account.run("verify", "train", "--level", "quick", "--test-timeout", 20)
    assert (broken.code, broken.ids()[0], broken.nodes("bad")) == (1, "peer-unreachable", [])
    assert "security group" in broken.finding("peer-unreachable")["remedy"]


def test_a_hung_test_is_ended_with_its_ranks_and_up_leaves_the_cluster_running(account):
    account.fault("hang@1")
    up = account.up(3, "--test-timeout", 5)
    assert (up.code, up.ids(), up.json["cluster_state"]) == (1, ["test-hung"], "running")
    assert up.json["hourly_usd"] > 0
    assert account.shell(ON_GPUS) == ["", "", ""]


def test_an_unverified_cluster_is_named_with_the_flags_that_find_it_again(account):
    launch = ("--type", "g4dn.8xlarge", "--count", 1, "--no-verify")
    down = ("efalaunch", "down", "x", "--owner", "team")
    done = account.simulator.run("efalaunch", "up", *launch, "--name", *down[2:])
    assert " ".join(down) in done.stdout
    assert account.simulator.run(*down).returncode == 0


def test_verify_fails_a_cluster_that_has_lost_a_node(account):
    up = account.up(3, "--no-verify")
    assert (up.code, up.json["verdict"]) == (0, None)
    gone = up.json["nodes"][2]["instance_id"]
    account.simulator.client("ec2").terminate_instances(InstanceIds=[gone])
    run = account.run("verify", "--level", "quick")
    assert run.code == 1
    assert json.loads(account.simulator.run("efalaunch", "ls", "--json").stdout)["clusters"]


def test_anyones_hosts_with_pytorch_and_a_job_in_progress(account):
    key = account.folder / "key"
    key.write_bytes(generate_key_pair().private)
    key.chmod(0o600)
    up = account.up(3, "--no-verify", "--ami", "pytorch", "--ssh-key", key, "--connect", "private")
    first, second, third = (node["address"] for node in up.json["nodes"])
    hosts = account.folder / "hosts"
    hosts.write_bytes(
        f"# ours\r\n{first} slots=8\r\n\r\n{second}\r\n{third}\r\n{first}\r\n".encode("utf-16")
    )
    login = ("--ssh-user", "ubuntu", "--ssh-key", key, "--trust-on-first-use")
    flags = (
        "--hosts",
        hosts,
        *login,
        "--known-hosts",
        account.folder / "known",
        "--level",
        "quick",
    )
    no_keys = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}

    run = account.run("verify", *flags, env=no_keys)
    assert (run.code, run.nodes("good")) == (0, [first, second, third])
    assert run.json["endpoint"] == account.simulator.env["AWS_ENDPOINT_URL"]
    assert (run.json["tests"][-1]["name"], run.json["tests"][-1]["transport"]) == ("pytorch", "efa")
    assert "site-packages" in run.finding("pytorch-own-stack")["evidence"][0]

    train = "nohup train 300 > /dev/null 2>&1 &"
    account.simulator.run("efalaunch", "exec", "--node", 1, "--", "sh", "-c", train)
    run = account.run("verify", *flags, "--python", "none", env=no_keys)
    assert (run.code, run.finding("gpus-busy")["nodes"]) == (3, [second])
    assert not any(second in test["nodes"] for test in run.json["tests"])
    assert "gpu-in-use" not in [finding["id"] for finding in run.json["findings"]]

    run = account.run("verify", *flags, "--force", "--python", "/no such/python", env=no_keys)
    assert second in run.json["tests"][0]["nodes"]
    assert run.finding("gpu-in-use")["nodes"] == [second]
    assert "no interpreter /no such/python" in run.finding("pytorch-failed")["summary"]
    assert account.shell(ON_GPUS)[1].strip(), "the user's job was killed"


def test_up_confirms_the_deadline_and_names_a_node_that_lacks_it(account):
    account.fault("unreachable@1")
    up = account.up(2, "--no-verify", "--ttl", "1h", "--connect-timeout", "8s")
    assert up.finding("deadline-unconfirmed")["nodes"] == ["node-1"]
