"""A run's folder on each node: making it, fetching logs from it, and leaving no trace of it."""

import re
import secrets
import shlex
import threading
from collections.abc import Mapping
from functools import partial

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from efalaunch.jobs import scripts
from efalaunch.jobs.job import Member
from efalaunch.jobs.logstream import MAX_LOG_BYTES, BrokenStreamError, LogFile, LogStream
from efalaunch.jobs.sequel import Sequel
from efalaunch.model.remote import ATTEMPTS, Outcome, Shell, run_repeatable
from efalaunch.model.toolchain import Toolchain

SCRIPT_TIMEOUT = 60
GATHER_TIMEOUT = 180


class Workspace:
    """Methods that return a str give the reason for a failure, or "" on success."""

    def __init__(self, shell: Shell, environment: Mapping[str, str], *, with_key: bool) -> None:
        """`environment` is for every rank. `with_key` lets the nodes log in to each other."""
        self.shell = shell
        self.run_id = secrets.token_hex(6)
        self.environment = dict(environment)
        self._key = _new_key() if with_key else None
        self._locks: dict[str, threading.Lock] = {}
        self._cleared: set[str] = set()

    def marker(self, job_id: str) -> str:
        """The value of EFALAUNCH_JOB in a job's processes."""
        return f"{self.run_id}/{job_id}/"

    def prepare(self, node: str, tools: Toolchain, files: Mapping[str, str]) -> Member | str:
        """Make a node ready for jobs, with these files in its folder."""
        exports = "".join(f"export {k}={shlex.quote(v)}\n" for k, v in self.environment.items())
        private, public = self._key or (None, None)
        staged = {**files, "environment": exports, **({"key": private} if private else {})}
        outcome = self.change(node, scripts.stage_script(self.run_id, staged, public))
        ready = re.search(r"^ready (\d{0,5})$", outcome.stdout, re.MULTILINE)
        if not (outcome.ok and ready):
            return outcome.reason
        return Member(tools, f"{tools.root}/tmp/efalaunch-{self.run_id}", int(ready[1] or 22))

    def change(self, node: str, script: str) -> Outcome:
        """Run a short script that leaves something behind, unless the node has been cleared."""
        with self._lock(node):
            if node in self._cleared:
                return Outcome(1, detail="The run has ended")
            return run_repeatable(self.shell, node, script, SCRIPT_TIMEOUT)

    def _lock(self, node: str) -> threading.Lock:
        return self._locks.setdefault(node, threading.Lock())

    def gather(self, node: str, logs: Mapping[str, LogFile], then: Sequel | None = None) -> str:
        """Fetch a node's NCCL logs of the jobs with these ids."""
        run = partial(then.run_after, self.shell) if then else self.shell.run
        marker = f"==efalaunch-{self.run_id}=="
        script = self.gather_script(list(logs), marker)
        for _ in range(ATTEMPTS):
            stream = LogStream(marker, logs)
            try:
                outcome = run(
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

    def gather_script(self, job_ids: list[str], marker: str) -> str:
        """What prints those logs on a node."""
        return scripts.gather_script(self.run_id, job_ids, marker)

    @property
    def traces(self) -> str:
        """What is left on a node that could not be cleared."""
        name = f"efalaunch-{self.run_id}"
        key = f", and the line {name} of ~/.ssh/authorized_keys" if self._key else ""
        return f"/tmp/{name}{key}"

    def clear(self, node: str) -> str:
        """End every job of the run on a node, and leave it as it was found."""
        script = scripts.clear_script(self.run_id)
        with self._lock(node):
            self._cleared.add(node)
            outcome = run_repeatable(self.shell, node, script, SCRIPT_TIMEOUT)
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
