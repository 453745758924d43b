"""A node stays bad until a run that would have found its fault does not."""

import pytest

from efalaunch.acceptance.disproof import would_have_found
from efalaunch.acceptance.plan import Plan
from efalaunch.acceptance.roster import NodeEntry
from efalaunch.acceptance.stages import stages_of
from efalaunch.acceptance.store.evidence import Evidence
from efalaunch.backends.subset import only_some
from efalaunch.model.record import GpuFigures, NodeRecord


def cleared(cause, level="standard", tested=4, of=4, gpus=(), waived=()):
    evidence = Evidence(level, waived=list(waived))
    evidence.stages = [stage.name for stage in stages_of(Plan(level))]
    evidence.nodes = {f"node-{n}": NodeEntry(f"node-{n}", "") for n in range(tested)}
    evidence.advisories = [only_some(evidence.nodes, of)] if tested < of else []
    figures = tuple(GpuFigures(n, f"GPU-{n}", status) for n, status in enumerate(gpus))
    return would_have_found(evidence, NodeRecord("node-0", "i-0", "good", compute=figures), cause)


@pytest.mark.parametrize(
    ("cause", "enough", "not_enough"),
    [
        ("gpu-xid", {"level": "quick"}, None),
        ("wrong-results", {"level": "quick"}, None),
        ("slow-node", {}, {"level": "quick"}),
        ("slow-node", {"tested": 3}, {"tested": 2}),
        ("slow-node", {"tested": 2, "of": 2}, None),
        ("gpu-wrong-results", {"gpus": ["ok", "ok"]}, {"gpus": ["ok", "untested"]}),
        ("gpu-slow", {"waived": ["gpu-slow"]}, {}),
        ("dcgm", {"level": "deep"}, {}),
        ("scheduled-event", None, {"level": "deep"}),
    ],
)
def test_what_it_takes_to_clear_a_cause(cause, enough, not_enough):
    assert enough is None or cleared(cause, **enough)
    assert not_enough is None or not cleared(cause, **not_enough)
