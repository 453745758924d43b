"""The probe on simulated nodes, whose programs and files were written apart from it."""

import pytest

from efalaunch.checks.catalog.dcgm import dcgm_script, judge_dcgm
from efalaunch.checks.judge import judge_nodes
from efalaunch.checks.probe import parse_probe, probe_script
from efalaunch.model.hardware import known_hardware
from tests.checks.node import brief, documented
from tests.sim.nodes import BASE, BASE_AL2023, OLD, PYTORCH, Rig


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    made = Rig(tmp_path_factory.mktemp("nodes"))
    yield made
    made.host.close()


def probe(box):
    return parse_probe(box.run("sh", stdin=probe_script()).out)


@pytest.fixture(scope="module")
def good(rig):
    return probe(rig.boot())


@pytest.mark.parametrize(
    ("kind", "image"),
    [
        ("p5.48xlarge", OLD),
        ("p5en.48xlarge", PYTORCH),
        ("p4d.24xlarge", BASE_AL2023),
        ("p6-b200.48xlarge", BASE),
        ("g4dn.12xlarge", BASE),
        ("g6e.48xlarge", BASE),
    ],
)
def test_healthy_nodes_have_no_findings(rig, kind, image):
    box = rig.boot(kind=kind, image=image, ips=2)
    facts = probe(box)
    assert judge_nodes({"a": facts}, known_hardware(kind)) == []
    assert (facts.instance_id, facts.toolchain.address) == (box.id, box.address)


@pytest.mark.parametrize(
    ("fault", "id"),
    [
        ("efa-missing", "efa-missing"),
        ("gpu-missing", "gpu-missing"),
        ("xid", "gpu-xid"),
        ("ecc", "gpu-ecc"),
        ("row-remap", "row-remap"),
        ("nvlink", "nvlink-error"),
        ("fabric-manager", "fabric-manager"),
        ("version-drift", "version-drift"),
    ],
)
def test_each_fault_is_blamed_on_its_node(rig, good, fault, id):
    facts = {"a": good, "bad": probe(rig.boot(fault)), "c": good}
    findings = documented(judge_nodes(facts, known_hardware("p5.48xlarge")))
    assert {finding.nodes for finding in findings} == {("bad",)}
    assert id in {finding.id for finding in findings if finding.blames}


def test_the_probe_keeps_its_own_fi_info_off_the_gpus(rig):
    box = rig.boot()
    # This sleep stands for the time that fi_info holds GPU 0, and lists who is on the GPUs.
    box.run(
        "mkdir spy && printf '#!/bin/sh\\nnvidia-smi --query-compute-apps=name --format=csv "
        ">>$HOME/seen\\n' >spy/sleep && chmod +x spy/sleep && : >seen"
    )
    box.run('PATH="$HOME/spy:$PATH" sh', stdin=probe_script())
    assert "fi_info" not in box.run("cat seen").out
    box.run('PATH="$HOME/spy:$PATH" "$EFALAUNCH_NODE_ROOT/opt/amazon/efa/bin/fi_info" -p efa')
    assert "fi_info" in box.run("cat seen").out


def test_dcgm(rig):
    boxes = {"good": rig.boot(), "bad": rig.boot("ecc")}
    findings = judge_dcgm({n: box.run("sh", stdin=dcgm_script()).out for n, box in boxes.items()})
    assert [finding.nodes for finding in findings if finding.blames] == [("bad",)]
    assert len(findings) == 1


def test_dcgm_passes_an_l4_on_its_eight_lanes_unless_more_is_wrong(rig):
    def diagnose(*faults):
        text = rig.boot(*faults, kind="g6.12xlarge").run("sh", stdin=dcgm_script()).out
        assert "dcgm= 226" in text
        return brief(judge_dcgm({"a": text}, known_hardware("g6.12xlarge")))

    assert diagnose() == []
    assert diagnose("ecc") == diagnose("row-remap") == ["dcgm:replace"]


def test_blackwells_fatal_xid_fails_the_node(rig):
    facts = probe(rig.boot("xid", kind="p6-b200.48xlarge"))
    findings = judge_nodes({"a": facts}, known_hardware("p6-b200.48xlarge"))
    assert brief(findings) == ["gpu-xid-minor:warning", "gpu-xid:reboot"]
