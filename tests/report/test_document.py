import json
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from efalaunch.errors import UsageError
from efalaunch.report.document import from_json, schema, to_json
from efalaunch.report.folder import write_reports
from efalaunch.report.support import write_support_bundle
from efalaunch.report.terminal import ending
from tests.report import records

RECORDS = {
    "pass": records.run(2),
    "fail": records.run(5, slow=[1], endpoint="http://127.0.0.1:5000"),
    "inconclusive": records.inconclusive(),
    "replaced": records.replaced(),
    "empty": records.empty(),
    "awkward": records.awkward(records.AWKWARD.replace("\ud800", "")),
}


@pytest.mark.parametrize("name", RECORDS)
def test_it_follows_the_schema_and_loads_back_whole(name):
    document = json.loads(json.dumps(to_json(RECORDS[name])))
    Draft202012Validator(schema()).validate(document)
    assert from_json(document) == RECORDS[name]


def test_the_schema_describes_every_key():
    published, document = schema(), to_json(RECORDS["fail"])
    Draft202012Validator.check_schema(published)
    assert set(published["properties"]) == set(document)
    node, test = document["nodes"][0], document["tests"][0]
    samples = {"node": node, "gpu": node["gpus"][0], "test": test, "row": test["rows"][0]}
    samples |= {"finding": document["findings"][0], "phase": document["phases"][0]}
    for name, sample in samples.items():
        assert set(published["$defs"][name]["properties"]) == set(sample), name
    assert not Draft202012Validator(published).is_valid(document | {"verdict": "fine"})


def test_an_unfinished_run_is_not_a_pass():
    assert to_json(records.unfinished())["verdict"] == "inconclusive"
    assert to_json(records.run(slow=[1], complete=False))["verdict"] == "fail"


def test_figures_that_are_not_finite_become_null(tmp_path):
    odd = (records.job("a", ["node-0"], math.inf), records.job("b", ["node-0"], math.nan))
    record = replace(RECORDS["pass"], tests=odd)
    write_reports(record, tmp_path)
    document = json.loads((tmp_path / "report.json").read_text())
    Draft202012Validator(schema()).validate(document)
    assert [test["peak_busbw"] for test in document["tests"]] == [None, None]
    assert from_json(document).tests[0].peak_busbw is None


def test_keys_from_a_later_release_are_ignored():
    document = to_json(RECORDS["fail"])
    for part in (document, document["nodes"][0], document["tests"][0], document["findings"][0]):
        part["added_later"] = {"any": "thing"}
    Draft202012Validator(schema()).validate(document)
    assert from_json(document) == RECORDS["fail"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"schema_version": 2}, "schema version 2.*Upgrade efalaunch"),
        ({"schema_version": "1"}, "not an efalaunch report"),
        ({"verdict": "fine"}, "verdict should be 'pass', 'fail' or 'inconclusive'"),
        ({"nodes": [{"name": "a"}]}, r"nodes\[0\].instance_id is missing"),
        ({"started_at": "noon"}, "started_at should be an ISO 8601 time"),
    ],
)
def test_a_document_that_cannot_be_read_is_refused(change, message):
    with pytest.raises(UsageError, match=message):
        from_json(to_json(RECORDS["pass"]) | change)


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value))[-1:]:
            yield value, key
            yield from places(value[key])


ODD_VALUES = [None, True, 0, -1, 2**70, 1e-300, 1e29, "", "x", [], {}, "0001-01-01T00:00:00"]


@given(st.data())
def test_an_edited_document_is_refused_or_rendered(tmp_path_factory, data):
    document = to_json(RECORDS["fail"])
    for _ in range(2):
        holder, key = data.draw(st.sampled_from(list(places(document))))
        holder[key] = data.draw(st.sampled_from(ODD_VALUES))
    try:
        record = from_json(document)
    except UsageError:
        return
    folder = tmp_path_factory.mktemp("edited")
    write_reports(record, folder)
    write_support_bundle(record, folder)
    assert ending(record, folder, 80).renderables


def test_half_a_surrogate_pair_is_written_and_read():
    record = records.run(2, cluster="a\udcff", context={"k\udcff": "v\udcff"})
    back = from_json(json.loads(json.dumps(to_json(record))))
    assert (back.cluster, back.context) == ("a\udcff", {"k?": "v\udcff"})


def test_a_report_from_before_waivers_validates_and_loads():
    document = to_json(RECORDS["replaced"])
    for node in document["nodes"]:
        del node["replaced_for"]
    del document["findings"][0]["waived"]
    Draft202012Validator(schema()).validate(document)
    assert from_json(document) == RECORDS["replaced"]
