"""Output that cannot be written, and the order of progress lines."""

import os
import subprocess
from pathlib import Path

import pytest

from efalaunch.api.results import Result
from efalaunch.cli.output import Output
from efalaunch.cli.progress import Status
from efalaunch.cli.results import show_launch, show_result
from efalaunch.model.findings import Finding
from efalaunch.model.options import AwsOptions
from tests.cli.test_keeping import CLUSTER, DOWN
from tests.report import records

LOG = "a:1:1 [0] NCCL INFO NET/OFI Selected Provider is efa\n"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full here")
@pytest.mark.parametrize(
    ("log", "code", "said"), [("-", 3, "Free some space"), ("none", 2, "none")]
)
def test_a_full_disk_under_standard_output_is_an_error_and_no_traceback(log, code, said):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            ["efalaunch", "diagnose", "--json", log],
            input=LOG,
            stdout=full,
            stderr=subprocess.PIPE,
            text=True,
        )
    assert (done.returncode, said in done.stderr) == (code, True)
    assert "Traceback" not in done.stderr
    assert "Exception ignored" not in done.stderr


@pytest.mark.parametrize(("log", "redirect", "code"), [(LOG, "", 0), ("hello", ">&- 2>&-", 3)])
def test_a_command_keeps_its_exit_code_when_nobody_reads_its_output(log, redirect, code):
    reader, writer = os.pipe()
    os.close(reader)
    line = f"efalaunch diagnose - {redirect}"
    with os.fdopen(writer) as pipe:
        done = subprocess.run(
            line, shell=True, input=log, stdout=pipe, stderr=subprocess.PIPE, text=True
        )
    assert (done.returncode, done.stderr) == (code, "")


@pytest.mark.parametrize(("query", "code"), [("join(',', nodes)", 3), ("cluster", 0)])
def test_a_launch_names_its_cluster_whatever_becomes_of_the_output(capsys, query, code):
    doubt = Finding(id="deadline-unconfirmed", severity="warning", summary="node-1 may bill on.")
    result, aws = Result(None, None, CLUSTER, problems=(doubt,)), AwsOptions(region="eu-north-1")
    assert show_launch(Output(query=query), result, aws) == code
    said = capsys.readouterr().err
    assert (DOWN in said, doubt.summary in said) == (True, True)


@pytest.mark.parametrize(
    ("announce", "first"), [(True, ["Checking 0/2"]), (False, [])], ids=["plain", "live"]
)
def test_a_phases_last_count_comes_before_later_notes(capsys, announce, first):
    status = Status(announce=announce)
    status.phase("Checking", 2)
    status.advance(2)
    status.note("The verdict is pass.")
    status.phase("Teardown")
    status.warn("Slow.")
    status.finish()
    lines = [line.rpartition("] ")[2] for line in capsys.readouterr().err.splitlines()]
    assert lines == [*first, "Checking 2/2", "The verdict is pass.", "Teardown", "Warning: Slow."]


@pytest.mark.parametrize(("cluster", "bare"), [("train", 0), (None, 4)])
def test_every_next_step_is_shown_and_only_those_for_hosts_as_one_block(capsys, cluster, bare):
    steps = tuple(f"step {number}" for number in range(4))
    show_result(Output(), Result(records.run(cluster=cluster, next_steps=steps), None))
    lines = capsys.readouterr().out.splitlines()
    assert all(any(line.endswith(step) for line in lines) for step in steps)
    assert sum(line in steps for line in lines) == bare
