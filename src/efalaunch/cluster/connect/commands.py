"""Picking nodes, and running the user's own command on them."""

import math
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence

from efalaunch.cluster.connect.hostfile import host_name
from efalaunch.errors import UsageError
from efalaunch.model.cluster import Cluster, Node
from efalaunch.model.options import require
from efalaunch.model.remote import NODE_ROOT
from efalaunch.util.text import name_list, printable

_SPAN = re.compile(r"(?:node-)?([0-9]{1,6})(?:-(?:node-)?([0-9]{1,6}))?")
_LONGEST_LINE = 1 << 16
_TORCH_PORT = 29500
#: Where a progress bar goes back to draw its line again.
_REDRAW = re.compile(rb"(?<=[^\r\n])\r+(?=[^\r\n])")
# A DLAMI sets a login's PATH in /etc/profile.d. Its PyTorch comes last, so that it hides nothing.
# Ubuntu adds pip's ~/.local/bin in ~/.profile, which is not read since it may start another shell.
_LOGIN = (
    f". {NODE_ROOT}/etc/profile </dev/null &>/dev/null; "
    "[[ ! -d ~/.local/bin || :$PATH: = *:$HOME/.local/bin:* ]] || PATH=~/.local/bin:$PATH; "
    f"[ ! -d {NODE_ROOT}/opt/pytorch/bin ] || PATH=$PATH:{NODE_ROOT}/opt/pytorch/bin; "
)


#: One node or several. A string may be a range, or a list with commas.
NodeChoice = str | int | Iterable[str | int]


def choose_nodes(cluster: Cluster, choice: NodeChoice | None = None) -> list[Node]:
    """The cluster's nodes that `pick_nodes` picks. `train-3` also names node 3 of `train`."""
    if not cluster.nodes:
        raise UsageError(
            f"The cluster {cluster.name} has no nodes left.",
            f"Remove what remains with `efalaunch down {cluster.name} --region {cluster.region}`.",
        )
    return pick_nodes(cluster.nodes, choice, cluster.name)


def pick_nodes(
    nodes: Sequence[Node], choice: NodeChoice | None, cluster: str | None = None
) -> list[Node]:
    """The nodes named by number, range, name, instance id, address or host name, in their order.

    None means all. A word that names no node is refused, and so is an empty list.
    """
    if choice is None:
        return list(nodes)
    given = [choice] if isinstance(choice, str | int) else list(choice)
    require(given, "The list of nodes is empty.", "Name some, or leave it out for all.")
    names = {node: _names_of(node, cluster) for node in nodes}
    chosen: set[Node] = set()
    for word in (part.strip().lower() for item in given for part in str(item).split(",")):
        found = _matching(word, names)
        if not found:
            where = f"The cluster {cluster} has" if cluster else "There is"
            raise UsageError(
                f"{where} no node {word[:40]!r}.",
                f"The nodes are {name_list(node.name for node in nodes)}.",
            )
        chosen.update(found)
    return [node for node in nodes if node in chosen]


def _number_of(node: Node) -> int | None:
    own = _SPAN.fullmatch(node.name)
    return int(own[1]) if own else None


def _names_of(node: Node, cluster: str | None) -> set[str]:
    names = [node.name, node.instance_id, node.address, host_name(node.address)]
    if node.public_address:
        names += [node.public_address, "ec2-" + node.public_address.replace(".", "-")]
    if cluster and (number := _number_of(node)) is not None:
        names.append(f"{cluster}-{number}")
    return {name.lower() for name in names if name}


def _matching(word: str, names: Mapping[Node, set[str]]) -> list[Node]:
    if span := _SPAN.fullmatch(word):
        numbers = range(int(span[1]), int(span[2] or span[1]) + 1)
        if found := [n for n in names if (own := _number_of(n)) is not None and own in numbers]:
            return found
    # EC2's host names are unique without their domain, which differs by region and VPC.
    short = word.partition(".")[0] if word.startswith(("ip-", "i-", "ec2-")) else word
    return [node for node, own in names.items() if word in own or short in own]


def user_command(words: Sequence[str]) -> str:
    """One word is a line of bash; several are a program and its arguments, passed unchanged."""
    return f"exec {_in_bash(words)}"


def _in_bash(words: Sequence[str]) -> str:
    line = words[0] if len(words) == 1 else shlex.join(words)
    return f"bash -c {shlex.quote(_LOGIN + line)}"


def torchrun_exports(
    nodes: Sequence[Node], processes: int | str, words: Sequence[str]
) -> dict[str, str]:
    """For each node, a line that gives torchrun the defaults for one job across them all.

    With --standalone there are none: each node would wait for others that never join it.
    """
    if "--standalone" in " ".join(words).split():
        return {node.name: "" for node in nodes}
    common = (
        f"PET_NNODES={len(nodes)} PET_NPROC_PER_NODE={processes} "
        f"PET_MASTER_ADDR={shlex.quote(nodes[0].address)} PET_MASTER_PORT={_TORCH_PORT}"
    )
    return {node.name: f"export {common} PET_NODE_RANK={rank}\n" for rank, node in enumerate(nodes)}


def keep_input_script(folder: str) -> str:
    """Save standard input for a detached command, which starts only once all of it is there."""
    return f'# keep the input\n{_files_in(folder)}umask 077\ncat > "$base.input"\n'


def detached_script(words: Sequence[str], folder: str, timeout: float | None) -> str:
    """Start the command in a session of its own, and print its process id and its log.

    A command that fails within a second fails the script, with the end of its log.
    """
    limit = f"timeout -k 30 {math.ceil(timeout)} " if timeout else ""
    supervise = f"""\
base=$1 input=$1.input
[ -e "$input" ] || input=/dev/null
setsid {limit}{_in_bash(words)} < "$input" >> "$base.log" 2>&1 &
echo $! > "$base.pid"
printf '%s %s\\n' $! "$base.log"
exec > /dev/null 2>&1
wait $!
echo $? > "$base.ending" && mv "$base.ending" "$base.exit"
rm -f "$base.input" "$base.pid"
"""
    return f"""\
{_files_in(folder)}: > "$base.log" || exit 1
started=$(setsid sh -c {shlex.quote(supervise)} sh "$base" < /dev/null &)
[ -n "$started" ] || exit 1
printf '%s\\n' "$started"
sleep 1
code=$(cat "$base.exit" 2>/dev/null) || exit 0
[ "$code" = 0 ] || tail -n 20 "$base.log" >&2
exit "$code"
"""


def _files_in(folder: str) -> str:
    """Files have the host's name, since a home folder may be shared."""
    path = f'"$HOME"/{shlex.quote(folder)}'
    return f"mkdir -p {path} || exit 1\nbase={path}/$(hostname)\n"


class Lines:
    """Cuts a stream of bytes into printable lines."""

    def __init__(self, take: Callable[[list[str]], object]) -> None:
        self._take = take
        self._rest = b""

    def feed(self, data: bytes) -> None:
        """Pass on each line that is now whole, or that a progress bar has drawn over."""
        data = self._rest + data
        if b"\r" in data:
            data = _REDRAW.sub(b"\n", data)
        whole, found, self._rest = data.rpartition(b"\n")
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
