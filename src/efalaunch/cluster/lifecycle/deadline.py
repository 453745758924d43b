"""A deadline that each node keeps by itself, across reboots and with the launcher gone.

One file on the node holds the deadline. A systemd timer runs a guard that reads the file and shuts
down if the time has passed, so a timer that is stale or early does no harm. EC2 then terminates
the instance, because its shutdown behaviour says so.
"""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Literal

from efalaunch.aws import access as calls
from efalaunch.aws.session import Aws
from efalaunch.errors import AwsError, EfalaunchError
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

[Service]
Type=oneshot
ExecStart=/bin/sh "$dir/guard.sh"
END
put "$units/$timer" <<END
[Unit]
Description=The efalaunch deadline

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


def deadline_boot_script(deadline: datetime) -> str:
    """A user-data part. It yields to whatever `ttl` wrote first, so a lifted deadline stays so."""
    return f"""\
#!/bin/sh
# efalaunch: terminate at {deadline.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC
root={NODE_ROOT}
{_PLACES}\
echo {FORMAT_VERSION} {_seconds(deadline)} >"$dir/first.$$"
ln "$dir/first.$$" "$dir/deadline" 2>/dev/null || :
rm -f "$dir/first.$$"
read -r format when <"$dir/deadline"
[ "$when" != {_NONE} ] || exit 0
{_ARM}sync "$dir/deadline" || :
"""


def change_script(deadline: datetime | None) -> str:
    """Set or lift the deadline on a running node, and print the file as it then stands."""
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
when={_seconds(deadline)}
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
    nodes = [node for node in cluster.nodes if node.state not in ("shutting-down", "terminated")]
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
    if problems or unset:
        raise _unconfirmed(cluster, deadline, problems, unset)
    return replace(cluster, deadline=deadline)


def check_armed(shell: Shell, cluster: Cluster, names: Sequence[str]) -> list[Finding]:
    """Warn of nodes whose first boot did not arm the deadline.

    It only looks: arming them here could undo a change that `ttl` has made since the launch.
    """
    if cluster.deadline is None:
        return []
    script = f"""\
# check the deadline
root={NODE_ROOT}
grep -qsx '[0-9]* {_NONE}' "$root/etc/efalaunch/deadline" ||
  systemctl is-active efalaunch-deadline.timer
"""
    answers = fan_out(lambda name: run_repeatable(shell, name, script, _TIMEOUT), names)
    unarmed = tuple(name for name, outcome in answers.items() if not outcome.ok)
    if not unarmed:
        return []
    summary = f"The deadline is not confirmed on {name_list(unarmed)}, which may bill on past it."
    remedy = f"Set it again with `efalaunch ttl {cluster.name} DURATION`."
    return [
        Finding(
            id="deadline-unconfirmed",
            severity="warning",
            summary=summary,
            remedy=remedy,
            nodes=unarmed,
        )
    ]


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
    again = f"efalaunch ttl {cluster.name} {'DURATION' if deadline else 'off'}"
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
