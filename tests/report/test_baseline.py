from dataclasses import replace

import pytest

from efalaunch.errors import UsageError
from efalaunch.model.findings import Finding, verdict_of
from efalaunch.report.baseline import compare
from tests.report import records

BASE = records.run()
NAMES = [node.name for node in BASE.nodes]


def by_id(record, baseline=BASE, **options):
    return {finding.id: finding for finding in compare(record, baseline, **options)}


def with_split(peak, nodes=NAMES, powers=(33,)):
    others = [test for test in BASE.tests if test.name != "all_reduce_split"]
    test = records.job("all_reduce_split", nodes, peak, split=True, powers=powers)
    return replace(BASE, tests=(*others, test))


def test_the_same_run_shows_its_figures_and_no_change():
    (finding,) = compare(BASE, BASE)
    assert finding.severity == "info"
    assert "0 slower, 0 faster, 8 within the 5% noise margin" in finding.summary
    assert "all_reduce_split at 8 GiB: 46.0 then, 46.0 GB/s now (+0.0%)" in finding.evidence


@pytest.mark.parametrize(
    ("peak", "verdict"), [(50.0, "pass"), (43.7, "pass"), (43.6, "fail"), (0.0, "fail")]
)
def test_only_a_drop_beyond_the_margin_is_a_regression(peak, verdict):
    assert verdict_of(compare(with_split(peak), BASE)) == verdict


def test_the_margin_can_be_set():
    assert "baseline-slower" not in by_id(with_split(40.0), margin=0.2)
    assert "all_reduce_split is 13.0% slower" in by_id(with_split(40.0))["baseline-slower"].summary


def test_runs_of_other_sizes_are_compared_at_one_that_both_ran():
    found = by_id(with_split(37.0, powers=(27,)))
    assert "baseline-slower" not in found
    assert "all_reduce_split at 128 MiB" in found["baseline-bandwidth"].evidence[0]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (with_split(20.0, NAMES[:2]), "ran on 4 nodes then and 2 now"),
        (with_split(20.0, powers=(34,)), "the runs share no message size"),
        (with_split(None), "not measured in this run"),
    ],
)
def test_an_unlike_test_is_set_aside_aloud(record, reason):
    found = by_id(record)
    assert "baseline-slower" not in found
    assert found["baseline-not-compared"].evidence == (f"all_reduce_split: {reason}",)


def test_a_test_with_only_a_peak_is_compared():
    assert "baseline-slower" in by_id(with_split(30.0, powers=()), with_split(46.0, powers=()))


def test_with_nothing_to_compare_there_is_no_pass():
    assert verdict_of(compare(BASE, replace(BASE, tests=()))) == "inconclusive"
    assert verdict_of(compare(replace(BASE, tests=()), BASE)) == "inconclusive"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"instance_type": "p4d.24xlarge"}, "p5.48xlarge and the baseline on p4d.24xlarge"),
        ({"endpoint": "http://127.0.0.1:1"}, "baseline was not on real AWS"),
        ({"instance_type": None, "nodes": ()}, "unknown hardware"),
    ],
)
def test_unlike_runs_are_refused(change, message):
    with pytest.raises(UsageError, match=message):
        compare(BASE, replace(BASE, **change))


def test_two_simulated_runs_compare_whatever_their_ports():
    one, two = (replace(BASE, endpoint=f"http://127.0.0.1:{port}") for port in (1, 2))
    assert verdict_of(compare(one, two)) == "pass"


def test_new_versions_and_a_new_image_are_told_and_fail_nothing():
    versions = records.VERSIONS | {"nccl": "2.28.3"}
    nodes = tuple(replace(node, versions=versions) for node in BASE.nodes)
    found = by_id(replace(BASE, nodes=nodes, context={"image_id": "ami-0bbb"}))
    assert found["baseline-versions"].evidence == ("nccl 2.27.7 -> 2.28.3",)
    assert "ami-0aaa -> ami-0bbb" in found["baseline-image"].summary
    assert verdict_of(found.values()) == "pass"


def test_findings_that_came_and_went():
    failed, warned = records.run(slow=[1]), records.run(findings=[Finding("a", "warning", "A.")])
    assert by_id(failed)["baseline-new-findings"].severity == "error"
    assert by_id(warned)["baseline-new-findings"].severity == "warning"
    assert "baseline-new-findings" not in by_id(failed, records.run(slow=[2]))
    assert {"baseline-findings-gone", "baseline-not-a-pass"} <= set(by_id(BASE, failed))


def test_a_replaced_node_and_an_earlier_comparison_are_no_regression():
    assert verdict_of(compare(records.replaced(), records.run(6))) == "pass"
    compared = replace(BASE, findings=tuple(compare(with_split(30.0), BASE)))
    assert verdict_of(compare(compared, BASE)) == "pass"
