"""What all the reports must say, or keep quiet, alike."""

import json
import re
from dataclasses import replace

import pytest

from efalaunch.model.findings import Finding
from efalaunch.report.case import case_of
from efalaunch.report.document import to_json
from efalaunch.report.junit import render_junit
from efalaunch.report.page import render_page
from efalaunch.report.summary import render_summary
from efalaunch.report.ticket import render_ticket
from tests.report import records
from tests.report.test_terminal import screen

each_report = pytest.mark.parametrize(
    "render",
    [screen, render_page, render_junit, render_summary, lambda r: render_ticket(r, case_of(r))],
    ids=["terminal", "html", "junit", "markdown", "ticket"],
)


def said(render, record):
    return " ".join(render(record).replace("\\", "").split())


@each_report
def test_a_waiver_is_shown_and_named_in_the_headline(render):
    waived = Finding(id="clock-skew", severity="warning", summary="A clock drifts.", waived=True)
    text = said(render, records.run(findings=[waived]))
    assert "4 of 4 nodes passed, with 1 waiver (clock-skew)." in text
    assert re.search(r"(?i)waived.{0,60}A clock drifts", text)


@each_report
@pytest.mark.parametrize(("heir", "word"), [("node-6", "replac"), (None, "remov")])
def test_a_node_that_left_is_given_with_its_cause(render, heir, word):
    record = records.replaced()
    nodes = list(record.nodes)
    nodes[1] = replace(nodes[1], replaced_by=heir, replaced_for=("slow-node", "gpu-xid"))
    text = said(render, replace(record, nodes=tuple(nodes)))
    assert f"passed, after {word}ing 1." in text
    assert re.search(rf"(?i){word}ed.{{0,30}} for slow-node, gpu-xid", text)
    assert heir or not re.search(r"(?i)replaced (by|for)|already replaced", text)


@each_report
def test_a_contradicted_check_comes_with_its_raw_line(render):
    raw = "0, state Finished, status Fine"
    found = Finding(id="check-contradicted", severity="warning", summary="Odd.", evidence=(raw,))
    assert raw in said(render, records.run(findings=[found]))


def test_no_secret_in_a_finding_reaches_a_report():
    begin, end = (f"-----{word} RSA PRIVATE " + "KEY-----" for word in ("BEGIN", "END"))
    texts = ("t.py --hf-token zzz1", "\x1b[1mHF_TOKEN\x1b[0m=zzz2", "https://me:zzz3@host/")
    findings = [
        Finding(
            id="check-contradicted",
            severity="error",
            summary=text,
            remedy=f"Run `{text}`.",
            nodes=(text,),
            evidence=(text, begin, "zzz4" * 16, end),
        )
        for text in texts
    ]
    record = records.run(findings=findings, context={"WANDB_API_KEY": "zzz5"})
    for render in (*each_report.args[1], lambda r: json.dumps(to_json(r))):
        assert "zzz" not in render(record)


def test_no_two_commands_share_a_block():
    steps = ("efalaunch ssh train", "efalaunch down train", "efalaunch report x --support-bundle")
    record = records.run(next_steps=steps)
    page = render_page(record)
    assert tuple(re.findall(r'(?s)<pre class="commands">(.*?)</pre>', page)) == steps
    assert "To remove the cluster, which cannot be undone:" in page
    assert tuple(re.findall(r"(?s)```text\n(.*?)\n```", render_summary(record))) == steps


def test_a_capacity_block_is_not_said_to_be_billing():
    record = records.run(cluster_state="running", context={"market": "capacity-block"})
    assert "still running in its prepaid Capacity Block" in said(screen, record)
