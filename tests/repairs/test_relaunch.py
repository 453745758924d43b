"""A new node's user data and keys, and knowing a host and a boot."""

from datetime import UTC, datetime
from pathlib import Path

import pytest

from efalaunch.aws.launched import Launched
from efalaunch.cluster.connect.admitted import common_keys
from efalaunch.cluster.lifecycle.relaunch import Pattern, split_user_data
from efalaunch.cluster.lifecycle.restart import Boot, has_rebooted
from efalaunch.cluster.lifecycle.retired_hosts import Host, format_hosts, parse_hosts
from efalaunch.cluster.plan.deadline_scripts import deadline_boot_script
from efalaunch.cluster.plan.userdata import Part, assemble, text_part
from efalaunch.model.cluster import Cluster

#: What the first release sent for --ttl, --authorize-key and --user-data.
RELEASED = (Path(__file__).parents[1] / "formats/user-data-1.txt").read_bytes()
LATER = datetime(2030, 1, 1, tzinfo=UTC)
KEY = "ssh-ed25519 AAAAC3Nza"


def user_data(launched_with, deadline, keys=None):
    cluster = Cluster("c", "c", *".....", "ubuntu", "public", ".", ".", LATER, (), 2)
    text = Pattern(cluster, Launched({}, {}, launched_with), {}, 2, keys).user_data(deadline)
    return split_user_data((text or "").encode())


def test_the_first_releases_user_data_gets_todays_deadline_and_keeps_the_rest():
    old_deadline, keys, script = split_user_data(RELEASED)
    assert b"terminate at 2026" in old_deadline.body
    assert "héllo" in script.body.decode()
    timer = text_part("00-efalaunch-deadline", deadline_boot_script(LATER))
    assert user_data(RELEASED, LATER) == [timer, keys, script]
    assert user_data(RELEASED, None) == [keys, script]


def test_the_keys_of_the_launch_give_way_to_those_admitted_now():
    keys, _ = user_data(RELEASED, None, [f"{KEY} ada"])
    assert keys.body.count(b"ssh-ed25519") == keys.body.count(f"{KEY} ada".encode()) == 1


@pytest.mark.parametrize(
    "parts",
    [
        [],
        [text_part("50-user-data", "#cloud-config\nruncmd: [touch é]\n")],
        [text_part("50-user-data", "#!/bin/sh\n" + "echo long\n" * 1630)],
        [Part("50-user-data-000", "text/cloud-config", b"a: 1\n", (("Merge-Type", "list()"),))],
    ],
    ids=["none", "alone", "compressed-to-fit", "merged"],
)
def test_a_replacement_of_a_replacement_gets_what_a_launch_would(parts):
    timer = text_part("00-efalaunch-deadline", deadline_boot_script(LATER))
    launch = assemble([timer], parts).encode()
    assert user_data((assemble([], parts) or "").encode(), LATER) == split_user_data(launch)
    assert user_data(launch, LATER) == split_user_data(launch)


def test_only_keys_that_most_nodes_admit_are_handed_on():
    shared = f'from="10.0.0.0/8" {KEY} ada'
    files = [f"{shared}\n{KEY} guest\n# {KEY} old\n", f"\r\n{shared}\r\n# {KEY} old\n", "junk"]
    assert common_keys(files) == [shared]


def test_a_host_is_known_with_a_gpu_missing_and_the_newest_hosts_fit_the_tags():
    hosts = [Host.of(f"node-{n}", [f"GPU-{n}-{g}" for g in range(8)], "xid") for n in range(100)]
    values = format_hosts(hosts)
    assert len(values) == 8
    assert max(map(len, values.values())) <= 256
    kept = parse_hosts(values)
    assert list(kept) == hosts[-56:]
    assert kept[-1].has(f"GPU-99-{g}" for g in range(1, 8))
    assert not kept[-1].has(f"GPU-98-{g}" for g in range(8))


@pytest.mark.parametrize(
    ("before", "now", "expected"),
    [
        (Boot("a", 900), Boot("a", 930), False),
        (Boot("a", 5), Boot("a", 20), False),
        (Boot("a", 900), None, False),
        (Boot("a", 900), Boot("b", 60), True),
        (None, Boot("a", 930), False),
        (None, Boot("b", 20), True),
    ],
)
def test_a_node_that_answers_may_not_have_rebooted_yet(before, now, expected):
    assert has_rebooted(before, now, seconds=30) is expected
