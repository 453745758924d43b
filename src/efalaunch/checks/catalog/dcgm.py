"""NVIDIA's own GPU diagnostics, for the deep level."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from efalaunch.checks.check import Check, Subject, fault, run_checks, warning
from efalaunch.checks.readings import Answers, Output, Reading, UnknownError, script_for
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.model.toolchain import Toolchain
from efalaunch.util.text import name_list

_ABSENT = "not installed"
_NOTE = re.compile(r"(Warning|Error|Info)\b")
_RESULT = re.compile(r"(?:[A-Za-z]+ ?[0-9]+: *)?(Pass|Fail|Warn|Skip|Not Run)\b")
#: These find fault with how the node is set up, unless their message is of damage.
_SETUP_TESTS = re.compile(
    "Denylist|Blacklist|Library|Permissions|Persistence|Environment|Graphics Processes|^software$"
)
# The messages are those of dcgm_errors.h in DCGM 4.6.
_DAMAGE = re.compile(
    "row remap|rows were remapped|retired page|page retirement|SRAM Threshold|corrupt InfoROM"
    "|fallen off the bus",
    re.IGNORECASE,
)
#: DCGM could not carry out the test, which says nothing of the GPU.
_OWN_TROUBLE = re.compile(
    "internal error during the test|aborted early|Error using DCGM API|Cannot open library"
    "|Could not query field|Unable to generate / collect stat|Unable to add field watches"
    "|does not have permissions|Could not connect to the host engine|Couldn't allocate at least"
    "|Cannot allocate [0-9]+ bytes on the host|CUDA driver version is insufficient"
)
#: DCGM holds a link to what the card could do. G types wire theirs to eight lanes, and AWS's own
#: tests ask no generation of them (aws/aws-k8s-tester, dcgm-diag.yaml).
_G_TYPE_LINK = re.compile(
    r"GPU [0-9]+ is running at PCI link (?:width 8X|generation [0-9]+), which is below the minimum "
    r"allowed link \w+ of [0-9]+ \(parameter '\w+'\)"
)
_AROUND_A_LINK_MESSAGE = re.compile(
    r"Check DCGM and system configuration|This error may be eliminated with an updated "
    r"configuration|GPU [0-9]+|\W"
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
    #: Each message with its label: Warning, Error or Info.
    notes: list[tuple[str, str]] = field(default_factory=list)

    def gave(self, outcome: str) -> bool:
        """Whether any GPU had this outcome."""
        return any(found[1] == outcome for found in map(_RESULT.match, self.results) if found)

    def errors(self) -> list[str]:
        """What it gives as its reasons."""
        return [text.strip() for label, text in self.notes if label != "Info"]

    def evidence(self) -> list[str]:
        """Its result and its reasons, then the rows of GPUs that did not pass."""
        first, *rest = [row for row in self.results if "Pass" not in row] or self.results
        return [f"{self.name}: {row}" for row in (first, *dict.fromkeys(self.errors()), *rest)]


def _parse(output: Output) -> list[Diagnostic] | None:
    if list(output.lines) == [_ABSENT]:
        return None
    tests: list[Diagnostic] = []
    in_note = False
    for line in output.lines:
        columns = line.split("|")
        if len(columns) < 3 or columns[0] or columns[1].startswith("-"):
            continue
        label, text = columns[1].strip(), columns[2]
        # Notes wrap in the middle of words, between one space of padding and two.
        piece = text[1:-2] if len(columns) > 3 else text[1:]
        if (note := _NOTE.match(label)) and tests:
            tests[-1].notes.append((note[1], piece))
            in_note = True
        elif label:
            in_note = False
            # The rows before the first test give versions.
            if tests or _RESULT.match(text.strip()):
                tests.append(Diagnostic(label, [text.strip()]))
        elif tests and (not in_note or re.match(r" GPU ?[0-9]+: *(Pass|Fail|Warn|Skip) *$", text)):
            tests[-1].results.append(text.strip())
            in_note = False
        elif tests:
            kind, start = tests[-1].notes[-1]
            tests[-1].notes[-1] = (kind, start + piece)
    if not any(test.gave("Fail") for test in tests):
        output.succeeded()
    if not tests:
        raise output.unreadable()
    return tests


#: NVIDIA gives 10.5 minutes for level 2 on eight GPUs.
DIAGNOSTICS = Reading("dcgm", "dcgmi", _COMMAND, _parse, 900)
DCGM_TIMEOUT = DIAGNOSTICS.seconds + 10


def _failures(tests: list[Diagnostic], node: Subject) -> tuple[list[Diagnostic], list[str]]:
    """The tests whose failure is the node's, and the rows that prove neither health nor a fault."""
    failed, unclear = [], []
    for test in tests:
        unclear += [f"{test.name}: {row}" for row in test.results if row and not _RESULT.match(row)]
        if not test.gave("Fail"):
            continue
        errors = test.errors()
        links = [] if node.is_p_family else [text for text in errors if _G_TYPE_LINK.search(text)]
        trouble = [text for text in errors if _OWN_TROUBLE.search(text)]
        if not errors or set(errors) - {*links, *trouble}:
            failed.append(test)
        more = [
            text for text in links if _AROUND_A_LINK_MESSAGE.sub("", _G_TYPE_LINK.sub("", text))
        ]
        unclear += [f"{test.name}: {text}" for text in trouble + more]
    return failed, unclear


def _judge(node: Subject) -> Iterator[Finding]:
    tests = node.latest[DIAGNOSTICS]
    if tests is None:
        yield warning(
            "dcgm-missing",
            "DCGM is not installed, so its diagnostics did not run.",
            "Install datacenter-gpu-manager to have GPU memory and PCIe stressed too.",
        )
        return
    failed, unclear = _failures(tests, node)
    if failed:
        summary = f"DCGM's diagnostics failed: {name_list(test.name for test in failed)}."
        evidence = [line for test in failed for line in test.evidence()]
        setup = all(_SETUP_TESTS.search(test.name) for test in failed)
        if setup and not any(map(_DAMAGE.search, evidence)):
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
    if unclear:
        raise UnknownError(f"DCGM gave no verdict on the GPUs ({unclear[0][:300]})")
    memory = [test for test in tests if test.name in ("GPU Memory", "memory")]
    if not failed and (not memory or any(t.gave("Skip") or t.gave("Not Run") for t in memory)):
        raise UnknownError("DCGM skipped its memory test")


DCGM = Check(
    "the GPUs with DCGM",
    (DIAGNOSTICS,),
    _judge,
    {
        "dcgm": "Error: a test of `dcgmi diag -r 2` failed on any GPU, other than for the x8 link "
        "or PCIe generation of a type without NVLink. Warning: one warned.",
        "dcgm-missing": "Warning: `dcgmi` is not installed.",
    },
)


def dcgm_script(limit: int | None = None) -> str:
    """Run the diagnostics, which load the GPUs for minutes."""
    return script_for("run DCGM's diagnostics", DCGM.readings, limit)


def judge_dcgm(outputs: Mapping[str, str], hardware: Hardware | None = None) -> list[Finding]:
    """Judge each node's output of `dcgm_script`."""
    answers = {name: Answers(text, DCGM.readings) for name, text in outputs.items()}
    subjects = {name: Subject(a, Toolchain(), {}, hardware, a) for name, a in answers.items()}
    return run_checks([DCGM], subjects)
