"""Running the user's own command on a cluster's nodes."""

import re
import shlex
from collections.abc import Callable, Sequence

from efalaunch.errors import UsageError
from efalaunch.model.cluster import Cluster, Node
from efalaunch.model.remote import NODE_ROOT
from efalaunch.util.text import name_list, printable

_SPAN = re.compile(r"(?:node-)?([0-9]{1,6})(?:-(?:node-)?([0-9]{1,6}))?")
_LONGEST_LINE = 1 << 16


def choose_nodes(cluster: Cluster, choices: Sequence[str]) -> list[Node]:
    """The nodes named by number, range, name, instance id or address. No choice means all."""
    if not cluster.nodes:
        raise UsageError(
            f"The cluster {cluster.name} has no nodes left.",
            f"Remove what remains with `efalaunch down {cluster.name}`.",
        )
    chosen: set[Node] = set()
    for word in (part.strip().lower() for choice in choices for part in choice.split(",")):
        found = [node for node in cluster.nodes if _names(word, node)]
        if not found:
            raise UsageError(
                f"The cluster {cluster.name} has no node {word[:40]!r}.",
                f"It has {name_list(node.name for node in cluster.nodes)}.",
            )
        chosen.update(found)
    return [node for node in cluster.nodes if node in chosen or not choices]


def _names(word: str, node: Node) -> bool:
    span, own = _SPAN.fullmatch(word), _SPAN.fullmatch(node.name)
    if span and own:
        return int(span[1]) <= int(own[1]) <= int(span[2] or span[1])
    return word in (node.name, node.instance_id, node.address)


def user_command(words: Sequence[str]) -> str:
    """One word is a line of bash; several are a program and its arguments, passed unchanged.

    It runs with a login's PATH, which a DLAMI sets in /etc/profile.d.
    """
    line = words[0] if len(words) == 1 else shlex.join(words)
    return (
        f"exec bash -c {shlex.quote(f'. {NODE_ROOT}/etc/profile </dev/null &>/dev/null; {line}')}"
    )


class Lines:
    """Cuts a stream of bytes into printable lines."""

    def __init__(self, take: Callable[[list[str]], object]) -> None:
        self._take = take
        self._rest = b""

    def feed(self, data: bytes) -> None:
        """Pass on each line that is now whole."""
        whole, found, self._rest = (self._rest + data).rpartition(b"\n")
        if found:
            self._pass_on(whole)
        if len(self._rest) > _LONGEST_LINE:
            self.flush()

    def flush(self) -> None:
        """Pass on a last line that has no end."""
        rest, self._rest = self._rest, b""
        if rest:
            self._pass_on(rest)

    def _pass_on(self, data: bytes) -> None:
        self._take(printable(data.decode(errors="replace")).split("\n"))
