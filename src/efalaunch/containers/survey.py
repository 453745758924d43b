"""A look through the image before its test: for PyTorch, and for NCCL's network plugins."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

from efalaunch.errors import UsageError
from efalaunch.model.findings import Finding
from efalaunch.util.jsondata import from_data
from efalaunch.util.text import printable

#: Pyxis unpacks the image first, and importing torch from a cold volume can take minutes.
TIMEOUT = 600.0
PYTHONS = ("python3", "python")

_PREFIX = "efalaunch-survey "
#: What Docker and Apptainer print after an error, and beside it.
_CHATTER = ("See 'docker", "Run 'docker", "INFO: ")
#: How Docker and Apptainer, and Slurm, say that the image has no such program.
_NO_PROGRAM = re.compile(
    r"executable file not found|(?:exec: .*stat|FATAL: +stat|execve\(\):) .*o such file"
)


@dataclass(frozen=True)
class Plugin:
    """A file in the image that has the name of a network plugin of NCCL's."""

    path: str
    #: Whether it is aws-ofi-nccl.
    is_aws: bool = False
    #: Whether the loader gives it for the name that NCCL asks for.
    is_chosen: bool = False
    #: The major version of the CUDA runtime that it is linked to.
    cuda: int | None = None
    #: Why it cannot be loaded.
    error: str = ""


@dataclass(frozen=True)
class Survey:
    """What the image's interpreter said."""

    python: str = ""
    settings: dict[str, str] = field(default_factory=dict)
    #: Why PyTorch could not be imported.
    error: str = ""
    torch: str = ""
    cuda: str | None = None
    #: None if the search did not end.
    plugins: tuple[Plugin, ...] | None = None
    #: The file name that NCCL asks the loader for, and what the loader said to that.
    wanted: str = ""
    wanted_error: str = ""


def survey_files() -> dict[str, str]:
    """The program, by the name under which it is run."""
    return {"survey.py": files(__package__).joinpath("survey.py.txt").read_text()}


def read_survey(output: str) -> Survey:
    """Empty where the interpreter did not start."""
    facts: dict[str, Any] = {}
    for line in output.splitlines():
        if line.startswith(_PREFIX):
            with suppress(ValueError, TypeError, RecursionError):
                facts |= json.loads(line.removeprefix(_PREFIX))
    try:
        return from_data(Survey, facts, Path(), "")
    except UsageError:
        return Survey()


def lacks_interpreter(output: str) -> bool:
    """Whether the image started, but this was not its interpreter with PyTorch."""
    return bool(read_survey(output).error or _NO_PROGRAM.search(output))


def judge_survey(output: str) -> Finding | None:
    """Why the image cannot be tested, if it cannot."""
    survey = read_survey(output)
    if survey.torch:
        return None
    lines = (printable(line).strip()[:400] for line in output.splitlines())
    said = tuple(line for line in lines if line and not line.startswith((_PREFIX, *_CHATTER)))
    if lacks_interpreter(output):
        cause = f"{survey.python} cannot import it" if survey.error else "no Python is on its PATH"
        return Finding(
            id="container-no-pytorch",
            severity="warning",
            summary=f"The image was not tested, as that takes PyTorch and {cause[:200]}.",
            remedy="Give the image's interpreter as --container-python. Its entrypoint is not run.",
            evidence=(survey.error,) if survey.error else tuple(filter(_NO_PROGRAM.search, said)),
            action="retest",
            unproven=True,
        )
    return not_started(said)


def not_started(said: tuple[str, ...]) -> Finding:
    """The finding for a container that the runtime did not start, with what the runtime said."""
    remedy = "Mend what the runtime reports, and test again."
    if any("could not select device driver" in line for line in said):
        remedy = "Install the NVIDIA Container Toolkit on the nodes, and restart Docker."
    elif any("unsatisfied condition: cuda" in line for line in said):
        remedy = "Its CUDA is too new for the nodes' driver. Use an older image, or a newer AMI."
    elif any("exec format error" in line.lower() for line in said):
        remedy = "Build the image for the nodes' architecture."
    return Finding(
        id="container-not-started",
        severity="warning",
        summary="The image was not tested, as its container did not start.",
        remedy=remedy,
        evidence=said[-3:],
        action="retest",
        unproven=True,
    )
