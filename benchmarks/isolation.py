"""How well the pair rounds find slow nodes among 512, beside the two-pass method. Modelled."""

import random
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from efalaunch.acceptance.isolation.blame import assign_blame
from efalaunch.acceptance.isolation.pairs import PairTest, grade
from efalaunch.acceptance.isolation.rounds import plan_round

NODES = [f"node-{index}" for index in range(512)]
BAD = round(len(NODES) * 0.05)
HEALTHY, FLOOR = 46.0, 39.0
SLOWDOWN, NOISE, DIP_RATE = 0.8, 0.01, 0.005


class Cluster:
    """5% of its nodes are 20% slow, and any test dips as far once in 200 times."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.bad = set(self.random.sample(NODES, BAD))

    def test(self, pairs, round):
        tests = []
        for a, b in pairs:
            slow = a in self.bad or b in self.bad or self.random.random() < DIP_RATE
            busbw = HEALTHY * (SLOWDOWN if slow else 1) * self.random.gauss(1, NOISE)
            tests.append(PairTest(a, b, round, busbw, FLOOR))
        return tests


def ours(cluster):
    tests, meetings, rounds = [], [], 0
    while pairs := plan_round(NODES, meetings, rounds):
        rounds += 1
        tests += cluster.test(pairs, rounds)
        meetings = grade(tests, {}, 0.9)
    blame = assign_blame(meetings)
    return {*blame.bad, *blame.flaky}, rounds, bool(blame.doubtful or blame.paths)


def two_pass(cluster):
    """Random pairs, then each suspect once with a node that passed."""
    order = cluster.random.sample(NODES, len(NODES))
    first = grade(cluster.test(zip(order[::2], order[1::2], strict=True), 1), {}, 0.9)
    suspects = [node for m in first if not m.passed for node in (m.a, m.b)]
    passed = [node for m in first if m.passed for node in (m.a, m.b)]
    second = grade(cluster.test(zip(suspects, passed, strict=False), 2), {}, 0.9)
    return {meeting.a for meeting in second if not meeting.passed}, 2, False


def trial(seed):
    tallies = {}
    for method in (ours, two_pass):
        cluster = Cluster(seed)
        blamed, rounds, doubts = method(cluster)
        tallies[method.__name__] = Counter(
            {
                "found": len(blamed & cluster.bad),
                "wrong": bool(blamed - cluster.bad),
                "doubts": doubts,
                f"{rounds} rounds": 1,
            }
        )
    return tallies


def main(trials=1000):
    with ProcessPoolExecutor() as pool:
        results = list(pool.map(trial, range(trials), chunksize=25))
    print(f"Isolation, modelled: {trials} seeded trials, {len(NODES)} nodes, {BAD} of them bad")
    for method in ("ours", "two_pass"):
        total = sum((result[method] for result in results), Counter())
        rounds = ", ".join(f"{key} in {n}" for key, n in sorted(total.items()) if "rounds" in key)
        print(
            f"  {method:8}  found {total['found'] / (BAD * trials):.3%} (target 99.9%); "
            f"healthy node blamed in {total['wrong'] / trials:.1%} of trials (target 0.5%); "
            f"doubt cast on one in {total['doubts'] / trials:.1%}; {rounds}"
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
