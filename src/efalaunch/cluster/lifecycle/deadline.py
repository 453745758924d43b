"""Setting, lifting and confirming the deadline that each node keeps by itself."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Literal

from efalaunch.aws import access as calls
from efalaunch.aws.instances import set_tag
from efalaunch.aws.session import Aws
from efalaunch.cluster.lifecycle.inventory import refresh
from efalaunch.cluster.plan.deadline_scripts import (
    FORMAT_VERSION,
    READ_SCRIPT,
    as_written,
    change_script,
)
from efalaunch.errors import AwsError, EfalaunchError
from efalaunch.model import tags
from efalaunch.model.cluster import Cluster, Node
from efalaunch.model.findings import Finding
from efalaunch.model.remote import Shell, run_repeatable
from efalaunch.util.parallel import fan_out
from efalaunch.util.text import name_list, plural

_TIMEOUT = 90


def set_deadline(aws: Aws, shell: Shell, cluster: Cluster, deadline: datetime | None) -> Cluster:
    """Arm, move or (with None) lift the deadline. Raises, naming nodes, unless all confirm it."""
    nodes = _remaining(cluster)
    if deadline and not cluster.deadline:
        # EC2 goes first, or a near deadline would only stop a node and leave its volume billing.
        unset = _set_behavior(aws, cluster, nodes, "terminate")
        problems = _change_on_nodes(shell, nodes, deadline)
        _set_behavior(aws, cluster, [node for node in nodes if node.name in problems], "stop")
        changed = [node for node in nodes if node.name not in problems]
    else:
        # The nodes go first, since the old deadline may be near. Only those that took the change
        # follow it: the others must still do as their tag says.
        problems = _change_on_nodes(shell, nodes, deadline)
        changed = [node for node in nodes if node.name not in problems]
        unset = _set_behavior(aws, cluster, changed, "terminate" if deadline else "stop")
    try:
        calls.tag_deadline(aws, [node.instance_id or "" for node in changed], deadline)
    except EfalaunchError:
        if not problems and not unset:
            raise
    _record(aws, [node for node in changed if node.name not in unset], deadline)
    if problems or unset:
        raise _unconfirmed(aws, cluster, deadline, problems, unset)
    moment = deadline and deadline.replace(microsecond=0)
    confirmed = tuple(replace(node, confirmed_deadline=moment) for node in cluster.nodes)
    return replace(cluster, deadline=deadline, nodes=confirmed)


def bring_forward(shell: Shell, cluster: Cluster, deadline: datetime) -> list[str]:
    """Have the nodes end by `deadline` with no call to AWS. Returns those that did not confirm.

    No deadline moves later, and a lifted one stays lifted. The tags keep the old time.
    """
    names = [node.name for node in _remaining(cluster)]
    if cluster.deadline is None:
        # Such nodes would only stop, and it takes EC2 to change that.
        return names
    script = change_script(deadline, only_sooner=True)
    answers = fan_out(lambda name: run_repeatable(shell, name, script, _TIMEOUT), names)
    return [
        name
        for name, outcome in answers.items()
        if not (outcome.ok and f"deadline {FORMAT_VERSION} " in outcome.stdout)
    ]


def confirm_deadline(
    aws: Aws, shell: Shell, cluster: Cluster, answering: Collection[str] | None = None
) -> list[Finding]:
    """Tag the nodes that keep the deadline, and warn of all the others.

    Only those `answering` are asked, by default all. Nothing is armed here, since that could undo
    a change that `ttl` has made since the launch.
    """
    if cluster.deadline is None:
        return []
    nodes = _remaining(cluster)
    asked = [node.name for node in nodes if answering is None or node.name in answering]
    answers = fan_out(lambda name: run_repeatable(shell, name, READ_SCRIPT, _TIMEOUT), asked)
    held = {name: outcome.stdout.strip() for name, outcome in answers.items() if outcome.ok}
    deadline: datetime | None = cluster.deadline
    if set(held.values()) - {as_written(deadline)}:
        # Either `ttl` has run meanwhile, or the image brought a deadline file of its own.
        with suppress(EfalaunchError):
            deadline = refresh(aws, cluster).deadline
    keeping = {name for name, when in held.items() if when == as_written(deadline)}
    _record(aws, [node for node in nodes if node.name in keeping], deadline)
    others = tuple(node.name for node in nodes if node.name not in keeping)
    if not others:
        return []

    command = aws.options.command

    def why(name: str) -> str:
        if name in held:
            return "it keeps another deadline, or none"
        return answers[name].reason if name in answers else "it does not answer"

    return [
        Finding(
            id="deadline-unconfirmed",
            severity="warning",
            summary=f"The deadline is not confirmed on {name_list(others)}, "
            "which may bill on past it.",
            remedy=f"Set it again with `{command('ttl', cluster.name, 'DURATION')}`. For a node "
            f"that does not answer, only `{command('down', cluster.name)}` ends the bill for sure.",
            nodes=others,
            evidence=tuple(f"{name}: {why(name)}" for name in others),
        )
    ]


def _remaining(cluster: Cluster) -> list[Node]:
    return [node for node in cluster.nodes if node.state not in ("shutting-down", "terminated")]


def _record(aws: Aws, nodes: Sequence[Node], deadline: datetime | None) -> None:
    """Note where `ls` reads it that these nodes keep this deadline."""
    value = deadline.astimezone(UTC).isoformat(timespec="seconds") if deadline else None
    # Without the tag they read as unconfirmed, which errs on the safe side.
    with suppress(EfalaunchError):
        set_tag(aws, [node.instance_id or "" for node in nodes], tags.DEADLINE_CONFIRMED, value)


def _change_on_nodes(
    shell: Shell, nodes: Sequence[Node], deadline: datetime | None
) -> dict[str, str]:
    """Why it was not confirmed, by node."""
    script = change_script(deadline)
    expected = f"deadline {FORMAT_VERSION} {as_written(deadline)}"

    def change(name: str) -> str:
        outcome = run_repeatable(shell, name, script, _TIMEOUT)
        return "" if outcome.ok and expected in outcome.stdout.splitlines() else outcome.reason

    answers = fan_out(change, [node.name for node in nodes])
    return {name: reason for name, reason in answers.items() if reason}


def _set_behavior(
    aws: Aws, cluster: Cluster, nodes: Sequence[Node], behavior: Literal["stop", "terminate"]
) -> dict[str, str]:
    """Why it could not be set, by node."""
    # A one-time Spot Instance cannot stop, so it always terminates, and EC2 refuses the change.
    if cluster.market == "spot":
        return {}
    # EC2 allows a burst of 50 such calls, then 5 a second.
    pace = calls.Pace(45, 5, aws.clock)

    def modify(node: Node) -> str:
        aws.clock.sleep(pace.delay())
        try:
            calls.set_shutdown_behavior(aws, node.instance_id or "", behavior)
        except EfalaunchError as error:
            return error.message
        return ""

    answers = fan_out(modify, nodes, width=8)
    return {node.name: reason for node, reason in answers.items() if reason}


def _unconfirmed(
    aws: Aws,
    cluster: Cluster,
    deadline: datetime | None,
    problems: Mapping[str, str],
    unset: Mapping[str, str],
) -> AwsError:
    sentences = []
    if problems:
        fate = "They may run on without one."
        if cluster.deadline:
            fate = f"They may still terminate at {cluster.deadline.astimezone(UTC):%F %R} UTC."
        verb = "set" if deadline else "lifted"
        sentences.append(f"The deadline was not {verb} on {_named(problems)}. {fate}")
    if unset:
        effect = "only stop at the deadline" if deadline else "still terminate if shut down"
        sentences.append(f"EC2 kept the shutdown behaviour of {_named(unset)}, which {effect}.")
    reasons = {**problems, **unset}
    first = next(iter(reasons))
    sentences.append(f"({first}: {reasons[first].rstrip('.')}.)")
    again = aws.options.command("ttl", cluster.name, "DURATION" if deadline else "off")
    finding = Finding(
        id="deadline-unconfirmed",
        severity="error",
        summary=f"{plural(len(reasons), 'node')} did not confirm the change of deadline.",
        nodes=tuple(reasons),
        evidence=tuple(f"{name}: {reason}" for name, reason in reasons.items()),
    )
    return AwsError(" ".join(sentences), f"Run `{again}` again.", [finding])


def _named(nodes: Mapping[str, str]) -> str:
    return name_list(nodes, most=20)
