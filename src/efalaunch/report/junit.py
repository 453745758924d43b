"""junit.xml. It is red exactly when the run is not a pass."""

from collections import defaultdict
from collections.abc import Iterable
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from efalaunch.model.findings import Finding, worst_first
from efalaunch.model.record import RunRecord
from efalaunch.report import digest
from efalaunch.report.words import (
    TEST_STATUS,
    action,
    evidence,
    facts,
    history,
    measured,
    node_ranges,
    one_line,
    rate,
    shown,
)

_MOST_TEXT = 20_000
#: CI systems show a skipped case as green, so missing evidence is an error.
_VERDICT_TAGS = {"pass": None, "fail": "failure", "inconclusive": "error"}
_NODE_TAGS = {"good": None, "bad": "failure", "unknown": "error", "replaced": "skipped"}
_TEST_TAGS = {"ok": None, "unproven": "error"}
_FINDING_TAGS = {"error": "failure", "unproven": "error", "waived": "skipped"}


def render_junit(record: RunRecord) -> str:
    """Four suites: the verdict, the nodes, the tests by name, and the findings by id."""
    root = Element("testsuites", name="efalaunch", time=f"{digest.elapsed(record):.3f}")
    for name, cases in (
        ("verdict", [_verdict(record)]),
        ("nodes", _nodes(record)),
        ("tests", _tests(record)),
        ("findings", _findings(record)),
    ):
        if cases:
            root.append(_suite(record, name, cases))
    _count(root)
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _suite(record: RunRecord, name: str, cases: list[Element]) -> Element:
    suite = Element(
        "testsuite",
        name=f"efalaunch.{name}" + ("" if record.endpoint is None else " (not real AWS)"),
        time=f"{sum(float(case.attrib['time']) for case in cases):.3f}",
        timestamp=record.started_at.isoformat(timespec="seconds")[:19],
    )
    if name == "verdict":
        properties = SubElement(suite, "properties")
        about = {"cluster": record.cluster, "instance_type": record.instance_type}
        for key, value in (about | facts(record.context) | {"endpoint": record.endpoint}).items():
            if value:
                SubElement(properties, "property", name=one_line(key), value=one_line(value))
    for case in cases:
        case.set("classname", f"efalaunch.{name}")
        if digest.standing(record) == "pass":
            _calm(case)
    suite.extend(cases)
    _count(suite)
    suite.set("skipped", str(len(suite.findall("testcase/skipped"))))
    return suite


def _calm(case: Element) -> None:
    """A dip that retests cleared, or a replaced node's fault, is told but fails nothing."""
    for problem in [*case.findall("failure"), *case.findall("error")]:
        case.remove(problem)
        SubElement(case, "system-out").text = problem.text or problem.get("message")


def _count(element: Element) -> None:
    for key, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
        element.set(key, str(sum(1 for _ in element.iter(tag))))


def _case(name: str, tag: str | None, message: str, detail: str, seconds: float = 0) -> Element:
    case = Element("testcase", name=one_line(name), time=f"{seconds:.3f}")
    if tag:
        SubElement(case, tag, message=one_line(message, 1000)).text = shown(detail, _MOST_TEXT)
    elif detail:
        SubElement(case, "system-out").text = shown(detail, _MOST_TEXT)
    return case


def _verdict(record: RunRecord) -> Element:
    verdict = digest.standing(record)
    message = f"{verdict.upper()}: {digest.headline(record)}"
    lines = [message, digest.subject(record), digest.endpoint_note(record), digest.fate(record)]
    detail = "\n".join(filter(None, lines))
    return _case("acceptance", _VERDICT_TAGS[verdict], message, detail, digest.elapsed(record))


def _nodes(record: RunRecord) -> list[Element]:
    why = digest.causes(record)
    cases = []
    for node in record.nodes:
        finding = why.get(node.name) if node.status != "good" else None
        message = finding.summary if finding else f"{node.name} is {history(node)}."
        lines = [f"{node.name} {node.instance_id or ''} is {history(node)}."]
        lines += [_describe([finding])] if finding else []
        cases.append(_case(node.name, _NODE_TAGS[node.status], message, "\n".join(lines)))
    return cases


def _tests(record: RunRecord) -> list[Element]:
    cases = []
    for result in digest.bandwidths(record):
        message = f"{result.outcome}: {result.figure} GB/s"
        if result.floor is not None:
            message += f", provisional floor {rate(result.floor)}"
        lines = [
            f"{node_ranges(t.nodes)}: {TEST_STATUS[t.status]}, {rate(t.peak_busbw)} GB/s "
            f"over {t.transport} ({t.id})"
            for t in result.tests
            if t.status != "ok"
        ]
        seconds = max((t.seconds for t in result.tests if measured(t.seconds)), default=0)
        tag = _TEST_TAGS.get(result.status, "failure")
        cases.append(_case(result.name, tag, message, "\n".join([message, *lines]), seconds))
    return cases


def _findings(record: RunRecord) -> list[Element]:
    by_id = defaultdict(list)
    for finding in worst_first(record.findings):
        by_id[finding.id].append(finding)
    cases = []
    for name, alike in by_id.items():
        kind = digest.kind_of(alike[0])
        message = ("Waived: " if kind == "waived" else "") + alike[0].summary
        cases.append(_case(name, _FINDING_TAGS.get(kind), message, _describe(alike)))
    return cases


def _describe(findings: Iterable[Finding]) -> str:
    lines = []
    for finding in findings:
        lines.append(f"{'waived' if finding.waived else finding.severity}: {finding.summary}")
        lines += [f"Nodes: {node_ranges(finding.nodes)}"] if finding.nodes else []
        lines += [*(f"  {line}" for line in evidence(finding)), action(finding)]
    return "\n".join(map(shown, filter(None, lines)))
