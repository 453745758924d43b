"""Running Slurm's programs on this machine, under deadlines."""

import logging
import os
import re
import selectors
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from efalaunch.errors import UsageError
from efalaunch.model.remote import MAX_OUTPUT_BYTES, Outcome, Trouble
from efalaunch.util.durations import format_duration
from efalaunch.util.text import printable

log = logging.getLogger("efalaunch.slurm")

# ParallelCluster and HyperPod add this to PATH only in login shells.
_USUAL_FOLDER = "/opt/slurm/bin"
# These would give our commands the shape of a job that the caller happens to be in.
_INHERITED = ("SLURM_", "SRUN_", "SALLOC_", "SINFO_", "SCANCEL_", "SQUEUE_")
_SITE = ("SLURM_CONF", "SLURM_CONF_SERVER", "SALLOC_ACCOUNT", "SALLOC_QOS", "SALLOC_RESERVATION")
# With 22.05's default, PMIx's barrier can let a node through early. Its ranks then write to others
# that are still in MPI_Init, which crash, and a healthy node would fail.
_SETTINGS = {"SLURM_PMIX_FENCE": "ring"}
_GRACE_SECONDS = 10


def locate(name: str) -> str:
    """The path of one of Slurm's programs."""
    if found := shutil.which(name) or shutil.which(name, path=_USUAL_FOLDER):
        return found
    raise UsageError(
        f"Slurm's {name} is not on PATH.",
        "Run this on the cluster's login node, or use --hosts to go in by SSH.",
    )


def start(argv: Sequence[str], script: str | None = "") -> "subprocess.Popen[bytes]":
    """Start a program that reads `script`, or with None a pipe that stays open.

    Ctrl-C does not reach it: we end it ourselves.
    """
    log.debug("%s %s", shlex.join(argv), (script or "").partition("\n")[0])
    environment = {
        key: value
        for key, value in os.environ.items()
        if key in _SITE or not key.startswith((*_INHERITED, "AWS_"))
    }
    with tempfile.TemporaryFile() as source:
        source.write((script or "").encode(errors="surrogateescape"))
        source.seek(0)
        return subprocess.Popen(
            [locate(argv[0]), *argv[1:]],
            stdin=subprocess.PIPE if script is None else source,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment | _SETTINGS,
            start_new_session=True,
        )


def finish(
    process: "subprocess.Popen[bytes]",
    timeout: float,
    sink: Callable[[bytes], object] | None = None,
    limit: int = MAX_OUTPUT_BYTES,
) -> Outcome:
    """See a program to its end, its deadline or its output's limit."""
    out, err = bytearray(), bytearray()
    try:
        trouble = _pump(process, time.monotonic() + timeout, sink or out.extend, err, limit)
        if trouble is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
        code = process.poll()
    finally:
        end(process)
    stdout, stderr = out.decode(errors="replace"), err.decode(errors="replace")
    if trouble or code is None:
        late = f"It did not end within {format_duration(timeout)}"
        detail = "Its output passed the limit" if trouble == "overflow" else late
        return Outcome(None, stdout, stderr, trouble or "timeout", detail)
    return Outcome(code, stdout, stderr)


def _pump(
    process: "subprocess.Popen[bytes]",
    deadline: float,
    sink: Callable[[bytes], object],
    err: bytearray,
    limit: int,
) -> Trouble | None:
    # poll(2) needs no descriptor of its own, and has no limit on their numbers.
    with selectors.PollSelector() as selector:
        for stream, write in ((process.stdout, sink), (process.stderr, err.extend)):
            if stream:
                selector.register(stream, selectors.EVENT_READ, write)
        while selector.get_map():
            if (left := deadline - time.monotonic()) <= 0:
                return "timeout"
            for key, _ in selector.select(min(left, 1)):
                if not (data := os.read(key.fd, 1 << 16)):
                    selector.unregister(key.fileobj)
                elif (limit := limit - len(data)) < 0:
                    return "overflow"
                else:
                    key.data(data)
    return None


def end(process: "subprocess.Popen[bytes]") -> None:
    """SIGTERM makes srun kill its step; SIGKILL alone would leave the step running."""
    if process.poll() is None:
        process.terminate()
        try:
            process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait(_GRACE_SECONDS)
    for stream in filter(None, (process.stdin, process.stdout, process.stderr)):
        stream.close()


def ask(argv: Sequence[str], doing: str, timeout: float = 60) -> Outcome:
    """Run a program that has to succeed."""
    outcome = finish(start(argv), timeout)
    if not outcome.ok:
        raise failure(outcome, doing)
    return outcome


def cause(outcome: Outcome) -> str:
    """Why a program did not succeed. Its last line often gives only the consequence."""
    errors = re.findall(r"^\w+: (?:error|fatal): (.+)", outcome.stderr, re.MULTILINE)
    reason = outcome.detail or "; ".join(list(dict.fromkeys(errors))[-3:]) or outcome.reason
    return printable(reason[:400]).rstrip(".")


def failure(outcome: Outcome, doing: str) -> UsageError:
    """The error for a program that had to succeed."""
    return UsageError(
        f"Slurm failed at {doing}: {cause(outcome)}.",
        "Check `sinfo`, and that you may submit jobs to this partition.",
    )
