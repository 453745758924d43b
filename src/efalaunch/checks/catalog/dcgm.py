"""NVIDIA's own GPU diagnostics, for the deep level."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from efalaunch.checks.check import Check, Subject, fault, run_checks, warning
from efalaunch.checks.readings import Answers, Output, Reading, UnknownError, script_for
from efalaunch.model.findings import Finding
from efalaunch.model.toolchain import Toolchain
from efalaunch.util.text import name_list

_ABSENT = "not installed"
_NOTE = re.compile(r"(Warning|Error|Info)\b")
_RESULT = re.compile(r"(?:GPU ?[0-9]+: *)?(Pass|Fail|Warn|Skip|Not Run)\b")
#: These find fault with how the node is set up, not with its hardware.
_SETUP_TESTS = re.compile(
    "Denylist|Blacklist|Library|Permissions|Persistence|Environment|Graphics Processes"
)

# The table is read, since NVIDIA says that the JSON form changes between releases.
_COMMAND = f"""
command -v dcgmi >/dev/null || {{ echo {_ABSENT}; exit; }}
exec dcgmi diag -r 2
"""


@dataclass
class Diagnostic:
    """One test in the table, with the rows under it."""

    name: str
    results: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def gave(self, outcome: str) -> bool:
        """Whether any GPU had this outcome."""
        return any(found[1] == outcome for found in map(_RESULT.match, self.results) if found)

    def evidence(self) -> list[str]:
        """Its rows, without those of GPUs that passed."""
        rows = [row for row in self.results if "Pass" not in row]
        return [f"{self.name}: {row}" for row in rows + [note.strip() for note in self.notes]]


def _parse(output: Output) -> list[Diagnostic] | None:
    if list(output.lines) == [_ABSENT]:
        return None
    tests: list[Diagnostic] = []
    in_note = False
    for line in output.lines:
        columns = line.split("|")
        if len(columns) < 3 or columns[0]:
            continue
        label, text = columns[1].strip(), columns[2]
        if _NOTE.match(label) and tests:
            tests[-1].notes.append(text[1:-2])
            in_note = True
        elif label:
            in_note = False
            if _RESULT.match(text.strip()):
                tests.append(Diagnostic(label, [text.strip()]))
        elif tests and (not in_note or re.match(r" GPU ?[0-9]+: *(Pass|Fail|Warn|Skip) *$", text)):
            tests[-1].results.append(text.strip())
            in_note = False
        elif tests:
            # Notes wrap in the middle of words, between one space of padding and two.
            tests[-1].notes[-1] += text[1:-2] if len(columns) > 3 else text[1:]
    if not any(test.gave("Fail") for test in tests):
        output.succeeded()
    if not tests:
        raise output.unreadable()
    return tests


#: NVIDIA gives 10.5 minutes for level 2 on eight GPUs.
DIAGNOSTICS = Reading("dcgm", "dcgmi", _COMMAND, _parse, 900)
DCGM_TIMEOUT = DIAGNOSTICS.seconds + 10


def _judge(node: Subject) -> Iterator[Finding]:
    tests = node.latest[DIAGNOSTICS]
    if tests is None:
        yield warning(
            "dcgm-missing",
            "DCGM is not installed, so its diagnostics did not run.",
            "Install datacenter-gpu-manager to have GPU memory and PCIe stressed too.",
        )
        return
    failed = [test for test in tests if test.gave("Fail")]
    if failed:
        summary = f"DCGM's diagnostics failed: {name_list(test.name for test in failed)}."
        evidence = [line for test in failed for line in test.evidence()]
        if all(_SETUP_TESTS.search(test.name) or test.name == "software" for test in failed):
            yield fault("dcgm", summary, "fix", "Do as DCGM says, and verify again.", evidence)
        else:
            yield fault("dcgm", summary, "replace", "Replace the node.", evidence)
    if warned := [test for test in tests if test.gave("Warn") and test not in failed]:
        yield warning(
            "dcgm",
            f"DCGM's diagnostics gave a warning: {name_list(test.name for test in warned)}.",
            "Do as DCGM says.",
            (line for test in warned for line in test.evidence()),
        )
    memory = [test for test in tests if test.name in ("GPU Memory", "memory")]
    if not failed and (not memory or any(t.gave("Skip") or t.gave("Not Run") for t in memory)):
        raise UnknownError("DCGM skipped its memory test")


DCGM = Check(
    "the GPUs with DCGM",
    (DIAGNOSTICS,),
    _judge,
    {
        "dcgm": "Error: a test of `dcgmi diag -r 2` failed on any GPU. Warning: one warned.",
        "dcgm-missing": "Warning: `dcgmi` is not installed.",
    },
)


def dcgm_script(limit: int | None = None) -> str:
    """Run the diagnostics, which load the GPUs for minutes."""
    return script_for("run DCGM's diagnostics", DCGM.readings, limit)


def judge_dcgm(outputs: Mapping[str, str]) -> list[Finding]:
    """Judge each node's output of `dcgm_script`."""
    answers = {name: Answers(text, DCGM.readings) for name, text in outputs.items()}
    return run_checks([DCGM], {n: Subject(a, Toolchain(), {}, None, a) for n, a in answers.items()})
