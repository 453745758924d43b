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
        (Outcome(0, listing("https://conda.example/aws-ml-conda")), ["conda-wrong-channel"]),
        (Outcome(0, "\x00garbage"), ["conda-unproven"]),
        (Outcome(0, '{"packages": []}'), ["conda-unproven"]),
        (Outcome(0, listing(None)), ["conda-unproven"]),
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


PLAN = "## Package Plan ##\n" + "    zlib-1.3    |    0    403 KB  conda-forge\n" * 9


def test_the_evidence_is_the_error_and_a_plan_is_no_cause():
    error = "NoSpaceLeftError: No space left on devices."
    [finding] = conda.judge_install("node-0", Outcome(1, stderr=f"{PLAN}\n{error}\n\n{PLAN}"))
    assert (finding.id, finding.evidence[0], finding.nodes) == ("conda-failed", error, ("node-0",))


@pytest.mark.parametrize(("url", "ours"), [(conda.CHANNEL, True), ("https://example.org", False)])
def test_only_a_denial_by_the_bucket_is_put_down_to_the_bucket(url, ours):
    said = f"Channels:\n - {conda.CHANNEL}\nCondaHTTPError: HTTP 403 Forbidden for url <{url}/x>"
    [finding] = conda.judge_install("node-0", Outcome(1, stderr=said))
    assert (finding.id, "s3:GetObject" in finding.remedy) == ("conda-denied", ours)
