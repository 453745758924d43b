"""Unpack a node's compressed logs onto the disk as they arrive, less any secrets."""

import threading
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from efalaunch.util.paths import write_file
from efalaunch.util.secrets import redact_bytes

MAX_LOG_BYTES = 256 << 20

_PIECE_BYTES = 1 << 20
# A thousand nodes send at once, and must not each hold an open file and a piece in memory.
_UNPACKING = threading.Semaphore(4)


class BrokenStreamError(Exception):
    """The node sent something other than its logs."""


class LogFile(NamedTuple):
    """Where a job's log goes, and the text to write above it."""

    path: Path
    heading: str = ""


class LogStream:
    """A sink for `gather_script`. A log takes its name only once the whole stream has arrived."""

    def __init__(self, marker: str, logs: Mapping[str, LogFile]):
        self._marker = f"{marker} ".encode()
        self._paths = {job_id.encode(): log.path for job_id, log in logs.items()}
        self._headings = {log.path: log.heading.encode() for log in logs.values()}
        self._inflate = zlib.decompressobj(wbits=31)
        self._pending = b""
        self._path: Path | None = None
        self._drafts: dict[Path, Path] = {}
        self._size = 0
        self._ended = False

    def __call__(self, data: bytes) -> None:
        with _UNPACKING:
            self._unpack(data)

    def _unpack(self, data: bytes) -> None:
        while data and not self._inflate.eof:
            try:
                piece = self._inflate.decompress(data, _PIECE_BYTES)
            except zlib.error:
                raise BrokenStreamError("its logs did not arrive as gzip") from None
            data = self._inflate.unconsumed_tail
            self._size += len(piece)
            if self._size > MAX_LOG_BYTES:
                raise BrokenStreamError(f"its logs are over {MAX_LOG_BYTES >> 20} MiB")
            text = self._pending + piece
            whole = text.rfind(b"\n") + 1 if len(text) < 2 * _PIECE_BYTES else len(text)
            self._pending = text[whole:]
            self._distribute(text[:whole])
        if data or self._inflate.unused_data:
            raise BrokenStreamError("it went on printing after its logs")

    def _distribute(self, text: bytes) -> None:
        first, *sections = text.split(self._marker)
        self._write(first)
        for section in sections:
            name, _, body = section.partition(b"\n")
            self._ended = name == b"end"
            self._path = self._paths.get(name)
            self._write(body)

    def _write(self, text: bytes) -> None:
        path = self._path
        if path is None:
            return
        if path not in self._drafts:
            self._drafts[path] = path.with_name(f"{path.name}.part")
            write_file(self._drafts[path], self._headings[path] + redact_bytes(text))
        elif text:
            write_file(self._drafts[path], redact_bytes(text), append=True)

    def finish(self) -> bool:
        """Keep the logs if they all came, and otherwise none. Says which."""
        whole = self._ended and self._inflate.eof
        for path, draft in self._drafts.items():
            if whole:
                draft.replace(path)
            else:
                with suppress(OSError):
                    draft.unlink()
        return whole
