"""The checks that need the tests: a sampler that runs beside them, and a second look afterwards."""

from collections.abc import Collection, Mapping
from functools import lru_cache

from efalaunch.checks.catalog import disks, memory, nvlink, pcie, sampler, traffic, xid
from efalaunch.checks.check import readings_of, run_checks
from efalaunch.checks.judge import subject_of
from efalaunch.checks.probe import NodeFacts
from efalaunch.checks.readings import Answers, longest_wait, script_for
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware

LOAD_CHECKS = (
    sampler.THROTTLING,
    pcie.UNDER_LOAD,
    xid.NEW_XIDS,
    memory.NEW_ECC,
    nvlink.NVLINK_ERRORS,
    traffic.TRAFFIC,
    traffic.ERRORS,
    disks.TMP_AFTER,
)
_READINGS = readings_of(LOAD_CHECKS)

#: Seconds within which `after_script` ends, whatever hangs.
AFTER_TIMEOUT = longest_wait(_READINGS) + 10


def watch_script(workdir: str, seconds: int) -> str:
    """Start a detached GPU sampler that writes into `workdir` and ends by itself."""
    lines = ["# efalaunch: start the GPU sampler", sampler.in_workdir(workdir)]
    return "\n".join([*lines, sampler.start_command(seconds)])


def after_script(workdir: str, limit: int | None = None) -> str:
    """End the sampler, and print its samples, the counters, the Xids and the ECC state."""
    return script_for("look again after the tests", _READINGS, limit, sampler.in_workdir(workdir))


@lru_cache(maxsize=1024)
def _answers(text: str) -> Answers:
    """A run is judged again after every phase."""
    return Answers(text, _READINGS)


def judge_load(
    facts: Mapping[str, NodeFacts],
    after: Mapping[str, str],
    hardware: Hardware | None,
    crossed: Collection[str],
) -> list[Finding]:
    """Judge the nodes in `after`. Pass an empty text for one that was tested and did not answer.

    `crossed` names those that finished a split test, which loads every EFA device.
    """
    split = set(crossed)
    subjects = {
        name: subject_of(facts[name], hardware, _answers(text), name in split)
        for name, text in after.items()
        if name in facts
    }
    return run_checks(LOAD_CHECKS, subjects)
