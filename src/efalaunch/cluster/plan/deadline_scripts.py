"""The scripts with which a node keeps its deadline, across reboots and with the launcher gone.

One file on the node holds the deadline. A systemd timer runs a guard that reads the file and shuts
down if the time has passed, so a timer that is stale or early does no harm. EC2 then terminates
the instance, because its shutdown behaviour says so.
"""

import math
import shlex
from datetime import UTC, datetime

from efalaunch.model.remote import NODE_ROOT

FORMAT_VERSION = 1
_NONE = "none"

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
echo {FORMAT_VERSION} {as_written(deadline)} >"$dir/first.$$"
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
when={as_written(deadline)}
{_ONLY_SOONER if only_sooner else ""}\
echo {FORMAT_VERSION} "$when" >"$dir/next.$$"
sync "$dir/next.$$" || :
mv -f "$dir/next.$$" "$dir/deadline"
sync "$dir" || :
{then}\
echo "deadline $(cat "$dir/deadline")"
"""
    return f"# set the deadline\nsudo -n sh -c {shlex.quote(as_root)} sh {NODE_ROOT}\n"


def as_written(deadline: datetime | None) -> str:
    """A deadline as a node writes it."""
    return str(math.floor(deadline.timestamp())) if deadline else _NONE
