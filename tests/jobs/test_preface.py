"""Two scripts in one command, under a real sh."""

import subprocess

import pytest

from efalaunch.jobs.logstream import BrokenStreamError
from efalaunch.jobs.preface import Preface
from efalaunch.model.remote import MAX_OUTPUT_BYTES, Outcome

SECOND = "# second\nprintf '\\37\\213%s' \"$kept\"; exit 3"


class Sh:
    """Gives the output in pieces of one size, and drops the connection after `cut` bytes."""

    def __init__(self, piece=1 << 16, cut=None):
        self.piece, self.cut, self.scripts = piece, cut, []

    def run(self, node, script, *, timeout, sink, limit):
        self.scripts.append(script)
        done = subprocess.run(["sh", "-c", script], capture_output=True, timeout=60)
        output = done.stdout[: self.cut]
        for start in range(0, len(output), self.piece):
            sink(output[start : start + self.piece])
        return Outcome(None, trouble="dropped") if self.cut else Outcome(done.returncode)


def run(first, shell):
    streamed = bytearray()
    outcome = first.run_before(shell, "n", SECOND, timeout=9, sink=streamed.extend, limit=1 << 30)
    return outcome.exit_code, bytes(streamed)


@pytest.mark.parametrize("piece", [1, 7, 1 << 16])
def test_each_script_keeps_its_own_output_variables_and_ending(piece):
    first = Preface("kept=leaked; printf 'caf\\303\\251'; echo noise >&2; exit 127", 9)
    assert run(first, Sh(piece)) == (3, b"\x1f\x8b")
    assert first.output == "café"


def test_the_first_script_is_repeated_only_until_it_has_ended():
    first, shell = Preface("echo whole", 9), Sh()
    assert (run(first, Sh(cut=8)), first.output) == ((None, b""), None)
    assert run(first, shell) == run(first, shell) == (3, b"\x1f\x8b")
    assert (first.output, shell.scripts[1]) == ("whole\n", SECOND)


def test_a_first_script_that_prints_without_end_is_given_up():
    first = Preface(f"head -c {2 * MAX_OUTPUT_BYTES} /dev/zero", 9)
    with pytest.raises(BrokenStreamError):
        run(first, Sh())
    assert first.output is None
