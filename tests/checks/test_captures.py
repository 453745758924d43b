"""What real drivers printed: whole probes as run folders hold them, and captures of real GPUs."""

import re

import pytest

from efalaunch.checks.catalog import gpus, memory, nvlink
from efalaunch.checks.check import run_checks
from efalaunch.checks.judge import subject_of
from efalaunch.checks.load import watch_script
from efalaunch.checks.probe import parse_probe
from efalaunch.model.hardware import known_hardware
from tests.checks.node import Node, brief

CHECKS = (gpus.COUNT, memory.ECC, memory.ROW_REMAPS, nvlink.FABRIC_MANAGER, nvlink.NVLINK)


@pytest.mark.parametrize(
    ("name", "verdict", "quoted"),
    [
        ("535-ok", None, None),
        ("550-ok", None, None),
        ("535-no-fabric", None, None),
        ("535-fabric", "fabric-manager:fix", "3, state  In Progress, status N/A"),
        ("535-fabric-unstarted", "fabric-manager:fix", "3, state  Not Started, status N/A"),
        ("535-fabric-error", "fabric-manager:fix", "3, state  Completed, status Timeout"),
        ("535-lost", "gpu-missing:replace", "GPU 3 was lost."),
        ("535-lost-late", "gpu-missing:replace", "GPU 3 was lost."),
        ("535-reset", "gpu-missing:reboot", "GPU 3 stopped answering, and must be reset."),
        ("535-mismatch", "gpu-missing:fix", "Driver/library version mismatch"),
        ("535-no-driver", "gpu-missing:fix", "couldn't communicate"),
    ],
)
def test_stored_probes(shared, name, verdict, quoted):
    text = (shared / f"cases/nvidia-smi/probe-{name}.txt").read_text()
    facts = parse_probe(text.replace("fabric: service \n", "fabric: service active\n"))
    subject = subject_of(facts, known_hardware("p5.48xlarge"), facts.answers)
    findings = run_checks(CHECKS, {"a": subject})
    if verdict is None:
        assert findings == []
    else:
        [error] = [finding for finding in findings if finding.severity == "error"]
        assert brief([error]) == [verdict]
        assert quoted in "\n".join((error.summary, *error.evidence))


class Capture:
    """A file of commands and their output, which has every field of one GPU in one table."""

    def __init__(self, path):
        self.sections = re.findall(
            r"^# \$ nvidia-smi (.*)\n#+\n((?:.+\n)*)", path.read_text(), re.MULTILINE
        )

    def output(self, command):
        return [(asked, text) for asked, text in self.sections if asked.startswith(command)][-1]

    def rows(self, command, *fields):
        asked, text = self.output(command)
        names = asked.split()[0].partition("=")[2].split(",")
        rows = (dict(zip(names, x.split(", "), strict=True)) for x in text.splitlines()[1:])
        cells = ([row[field] for field in fields] for row in rows)
        return [re.sub(r" (MiB|%)", "", ", ".join(row)) for row in cells]


@pytest.mark.parametrize(
    ("name", "kind", "links", "programs"),
    [("h100-590", "p5.48xlarge", {0: (18, 26.562)}, 3), ("l40s-595", "g6e.8xlarge", {}, 2)],
)
def test_captures_of_healthy_gpus(shared, tmp_path, name, kind, links, programs):
    capture = Capture(shared / f"cases/nvidia-smi/capture-{name}.txt")
    node = Node(tmp_path, kind, gpus=1, efa_devices=1)

    def table(command):
        fields = re.search(r"--query-[a-z-]+=([\w.,]+)", command)[1]
        return capture.rows("--query-gpu", *fields.replace("gpu_bus_id", "pci.bus_id").split(","))

    for reading in (gpus.INVENTORY, memory.ECC_STATE, memory.REMAPS, nvlink.FABRIC):
        node.answer(reading.name, table(reading.command))
    node.answer("nvlinks", capture.output("nvlink -s")[1])
    node.answer(
        "processes", capture.rows("--query-compute", "pid", "process_name", "used_gpu_memory")
    )
    node.samples = "".join(f"{row}\n" for row in table(watch_script("/", 1)))
    facts = node.probe()

    assert brief(node.findings()) == ["gpu-in-use:warning"]
    assert len(facts.busy) == programs
    assert facts.versions["driver"].startswith(name[-3:])
    assert (facts.answers[nvlink.LINKS], facts.answers[nvlink.LINKS].unread) == (links, [])
    fabric = facts.answers[nvlink.FABRIC]
    assert (fabric.registered, fabric.unready, fabric.unread) == (tuple(links), (), ())
    # The L40S was caught at 9% utilisation, just short of what counts as load.
    node.samples = node.samples.replace("0, 9,", "0, 90,")
    assert node.load_findings(facts, ()) == []
