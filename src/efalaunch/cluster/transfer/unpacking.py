"""A node's tar stream as local files, none of which can land outside the destination.

The stream goes into a new folder, in which links are made last, so nothing is written through one.
Only then is it moved into place, again through no link.
"""

import os
import shutil
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import BinaryIO

from efalaunch.cluster.transfer.paths import was_asked_for


class RefusedError(Exception):
    """What a node sent cannot be kept. The message is a sentence for the user."""


@dataclass
class Unpacked:
    """What a stream held."""

    files: int = 0
    size: int = 0
    #: Links that lead out of the copy, pipes and devices.
    skipped: list[str] = field(default_factory=list)


def unpack(stream: BinaryIO, folder: Path, sources: Sequence[str], *, one_item: bool) -> Unpacked:
    """Fill an empty folder from archives that follow each other.

    With `one_item`, the only thing in the folder will itself become the destination.
    """
    result, links = Unpacked(), {}
    with tarfile.open(fileobj=stream, mode="r|", ignore_zeros=True, bufsize=1 << 16) as archive:
        for member in archive:
            parts = _parts(member.name, sources)
            if not parts:
                continue
            path = folder.joinpath(*parts)
            path.parent.mkdir(parents=True, exist_ok=True)
            if member.isdir():
                path.mkdir(member.mode & 0o777 | 0o700, exist_ok=True)
                continue
            if os.path.lexists(path) or path in links:
                raise RefusedError(f"Two of its sources have the name {member.name[:200]!r}.")
            if member.isreg():
                _write(archive, member, path)
                result.size += member.size
            elif member.islnk():
                os.link(folder.joinpath(*_parts(member.linkname, sources)), path)
            elif member.issym() and _stays_inside(member.linkname, len(parts) - 1 - one_item):
                links[path] = member.linkname
            else:
                result.skipped.append("/".join(parts))
                continue
            result.files += 1
    for path, target in links.items():
        path.symlink_to(target)
    return result


def _parts(name: str, sources: Sequence[str]) -> list[str]:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts or (parts and not was_asked_for(parts[0], sources)):
        raise RefusedError(f"It sent {name[:200]!r}, which was not asked for.")
    return parts


def _stays_inside(target: str, depth: int) -> bool:
    """A link may climb `depth` folders first. A later `..` could climb from where a link led."""
    parts = [part for part in target.split("/") if part not in ("", ".")]
    descent = list(dropwhile("..".__eq__, parts))
    return not target.startswith("/") and ".." not in descent and len(parts) - len(descent) <= depth


def _write(archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> None:
    contents = archive.extractfile(member)
    assert contents
    with open(path, "xb", opener=partial(os.open, mode=member.mode & 0o777)) as file:
        shutil.copyfileobj(contents, file)
    os.utime(path, (member.mtime, member.mtime))


def move_into_place(source: Path, target: Path) -> None:
    """Move a file or a tree, merging folders. A link in the way is never followed."""
    if _is_folder(source) and _is_folder(target):
        for child in list(source.iterdir()):
            move_into_place(child, target / child.name)
    elif os.path.lexists(target) and _is_folder(source) != _is_folder(target):
        kind = "a folder" if _is_folder(target) else "a link" if target.is_symlink() else "a file"
        raise RefusedError(f"{target} is {kind}, and is in the way.")
    else:
        source.replace(target)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
