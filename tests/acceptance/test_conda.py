"""--conda: the command, and what its failures mean."""

import json
import os
import subprocess

import pytest

from efalaunch.acceptance import conda
from efalaunch.errors import UsageError
from efalaunch.model.remote import Outcome


def listing(channel):
    return json.dumps([{"name": "python"}, {"name": "pytorch", "base_url": channel}])


def test_specs_reach_conda_as_words_with_the_aws_channel_first(tmp_path):
    program = tmp_path / "opt/conda/bin/conda"
    program.parent.mkdir(parents=True)
    program.write_text(
        '#!/bin/sh\nprintf "%s\\n" "$@" >> "$HOME/calls"\nmkdir -p "$HOME/efalaunch-conda"\n'
    )
    program.chmod(0o755)
    script = conda.install_script(conda.parse_specs("pytorch=1.13.1=aws* 'python >=3.9' $(true)"))
    variables = {"PATH": os.defpath, "HOME": str(tmp_path), "EFALAUNCH_NODE_ROOT": str(tmp_path)}
    subprocess.run(["sh", "-c", script], env=variables, check=True)
    words = (tmp_path / "calls").read_text().splitlines()
    start = words.index("pytorch=1.13.1=aws*")
    assert words[start + 1 : start + 7] == [
        *("python >=3.9", "$(true)", "--strict-channel-priority", "--override-channels"),
        *("-c", conda.CHANNEL),
    ]


@pytest.mark.parametrize("text", ["", "-c other pytorch", "'pytorch"])
def test_anything_but_specs_is_refused(text):
    with pytest.raises(UsageError, match="--conda"):
        conda.parse_specs(text)


@pytest.mark.parametrize(
    ("outcome", "ids"),
    [
        (Outcome(0, listing(conda.CHANNEL)), []),
        (Outcome(0, listing("https://example.org/pytorch")), ["conda-wrong-channel"]),
        (Outcome(0, "[]"), ["conda-no-pytorch"]),
        (Outcome(0, "\x00garbage"), ["conda-no-pytorch"]),
        (Outcome(1, stderr="UnavailableInvalidChannel: HTTP 403 FORBIDDEN"), ["conda-denied"]),
        (Outcome(1, stderr="CondaHTTPError: HTTP 000 CONNECTION FAILED"), ["conda-no-route"]),
        (Outcome(1, stderr="PackagesNotFoundError: pytorch=9"), ["conda-unsatisfiable"]),
        (Outcome(1, stderr="No space left on device"), ["conda-failed"]),
        (Outcome(90), ["conda-missing"]),
        (Outcome(None, trouble="timeout"), ["conda-unproven"]),
    ],
)
def test_each_failure_is_explained(outcome, ids):
    assert [finding.id for finding in conda.judge_install("node-0", outcome)] == ids
