"""A deadline that each node keeps by itself, across reboots and with the launcher gone.

One file on the node holds the deadline. A systemd timer runs a guard that reads the file and shuts
down if the time has passed, so a timer that is stale or early does no harm. EC2 then terminates
the instance, because its shutdown behaviour says so.
"""

import math
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Literal

from efalaunch.aws import access as calls
from efalaunch.aws.instances import set_tag
from efalaunch.aws.session import Aws
from efalaunch.cluster.lifecycle.inventory import refresh
from efalaunch.errors import AwsError, EfalaunchError
from efalaunch.model import tags
from efalaunch.model.cluster import Cluster, Node
from efalaunch.model.findings import Finding
from efalaunch.model.remote import NODE_ROOT, Shell, run_repeatable
from efalaunch.util.parallel import fan_out
from efalaunch.util.text import name_list, plural

FORMAT_VERSION = 1
_NONE = "none"
_TIMEOUT = 90

# The file is one line: the format's version, then seconds since 1970 or `none`.
_PLACES = """\
set -eu
umask 022
dir=$root/etc/efalaunch
units=$root/etc/systemd/system
timer=efalaunch-deadline.timer
mkdir -p "$dir" "$units"
"""

# systemd 219 (Amazon Linux 2) reads no time zone in OnCalendar, so the time is written as local.
# OnActiveSec covers a deadline that passed while the node was off, and OnUnitActiveSec a change of
# zone. The units are renamed into place, since the boot script and `ttl` may write them at once.
# Without DefaultDependencies=no both units would wait for sysinit.target, which waits for the stage
# of cloud-init that runs the boot script and the user's own early commands.
# `date -r` is BSD's form of GNU's `date -d @`.
_ARM = """\
put() { cat >"$dir/part.$$" && mv -f "$dir/part.$$" "$1"; }
local_time() { date -d "@$1" "$2" 2>/dev/null || date -r "$1" "$2"; }
put "$dir/guard.sh" <<'END'
read -r format when <"${0%/*}/deadline" || exit 0
case $when in '' | *[!0-9]*) exit 0 ;; esac
[ "$(date +%s)" -lt "$when" ] || shutdown -h now
END
put "$units/efalaunch-deadline.service" <<END
[Unit]
Description=Shut down if the efalaunch deadline has passed
DefaultDependencies=no

[Service]
Type=oneshot
ExecStart=/bin/sh "$dir/guard.sh"
END
put "$units/$timer" <<END
[Unit]
Description=The efalaunch deadline
DefaultDependencies=no

[Timer]
OnCalendar=$(local_time "$((when + 1))" '+%Y-%m-%d %H:%M:%S')
OnActiveSec=1s
OnUnitActiveSec=5min
AccuracySec=1s

[Install]
WantedBy=timers.target
END
if command -v restorecon >/dev/null; then restorecon "$units"/efalaunch-deadline.* || :; fi
systemctl daemon-reload
systemctl enable "$timer" 2>&1
systemctl restart "$timer"
"""

_ONLY_SOONER = f"""\
if [ "$held" = {_NONE} ]; then echo "Its deadline has been lifted." >&2; exit 1; fi
if [ -n "$held" ] && [ "$held" -lt "$when" ]; then when=$held; fi
"""

#: Prints the deadline that a node keeps, and fails if nothing would enforce it.
READ_SCRIPT = f"""\
# check the deadline
read -r format when <{NODE_ROOT}/etc/efalaunch/deadline || exit
[ "$when" = {_NONE} ] || systemctl is-active efalaunch-deadline.timer >&2 || exit
echo "$when"
"""


def deadline_boot_script(deadline: datetime) -> str:
    """A boothook, which cloud-init runs before sshd and the user's scripts.

    It runs at every boot but acts once, since by a later one the launch's deadline may be out of
    date. It yields to whatever `ttl` wrote first, so a lifted deadline stays so.
    """
    return f"""\
#cloud-boothook
#!/bin/sh
# efalaunch: terminate at {deadline.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC
root={NODE_ROOT}
armed=$root/var/lib/cloud/instance/efalaunch-armed
[ ! -e "$armed" ] || exit 0
{_PLACES}\
echo {FORMAT_VERSION} {_seconds(deadline)} >"$dir/first.$$"
ln "$dir/first.$$" "$dir/deadline" 2>/dev/null || :
rm -f "$dir/first.$$"
read -r format when <"$dir/deadline"
[ "$when" != {_NONE} ] || exit 0
{_ARM}sync "$dir"/* "$units"/efalaunch-deadline.* || :
touch "$armed" || :
"""


def change_script(deadline: datetime | None, *, only_sooner: bool = False) -> str:
    """Set or lift the deadline on a running node, and print the file as it then stands.

    With `only_sooner`, a deadline that is nearer stays, and one that was lifted is an error.
    """
    if deadline is None:
        then = 'systemctl stop "$timer" 2>&1 || :\nsystemctl disable "$timer" 2>&1 || :\n'
    else:
        then = f'{_ARM}systemctl is-active "$timer" >&2\n'
    as_root = f"""\
root=$1
{_PLACES}\
if [ -s "$dir/deadline" ] && read -r format when <"$dir/deadline" &&
    [ "$format" -gt {FORMAT_VERSION} ]; then
    echo "A newer efalaunch set this deadline: upgrade." >&2
    exit 1
fi
held=${{when:-}}
when={_seconds(deadline)}
{_ONLY_SOONER if only_sooner else ""}\
echo {FORMAT_VERSION} "$when" >"$dir/next.$$"
sync "$dir/next.$$" || :
mv -f "$dir/next.$$" "$dir/deadline"
sync "$dir" || :
{then}\
echo "deadline $(cat "$dir/deadline")"
"""
    return f"# set the deadline\nsudo -n sh -c {shlex.quote(as_root)} sh {NODE_ROOT}\n"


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
    if set(held.values()) - {_seconds(deadline)}:
        # Either `ttl` has run meanwhile, or the image brought a deadline file of its own.
        with suppress(EfalaunchError):
            deadline = refresh(aws, cluster).deadline
    keeping = {name for name, when in held.items() if when == _seconds(deadline)}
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
    expected = f"deadline {FORMAT_VERSION} {_seconds(deadline)}"

    def change(name: str) -> str:
        outcome = run_repeatable(shell, name, script, _TIMEOUT)
        return "" if outcome.ok and expected in outcome.stdout.splitlines() else outcome.reason

    answers = fan_out(change, [node.name for node in nodes])
    return {name: reason for name, reason in answers.items() if reason}


def _seconds(deadline: datetime | None) -> str:
    return str(math.floor(deadline.timestamp())) if deadline else _NONE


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
