"""Rebooting nodes through EC2, and knowing when each has come back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from efalaunch.aws.calls import batches
from efalaunch.aws.instances import reboot
from efalaunch.aws.session import Aws
from efalaunch.model.cluster import Node
from efalaunch.model.progress import Progress
from efalaunch.model.remote import NODE_ROOT, Shell
from efalaunch.util.parallel import fan_out

_SCRIPT = f"""\
# say which boot this is
read -r id <{NODE_ROOT}/proc/sys/kernel/random/boot_id &&
read -r uptime rest <{NODE_ROOT}/proc/uptime && echo "$id ${{uptime%.*}}"
"""
_TIMEOUT = 20
_MAX_REBOOTED = 1000


@dataclass(frozen=True)
class Boot:
    """A node's present boot."""

    id: str
    uptime: int


def read_boot(shell: Shell, node: str) -> Boot | None:
    """None if the node does not say."""
    match shell.run(node, _SCRIPT, timeout=_TIMEOUT).stdout.split():
        case [id, uptime] if uptime.isascii() and uptime.isdigit() and len(uptime) < 12:
            return Boot(id, int(uptime))
    return None


def has_rebooted(before: Boot | None, now: Boot | None, seconds: float) -> bool:
    """EC2 only queues a reboot, so a node that answers `seconds` later may not have had it yet."""
    if now is None:
        return False
    return now.id != before.id if before else now.uptime <= seconds


def reboot_nodes(
    aws: Aws,
    shell: Shell,
    nodes: Sequence[Node],
    progress: Progress,
    *,
    reconnect: Callable[[], None],
    patience: float,
) -> list[str]:
    """Reboot the nodes, and return those that were not seen back in `patience` seconds."""
    waiting = fan_out(lambda name: read_boot(shell, name), [node.name for node in nodes])
    asked = aws.clock.monotonic()
    for ids in batches([node.instance_id or "" for node in nodes], _MAX_REBOOTED):
        reboot(aws, ids)
    progress.phase("Waiting for the reboot", len(nodes))
    for _ in aws.clock.tries(patience, first=1, most=15):
        # A shell gives up quickly on a node that it has given up on before.
        reconnect()
        for name, boot in fan_out(lambda name: read_boot(shell, name), waiting).items():
            if has_rebooted(waiting[name], boot, aws.clock.monotonic() - asked):
                del waiting[name]
                progress.advance()
        if not waiting:
            break
    return list(waiting)
