"""Decodes a flight-recorder dump, which is untrusted, into plain lists and dictionaries."""

import gc
import io
import json
import pickle
import re
from collections.abc import Iterable
from functools import cache
from typing import Any, NoReturn

from efalaunch.diagnosis.source import codec_of

MAX_BYTES = 64 << 20
MAX_CONTAINERS = 10_000_000
#: PyTorch writes five levels.
MAX_DEPTH = 16

_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_DUMP_KEY = r"(?:pg_config|pg_status|profiling_name|nccl_comm_state)"
_JSON = re.compile(rf'\s*\{{.*?(?<!\\)"{_DUMP_KEY}"\s*:', re.DOTALL)
_TUPLES = b"\x85\x86\x87t)"
#: The opcodes that give a length, and the bytes that it takes.
_COUNTED = {pickle.BINUNICODE[0]: 4, pickle.SHORT_BINUNICODE[0]: 1}


class DumpError(Exception):
    """Why a file cannot be read as a dump, to follow its name."""


def is_pickle(head: bytes) -> bool:
    """Whether a file that starts so is a pickle."""
    return _PICKLE.match(head) is not None


def is_dump(head: bytes) -> bool:
    """Whether a file that starts so has the keys of a dump, pickled or in JSON."""
    head = head[:65536]
    if is_pickle(head):
        return re.search(f"{_DUMP_KEY}|entries".encode(), head) is not None
    return b"{" in head[:64] and _JSON.match(_text(head)) is not None


def whole(blocks: Iterable[bytes]) -> bytes:
    """A file's bytes, up to the limit."""
    parts, size = [], 0
    for block in blocks:
        parts.append(block)
        size += len(block)
        if size > MAX_BYTES:
            raise DumpError(f"is over the limit of {MAX_BYTES >> 20} MiB")
    return b"".join(parts)


def decode(data: bytes) -> Any:
    """The value in a dump. It holds no tuple or object, and nothing was imported or called."""
    # In a pickle each of these bytes makes a value, which takes 8 to 64 bytes of memory.
    cheap = b"]}(N\x88\x89" if is_pickle(data) else b"]}"
    if len(data) > MAX_CONTAINERS and sum(map(data.count, cheap)) > MAX_CONTAINERS:
        raise DumpError(f"holds over {MAX_CONTAINERS:,} lists, dictionaries and constants")
    try:
        if is_pickle(data):
            # Without a buffer to peek into, the unpickler reads one opcode at a time.
            return _PlainUnpickler(io.BufferedReader(io.BytesIO(_without_tuples(data)))).load()
        return json.loads(_text(data))
    except RecursionError:
        raise DumpError(f"is nested over {MAX_DEPTH} deep") from None
    except (pickle.UnpicklingError, ValueError, TypeError, LookupError, AttributeError, EOFError):
        raise DumpError("is damaged or cut short") from None


def check_depth(values: list[Any]) -> None:
    """Refuse values that are nested too deep, or hold themselves."""
    for _ in range(MAX_DEPTH):
        # Each container once, since a pickle can refer to one many times over.
        containers = {id(value): value for value in values if type(value) in (list, dict)}
        if not containers:
            return
        values = gc.get_referents(*containers.values())
    raise DumpError(f"is nested over {MAX_DEPTH} deep")


def _text(data: bytes) -> str:
    return data.decode(codec_of(data), errors="replace").removeprefix("\ufeff")


class _PlainUnpickler(pickle.Unpickler):
    def persistent_load(self, pid: Any) -> Any:
        return list(pid)

    def find_class(self, module: str, name: str) -> NoReturn:
        raise DumpError("holds code or objects, which no dump does")


@cache
def _plain_opcodes() -> re.Pattern[bytes]:
    """A run of the opcodes that make numbers, short strings, lists and dictionaries."""
    strings, short = (
        b"|".join(re.escape(bytes([n])) + rest + b".{%d}" % n for n in range(64))
        for rest in (rb"\0\0\0", b"")
    )
    return re.compile(
        rb"(?:[hKq].|[\](e}uaNs\x88\x89\x94]|M..|[Jj]....|\x8a\x08.{8}|G.{8}"
        # The unpickler makes room for every memo index below the one that it is given.
        rb"|r..[\0-\x7f]\0"
        rb"|\x8a(?:\0|\x01.|\x02..|\x03...|\x04.{4}|\x05.{5}|\x06.{6}|\x07.{7}|\x09.{9})"
        rb"|X(?:%s)|\x8c(?:%s))*+" % (strings, short),
        re.DOTALL,
    )


def _without_tuples(data: bytes) -> bytes:
    """The pickle, checked opcode by opcode, with each tuple turned into a list as it is made.

    Refusing imports is not enough. A tuple can be a key, and hashing one that is nested deep
    overflows the interpreter's stack.
    """
    skip = _plain_opcodes().match
    parts: list[bytes] = []
    start, at, tuples = 0, 2, 0
    while run := skip(data, at):
        at = run.end()
        opcode = data[at]
        if opcode in _TUPLES:
            parts += (data[start : at + 1], pickle.BINPERSID)
            start = at = at + 1
            if (tuples := tuples + 1) > 1000 + at // 16:
                raise DumpError(f"is nested over {MAX_DEPTH} deep")
        elif width := _COUNTED.get(opcode):
            at += 1 + width + int.from_bytes(data[at + 1 : at + 1 + width], "little")
        elif opcode == pickle.FRAME[0]:
            # Frames are optional, and their lengths would no longer hold.
            parts.append(data[start:at])
            start = at = at + 9
        elif opcode == pickle.STOP[0]:
            break
        elif len(data) - at < 10 and opcode in b"hKqMJjrG\x8a":
            raise EOFError
        else:
            raise DumpError("holds code or objects, which no dump does")
    return b"".join([*parts, data[start : at + 1]])
