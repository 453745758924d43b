"""One running `efalaunch-sim`, which many tests can share."""

import http.client
import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import boto3
from botocore.config import Config

from tests.forked import run_forked

_WAIT = "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); sys.stdin.read()"


class Simulator:
    """A context manager round `efalaunch-sim OPTIONS`. Commands run in `.folder` by default.

    A fault's `@N` counts every launch since it started: add `ledger()["launched"]`.
    """

    def __init__(self, *options):
        self._options = [str(option) for option in options]
        self._clients = {}

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="efalaunch-test-")
        self.folder = Path(self._folder.name)
        program = Path(sys.executable).with_name("efalaunch-sim")
        self._process = subprocess.Popen(
            [program, *self._options, "--", sys.executable, "-S", "-c", _WAIT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        line = self._process.stdout.readline()
        if not line:
            self.__exit__()
            raise RuntimeError(f"efalaunch-sim exited with {self._process.returncode}")
        self.env = json.loads(line)
        return self

    def __exit__(self, *_):
        try:
            self._process.communicate(timeout=120)
        finally:
            self._process.kill()
            self._folder.cleanup()

    def start(self, *argv, env=None, **options):
        """Start a command inside the simulator. `env` adds variables; None removes one."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {"cwd": self.folder, "text": True, **pipes, **options}
        return subprocess.Popen([str(word) for word in argv], env=self._environment(env), **options)

    def _environment(self, changes):
        return {k: str(v) for k, v in (self.env | (changes or {})).items() if v is not None}

    def run(self, *argv, input=None, timeout=300, **options):
        """Run a command inside the simulator, to its end."""
        if argv[0] == "efalaunch" and input is None and options.keys() <= {"env", "cwd"}:
            env, cwd = self._environment(options.get("env")), options.get("cwd", self.folder)
            return run_forked([str(word) for word in argv], env, cwd, timeout)
        if input is not None:
            options["stdin"] = subprocess.PIPE
        with self.start(*argv, **options) as process:
            try:
                stdout, stderr = process.communicate(input, timeout)
            except BaseException:
                process.send_signal(signal.SIGKILL)
                raise
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def client(self, service, region=None, attempts=5):
        """A boto3 client for the account. With `attempts=1` it never retries."""
        key = (service, region, attempts)
        if key not in self._clients:
            self._clients[key] = boto3.client(
                service,
                region_name=region or self.env["AWS_REGION"],
                endpoint_url=self.env["AWS_ENDPOINT_URL"],
                aws_access_key_id=self.env["AWS_ACCESS_KEY_ID"],
                aws_secret_access_key=self.env["AWS_SECRET_ACCESS_KEY"],
                config=Config(retries={"total_max_attempts": attempts}, proxies={}),
            )
        return self._clients[key]

    def outputs(self):
        """The outputs of the deployed stacks, by key."""
        stacks = self.client("cloudformation").describe_stacks()["Stacks"]
        return {o["OutputKey"]: o["OutputValue"] for s in stacks for o in s.get("Outputs", ())}

    def ledger(self):
        """The ledger as it stands."""
        return self._control("ledger")

    def mutations(self):
        """The mutating actions that have succeeded, in order."""
        return self.ledger()["mutations"]

    def add_faults(self, *faults):
        """As `--fault`. Node faults reach only the instances launched from now on."""
        self._control("faults", add=faults)

    def clear_faults(self):
        """Remove every fault, except from instances that already have one."""
        self._control("faults", clear=True)

    def strike(self, *faults):
        """As `add_faults`, and node faults show at once on the instances that are running."""
        self._control("faults", add=faults, running=True)

    def cure(self):
        """Remove every fault, from running instances too."""
        self._control("faults", clear=True, running=True)

    def deny(self, *actions):
        """Refuse just these, such as `ec2:RunInstances` or `pricing:*`, for lack of permission."""
        self._control("deny", actions=actions)

    def allow_all(self):
        """Undo `deny`."""
        self.deny()

    def enforce_operator_policy(self, enforce=True):
        """As `--operator-policy`. It binds `client()` as well."""
        self._control("operator-policy", enforce=enforce)

    def set_quota(self, code, value):
        """Change a Service Quotas value, which EC2 then enforces. None restores it."""
        self._control("quota", code=code, value=value)

    def hold(self, nth):
        """Apply the nth successful mutating call from now, counting from 1, but hold its reply."""
        self._control("hold", nth=nth)

    def wait_held(self, seconds=60):
        """The action whose reply is being held, or None if that has not happened in time."""
        return self._control("held", seconds=seconds)["action"]

    def release(self):
        """Send the held reply, or cancel the hold."""
        self._control("hold")

    def _control(self, command, **arguments):
        host = self.env["AWS_ENDPOINT_URL"].removeprefix("http://")
        connection = http.client.HTTPConnection(host, timeout=180)
        try:
            headers = {"Authorization": self.env["AWS_ACCESS_KEY_ID"]}
            connection.request("POST", f"/_sim/{command}", json.dumps(arguments), headers)
            reply = connection.getresponse()
            body = reply.read()
        finally:
            connection.close()
        if reply.status != 200:
            raise ValueError(body.decode())
        return json.loads(body)
