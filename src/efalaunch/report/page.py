"""report.html: one file, with no script and nothing to fetch."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from efalaunch.model.findings import Finding, worst_first
from efalaunch.model.record import NodeRecord, RunRecord
from efalaunch.report import charts, digest, gpus, words
from efalaunch.util.text import natural_key, plural

MAX_BYTES = 2_900_000

_MARKS = {
    "good": "\u2713",
    "bad": "\u2715",
    "unknown": "?",
    "replaced": "\u21bb",
    "removed": "\u2212",
}


@dataclass(frozen=True)
class _Room:
    """How much of each list the page gives. report.json always has everything."""

    findings: int
    lines: int
    characters: int


_SHRINKING = (_Room(1000, 40, 2000), _Room(400, 6, 400), _Room(100, 3, 240), _Room(30, 1, 100))


@dataclass(frozen=True)
class _Version:
    """A component's usual version, where more nodes have one than any other, and the rest."""

    component: str
    usual: str | None
    count: int
    others: dict[str, list[str]]


def render_page(record: RunRecord) -> str:
    """The page, with long lists shortened until it is under `MAX_BYTES`."""
    view = _view(record)
    for room in _SHRINKING:
        page = _template(room).render(view, findings=_findings(record.findings, room.findings))
        if len(page.encode()) <= MAX_BYTES:
            break
    return page


@cache
def _template(room: _Room) -> Template:
    clean = lru_cache(maxsize=20_000)(lambda text: words.shown(text, room.characters))
    environment = Environment(
        loader=PackageLoader("efalaunch.report"),
        autoescape=True,
        # Every value passes here before it is escaped. Macros give Markup, which is left alone.
        finalize=lambda value: clean(value) if type(value) is str else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals.update(
        digest=digest,
        gpus=gpus,
        words=words,
        plural=plural,
        marks=_MARKS,
        room=room,
        Scale=charts.Scale,
    )
    return environment.get_template("report.html")


def _view(record: RunRecord) -> dict[str, Any]:
    nodes = sorted(record.nodes, key=lambda n: (not n.topology, n.topology, natural_key(n.name)))
    results = digest.bandwidths(record)
    found = digest.problems(record)
    versions = _versions(digest.final_nodes(record))
    return {
        "record": record,
        "verdict": digest.standing(record),
        "problems": found if len(found) <= 6 else digest.grouped(found),
        "counts": Counter(map(words.status, record.nodes)),
        "anchors": {node.name: f"n{index}" for index, node in enumerate(record.nodes)},
        "labels": _labels([node.name for node in nodes]),
        "switches": _switches(nodes),
        "causes": digest.causes(record),
        "results": results,
        "curves": list(filter(None, map(charts.curve, results))),
        "pairs": charts.pairs(nodes, record.tests),
        "compute": gpus.picture(nodes),
        "versions": versions,
        "usual": {version.component: version.usual for version in versions},
        "amiss": [test for test in record.tests if test.status != "ok"],
        "phase_scale": charts.Scale.over(phase.seconds for phase in record.phases),
    }


def _labels(names: Sequence[str]) -> dict[str, str]:
    """What the grid calls each node: in a large cluster its number, where that is unique."""
    numbers = {name: found[0] for name in names if (found := re.search(r"\d{1,5}$", name))}
    if len(names) > 32 and len(set(numbers.values())) == len(names):
        return numbers
    return {name: name for name in names}


def _switches(nodes: Sequence[NodeRecord]) -> dict[tuple[str, ...], dict[str, list[NodeRecord]]]:
    """Nodes by the upper layers of the network, then by their nearest switch."""
    layers: dict[tuple[str, ...], dict[str, list[NodeRecord]]] = defaultdict(dict)
    for node in nodes:
        layers[node.topology[:-1]].setdefault("".join(node.topology[-1:]), []).append(node)
    return dict(layers)


def _versions(nodes: Sequence[NodeRecord]) -> list[_Version]:
    versions = []
    for component, counts in digest.usual_versions(nodes).items():
        (first, count), *second = counts.most_common(2)
        usual = None if second and second[0][1] == count else first
        others = defaultdict(list)
        for node in nodes:
            if (version := node.versions.get(component, "")) != usual:
                others[version].append(node.name)
        versions.append(_Version(component, usual, count, dict(others)))
    return versions


def _findings(findings: Sequence[Finding], most: int) -> list[tuple[list[Finding], int]]:
    """Findings of one kind together, with how many are left out. Each kind gets a share."""
    alike = defaultdict(list)
    for finding in worst_first(findings):
        alike[finding.id, digest.kind_of(finding)].append(finding)
    share = len(findings) if len(findings) <= most else max(1, most // len(alike))
    return [(group[:share], max(0, len(group) - share)) for group in alike.values()][:most]
