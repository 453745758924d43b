"""Unpacking a node's logs as they arrive."""

import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from efalaunch.jobs.logstream import MAX_LOG_BYTES, BrokenStreamError, LogFile, LogStream

WHOLE = b"==m== one\na\nb\n==m== ../stranger\nx\n==m== two\nc\n==m== end\n"


def receive(folder, data, piece):
    stream = LogStream("==m==", {job: LogFile(folder / job) for job in ("one", "two")})
    try:
        for start in range(0, len(data), piece):
            stream(data[start : start + piece])
    finally:
        whole = stream.finish()
    return whole, {path.name: path.read_bytes() for path in folder.iterdir()}


@given(piece=st.integers(1, 80))
def test_each_job_gets_its_own_log_however_the_stream_is_cut_up(tmp_path_factory, piece):
    kept = receive(tmp_path_factory.mktemp("logs"), gzip.compress(WHOLE), piece)
    assert kept == (True, {"one": b"a\nb\n", "two": b"c\n"})


@pytest.mark.parametrize(
    "data",
    [gzip.compress(WHOLE)[:-4], gzip.compress(WHOLE[:-10]), b""],
    ids=["in the gzip trailer", "before the end mark", "at the start"],
)
def test_a_stream_that_was_cut_off_leaves_no_log(tmp_path, data):
    assert receive(tmp_path, data, 7) == (False, {})


def test_garbage_and_endless_logs_are_refused(tmp_path):
    with pytest.raises(BrokenStreamError, match="gzip"):
        receive(tmp_path, b"Welcome to this node\n", 7)
    with pytest.raises(BrokenStreamError, match="over"):
        receive(tmp_path, gzip.compress(bytes(MAX_LOG_BYTES + 1), 1), 1 << 16)
