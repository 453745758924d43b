"""Install AWS's PyTorch build from the deprecated aws-ml-conda channel."""

import json
import re
import shlex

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
_CAUSES = (
    (
        r"\b403\b|AccessDenied|Forbidden",
        "conda-denied",
        "Access to the aws-ml-conda bucket was denied.",
        "Allow s3:ListBucket and s3:GetObject on aws-ml-conda in the node role and in the policy "
        "of the VPC's S3 endpoint.",
    ),
    (
        r"HTTP 000|CONNECTION FAILED|Connect(?:ion)? ?(?:Error|Timeout)|Network is unreachable",
        "conda-no-route",
        "The nodes have no route to the conda channels.",
        "Run `efalaunch infra deploy --nat`, or launch in a subnet that has a NAT gateway.",
    ),
    (
        r"PackagesNotFound|Unsatisfiable|ResolvePackageNotFound",
        "conda-unsatisfiable",
        "conda found no packages that satisfy --conda.",
        f"See what there is with `conda search --override-channels -c {CHANNEL}`.",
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
    --strict-channel-priority --override-channels {channels} >&2 || exit 1
  : > "$prefix/.installed"
fi
"$conda" list --prefix "$prefix" --json
"""


def install(shell: Shell, node: str, specs: list[str]) -> list[Finding]:
    """Install on one node, and say what went wrong."""
    return judge_install(node, run_repeatable(shell, node, install_script(specs), TIMEOUT))


def judge_install(node: str, outcome: Outcome) -> list[Finding]:
    """Nothing, if PyTorch is there and came from AWS's channel."""
    lines = tuple(printable(line)[:300] for line in outcome.stderr.splitlines() if line.strip())[
        -5:
    ]

    def error(id: str, summary: str, remedy: str) -> list[Finding]:
        return [
            Finding(
                id=id,
                severity="error",
                summary=summary,
                remedy=remedy,
                nodes=(node,),
                evidence=lines,
                action="fix",
            )
        ]

    if outcome.trouble:
        summary = f"The conda environment could not be checked: {outcome.reason}"
        return [
            Finding(
                id="conda-unproven",
                severity="warning",
                summary=summary,
                remedy="Launch again.",
                nodes=(node,),
                unproven=True,
            )
        ]
    if outcome.exit_code == _NO_CONDA:
        remedy = "Use an image that has it in /opt/conda, as the 2023 PyTorch images do."
        return error("conda-missing", "The image has no conda.", remedy)
    if not outcome.ok:
        for pattern, id, summary, remedy in _CAUSES:
            if re.search(pattern, outcome.stderr):
                return error(id, summary, remedy)
        return error("conda-failed", "conda could not install --conda.", "See its last lines.")
    origin = _origin_of_pytorch(outcome.stdout)
    if origin is None:
        return error("conda-no-pytorch", "--conda installed no pytorch.", "Add pytorch to it.")
    if "aws-ml-conda" not in origin:
        remedy = "Ask for a version that AWS built, or for its build by name: pytorch=1.13.1=aws*."
        return error(
            "conda-wrong-channel", f"pytorch came from {origin}, not aws-ml-conda.", remedy
        )
    return []


def _origin_of_pytorch(listing: str) -> str | None:
    try:
        packages = json.loads(listing)
    except (ValueError, RecursionError):
        return None
    for package in packages if isinstance(packages, list) else ():
        if isinstance(package, dict) and package.get("name") == "pytorch":
            return str(package.get("base_url") or package.get("channel"))[:200]
    return None
