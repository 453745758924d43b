"""The pair planner, played against made-up clusters."""

import random
from functools import partial
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from efalaunch.acceptance.isolation.blame import Blame, assign_blame
from efalaunch.acceptance.isolation.pairs import PairTest, grade
from efalaunch.acceptance.isolation.rounds import Standing, isolation_rounds, plan_round, soak_round
from tests.acceptance.pairmodel import HEALTHY, names, play, with_slow

SIZES = range(4, 18)


@pytest.mark.parametrize("size", [2, 3, *SIZES, 64, 511, 512])
def test_a_clean_cluster_takes_two_rounds_and_every_node_plays(size):
    played = set()

    def measure(a, b, _round):
        played.update((a, b))
        return HEALTHY

    assert play(names(size), measure) == (Blame(), 2)
    assert played == set(names(size))


@pytest.mark.parametrize("size", SIZES)
def test_any_one_or_two_bad_nodes_are_named_within_four_rounds(size):
    nodes = names(size)
    for bad in [*combinations(nodes, 1), *combinations(nodes, 2)]:
        blame, rounds = play(nodes, with_slow(bad))
        assert set(blame.bad) == set(bad)
        assert blame == Blame(bad=blame.bad)
        assert rounds <= 4


@pytest.mark.parametrize("size", SIZES)
def test_a_bad_path_blames_neither_end(size):
    nodes = names(size)
    for path in (*plan_round(nodes, [], 0), *plan_round(nodes, [], 1)):
        blame, rounds = play(nodes, lambda a, b, _, p=path: 30 if {a, b} == {*p} else HEALTHY)
        assert blame == Blame(paths=(tuple(sorted(path)),))
        assert rounds <= 5


def test_a_bad_path_and_a_bad_node_are_told_apart():
    def measure(a, b, _round):
        return 30 if {a, b} == {"node-0", "node-1"} or "node-6" in (a, b) else HEALTHY

    blame, _ = play(names(9), measure)
    assert blame == Blame(bad=("node-6",), paths=(("node-0", "node-1"),))


@pytest.mark.parametrize("size", [2, 3, *SIZES, 64])
@pytest.mark.parametrize("busbw", [30, None])
def test_a_cause_shared_by_all_blames_nobody(size, busbw):
    blame, rounds = play(names(size), lambda *_: busbw)
    assert (blame.bad, blame.flaky, blame.paths) == ((), (), ())
    assert set(blame.unresolved) == set(names(size))
    assert rounds <= (2 if size > 8 else 4)


def test_with_few_pairs_one_under_nine_tenths_of_the_best_is_suspect_though_over_its_floor():
    assert play(names(6), with_slow({"node-3"}, 0.88))[0].bad == ("node-3",)
    assert play(names(6), with_slow({"node-3"}, 0.92))[0].bad == ()


def test_one_dip_is_retested_and_forgiven():
    blame, _ = play(names(8), lambda a, _b, round: 30 if (a, round) == ("node-2", 1) else HEALTHY)
    assert blame == Blame(dips=(("node-2", "node-3"),))


def test_far_pairs_are_compared_with_far_pairs_where_there_are_enough():
    nodes = names(32)
    topology = {node: ("top", f"leaf-{index // 16}") for index, node in enumerate(nodes)}

    def measure(a, b, _round):
        return HEALTHY * (1 if topology[a] == topology[b] else 0.87)

    assert play(nodes, measure, topology=topology) == (Blame(), 2)


@pytest.mark.parametrize("seed", range(8))
def test_a_soak_convicts_a_node_that_is_slow_half_the_time_and_none_of_its_partners(seed):
    nodes, chance, tests = names(12), random.Random(seed), []
    for number in range(30):
        for a, b in soak_round(nodes, number):
            slow = "node-5" in (a, b) and chance.random() < 0.5
            tests.append(PairTest(a, b, number, 30 if slow else HEALTHY))
    assert assign_blame(grade(tests, {}, 0.9)) == Blame(flaky=("node-5",))


@given(st.integers(2, 24))
def test_a_soak_has_everyone_meet_everyone(size):
    rounds = [soak_round(names(size), number) for number in range(size - 1 + size % 2)]
    met = [frozenset(pair) for pairs in rounds for pair in pairs]
    assert len(met) == len(set(met)) == size * (size - 1) // 2


@given(st.integers(2, 60), st.randoms(use_true_random=False))
def test_however_many_are_bad_no_healthy_node_is_blamed_and_none_that_is_bad_is_cleared(size, rng):
    nodes = names(size)
    bad = set(rng.sample(nodes, rng.randint(1, size)))
    blame, rounds = play(nodes, with_slow(bad))
    assert set(blame.bad) <= bad <= {*blame.bad, *blame.unresolved}
    assert (blame.flaky, blame.paths, rounds <= 4) == ((), (), True)


def test_a_replacement_is_tested_only_against_nodes_that_passed():
    nodes = names(6)
    tests = [
        PairTest(a, b, step, HEALTHY) for step in (0, 1) for a, b in plan_round(nodes, [], step)
    ]
    partners = []
    for step in (0, 1):
        meetings = grade(tests, {}, 0.9)
        (pair,) = plan_round([*nodes, "new"], meetings, step, newcomers={"new"})
        partners += set(pair) - {"new"}
        tests.append(PairTest(*pair, 2 + step, HEALTHY))
    assert len(set(partners)) == 2


@pytest.mark.parametrize("size", range(3, 9))
def test_in_a_small_cluster_two_healthy_nodes_are_enough_to_name_all_the_slow_ones(size):
    nodes = names(size)
    for healthy in combinations(nodes, 2):
        slow, tests = set(nodes) - set(healthy), []
        standing = partial(lambda tests: Standing(nodes, grade(tests, {}, 0.9), (), 100), tests)
        for number, pairs in enumerate(isolation_rounds(standing)):
            tests += [PairTest(a, b, number, with_slow(slow)(a, b, number)) for a, b in pairs]
        blame = assign_blame(standing().results)
        assert (set(blame.bad), blame) == (slow, Blame(bad=blame.bad))
