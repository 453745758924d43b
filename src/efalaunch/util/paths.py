"""Paths as people type them, and writing to one."""

import io
import os
from pathlib import Path

from efalaunch.errors import UsageError


def expand_path(path: str | os.PathLike[str]) -> Path:
    """The path with a leading `~` or `~user` expanded. Raises UsageError where that cannot be."""
    text = os.fspath(path)
    if "\0" in text:
        raise UsageError(f"The path {text[:200]!r} holds a NUL character.", "Correct the path.")
    try:
        return Path(text).expanduser()
    except (RuntimeError, ValueError):
        raise UsageError(
            f"The path {text[:200]} starts with {Path(text).parts[0][:60]}, "
            "which is no user's home folder.",
            "Write ~/ for your own home folder, or ./ before a name that starts with ~.",
        ) from None


def write_file(path: Path, data: bytes, *, append: bool = False) -> None:
    """Write to a file, making its folder only if that turns out to be missing."""
    for last in (False, True):
        try:
            with path.open("ab" if append else "wb", buffering=io.DEFAULT_BUFFER_SIZE) as file:
                file.write(data)
            return
        except FileNotFoundError:
            if last:
                raise
            path.parent.mkdir(parents=True, exist_ok=True)
