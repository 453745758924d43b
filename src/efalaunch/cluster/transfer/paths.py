"""What the words of a copy mean, and how a path on a node is written in a script."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from efalaunch.errors import UsageError
from efalaunch.model.options import require
from efalaunch.model.remote import NODE_ROOT

Direction = Literal["to-nodes", "from-nodes"]

_EXAMPLE = "A path on the nodes starts with a colon: `cp data :` sends, and `cp :log .` fetches."


@dataclass(frozen=True)
class Request:
    """One copy. Paths on the nodes are without their colon, and relative to the home folder."""

    direction: Direction
    sources: tuple[str, ...]
    destination: str

    @property
    def needs_folder(self) -> bool:
        """Whether the destination is a folder even if it does not exist yet."""
        first = self.sources[0]
        pattern = self.direction == "from-nodes" and re.search(r"[*?[]", first)
        several = len(self.sources) > 1 or name_of(first) is None or pattern
        return bool(several) or self.destination.endswith("/") or name_of(self.destination) is None


def read_request(sources: Sequence[str], destination: str) -> Request:
    """Tell which way the copy goes, or refuse it."""
    require(sources, "cp needs a source and a destination.", _EXAMPLE)
    for word in (*sources, destination):
        require(word and "\0" not in word, f"{word[:80]!r} is not a path.", _EXAMPLE)
    remote = {word.startswith(":") for word in sources}
    if remote == {False} and destination.startswith(":"):
        return Request("to-nodes", tuple(sources), _on_node(destination))
    if remote == {True} and not destination.startswith(":"):
        return Request("from-nodes", tuple(map(_on_node, sources)), destination)
    raise UsageError("Either all the sources or the destination must be on the nodes.", _EXAMPLE)


def _on_node(word: str) -> str:
    return re.sub(r"\A~(/+|\Z)", "", word[1:]) or "."


def name_of(path: str) -> str | None:
    """A source's name in the copy. None for a path like `src/.`, which means contents."""
    last = os.path.basename(path.rstrip("/"))  # noqa: PTH119 (Path would drop the dot)
    return None if last in ("", ".", "..") else last


def was_asked_for(name: str, sources: Sequence[str]) -> bool:
    """Whether a node may send something of this name, for these sources."""
    for pattern in map(name_of, sources):
        if pattern in (None, name):
            return True
        assert pattern
        hidden = name.startswith(".") and not pattern.startswith(".")
        if not hidden and fnmatchcase(name, pattern):
            return True
    return False


def shell_word(path: str) -> str:
    """A path on a node as one word of a script that runs in the home folder."""
    return NODE_ROOT + shlex.quote(path) if path.startswith("/") else shlex.quote(f"./{path}")
