"""Each GPU's figures against those of its peers, and the cluster's against published ones."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median, median_high

from efalaunch.compute.output import Metric
from efalaunch.compute.program import LOAD_SECONDS
from efalaunch.compute.subject import Subject, grouped
from efalaunch.model.findings import Finding
from efalaunch.util.durations import format_duration
from efalaunch.util.text import plural


@dataclass(frozen=True)
class Rule:
    """What a figure is called, and the shares of the peers' level under which it stands out."""

    name: str
    unit: str
    warn: float
    fail: float


RULES: dict[Metric, Rule] = {
    "tflops": Rule("matrix-multiply speed", "TFLOPS", 0.90, 0.85),
    "memory_gbs": Rule("memory bandwidth", "GB/s", 0.90, 0.85),
    # The host's own load moves this one. A link at half its width or speed gives 0.5.
    "host_gbs": Rule("host-to-device bandwidth", "GB/s", 0.75, 0.60),
}
#: With fewer GPUs than this, a slow one cannot be told from fast others.
FEWEST_TO_BLAME = 4
#: Where peers differ widely, a slow GPU must also be this many standard deviations under them.
_DEVIATIONS = 3
_MOST_LENIENT = 0.70
#: A burn that ends under this share of its start has faded.
_FADED = 0.90

# BF16 at 8192 cubed from gpu-fryer, and the triad from Azure's AI-benchmarking-guide. The H200 has
# the H100's processor. The B200's are its best shape and its peak, from stas00/ml-engineering. The
# host figure is the lower of two for a p5 in Hugging Face's Smol Training Playbook.
_PUBLISHED: dict[str, dict[Metric, float]] = {
    r"A100-SXM4-80GB": {"tflops": 270, "memory_gbs": 1700},
    r"A100-SXM4-40GB": {"tflops": 270},
    r"H100 80GB HBM3": {"tflops": 730, "memory_gbs": 2970, "host_gbs": 8.66},
    r"\bH200$": {"tflops": 730, "memory_gbs": 4150},
    r"\bG?B200$": {"tflops": 1550, "memory_gbs": 8000},
}
_LOOSELY = 0.60


@dataclass(frozen=True)
class Standing:
    """One figure of one GPU, among its peers."""

    subject: Subject
    metric: Metric
    #: From each test that gave it.
    values: tuple[float, ...]
    #: The peers' median, and how many they are with this GPU.
    level: float
    peers: int
    #: The share of `level` under which it is at fault; 0 where it cannot be.
    fail: float

    @property
    def share(self) -> float:
        """Its best figure, as a share of the peers'."""
        return max(self.values) / self.level

    @property
    def stood_out(self) -> bool:
        """Whether its first figure calls for a retest."""
        return self.values[0] < RULES[self.metric].warn * self.level

    @property
    def low(self) -> bool:
        """Whether no test cleared it."""
        return self.share < RULES[self.metric].warn

    @property
    def at_fault(self) -> bool:
        """Whether it was far under its peers twice."""
        return len(self.values) > 1 and self.share < self.fail

    def __str__(self) -> str:
        rule = RULES[self.metric]
        values = ", then ".join(f"{value:,.1f}" for value in self.values)
        return (
            f"{self.subject.node} {self.subject.name}: {rule.name} {values} {rule.unit}, "
            f"against a median of {self.level:,.1f} over {plural(self.peers, 'GPU')}"
        )


def _peer_groups(subjects: Sequence[Subject], metric: Metric) -> list[list[Subject]]:
    """Libraries differ in their kernels, and instance types in their wiring and their cooling."""
    return grouped(
        (s for s in subjects if metric in s.main.figures and not s.shared),
        lambda s: (s.gpu.name, s.instance_type, s.main.processors, s.main.cublas),
    )


def standings(subjects: Sequence[Subject]) -> list[Standing]:
    """Every figure that can be compared."""
    return [
        standing
        for metric in RULES
        for peers in _peer_groups(subjects, metric)
        for standing in _among(peers, metric)
    ]


def _among(peers: list[Subject], metric: Metric) -> Iterator[Standing]:
    # Both the level and the spread come from the faster half, which slow GPUs cannot drag down.
    figures = [peer.main.figures[metric] for peer in peers]
    level = median_high(figures)
    deviation = 1.4826 * median(figure / level - 1 for figure in figures if figure >= level)
    fail = min(RULES[metric].fail, max(1 - _DEVIATIONS * deviation, _MOST_LENIENT))
    for slot in grouped(peers, lambda peer: peer.gpu.index):
        # A board may wire some of its slots more narrowly than others, on every node alike.
        usual = median_high(peer.main.figures[metric] for peer in slot)
        own_level = min(level, usual) if metric == "host_gbs" and len(slot) > 1 else level
        # One node alone cannot show what its board's design is.
        can_blame = len(peers) >= FEWEST_TO_BLAME and (metric != "host_gbs" or len(slot) > 1)
        for peer in slot:
            values = tuple(test.figures[metric] for test in peer.tests if metric in test.figures)
            yield Standing(peer, metric, values, own_level, len(peers), fail if can_blame else 0)


def judge_standings(found: Sequence[Standing]) -> Iterator[Finding]:
    """Only a GPU that is far under its peers in its test and in its retest is blamed."""
    for standing in found:
        subject, name = standing.subject, RULES[standing.metric].name
        if standing.at_fault:
            yield Finding(
                id="gpu-slow",
                severity="error",
                summary=f"{subject.name} has {standing.share:.0%} of its peers' {name}, "
                "twice running.",
                remedy="Replace the node: a training step waits for its slowest GPU.",
                nodes=(subject.node,),
                evidence=(str(standing),),
                action="replace",
                blames=True,
            )
        elif standing.stood_out:
            again = len(standing.values) > 1
            how = "twice, but not clearly at fault" if standing.low else "once, but not on a retest"
            yield Finding(
                id="gpu-below-peers",
                severity="warning",
                summary=f"A GPU was under its peers in {name} "
                f"{how if again else 'once, and no retest measured it'}.",
                remedy="--burn 10m shows whether it gets worse under a lasting load.",
                nodes=(subject.node,),
                evidence=(str(standing),),
                unproven=bool(subject.retest and not again and standing.share < standing.fail),
            )


def judge_burn(subjects: Sequence[Subject]) -> Iterator[Finding]:
    """The end of a burn against its start. Against the peers, the end is judged as any figure."""
    for subject in subjects:
        test = subject.main
        start, end, seconds = test.start_tflops, test.figures.get("tflops"), test.seconds or 0
        burned = seconds >= 2 * LOAD_SECONDS and not subject.shared
        if burned and start and end and end < _FADED * start:
            yield Finding(
                id="gpu-faded",
                severity="warning",
                summary=f"A GPU ended the burn over {1 - _FADED:.0%} slower than it began.",
                remedy="Look for throttling among the other findings: heat is the usual cause.",
                nodes=(subject.node,),
                evidence=(
                    f"{subject.node} {subject.name}: from {start:,.1f} to {end:,.1f} TFLOPS "
                    f"in {format_duration(seconds)}",
                ),
            )


def judge_against_published(subjects: Sequence[Subject]) -> Iterator[Finding]:
    """Peers cannot show that all of them are slow."""
    for metric, rule in RULES.items():
        for peers in _peer_groups(subjects, metric):
            model = peers[0].gpu.name
            known = next((v for pattern, v in _PUBLISHED.items() if re.search(pattern, model)), {})
            level = median_high(peer.main.figures[metric] for peer in peers)
            if level < _LOOSELY * known.get(metric, 0):
                yield Finding(
                    id="gpus-slow-throughout",
                    severity="warning",
                    summary=f"The GPUs are far under the published {rule.name} of their model.",
                    remedy="Look for a lowered power limit, fixed clocks or MIG: `nvidia-smi -q`.",
                    nodes=tuple(dict.fromkeys(peer.node for peer in peers)),
                    evidence=(
                        f"{model}: a median of {level:,.1f} {rule.unit}, "
                        f"against {known[metric]:,g} published",
                    ),
                )
