"""Plays the isolation planner against a made-up cluster."""

from efalaunch.acceptance.isolation.blame import assign_blame
from efalaunch.acceptance.isolation.pairs import PairTest, grade
from efalaunch.acceptance.isolation.rounds import plan_round

HEALTHY = 46.0


def names(count):
    return [f"node-{index}" for index in range(count)]


def play(nodes, measure, floor=39.0, topology=None):
    """The blame, and how many rounds it took. `measure(a, b, round)` gives a pair's bandwidth."""
    tests, meetings, rounds = [], [], 0
    while pairs := plan_round(nodes, meetings, rounds):
        rounds += 1
        playing = [node for pair in pairs for node in pair]
        assert len(playing) == len(set(playing)), "a node is in two pairs of one round"
        tests += [PairTest(a, b, rounds, measure(a, b, rounds), floor) for a, b in pairs]
        meetings = grade(tests, topology or {}, 0.9)
    return assign_blame(meetings), rounds


def with_slow(bad, share=0.8):
    return lambda a, b, _: HEALTHY * (share if a in bad or b in bad else 1)
