"""The judging of the compute test, on made-up output."""

import random
from dataclasses import replace

import pytest

from efalaunch.compute.judge import Assessment
from efalaunch.compute.output import Measurement, parse_output
from efalaunch.compute.subject import Subject
from efalaunch.model.findings import verdict_of
from efalaunch.model.record import Gpu
from tests.compute.printed import H100, RIGHT, output, steps

MODEL = "NVIDIA H100 80GB HBM3"
FLIPPED = {"fp32-wide": [RIGHT, "bad1"]}


def gpu(number, model=MODEL):
    return Gpu(number % 8, model, "", f"GPU-{number}", "")


def measure(answers):
    return parse_output(output({"GPU-0": answers}), [gpu(0)])[0]


SOUND = measure(steps())


def cluster(count=16, first=None, retest=None, model=MODEL, **about):
    """`first` and `retest` give the steps of some GPUs by number; the others are sound."""
    first, retest = first or {}, retest or {}
    return [
        Subject(
            f"node-{n // 8}",
            gpu(n, model),
            measure(first[n]) if n in first else SOUND,
            measure(retest[n]) if n in retest else None,
            **about,
        )
        for n in range(count)
    ]


def outcome(subjects):
    """The verdict, the findings' ids, and the nodes that are blamed."""
    found = Assessment(subjects).findings()
    blamed = {node for finding in found if finding.blames for node in finding.nodes}
    return verdict_of(found), {finding.id for finding in found}, blamed


def twice(odd, count=16, **about):
    return cluster(count, odd, odd, **about)


def trial(dice, nodes, spread, fault=None):
    """A test of GPUs that each have a speed of their own, and the retests that it calls for."""
    count = 8 * nodes
    weak = dice.randrange(count)
    natures = [
        {m: v * dice.uniform(1 - spread, 1 + spread) for m, v in H100.items()} for _ in range(count)
    ]

    def test(number):
        figures = {m: v * dice.uniform(0.995, 1.005) for m, v in natures[number].items()}
        hashes = {"load": frozenset([RIGHT])}
        if number == weak and fault == "corruption":
            hashes["load"] |= {str(dice.random())}
        elif number == weak and fault:
            figures[fault] *= 0.8 if fault == "tflops" else 0.75
        return Measurement(132, 13000, 130100, figures=figures, hashes=hashes)

    subjects = [Subject(f"node-{n // 8}", gpu(n), test(n)) for n in range(count)]
    assessment = Assessment(subjects)
    if due := assessment.to_retest():
        again = [test(n) if s.node in due else None for n, s in enumerate(subjects)]
        assessment = Assessment(
            [replace(s, retest=a) for s, a in zip(subjects, again, strict=True)]
        )
    return assessment.findings(), weak


def test_a_thousand_healthy_clusters_whose_gpus_lie_five_percent_either_way_blame_nobody():
    for seed in range(1000):
        nodes = 512 if seed == 0 else 64 if seed == 1 else 3 if seed % 10 == 0 else 2
        found, _ = trial(random.Random(seed), nodes, 0.05)
        assert (verdict_of(found), [f for f in found if f.blames]) == ("pass", []), seed


@pytest.mark.parametrize(
    ("fault", "id"),
    [("tflops", "gpu-slow"), ("memory_gbs", "gpu-slow"), ("corruption", "gpu-wrong-results")],
)
def test_each_fault_is_named_exactly(fault, id):
    for seed, nodes in enumerate([2, 3, 5] * 10):
        (finding,), weak = trial(random.Random(seed), nodes, 0.025, fault)
        assert (finding.id, finding.nodes, finding.blames) == (id, (f"node-{weak // 8}",), True)
        assert finding.summary.startswith(f"GPU {weak % 8} (GPU-{weak}) ")


@pytest.mark.parametrize(
    ("figure", "share", "ids"),
    [
        ("speed", 0.84, {"gpu-slow"}),
        ("speed", 0.86, {"gpu-below-peers"}),
        ("speed", 0.91, set()),
        ("memory", 0.84, {"gpu-slow"}),
        ("host", 0.5, {"gpu-slow"}),
        ("host", 0.7, {"gpu-below-peers"}),
        ("host", 0.8, set()),
    ],
)
def test_how_far_under_its_peers_a_gpu_may_be(figure, share, ids):
    assert outcome(twice({9: steps(**{figure: share})}))[1] == ids


def test_nobody_is_blamed_without_a_retest_that_agrees():
    slow = {9: steps(0.5)}
    assert Assessment(cluster(first=slow)).to_retest() == {"node-1"}
    assert Assessment(twice(slow)).to_retest() == set()
    below = {"gpu-below-peers"}
    assert outcome(cluster(first=slow)) == ("pass", below, set())
    assert outcome(cluster(first=slow, retest={9: steps()})) == ("pass", below, set())
    assert outcome(cluster(retest=slow)) == ("pass", set(), set())
    lost = {9: steps(error="it hung", at="load")}
    assert outcome(cluster(first=slow, retest=lost)) == ("inconclusive", below, set())


def test_a_node_that_is_slow_throughout_is_named_beside_one_healthy_node():
    assert outcome(twice({n: steps(0.8) for n in range(8)}))[2] == {"node-0"}


def test_a_slot_that_is_narrow_on_every_node_is_the_boards_design():
    assert outcome(twice({n: steps(host=0.5) for n in (3, 11)})) == ("pass", set(), set())
    assert outcome(twice({3: steps(host=0.5)}, count=8)) == ("pass", {"gpu-below-peers"}, set())
    assert outcome(twice({3: steps(0.5)}, count=8))[2] == {"node-0"}


def test_gpus_that_differ_widely_need_a_wider_gap():
    scattered = {n: steps(0.82 + 0.024 * n) for n in range(16)}
    assert outcome(twice(scattered))[2] == set()
    assert outcome(twice(scattered | {0: steps(0.6)}))[2] == {"node-0"}


def test_speed_blames_nobody_among_few_gpus_or_beside_other_work():
    assert outcome(twice({0: steps(0.5)}, count=3)) == ("pass", {"gpu-below-peers"}, set())
    assert outcome(twice({0: steps(0.5)}, shared=True)) == ("pass", set(), set())


@pytest.mark.parametrize("about", [{"cublas": 120804}, {"processors": 60}])
def test_gpus_with_other_libraries_or_parts_are_not_peers(about):
    other = {n: steps(0.8, wrong={"load": ["else"]}, **about) for n in range(8)}
    assert outcome(twice(other, count=32)) == ("pass", set(), set())


def test_other_models_are_not_peers():
    older = twice({n: steps(0.3, wrong={"load": ["else"]}) for n in range(4)}, 4, model="Tesla T4")
    assert outcome(cluster() + older) == ("pass", set(), set())


def test_published_figures_only_warn_and_only_loosely():
    assert outcome(twice({n: steps(0.7, 0.7, 0.6) for n in range(16)}))[1] == set()
    slow = twice({n: steps(0.5) for n in range(16)})
    assert outcome(slow) == ("pass", {"gpus-slow-throughout"}, set())


def test_the_end_of_a_burn_is_set_against_its_start_and_against_the_peers():
    assert outcome(twice({1: steps(0.95, start=1.08)}))[1] == set()
    assert outcome(twice({1: steps(0.95, start=1.08, seconds=600)})) == (
        "pass",
        {"gpu-faded"},
        set(),
    )
    faded = twice({1: steps(0.7, start=1, seconds=600)})
    assert outcome(faded) == ("fail", {"gpu-faded", "gpu-slow"}, {"node-0"})


def test_dissent_blames_only_when_it_comes_again():
    wrong, once = {9: steps(wrong=FLIPPED)}, {"gpu-dissented"}
    assert Assessment(cluster(first=wrong)).to_retest() == {"node-1"}
    assert outcome(twice(wrong)) == ("fail", {"gpu-wrong-results"}, {"node-1"})
    elsewhere = {9: steps(wrong={"copy": ["bad2"]})}
    assert outcome(cluster(first=wrong, retest=elsewhere))[2] == {"node-1"}
    assert outcome(cluster(first=wrong, retest={9: steps()})) == ("pass", once, set())
    assert outcome(cluster(first=wrong)) == ("inconclusive", once, set())
    assert outcome(cluster(retest=wrong)) == ("inconclusive", once, set())
    crashed = {9: steps(error="it hung", at="load")}
    assert outcome(cluster(first=wrong, retest=crashed)) == ("inconclusive", once, set())


def test_a_corrupt_gpu_on_every_node_is_still_named():
    wrong = {n: steps(wrong={"load": [f"bad{n}"]}) for n in (2, 12)}
    assert outcome(twice(wrong))[2] == {"node-0", "node-1"}


@pytest.mark.parametrize(
    ("count", "hashes"),
    [
        (16, {n: f"own{n}" for n in range(16)}),
        (16, {n: f"own{n}" for n in range(5)}),
        (16, dict.fromkeys(range(8), "else")),
        (64, dict.fromkeys(range(8), "else")),
        (2, {0: "else"}),
    ],
    ids=["nothing repeats", "many dissent", "a tie", "dissenters agree", "two GPUs"],
)
def test_a_vote_whose_premise_fails_blames_nobody(count, hashes):
    odd = {n: steps(wrong={"load": [own]}) for n, own in hashes.items()}
    assert outcome(twice(odd, count)) == ("pass", {"gpu-vote-split"}, set())


def test_of_two_gpus_one_that_disagrees_with_itself_is_named():
    assert outcome(twice({0: steps(wrong=FLIPPED)}, 2))[1] == {"gpu-wrong-results"}


@pytest.mark.parametrize("at", ["start", "host", "memory", "load", "products"])
@pytest.mark.parametrize("failing", [range(16), range(8)], ids=["everywhere", "on one node"])
def test_a_test_that_breaks_widely_is_a_warning_that_quotes_why(at, failing):
    subjects = cluster(first={n: steps(error="cudaErrorNew", at=at) for n in failing})
    assert outcome(subjects) == ("pass", {"compute-not-run"}, set())
    assert Assessment(subjects).to_retest() == set()
    assert f"in the {at} step, cudaErrorNew" in Assessment(subjects).findings()[0].summary


def test_one_gpu_that_breaks_off_twice_leaves_its_node_unproven_and_unblamed():
    broken = {9: steps(error="cudaErrorECCUncorrectable", at="load")}
    assert Assessment(cluster(first=broken)).to_retest() == {"node-1"}
    assert outcome(twice(broken)) == ("inconclusive", {"compute-broke"}, set())
    assert outcome(cluster(first=broken, retest={9: steps()}))[0] == "pass"
    assert outcome(twice({9: steps(error="cudaErrorDevicesUnavailable")}))[0] == "pass"


def test_figures_say_how_each_gpu_stands():
    odd = {0: steps(0.8), 1: steps(wrong=FLIPPED), 2: steps(memory=0.88), 3: steps(error="no")}
    figures = Assessment(twice(odd)).figures("node-0")
    assert [each.status for each in figures[:5]] == ["slow", "wrong", "suspect", "untested", "ok"]
    assert [each.results for each in figures[:4]] == ["agreed", "dissented", "agreed", "undecided"]
    assert (figures[0].tflops, figures[0].tflops_share, figures[0].retested) == (560, 0.8, True)


WHOLE = output({"GPU-0": steps()})


@pytest.mark.parametrize("figure", ["NaN", "Infinity", "0", "-1", '"fast"', "1e400", "[]", "null"])
def test_a_figure_that_is_no_figure_is_unmeasured(figure):
    (test,) = parse_output(
        WHOLE.replace('"tflops": 700.0', f'"tflops": {figure}'), [gpu(0)]
    ).values()
    assert "tflops" not in test.figures
    assert test.error


def test_output_of_another_gpu_or_a_newer_format_counts_for_nothing():
    assert parse_output(WHOLE, [gpu(1)])[1].figures == {}
    newer = WHOLE.replace('"format": 1', '"format": 2')
    assert "newer release" in parse_output(newer, [gpu(0)])[0].error


def test_damaged_output_blames_nobody():
    dice = random.Random(0)
    for _ in range(150):
        at, junk = dice.randrange(len(WHOLE)), dice.choice(["", "9", "e9", '"', "\n", "\0", "-"])
        test = parse_output(WHOLE[:at] + junk + WHOLE[at + dice.randrange(40) :], [gpu(0)])[0]
        assert outcome([Subject("node-9", gpu(0), test), *cluster(7)])[2] == set()
