"""Two scripts in one command, under a real sh."""

import subprocess

import pytest

from efalaunch.jobs.logstream import BrokenStreamError
from efalaunch.jobs.sequel import Sequel
from efalaunch.model.remote import MAX_OUTPUT_BYTES, Outcome

FIRST = "# first\nkept=leaked; printf '\\37\\213%0100d' 0; exit 3"
STREAM = b"\x1f\x8b" + b"0" * 100


class Sh:
    """Gives the output in pieces of one size, and drops the connection after `cut` bytes."""

    def __init__(self, piece=1 << 16, cut=None):
        self.piece, self.cut = piece, cut

    def run(self, node, script, *, timeout, sink, limit):
        done = subprocess.run(["sh", "-c", script], capture_output=True, timeout=60)
        output = done.stdout[: self.cut]
        for start in range(0, len(output), self.piece):
            sink(output[start : start + self.piece])
        return Outcome(None, trouble="dropped") if self.cut else Outcome(done.returncode)


def run(then, shell):
    streamed = bytearray()
    outcome = then.run_after(shell, "n", FIRST, timeout=9, sink=streamed.extend, limit=1 << 30)
    return outcome.exit_code, bytes(streamed)


@pytest.mark.parametrize("piece", [1, 7, 1 << 16])
def test_each_script_keeps_its_own_output_variables_and_ending(piece):
    then = Sequel("printf 'caf\\303\\251%s' \"$kept\"; echo noise >&2; exit 127", 9)
    assert run(then, Sh(piece)) == (3, STREAM)
    assert then.output == "café"


@pytest.mark.parametrize("cut", [len(STREAM), -1])
def test_a_drop_in_the_second_script_costs_nothing_of_the_first(cut):
    then = Sequel("echo whole", 9)
    assert (run(then, Sh(cut=cut)), then.output) == ((None, STREAM), None)


def test_a_second_script_that_prints_without_end_is_given_up():
    then = Sequel(f"head -c {2 * MAX_OUTPUT_BYTES} /dev/zero", 9)
    with pytest.raises(BrokenStreamError):
        run(then, Sh())
    assert then.output is None
