"""Install AWS's PyTorch build from the deprecated aws-ml-conda channel."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace

from efalaunch.errors import UsageError
from efalaunch.model.findings import Finding
from efalaunch.model.remote import NODE_ROOT, Outcome, Shell, run_repeatable
from efalaunch.util.text import printable

CHANNEL = "https://aws-ml-conda.s3.us-west-2.amazonaws.com"
ENVIRONMENT = "efalaunch-conda"
PYTHON = f"~/{ENVIRONMENT}/bin/python"
TIMEOUT = 1800
DEPRECATED = Finding(
    id="conda-deprecated",
    severity="warning",
    summary="The aws-ml-conda channel has been deprecated since 2024, and has only old "
    "PyTorch builds.",
    remedy="Prefer a PyTorch Deep Learning AMI: --ami pytorch.",
)

_NO_CONDA = 90
_EVIDENCE_LINES = 5
_AWS_CHANNEL = re.compile(
    r"(?:s3://aws-ml-conda|https://aws-ml-conda\.s3[\w.-]*\.amazonaws\.com)/?"
)
#: conda starts an error with its class, and follows it with advice or with the package plan.
_ERROR_START = re.compile(
    r"(?:\w*Error|Unavailable\w+|Invalid\w+|ResolvePackageNotFound|\w*LocationNotFound)[:(]"
)
#: The pattern of the error's first line, then the finding's id, summary and remedy.
_CAUSES = (
    (
        r"(?:HTTP 403|AccessDenied).*aws-ml-conda",
        "conda-denied",
        "Access to the aws-ml-conda bucket was denied.",
        "Allow s3:ListBucket and s3:GetObject on aws-ml-conda in the node role and in the policy "
        "of the VPC's S3 endpoint.",
    ),
    (
        r"HTTP 403",
        "conda-denied",
        "Access to a conda channel was denied.",
        "Let the nodes reach conda's public channels through the network's proxy or firewall.",
    ),
    (
        r"HTTP 000|Connect(?:ion)? ?(?:Error|Timeout)|Network is unreachable",
        "conda-no-route",
        "The nodes have no route to the conda channels.",
        "Run `efalaunch infra deploy --nat`, or launch in a subnet that has a NAT gateway.",
    ),
    (
        r"PackagesNotFound|Unsatisfiable|ResolvePackageNotFound",
        "conda-unsatisfiable",
        "conda found no packages that satisfy --conda.",
        "pytorch must be one of AWS's builds. List them with "
        f"`conda search --override-channels -c {CHANNEL} pytorch`.",
    ),
)


def parse_specs(text: str) -> list[str]:
    """The package specs in --conda."""
    example = 'Write it like --conda "python=3.9 pytorch=1.13.1 pytorch-cuda=11.7".'
    try:
        specs = shlex.split(text)
    except ValueError as error:
        raise UsageError(f"--conda cannot be read: {error}.", example) from None
    if not specs or any(spec.startswith("-") for spec in specs):
        raise UsageError("--conda takes package specs, and no options.", example)
    return specs


def install_script(specs: list[str]) -> str:
    """Make the environment unless it is made, and list it as JSON.

    Strict priority keeps conda from taking pytorch from a later channel, and overriding the
    channels keeps a .condarc from reordering them.
    """
    channels = " ".join(f"-c {name}" for name in (CHANNEL, "pytorch", "nvidia", "conda-forge"))
    return f"""\
# install the conda environment
prefix=$HOME/{ENVIRONMENT}
for conda in {NODE_ROOT}/opt/conda/bin/conda "$HOME"/*conda3/bin/conda \\
  "$HOME"/miniforge3/bin/conda "$(command -v conda)"; do
  [ -x "$conda" ] && break
done
[ -x "$conda" ] || exit {_NO_CONDA}
if [ ! -e "$prefix/.installed" ]; then
  "$conda" create --yes --quiet --prefix "$prefix" {shlex.join(specs)} \\
    --strict-channel-priority --override-channels {channels} </dev/null >&2 || exit 1
  : > "$prefix/.installed"
fi
"$conda" list --prefix "$prefix" --json
"""


def install(shell: Shell, node: str, specs: list[str]) -> list[Finding]:
    """Install on one node, and say what went wrong."""
    return judge_install(node, run_repeatable(shell, node, install_script(specs), TIMEOUT))


def judge_install(node: str, outcome: Outcome) -> list[Finding]:
    """Nothing, if PyTorch is there and came from AWS's channel."""
    finding: Finding | None
    if outcome.trouble:
        finding = _unproven(outcome.reason, "Launch again.")
    elif outcome.exit_code == _NO_CONDA:
        remedy = "Use an image that has it in /opt/conda, as the 2023 PyTorch images do."
        finding = _error("conda-missing", "The image has no conda.", remedy)
    elif not outcome.ok:
        finding = _explain_failure(outcome.stderr)
    else:
        finding = _judge_listing(outcome.stdout)
    return [replace(finding, nodes=(node,))] if finding else []


def _error(id: str, summary: str, remedy: str, evidence: Sequence[str] = ()) -> Finding:
    return Finding(
        id=id,
        severity="error",
        summary=summary,
        remedy=remedy,
        evidence=tuple(evidence),
        action="fix",
    )


def _unproven(reason: str, remedy: str, evidence: Sequence[str] = ()) -> Finding:
    return Finding(
        id="conda-unproven",
        severity="warning",
        summary=f"The conda environment could not be checked: {reason}",
        remedy=remedy,
        evidence=tuple(evidence),
        unproven=True,
    )


def _lines(text: str) -> list[str]:
    return [printable(line).strip()[:300] for line in text.splitlines() if line.strip()]


def _explain_failure(stderr: str) -> Finding:
    """Name the cause from conda's error lines alone: a package plan can hold "403" too."""
    lines = _lines(stderr)
    starts = [number for number, line in enumerate(lines) if _ERROR_START.match(line)]
    for pattern, id, summary, remedy in _CAUSES:
        for start in starts:
            if re.search(pattern, lines[start]):
                return _error(id, summary, remedy, lines[start : start + _EVIDENCE_LINES])
    said = lines[starts[0] :][:_EVIDENCE_LINES] if starts else lines[-_EVIDENCE_LINES:]
    return _error("conda-failed", "conda could not install --conda.", "See what it said.", said)


def _judge_listing(listing: str) -> Finding | None:
    """Check where `conda list --json` says that pytorch came from."""
    unreadable = _unproven(
        "its list of packages was not understood.",
        f"Run `conda list --prefix ~/{ENVIRONMENT}` on the node.",
        _lines(listing)[:_EVIDENCE_LINES],
    )
    try:
        packages = {package["name"]: package for package in json.loads(listing)}
    except (ValueError, RecursionError, TypeError, KeyError):
        return unreadable
    if "pytorch" not in packages:
        return _error("conda-no-pytorch", "--conda installed no pytorch.", "Add pytorch to it.")
    # `channel` is empty for a channel at the root of its host, as AWS's is.
    origin = packages["pytorch"].get("base_url")
    if not isinstance(origin, str):
        return unreadable
    if _AWS_CHANNEL.fullmatch(origin):
        return None
    # conda 23.3 silently goes on to the next channel when one folder of the first is denied.
    return _error(
        "conda-wrong-channel",
        f"pytorch came from {printable(origin)[:200]}, not aws-ml-conda.",
        f"Check that `conda search --override-channels -c {CHANNEL} pytorch` lists builds on the "
        "node, and ask for one by name: pytorch=1.13.1=aws*.",
        _lines(f"{packages['pytorch'].get('dist_name', 'pytorch')} from {origin}"),
    )
