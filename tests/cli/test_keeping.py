"""Keeping, holding and removing a tested cluster, and naming it whichever way the run ends."""

import os
import pty
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from efalaunch.api import guard as guards
from efalaunch.api.keeping import Question, credential_warnings, hold_deadline, keep_warnings
from efalaunch.aws.created import Made
from efalaunch.aws.errors import remedy_for_denial, translated
from efalaunch.aws.session import Aws
from efalaunch.cli import prompts
from efalaunch.cluster.lifecycle.teardown import Leftover, Removal
from efalaunch.errors import AwsError, CredentialsError, UsageError
from efalaunch.model.cluster import Cluster, Node
from efalaunch.model.findings import Finding
from efalaunch.model.options import AwsOptions, KeepOptions
from efalaunch.model.progress import Progress

NOW = datetime(2030, 1, 1, tzinfo=UTC)
FAILED = [Finding(id="gpu-missing", severity="error", summary="node-1 has 7 of 8 GPUs.")]
DOWN = "`efalaunch down train --region eu-north-1`"
CLUSTER = Cluster(
    **dict.fromkeys(["id", "owner", "region", "zone", "instance_type", "image_id"], ""),
    **dict.fromkeys(["login_user", "route", "vpc_id", "subnet_id"], ""),
    name="train",
    created_at=NOW,
    nodes=(Node("node-0", "127.0.0.2"), Node("node-1", "127.0.0.3")),
    count=2,
    node_hourly_usd=50,
    deadline=NOW + timedelta(hours=3),
)


class Launch:
    """A guard over a running cluster, with a list of what it did to it."""

    def __init__(self, monkeypatch):
        self.done, self.silent, self.signed_out = [], (), False
        self.evidence = SimpleNamespace(cluster_state="running", findings=[], advisories=[])
        self.created = Made({"i-0": "instance"})
        for name in ("tear_down", "set_deadline", "bring_forward"):
            monkeypatch.setattr(guards, name, getattr(self, name))

    def guard(self, ask=None, accepting=True, **keeping):
        aws = SimpleNamespace(
            options=AwsOptions(region="eu-north-1"),
            clock=SimpleNamespace(now=lambda: NOW),
            made={"id": self.created},
            credentials_failure=lambda: self.signed_out and CredentialsError("", "Sign in."),
        )
        options = SimpleNamespace(max_cost=None)
        plan = SimpleNamespace(name="train", id="id", market="on-demand", options=options)
        keeping = KeepOptions(**keeping) if accepting else None
        guard = guards.ClusterGuard(aws, plan, self.evidence, Progress(), keeping, ask)
        guard.watch(lambda: (CLUSTER, SimpleNamespace(close=lambda: None)))
        return guard

    def tear_down(self, *_, **__):
        if self.signed_out:
            return Removal(left=(Leftover("instance", "i-0", "expired"),))
        self.done.append("removed")
        return Removal()

    def set_deadline(self, _aws, _shell, cluster, deadline):
        self.done.append((deadline - NOW).total_seconds() if deadline else "lifted")
        if self.silent:
            finding = Finding(id="x", severity="error", summary="", nodes=self.silent)
            raise AwsError("Not confirmed.", "", [finding])
        return cluster

    def bring_forward(self, _shell, _cluster, deadline):
        self.done.append(("forward", (deadline - NOW).total_seconds()))
        return list(self.silent)

    def finish(self, findings, **options):
        with self.guard(**options) as guard:
            guard.decide(findings, Path("run"))
            return guard.carry_out()

    def notes_after(self, error, findings=None, **options):
        def run():
            with self.guard(**options) as guard:
                if findings is not None:
                    guard.decide(findings, Path("run"))
                raise error

        with pytest.raises(type(error)) as raised:
            run()
        return " ".join(raised.value.__notes__)


@pytest.fixture
def launch(monkeypatch):
    return Launch(monkeypatch)


@pytest.mark.parametrize(
    ("findings", "options", "done"),
    [
        ([], {}, "removed"),
        ([], {"hold": "1h"}, "removed"),
        ([], {"keep": True, "hold": "1h", "ask": pytest.fail}, "lifted"),
        (FAILED, {"ask": pytest.fail}, "removed"),
        (FAILED, {"keep": True}, "removed"),
        (FAILED, {"hold": "1h"}, 3600),
        (FAILED, {"keep": True, "hold": "1h", "ask": pytest.fail}, 3600),
        (FAILED, {"keep": True, "ask": lambda _: "remove"}, "removed"),
        (FAILED, {"keep": True, "ask": lambda _: "keep"}, "lifted"),
        (FAILED, {"keep": True, "ask": lambda _: "2m"}, 120),
    ],
)
def test_the_verdict_and_the_options_decide(launch, findings, options, done):
    cluster = launch.finish(findings, **options)
    assert (launch.done, cluster is None) == ([done], done == "removed")
    held = [remark.id for remark in launch.evidence.advisories] == ["cluster-held"]
    assert held == isinstance(done, int)


def test_a_hold_names_the_nodes_that_did_not_confirm_and_fails_if_none_did(launch):
    launch.silent = ("node-1",)
    assert launch.finish(FAILED, hold="1h")
    assert [(f.id, f.nodes) for f in launch.evidence.advisories] == [
        ("deadline-unconfirmed", ("node-1",)),
        ("cluster-held", ()),
    ]
    launch.silent = ("node-0", "node-1")
    with pytest.raises(AwsError) as raised:
        launch.finish(FAILED, hold="1h")
    assert DOWN in raised.value.__notes__[0]
    assert "removed" not in launch.done


def test_a_pass_whose_deadline_is_not_lifted_stays_and_is_an_error(launch):
    launch.silent = ("node-1",)
    with pytest.raises(AwsError):
        launch.finish([], keep=True)
    assert (launch.done, launch.evidence.findings[0].id) == (["lifted"], "deadline-not-lifted")


def test_an_interrupt_removes_the_cluster_until_it_has_been_said_to_stay(launch):
    notes = launch.notes_after(KeyboardInterrupt(), [], keep=True)
    assert (launch.done, DOWN in notes, "2030-01-01 03:00:00" in notes) == ([], True, True)
    assert "has been removed" in launch.notes_after(KeyboardInterrupt(), keep=True, hold="1h")


def test_an_error_counts_as_not_passing(launch):
    assert "held until" in launch.notes_after(ValueError(), hold="1h")
    assert "has been removed" in launch.notes_after(ValueError(), keep=True)
    assert launch.done == [3600, "removed"]


def test_an_error_that_leaves_the_cluster_of_up_never_exits_2(launch):
    error = UsageError("Denied.")
    assert DOWN in launch.notes_after(error, accepting=False)
    assert (error.exit_code, launch.done) == (4, [])


def test_without_credentials_the_nodes_are_told_to_end_themselves(launch):
    launch.signed_out, launch.silent = True, ("node-1",)
    with pytest.raises(AwsError) as raised:
        launch.finish([])
    notes = " ".join(raised.value.__notes__)
    assert launch.done == [("forward", 120)]
    assert all(part in notes for part in ("expired", DOWN, "00:02:00 UTC, except node-1"))


def test_a_hold_ends_at_the_cost_limit():
    now = NOW + timedelta(minutes=30)
    assert hold_deadline(CLUSTER, 7200, 100, now) == NOW + timedelta(hours=1)
    assert hold_deadline(CLUSTER, 7200, 1000, now) == now + timedelta(hours=2)


@pytest.mark.parametrize(
    ("options", "reserved", "warned"),
    [
        ({"keep": True}, True, True),
        ({"keep": True}, False, False),
        ({"keep": True, "hold": "1h"}, True, False),
        ({"keep": True, "min_good": 1}, True, False),
        ({}, True, False),
    ],
)
def test_keep_alone_on_a_reservation_is_warned_of(options, reserved, warned):
    plan = SimpleNamespace(reservation=reserved and SimpleNamespace(id="cr-1"))
    ids = [finding.id for finding in keep_warnings(KeepOptions(**options), plan)]
    assert ids == ["keep-all-or-nothing"] * warned


@pytest.mark.parametrize(
    "options", [{"min_good": 1}, *({"keep": 1, "min_good": n} for n in (0, 5))]
)
def test_min_good_needs_keep_and_a_number_of_nodes_that_there_are(options):
    with pytest.raises(UsageError, match="--min-good"):
        KeepOptions(**options).check_count(4)


def expiring(monkeypatch, minutes):
    moment = datetime.now(UTC) + timedelta(minutes=minutes)
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", moment.isoformat())
    return Aws(AwsOptions(region="us-east-1"))


@pytest.mark.parametrize(
    ("minutes", "wait", "warned"), [(20, None, True), (60, None, False), (60, 7200, True)]
)
def test_credentials_that_will_not_last_are_warned_of(monkeypatch, minutes, wait, warned):
    plan = SimpleNamespace(options=SimpleNamespace(wait=wait))
    found = credential_warnings(expiring(monkeypatch, minutes), plan, 300, 0)
    assert [finding.id for finding in found] == ["credentials-expiring"] * warned


def test_botocores_bare_error_for_expired_credentials_becomes_ours(monkeypatch):
    assert "had expired" in expiring(monkeypatch, -1).credentials_failure().message
    with pytest.raises(RuntimeError, match="other"), translated("working"):
        raise RuntimeError("other")
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", "soon")
    with pytest.raises(UsageError, match="AWS_CREDENTIAL_EXPIRATION"):
        Aws(AwsOptions(region="us-east-1"))


def test_only_an_action_that_the_first_policy_lacked_is_fixed_by_deploying():
    actions = ("RebootInstances", "RunInstances", "UpdateStack", "DescribeStacks")
    assert [a for a in actions if "infra deploy" in remedy_for_denial(a)] == ["RebootInstances"]


@pytest.mark.parametrize(
    ("answers", "decision"),
    [(["y"], "remove"), (["No"], "keep"), (["", "what", "90m"], 5400), ([], "remove")],
)
def test_the_question_ignores_what_was_typed_ahead_and_has_a_deadline(
    monkeypatch, answers, decision
):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"keep\n")
    seconds, typed = 60 if answers else 0, iter(answers)

    def answer(_prompt):
        if (line := next(typed, None)) is not None:
            os.write(keyboard, f"{line}\n".encode())

    with os.fdopen(terminal) as stdin, os.fdopen(keyboard):
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr(prompts, "_prompt", answer)
        assert prompts.ask_before_removing(Question(CLUSTER, "fail", (), seconds)) == decision
