"""Which nodes a repair ends, launches and tests."""

import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from efalaunch.cluster.lifecycle.census import Census, format_lineage, parse_lineage
from efalaunch.cluster.lifecycle.changes import plan_reboot, plan_replace, plan_resize
from efalaunch.cluster.lifecycle.retired_hosts import Retired
from efalaunch.errors import UsageError
from efalaunch.model.cluster import Cluster, Node
from efalaunch.model.health import LastVerdict

NOW = datetime(2026, 3, 1, tzinfo=UTC)


def node(number, state="running"):
    return Node(f"node-{number}", f"10.0.0.{number + 10}", f"i-{number:017x}", state)


def census(live, count=4, *, bad=(), ended=(), untested=(), after=None, **more):
    nodes = tuple(n if isinstance(n, Node) else node(n) for n in live)
    return Census(
        Cluster("train", "id", *"......", "public", ".", ".", NOW, nodes, count),
        ended=tuple(node(n, "terminated") for n in ended),
        predecessors={f"node-{n}": tuple(map(node, old)) for n, old in (after or {}).items()},
        verdicts={f"node-{n}": LastVerdict("bad", ("xid",)) for n in bad},
        untested=frozenset(f"node-{n}" for n in untested),
        **more,
    )


def numbers(nodes):
    return [int(each.name[5:]) for each in nodes]


def outline(change):
    return numbers(change.ending), [numbers(seat) for seat in change.seats], list(change.untested)


@pytest.mark.parametrize(
    "word", [1, "node-1", "train-1", f"i-{1:017x}", "10.0.0.11", "ip-10-0-0-11"]
)
def test_a_node_goes_by_the_same_names_before_and_after_it_is_replaced(word):
    assert outline(plan_replace(census(range(4)), word)) == ([1], [[1]], [])
    done = plan_replace(census([0, 2, 3, 4], after={4: [1]}), word)
    assert (done.is_empty, done.succeeded) == (True, (("node-1", "node-4"),))


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (census(range(5), after={4: [1]}, untested=[4]), ([1], [], ["node-4"])),
        (census([0, 2, 3, 4], after={4: [1]}, untested=[4], ended=[1]), ([], [], ["node-4"])),
        (census([0, 2, 3], ended=[1]), ([], [[1]], [])),
        (census([0, 2, 3]), ([], [[1]], [])),
        (
            census([0, 2, 3, 4, 5], after={4: [1], 5: [1, 4]}, untested=[4, 5]),
            ([4], [], ["node-5"]),
        ),
    ],
    ids=["both-run", "old-ended", "no-successor", "forgotten-by-ec2", "second-successor"],
)
def test_a_replacement_goes_on_from_where_it_stands(state, expected):
    assert outline(plan_replace(state, 1)) == expected


def test_bad_means_the_bad_nodes_and_the_lost_ones():
    state = census([0, 2], bad=[2], ended=[3])
    assert outline(plan_replace(state, None)) == ([2], [[2], [3], []], [])
    assert plan_replace(census(range(4)), None).is_empty


def test_a_node_that_was_let_go_is_not_replaced_and_an_unknown_one_is_refused():
    with pytest.raises(UsageError, match=r"lacks none of its 3 nodes.*resize"):
        plan_replace(census(range(3), 3, ended=[3]), 3)
    with pytest.raises(UsageError, match=r"no node '9'\. The nodes are node-0 and node-2\."):
        plan_replace(census([0, 2]), 9)


def test_an_address_that_has_passed_on_names_only_its_new_holder():
    heir = replace(node(4), address=node(1).address)
    change = plan_replace(census([0, 2, heir], ended=[1]), heir.address)
    assert outline(change) == ([4], [[4]], [])


def test_shrinking_takes_the_named_nodes_or_else_the_unfit_and_then_the_last():
    state = census([node(0, "stopped"), *range(1, 6)], 6, bad=[2])
    assert [numbers(plan_resize(state, n, None).ending) for n in (5, 4, 3)] == [
        [2],
        [0, 2],
        [0, 2, 5],
    ]
    assert numbers(plan_resize(state, 4, "1,3").ending) == [1, 3]
    assert plan_resize(census([0, 2], 2, ended=[1, 3]), 2, "1,3").is_empty
    with pytest.raises(UsageError, match="would leave 5"):
        plan_resize(state, 4, 1)


def test_resizing_a_degraded_cluster_fills_the_gap_or_accepts_it():
    assert outline(plan_resize(census([0, 2]), 5, None)) == ([], [[], [], []], [])
    accepted = plan_resize(census([0, 2]), 2, None)
    assert (outline(accepted), accepted.count, accepted.is_empty) == (([], [], []), 2, False)
    with pytest.raises(UsageError, match="efalaunch down train"):
        plan_resize(census([0]), 0, None)


def test_only_a_running_node_is_rebooted():
    assert numbers(plan_reboot(census(range(4)), "1-2").rebooting) == [1, 2]
    with pytest.raises(UsageError, match="is stopped"):
        plan_reboot(census([node(0, "stopped"), 1]), "0-1")


def test_no_number_is_used_twice():
    assert census([0], 1, ended=[5]).next_number == 6
    assert census([0], 1, retired=Retired(next_number=9)).next_number == 9


def test_the_deadline_is_that_of_most_of_the_nodes_that_stay():
    late = NOW + timedelta(hours=8)
    state = census(range(3), deadlines={"node-0": NOW, "node-1": late, "node-2": late})
    assert (state.deadline(), state.deadline(["node-1"])) == (late, NOW)
    lifted = census(range(2), deadlines={"node-0": NOW, "node-1": None})
    assert (lifted.deadline(["node-0"]), lifted.deadline(["node-0", "node-1"])) == (None, NOW)


def test_a_long_lineage_fits_a_tag_and_an_edited_one_is_ignored():
    value = format_lineage([node(n) for n in range(20)])
    assert len(value) <= 256
    assert numbers(parse_lineage(value))[-3:] == [17, 18, 19]
    assert parse_lineage("2 node-1//") == parse_lineage("1 ../x/y") == parse_lineage("") == ()


@pytest.mark.parametrize("seed", range(40))
def test_any_order_of_steps_and_interruptions_ends_with_just_the_chosen_replaced(seed):
    chance = random.Random(seed)
    size = chance.randint(2, 7)
    chosen = chance.sample(range(size), chance.randint(1, size - 1))
    live, after, ended, launched = list(range(size)), {}, [], 0
    for lost in chance.sample(chosen, chance.randint(0, len(chosen))):
        live.remove(lost)
    while True:
        state = census(live, size, after=after, ended=ended)
        change = plan_replace(state, chosen)
        if change.is_empty:
            break
        step = chance.choice([*change.seats, *change.ending])
        if isinstance(step, Node):
            live.remove(*numbers([step]))
            ended += numbers([step]) * chance.randint(0, 1)
        else:
            live.append(state.next_number)
            after[live[-1]], launched = numbers(step), launched + 1
    assert (len(live), launched) == (size, len(chosen))
    assert set(range(size)) - set(live) == set(chosen)
