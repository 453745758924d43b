"""The GPUs' figures in the page, the summary and the baseline."""

import re
from dataclasses import replace

import pytest

from efalaunch.report.baseline import compare
from efalaunch.report.document import from_json, to_json
from efalaunch.report.page import MAX_BYTES, render_page
from efalaunch.report.summary import render_summary
from tests.report import records


def by_id(record, baseline):
    return {finding.id: finding for finding in compare(record, baseline)}


@pytest.mark.parametrize("count", [2, 512])
def test_the_picture_has_every_gpu_and_names_the_straggler(count):
    page = render_page(records.with_gpus(records.run(count), {(1, 3): 0.8}))
    section = page.partition('<section id="gpus">')[2].partition("</section>")[0]
    assert section.count("<circle") + len(re.findall(r"\dh0", section)) == 3 * 8 * count - 1
    assert len(re.findall(r'class="note straggler[^>]*>node-1 GPU 3<', section)) == 1
    first_row = section.partition("<tbody>")[2].partition("</tr>")[0]
    assert all(text in first_row for text in ("<td>3</td>", "GPU-1-3", "(80%)", "slow"))
    assert len(page.encode()) <= MAX_BYTES


def test_a_run_without_figures_has_no_word_on_them():
    record = records.run()
    assert 'id="gpus"' not in render_page(record)
    assert "GPUs" not in render_summary(record)


def test_the_figures_are_in_the_summary_and_survive_the_document():
    record = records.with_gpus(records.run(2))
    assert "16 of 16 GPUs gave the majority's results" in render_summary(record)
    assert from_json(to_json(record)).nodes == record.nodes


def test_a_baseline_fails_gpus_that_slowed_beyond_the_margin():
    before = records.with_gpus(records.run())
    assert "baseline-slower" not in by_id(records.with_gpus(records.run(), speed=0.92), before)
    found = by_id(records.with_gpus(records.run(), speed=0.85), before)
    assert found["baseline-slower"].severity == "error"
    assert "matrix-multiply speed is 15.0% under" in found["baseline-slower"].summary
    assert len(found["baseline-gpus"].evidence) == 3


def test_a_burn_is_compared_with_a_short_load_by_its_start():
    burned = records.with_gpus(records.run(), speed=0.85, end_over_start=0.85)
    assert "baseline-slower" not in by_id(burned, records.with_gpus(records.run()))


def test_a_baseline_names_a_gpu_that_lost_its_own_speed():
    now = records.with_gpus(records.run(), {(2, 5): 0.87})
    finding = by_id(now, records.with_gpus(records.run()))["baseline-gpu-slower"]
    assert (finding.severity, finding.nodes) == ("warning", ("node-2",))
    assert "GPU 5 (GPU-2-5)" in finding.evidence[0]


def test_either_run_may_lack_figures():
    plain, measured = records.run(), records.with_gpus(records.run())
    assert compare(measured, plain) == compare(plain, plain)
    assert not by_id(plain, measured)["baseline-not-compared"].unproven


def test_figures_that_are_not_finite_are_left_out():
    record = records.with_gpus(records.run(2), {(0, 0): float("nan"), (0, 1): float("inf")})
    assert "nan" not in render_page(replace(record, findings=())).partition('id="gpus"')[2]
