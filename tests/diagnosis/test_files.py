import bz2
import gzip
import json
import lzma
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from efalaunch.diagnosis.collector import key_strings
from efalaunch.diagnosis.reader import diagnose_logs, read_log
from efalaunch.diagnosis.signatures import signatures
from efalaunch.diagnosis.source import FREE_EXPANSION_BYTES, PIECE_BYTES
from efalaunch.errors import UsageError
from efalaunch.model.hardware import known_hardware
from efalaunch.util.text import printable
from tests.diagnosis.logs import FOOTER, HEADER, host, ids, info, only, process, row, warn

LOG = (
    host(0)
    + host(1, sockets=True)
    + HEADER
    + row(1 << 29, 11)
    + row(1 << 30, 12)
    + FOOTER
    + warn("socketStartConnect: Connect to 10.0.0.2<4100> failed : Connection refused", 1)
)
OOM = "RuntimeError: CUDA out of memory.\n"


def each_line(change):
    return "".join(change(line) + "\n" for line in LOG.splitlines())


def as_docker(line):
    return json.dumps({"log": line + "\n", "stream": "stdout"}).replace("<", "\\u003c")


SAME_LINES = {
    "gzip": gzip.compress(LOG.encode()),
    "two gzip members": gzip.compress(LOG[:999].encode()) + gzip.compress(LOG[999:].encode()),
    "bzip2": bz2.compress(LOG.encode()),
    "bzip2 -1": bz2.compress(LOG.encode(), 1),
    "xz": lzma.compress(LOG.encode()),
    "CRLF": LOG.replace("\n", "\r\n"),
    "CR": LOG.replace("\n", "\r"),
    "BOM": LOG.encode("utf-8-sig"),
    "UTF-16": LOG.encode("utf-16"),
    "UTF-16 without a mark": LOG.encode("utf-16-be"),
    "gzipped UTF-16": gzip.compress(LOG.encode("utf-16")),
    "NULs": "\0" * 5000 + LOG,
    "no-break spaces": LOG.replace(" ", "\xa0"),
    "colours": LOG.replace("network", "\x1b[01;31m\x1b[Knetwork\x1b[m"),
    "progress bars": each_line(lambda line: f" 10%|#  | 1/10\r 20%|## | 2/10\r{line}"),
    "Docker": each_line(as_docker),
    "CloudWatch export": each_line(lambda line: json.dumps({"timestamp": 1, "message": line})),
}
PREFIXES = (
    "[1,13]<stdout>:",
    " 12: ",
    "[default3]:[rank3]: ",
    "\x1b[36m(RayTrainWorker pid=9, ip=10.0.0.1)\x1b[0m ",
    "10.0.0.1: ",
    "2026-01-02T03:04:05.678901234Z stdout F ",
    "  | 2026-01-02T03:04:05.678-07:00",
    "[2026-01-02 03:04:05] 3: [1,0]<stdout>:\x1b[34m",
)


def essence(result):
    """Everything but the text of the evidence."""
    document = result.to_json()
    for part in (*document["findings"], *document["hosts"]):
        part.pop("evidence", None)
        part.pop("proof", None)
    return document


@pytest.mark.parametrize("log", SAME_LINES.values(), ids=SAME_LINES)
def test_however_it_was_saved_it_reads_the_same(diagnose, log):
    assert diagnose(log).to_json() == diagnose(LOG).to_json()


@pytest.mark.parametrize("prefix", PREFIXES)
def test_prefixes_change_nothing(diagnose, prefix):
    log = each_line(lambda line: prefix + line if "NCCL" in line else f"{prefix} {line}")
    assert essence(diagnose(log)) == essence(diagnose(LOG))


def test_stray_bytes_change_nothing(diagnose):
    log = b"\xff\xfe\x80\n" + LOG.encode().replace(b"\ngpu", b"\n\xe9\x01gpu")
    assert essence(diagnose(log)) == essence(diagnose(LOG))


def test_lines_that_ran_together_go_to_their_own_hosts(diagnose):
    log = process(0) + info("Bootstrap: Using ens5:10.0.0.2<0>", 1)
    log += info("Using network Libfabric").rstrip() + info("Using network Socket", 1)
    assert {name: h.transport for name, h in diagnose(log).hosts.items()} == {
        "gpu-0": "efa",
        "gpu-1": "socket",
    }


def test_a_log_whose_newlines_became_spaces(diagnose):
    log = "".join(host(n, nodes=128, sockets=n == 99) for n in range(128)) * 2
    assert len(log) > 2 * PIECE_BYTES
    result = diagnose(log.replace("\n", " "))
    assert (len(result.hosts), only(result, "socket-fallback").nodes) == (128, ("gpu-99",))


@pytest.mark.parametrize("shift", [0, 20, 30])
def test_a_message_in_a_huge_line_is_found_and_quoted_briefly(diagnose, shift):
    log = "x" * (2 * PIECE_BYTES - shift) + OOM.strip() + "x" * PIECE_BYTES
    (line, *_) = only(diagnose(log), "out-of-memory").evidence
    assert "out of memory" in line
    assert len(line) < 700


def test_lines_are_counted_across_a_large_file(diagnose):
    finding = only(diagnose("step\n" * 500_000 + OOM), "out-of-memory")
    assert finding.evidence == (f"train.log:500001: {OOM.strip()}",)


def test_a_folder_is_one_job(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "a.log").write_text(host(0))
    (tmp_path / "deep" / "b.gz").write_bytes(gzip.compress(host(1, sockets=True).encode()))
    (tmp_path / "core").write_bytes(b"\x7fELF" + bytes(100))
    (tmp_path / "train.py").write_text(f"# {OOM}")
    result = diagnose_logs([tmp_path, tmp_path / "a.log"])
    assert (result.transport, len(result.files)) == ("mixed", 2)
    assert ids(result) == ["plugin-missing", "socket-fallback", "files-skipped"]


def test_a_cut_off_gzip_is_read_as_far_as_it_goes(diagnose):
    result = diagnose(gzip.compress((OOM + LOG).encode())[:-40])
    assert {"out-of-memory", "log-incomplete"} <= set(ids(result))


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (random.Random(1).randbytes(5000), "binary"),
        (bytes(5000), "binary"),
        (b"\x7fELF NCCL INFO Using network %s", "binary"),
        (b"\x1f\x8b\x08 not really", "damaged"),
        (gzip.compress(b"x" * (1 << 20)) * (FREE_EXPANSION_BYTES >> 19), "expands"),
    ],
    ids=["random", "zeros", "library", "damaged", "bomb"],
)
def test_what_is_not_a_log_is_refused(diagnose, data, reason):
    with pytest.raises(UsageError, match=reason):
        diagnose(data)


def test_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(UsageError, match="no text log"):
        diagnose_logs([tmp_path])


def test_threads_can_read_at_once(tmp_path):
    (tmp_path / "a.log").write_text(LOG)
    with ThreadPoolExecutor(8) as pool:
        readings = list(pool.map(read_log, [tmp_path / "a.log"] * 16))
    assert all(reading == readings[0] for reading in readings)


WHOLE = [*LOG.splitlines(keepends=True)[-20:], *process().splitlines(keepends=True)]
FRAGMENTS = st.one_of(
    st.sampled_from([*WHOLE, *(row.sample for row in signatures())]).map(str.encode),
    st.tuples(st.sampled_from(WHOLE), st.integers(0, 110)).map(lambda c: c[0][: c[1]].encode()),
    st.sampled_from([*key_strings(), *PREFIXES, "\n", "\r", '\n{"log": "', "9" * 5000]).map(
        str.encode
    ),
    st.binary(max_size=12),
)


@given(st.lists(FRAGMENTS, max_size=40), st.sampled_from([None, "p5.48xlarge", "g5.8xlarge"]))
def test_no_mixture_of_fragments_breaks_the_reader(tmp_path_factory, fragments, type):
    path = tmp_path_factory.getbasetemp() / "fuzz.log"
    path.write_bytes(b"NCCL INFO\n" + b"".join(fragments))
    result = diagnose_logs([path], hardware=type and known_hardware(type))
    json.dumps(result.to_json(), allow_nan=False)
    for finding in result.findings:
        assert all(text == printable(text) for text in (finding.summary, *finding.evidence))
    assert all(h.gdr_channels <= h.net_channels for h in result.hosts.values())
