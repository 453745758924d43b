"""Faults that strike a node in mid-run: its power, its disk, its connections and its output."""

import random
import threading
from collections.abc import Callable, Collection

from efalaunch.sim.node.network import Network
from efalaunch.sim.node.node import Node

#: The share of commands under which `drop-connections` cuts every connection to the node.
DROP_RATE = 0.1
#: Endless ranks then only hang, so that the real disk under the nodes does not fill.
MOST_RANK_BYTES = 64 << 20
_TAIL_BYTES = 200

#: In which of the node's nccl-tests jobs each kind may strike. Job 0 is the end of its boot.
_MOMENTS = {
    "dies": (1, 2, 3, 4),
    "freezes": (1, 2, 3, 4),
    "disk-full": (0,),
    "disk-fills": (1, 2, 3, 4),
    "garbage": (0, 1, 2, 3),
    "endless-output": (0, 1, 2, 3),
}
_JUNK = (
    b"\x1b[2J\x1b]0;title\x07\x1b[31m",
    b"\0" * 40,
    b"</script></testcase>]]><&[/bold]{{7*7}}%s\n",
    b"  1073741824  268435456  float  sum  -1  nan  inf  1e999  0  -0  9999.99  9999.99  0\n",
    b"# Avg bus bandwidth    : " + b"9" * 400 + b"\n",
    b"\xff\xfe\xed\xa0\x80\r",
    b"x" * 70_000,
)


def booted(node: Node) -> None:
    """Strike with whatever is there from the start."""
    _strike(node, 0)


def begin_job(nodes: Collection[Node], network: Network) -> bool:
    """Strike the nodes whose moment this job is. Says whether they can all still run it."""
    for node in nodes:
        node.jobs_begun += 1
        due = _strike(node, node.jobs_begun)
        if "freezes" in due:
            node.frozen = True
            node.processes.end_all()
        elif "dies" in due:
            network.cut_power(node.machine.instance_id)
            # EC2 notices some failures at once, and goes on calling other dead machines running.
            if node.dice("noticed").random() < 0.5:
                network.cloud.powered_off(node.machine.instance_id)
    return all(node.powered and not node.frozen for node in nodes)


def _strike(node: Node, job: int) -> set[str]:
    due = {
        kind
        for kind in node.machine.faults & _MOMENTS.keys()
        if node.dice("moment", kind).choice(_MOMENTS[kind]) == job
    }
    node.struck |= due
    if due & {"disk-full", "disk-fills"}:
        node.processes.fill_disk()
    return due


def begin_command(node: Node, number: int) -> None:
    """Perhaps cut the node's connections, before this command has ended or soon after."""
    if not node.has("drop-connections"):
        return
    dice = node.dice("drop", number)
    if dice.random() < DROP_RATE:
        timer = threading.Timer(dice.choice((0, 0.02, 0.1, 0.5)), _cut_connections, (node,))
        timer.daemon = True
        timer.start()


def _cut_connections(node: Node) -> None:
    for drop in list(node.connections):
        drop()


def junk(dice: random.Random) -> bytes:
    """Random bytes, among pieces that trouble parsers, terminals and pages."""
    return b"".join(dice.choice(_JUNK) + dice.randbytes(dice.randrange(2000)) for _ in range(4))


class Spoiler:
    """Stands between a command's standard output and its channel."""

    def __init__(self, node: Node, number: int, send: Callable[[bytes], None]) -> None:
        self._node, self._send = node, send
        self._number = number
        self._room: int | None = None
        self._ended = False

    @property
    def struck(self) -> bool:
        """Whether it spoils anything yet."""
        return bool(self._node.struck & {"garbage", "endless-output"})

    def __call__(self, data: bytes) -> None:
        """With `garbage`, only the start of the output gets through."""
        if "garbage" in self._node.struck:
            if self._room is None:
                self._room = self._node.dice("cut", self._number).randrange(200)
            data = data[: self._room]
            self._room -= len(data)
        self._send(data)

    def end_answer(self, data: bytes) -> None:
        """The last piece from a shell that stays open, where it may say how its script ended.

        On half the nodes with `garbage` that follows the junk. Otherwise it never comes whole.
        """
        node = self._node
        if "garbage" in node.struck and node.dice("tail").random() < 0.5:
            self(data[:-_TAIL_BYTES])
            self._add_junk()
            self._send(data[-_TAIL_BYTES:])
        else:
            self(data[:-1])

    def _add_junk(self) -> None:
        if "garbage" in self._node.struck and not self._ended:
            self._ended = True
            self._send(junk(self._node.dice("junk", self._number)))

    def end(self) -> None:
        """Add what the command never printed. Endless output ends when the channel breaks."""
        self._add_junk()
        while "endless-output" in self._node.struck:
            self._send(b"watchdog: BUG: soft lockup - CPU#7 stuck for 22s!\n" * 1024)


def garble(text: str, node: Node) -> str:
    """A job's output, with the junk that a node's ranks wrote into the middle of it."""
    dice = node.dice("ranks", node.jobs_begun)
    for _ in range(3):
        place = dice.randint(0, len(text))
        text = text[:place] + junk(dice).decode(errors="surrogateescape") + text[place:]
    return text


def babble(node: Node, write: Callable[[str], None], killed: Callable[[float], bool]) -> None:
    """Print as a rank does that is stuck in a loop, until its launcher is killed."""
    line = f"[{node.hostname}:{node.new_pid()}] Read -1, expected 4096, errno = 1\n"
    piece = line * ((1 << 20) // len(line))
    for _ in range(MOST_RANK_BYTES >> 20):
        write(piece)
        if killed(0.1):
            return
