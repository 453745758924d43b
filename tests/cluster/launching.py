"""A simulated account that the launch tests drive in this process, or through the commands."""

import json
import time
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta

import pytest

from efalaunch.aws.clock import Clock
from efalaunch.aws.session import Aws
from efalaunch.cluster.lifecycle.launch import launch
from efalaunch.cluster.lifecycle.listing import list_clusters
from efalaunch.cluster.lifecycle.teardown import tear_down
from efalaunch.cluster.plan.planning import plan_launch
from efalaunch.model.options import AccessOptions, AwsOptions, LaunchOptions
from efalaunch.model.progress import Progress
from tests.simulator import Simulator

P5 = "p5.48xlarge"
SMALL = "g5.8xlarge"


class FastClock(Clock):
    """Skips most of each pause, so that a wait of minutes takes seconds."""

    def __init__(self):
        self.skipped = 0.0

    def now(self):
        return super().now() + timedelta(seconds=self.skipped)

    def monotonic(self):
        return time.monotonic() + self.skipped

    def sleep(self, seconds):
        time.sleep(min(max(seconds, 0), 0.25))
        self.skipped += max(seconds - 0.25, 0)


class Notes(Progress):
    def __init__(self):
        self.lines = []

    def note(self, text):
        self.lines.append(text)

    warn = note


class Account:
    """The launcher's view of a simulator. `sent` has the arguments of each real RunInstances."""

    def __init__(self, sim):
        self.sim, self.ec2, self.notes = sim, sim.client("ec2"), Notes()
        self.aws = Aws(AwsOptions(), FastClock())
        self.sent, self.calls = [], Counter()
        self.aws.session.events.register("provide-client-params", self._record)

    def _record(self, params, model, **_):
        self.calls[model.name + (" (dry)" if params.get("DryRun") else "")] += 1
        if model.name == "RunInstances" and not params.get("DryRun"):
            self.sent.append(json.loads(json.dumps(params)))

    @contextmanager
    def on(self, event, handler):
        """Hook one of botocore's events, such as `after-call.ec2.RunInstances`."""
        emitters = [client.meta.events for client in (self.aws.ec2, self.aws.once.ec2)]
        for emitter in emitters:
            emitter.register(event, handler)
        try:
            yield
        finally:
            for emitter in emitters:
                emitter.unregister(event, handler)

    def plan(self, type=SMALL, count=2, access=None, default_ttl=None, pulls=False, **options):
        access = AccessOptions(**{"ssh_cidr": "127.0.0.1/32", **(access or {})})
        options = LaunchOptions(type=type, count=count, **options)
        return plan_launch(self.aws, options, access, self.notes, default_ttl, pulls=pulls)

    def launch(self, plan=None, **options):
        return launch(self.aws, plan or self.plan(**options), self.notes)

    def instances(self, cluster):
        ids = [node.instance_id for node in cluster.nodes]
        found = self.ec2.describe_instances(InstanceIds=ids)["Reservations"]
        return [instance for reservation in found for instance in reservation["Instances"]]

    def launched(self):
        return self.sim.ledger()["launched"]

    def alive(self):
        return self.sim.ledger()["alive"]

    def command(self, *words, expect=0, **options):
        done = self.sim.run("efalaunch", *words, **options)
        assert done.returncode == expect, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    def reset(self):
        self.sim.release()
        self.sim.clear_faults()
        self.sim.allow_all()
        tear_down(self.aws, self.notes, [e.id for e in list_clusters(self.aws, self.notes)])
        self.aws.clock.skipped = 0.0
        for record in (self.sent, self.calls, self.notes.lines):
            record.clear()


@contextmanager
def simulated_account(*options):
    with Simulator(*options) as sim, pytest.MonkeyPatch.context() as patch:
        for name, value in sim.env.items():
            if name.startswith(("AWS_", "EFALAUNCH_")):
                patch.setenv(name, value)
        yield Account(sim)


def errors(plan):
    return {finding.id: finding for finding in plan.preflight if finding.severity == "error"}


def warnings(plan):
    return {finding.id: finding for finding in plan.preflight if finding.severity == "warning"}
