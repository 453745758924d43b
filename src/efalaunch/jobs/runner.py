"""Run jobs on nodes through a shell, and bring their evidence back."""

import re
import secrets
import shlex
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from efalaunch.jobs import scripts
from efalaunch.jobs.job import Job, JobOutcome
from efalaunch.jobs.logstream import MAX_LOG_BYTES, BrokenStreamError, LogStream
from efalaunch.jobs.mpirun import Command, Member, mpirun_command
from efalaunch.model.remote import ATTEMPTS, Outcome, Shell, run_repeatable
from efalaunch.model.toolchain import Toolchain

SCRIPT_TIMEOUT = 60
GATHER_TIMEOUT = 180

_TIMEOUT_CODES = (124, 137)


class Runner:
    """Starts jobs with mpirun, under a key that exists for this run only.

    Methods that return a str give the reason for a failure, or "" on success.
    """

    def __init__(self, shell: Shell, environment: Mapping[str, str]) -> None:
        self.shell = shell
        self.run_id = secrets.token_hex(6)
        self.members: dict[str, Member] = {}
        #: Every node on which staging began, and which so needs clearing.
        self.touched: set[str] = set()
        self._environment = dict(environment)
        self._private_key, self._public_key = _new_key()
        self._turns: dict[str, threading.Lock] = {}
        self._cleared: set[str] = set()

    def lacks(self, tools: Toolchain) -> list[str]:
        """What a node still needs before it can take part in a job."""
        needs = {
            "an NVIDIA GPU": tools.gpus,
            "mpirun": tools.mpirun,
            "nccl-tests": tools.tests_dir,
            "a primary network interface": tools.interface and tools.address,
        }
        return [name for name, present in needs.items() if not present]

    def stage(self, node: str, tools: Toolchain, files: Mapping[str, str]) -> str:
        """Make a node ready for jobs, with these files in its work folder."""
        self.touched.add(node)
        exports = "".join(f"export {k}={shlex.quote(v)}\n" for k, v in self._environment.items())
        staged = {**files, "key": self._private_key, "environment": exports}
        script = scripts.stage_script(self.run_id, staged, self._admitted_key())
        outcome = self._change(node, script)
        ready = re.search(r"^ready (\d{0,5})$", outcome.stdout, re.MULTILINE)
        if not (outcome.ok and ready):
            return outcome.reason
        workdir = f"{tools.root}/tmp/efalaunch-{self.run_id}"
        self.members[node] = Member(tools, workdir, int(ready[1] or 22))
        return ""

    def _change(self, node: str, script: str) -> Outcome:
        """After an interrupt, other threads must not redo what `clear` undoes."""
        with self._turn(node):
            if node in self._cleared:
                return Outcome(1, detail="The run has ended")
            return run_repeatable(self.shell, node, script, SCRIPT_TIMEOUT)

    def _turn(self, node: str) -> threading.Lock:
        return self._turns.setdefault(node, threading.Lock())

    def _admitted_key(self) -> str | None:
        return self._public_key

    def start_in_background(self, node: str, script: str, seconds: float) -> Outcome:
        """Run a script that leaves a detached process behind, for at most this long."""
        return self._change(node, scripts.marked_script(self.run_id, script))

    def marker(self, job: Job) -> str:
        """The value of EFALAUNCH_JOB in the job's processes."""
        return f"{self.run_id}/{job.id}/"

    def run(self, job: Job) -> JobOutcome:
        """Run a job to its end or its deadline, through any number of dropped connections."""
        command = mpirun_command(job, self.members, self.marker(job), self._environment)
        return self._supervise(job, command)

    def _supervise(self, job: Job, command: Command) -> JobOutcome:
        shown = shlex.join(command.argv)
        patience = job.timeout + scripts.KILL_GRACE_SECONDS + 5
        deadline = time.monotonic() + patience
        while True:
            left = max(1.0, deadline - time.monotonic())
            script = scripts.job_script(self.run_id, job.id, command, job.timeout, left)
            outcome = self.shell.run(job.nodes[0], script, timeout=left + 15)
            if outcome.trouble != "dropped" or time.monotonic() > deadline + SCRIPT_TIMEOUT:
                break
            time.sleep(0.2)
        ended = re.match(r"(\d{1,3}) (\d{1,9})\n", outcome.stdout)
        if not (outcome.ok and ended):
            return JobOutcome(shown, "lost", None, "", outcome.reason)
        code, seconds = int(ended[1]), int(ended[2])
        hung = code in _TIMEOUT_CODES and seconds >= round(job.timeout) - 1
        output = outcome.stdout[ended.end() :]
        return JobOutcome(shown, "deadline" if hung else "exited", code, output)

    def sweep(self, node: str) -> Outcome:
        """End the ranks that a failed job left on a node."""
        return run_repeatable(self.shell, node, scripts.sweep_script(self.run_id), SCRIPT_TIMEOUT)

    def gather(self, node: str, job_ids: list[str], path_of: Callable[[str], Path]) -> str:
        """Bring a node's NCCL logs of these jobs to the files that `path_of` names."""
        marker = f"==efalaunch-{self.run_id}=="
        script = scripts.gather_script(self.run_id, job_ids, marker)
        for _ in range(ATTEMPTS):
            stream = LogStream(marker, job_ids, path_of)
            try:
                outcome = self.shell.run(
                    node, script, timeout=GATHER_TIMEOUT, sink=stream, limit=MAX_LOG_BYTES
                )
            except BrokenStreamError as error:
                return str(error)
            finally:
                whole = stream.finish()
            if whole:
                return ""
            if outcome.trouble != "dropped":
                break
        return "its logs were cut off" if outcome.ok else outcome.reason

    @property
    def traces(self) -> str:
        """What is left on a node that could not be cleared."""
        name = f"efalaunch-{self.run_id}"
        key = f", and the line {name} of ~/.ssh/authorized_keys" if self._admitted_key() else ""
        return f"/tmp/{name}{key}"

    def clear(self, node: str) -> str:
        """Leave a node as it was found."""
        script = scripts.clear_script(self.run_id)
        with self._turn(node):
            self._cleared.add(node)
            outcome = run_repeatable(self.shell, node, script, SCRIPT_TIMEOUT)
        self.members.pop(node, None)
        self.touched.discard(node)
        return "" if outcome.ok else outcome.reason


def _new_key() -> tuple[str, str]:
    key = Ed25519PrivateKey.generate()
    private = key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.OpenSSH,
        serialization.NoEncryption(),
    )
    public = key.public_key().public_bytes(
        serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    )
    return private.decode(), public.decode()
