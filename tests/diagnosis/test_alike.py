"""A log that is like an earlier one reads exactly as it does alone."""

import random
import re

import pytest

from efalaunch.diagnosis.alike import NodeLogs, gist_of
from efalaunch.diagnosis.reader import read_log
from efalaunch.diagnosis.signatures import signatures
from efalaunch.model.hardware import known_hardware
from tests.diagnosis import logs

P5 = known_hardware("p5.48xlarge")

SPOILERS = [
    ("is efa,", "is tcp,"),
    ("found 32", "found 31"),
    ("network Libfabric", "network Socket"),
    ("via NET/Libfabric", "via NET/Socket"),
    ("/GDRDMA", ""),
    ("Init COMPLETE", "Init START"),
    ("Using ens5", "Using docker0"),
    ("nccl 1.16.3", "nccl 1.17.0"),
    ("nNodes 2", "nNodes 1"),
    (":103:", ":104:"),
    ("gpu-", "other-"),
    ("10.0.0.1<", "10.9.9.9<"),
    ("\n", ""),
    ("\n", "\r\n"),
    ("\n", "\n" + logs.warn("NET/OFI Initializing plugin failed")),
    ("\n", "\n" + logs.row(8, 1, wrong=3)),
    (" NCCL INFO ", " \x1b[0mNCCL INFO "),
    (" NCCL INFO ", " NCCL INFO HF_TOKEN=hunter2hunter2 "),
]


def elsewhere(text, number):
    """The same log as another node writes it in another job."""
    text = re.sub(r":(\d+):\d+ \[", lambda m: f":{int(m[1]) + 50 * number}:{number} [", text)
    text = re.sub(r"comm 0x\w+ rank \d+", f"comm 0x{number}f rank {number}", text)
    return text.replace("10.0.0.1<", f"10.0.0.{number}<").replace("-> 8[", f"-> {number}[")


@pytest.fixture
def read(tmp_path):
    """Reads with one reader for all, and compares that with reading in full."""
    reader, path = NodeLogs(), tmp_path / "job.nccl.log"

    def read(text, hardware=P5):
        path.write_bytes(text.encode())
        found = reader.read(path, text.encode(), "node", hardware, path.name)
        assert found == read_log(path, "node", hardware=hardware, name=path.name, bare_proof=True)
        return found

    return read


def test_healthy_nodes_have_one_gist_and_each_its_own_proof(read):
    texts = [elsewhere(logs.host(node), node) for node in range(3)]
    (meaning,) = {gist_of(text.encode()).meaning for text in texts}
    assert meaning != gist_of(logs.host(nics=31).encode()).meaning
    for node, text in enumerate(texts):
        proof = read(text).hosts["node"].proof
        assert [line.partition(":")[0] for line in proof] == [f"gpu-{node}"] * 5


def test_what_is_healthy_on_one_type_is_not_on_another(read):
    text = logs.host(gdr=False)
    assert read(text, known_hardware("g5.48xlarge")).findings == []
    assert logs.ids(read(text)) == ["gdr-disabled"]


@pytest.mark.parametrize("seed", range(10))
def test_no_change_to_a_log_hides_behind_a_healthy_one(read, seed):
    dice = random.Random(seed)
    read(logs.host())
    for old, new in SPOILERS:
        lines = logs.host().splitlines(keepends=True)
        place = dice.choice([n for n, line in enumerate(lines) if old in line])
        lines[place] = lines[place].replace(old, new)
        if dice.random() < 0.3:
            del lines[dice.randrange(len(lines))]
        for number in (1, 2):
            read(elsewhere("".join(lines), number))


def test_no_signature_hides_behind_a_healthy_log(read):
    read(logs.process())
    for signature in signatures():
        for number in (1, 2):
            read(elsewhere(logs.process() + logs.info(signature.sample), number))


def test_a_host_name_that_spoils_a_match_does_not_hide_it_on_other_hosts(read):
    text = logs.process() + logs.info("CUDA error: an illegal memory access was encountered")
    read(text.replace("gpu-0", "driver-0"))
    assert logs.ids(read(text)) == ["cuda-error"]


def test_real_logs(read, shared):
    reused = 0
    for path in sorted((shared / "samples" / "logs").glob("*.log")):
        stamped = re.findall(
            r"([\w.-]+)(:\d+:\d+ \[\d+\] NCCL .*)", path.read_text(errors="replace")
        )
        for host in list(dict.fromkeys(host for host, _ in stamped))[:4]:
            text = "".join(f"{name}{rest}\n" for name, rest in stamped if name == host)
            first = read(text, None)
            read(elsewhere(text, 7), None)
            reused += bool(gist_of(text.encode()) and not first.findings)
    assert reused
