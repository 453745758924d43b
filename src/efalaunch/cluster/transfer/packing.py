"""Local files as a tar stream, read piece by piece."""

import os
import stat
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from efalaunch.cluster.transfer.paths import name_of
from efalaunch.errors import UsageError
from efalaunch.model.options import require
from efalaunch.util.paths import expand_path

_PIECE = 1 << 18
_CHECK = "Check the path. Nothing was copied."


@dataclass
class Parcel:
    """What is to be sent, as it was when it was listed."""

    members: list[tuple[Path, tarfile.TarInfo]] = field(default_factory=list)
    #: Sockets, pipes and devices.
    skipped: list[str] = field(default_factory=list)

    @property
    def files(self) -> int:
        """How many files and links it has."""
        return sum(not info.isdir() for _, info in self.members)

    @property
    def size(self) -> int:
        """The bytes in its files."""
        return sum(info.size for _, info in self.members)

    @property
    def first_name(self) -> str:
        """The name of the first source in the archive."""
        return self.members[0][1].name if self.members else ""

    def stream(self) -> Iterator[bytes]:
        """The archive. Raises UsageError if a file can no longer be read."""
        gathered = bytearray()
        for path, info in self.members:
            # GNU's format keeps a name's bytes, whatever their encoding.
            gathered += info.tobuf(tarfile.GNU_FORMAT)
            for piece in _contents(path, info.size):
                gathered += piece
                if len(gathered) >= _PIECE:
                    yield bytes(gathered)
                    gathered.clear()
            gathered += bytes(-info.size % tarfile.BLOCKSIZE)
        yield bytes(gathered) + bytes(2 * tarfile.BLOCKSIZE)


def pack(sources: Sequence[str]) -> Parcel:
    """List the sources. One that is a link is followed, and links inside folders stay links."""
    parcel = Parcel()
    tops: dict[str, Path] = {}
    try:
        for source in sources:
            path, name = expand_path(source), name_of(source)
            # `~` has the name of the folder that it stands for.
            for top in [path] if name else sorted(path.iterdir()):
                require(
                    tops.setdefault(top.name, top) is top,
                    f"{tops[top.name]} and {top} would both be {top.name[:80]!r} on the nodes.",
                    "Copy them one at a time, to different places.",
                )
                _add_tree(parcel, top, follow=bool(name))
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.", _CHECK) from None
    return parcel


def _add_tree(parcel: Parcel, top: Path, *, follow: bool) -> None:
    waiting = [(top, top.name)]
    while waiting:
        path, name = waiting.pop()
        named = follow and path is top
        status = path.stat(follow_symlinks=named)
        info = tarfile.TarInfo(name)
        info.mode, info.mtime = status.st_mode & 0o777, int(status.st_mtime)
        if stat.S_ISDIR(status.st_mode):
            # A read-only folder could be neither moved into place nor copied into again.
            info.type, info.mode = tarfile.DIRTYPE, info.mode | 0o700
            children = sorted(path.iterdir(), reverse=True)
            waiting += [(child, f"{name}/{child.name}") for child in children]
        elif stat.S_ISLNK(status.st_mode):
            info.type, info.linkname = tarfile.SYMTYPE, os.readlink(path)  # noqa: PTH115
        elif stat.S_ISREG(status.st_mode):
            require(os.access(path, os.R_OK), f"Cannot read {path}: Permission denied.", _CHECK)
            info.size = status.st_size
        else:
            require(not named, f"{path} is not a file or a folder.", "For a pipe use exec --stdin.")
            parcel.skipped.append(str(path))
            continue
        parcel.members.append((path, info))


def _contents(path: Path, size: int) -> Iterator[bytes]:
    if not size:
        return
    try:
        with path.open("rb") as file:
            while size and (piece := file.read(min(size, _PIECE))):
                size -= len(piece)
                yield piece
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", _CHECK) from None
    require(not size, f"{path} shrank while it was read.", "Copy it again once it is complete.")
