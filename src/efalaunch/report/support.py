"""The support bundle: a ticket's text, and an archive of the evidence for it."""

import gzip
import io
import json
import os
import stat
import tarfile
from contextlib import ExitStack
from pathlib import Path

from efalaunch.model.record import RunRecord
from efalaunch.report.case import Case, case_of
from efalaunch.report.document import to_json
from efalaunch.report.folder import file_name, replacing
from efalaunch.report.ticket import render_details, render_ticket
from efalaunch.util.secrets import redact

ARCHIVE = "support-bundle.tar.gz"
TICKET = "support-ticket.txt"
#: The Support API's limit for one attachment.
MAX_ARCHIVE_BYTES = 5_000_000

_NODE_FILES = ("probe.txt", "after.txt", "dcgm.txt", "compute.txt", "compute-retest.txt")
#: Bounds on what is read: of all files together, and of one.
_MOST_RAW_BYTES = 128 << 20
_MOST_FILE_BYTES = 8 << 20
_LEAST_FILE_BYTES = 1024

Place = tuple[str, ...]


def write_support_bundle(record: RunRecord, folder: Path) -> tuple[Path, Path]:
    """Write the archive and the ticket text into the run folder, and return their paths."""
    case = case_of(record)
    ticket = render_ticket(record, case)
    texts = {
        "ticket.txt": ticket,
        "details.txt": render_details(record, case),
        "report.json": json.dumps(to_json(record)),
    }
    places = _allowed(case)
    limit = min(_MOST_FILE_BYTES, _MOST_RAW_BYTES // (len(places) or 1))
    while True:
        archive = _pack(texts | _raw_files(folder, places, limit), record)
        if len(archive) <= MAX_ARCHIVE_BYTES or limit <= _LEAST_FILE_BYTES:
            break
        limit //= 4
    for name, content in ((ARCHIVE, archive), (TICKET, ticket.encode())):
        with replacing(folder / name) as file:
            file.write(content)
    return folder / ARCHIVE, folder / TICKET


def _allowed(case: Case) -> list[Place]:
    """Every file that may go in. Names come from the record, never from a listing."""
    tests = [*case.tests, *([case.control] if case.control else [])]
    nodes = [node.name for node in (*case.suspects, *case.partners)]
    nodes += case.control.nodes if case.control else []
    folders = {node: ("nodes", file_name(node)) for node in nodes}
    places: list[Place] = [(*folder, name) for folder in folders.values() for name in _NODE_FILES]
    for test in tests:
        stem = file_name(test.id)
        places.append(("tests", f"{stem}.out"))
        places += [(*folders[node], f"{stem}.nccl.log") for node in test.nodes if node in folders]
    return list(dict.fromkeys(places))


def _raw_files(folder: Path, places: list[Place], limit: int) -> dict[str, str]:
    """The files by their path in the archive, with a list of what is there and what is not."""
    files, notes = {}, []
    for place in places:
        path = "/".join(place)
        try:
            text, left_out = _read(folder, place, limit)
        except FileNotFoundError:
            continue
        except OSError:
            notes.append(f"{path}: left out, since it is not a plain, readable file")
            continue
        files[path] = text
        notes.append(path + (f": {left_out:,} bytes cut from the middle" if left_out else ""))
    notes = notes or ["The run folder has no raw files for these nodes."]
    return files | {"contents.txt": "\n".join(["Secrets are redacted.", "", *notes, ""])}


def _read(folder: Path, place: Place, limit: int) -> tuple[str, int]:
    """A file's redacted text, and the bytes left out. No link below `folder` is followed."""
    with ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        for name in place:
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            descriptor = os.open(name, flags, dir_fd=descriptor)
            stack.callback(os.close, descriptor)
        about = os.fstat(descriptor)
        if not stat.S_ISREG(about.st_mode):
            raise OSError("not a plain file")
        if about.st_size <= limit:
            return _clean(os.pread(descriptor, limit, 0)), 0
        # Whole lines only, so that a cut cannot part a secret from the name that gives it away.
        head = os.pread(descriptor, limit // 2, 0).rpartition(b"\n")[0]
        tail = os.pread(descriptor, limit // 2, about.st_size - limit // 2).partition(b"\n")[2]
        left_out = about.st_size - len(head) - len(tail)
        return f"{_clean(head)}\n[{left_out:,} bytes left out]\n{_clean(tail)}", left_out


def _clean(data: bytes) -> str:
    return redact(data.decode(errors="replace"))


def _pack(files: dict[str, str], record: RunRecord) -> bytes:
    packed = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=6, mtime=0) as stream,
        tarfile.open(fileobj=stream, mode="w") as archive,
    ):
        for name, text in files.items():
            data = text.encode()
            entry = tarfile.TarInfo(f"support-bundle/{name}")
            entry.size, entry.mtime = len(data), max(0, int(record.finished_at.timestamp()))
            archive.addfile(entry, io.BytesIO(data))
    return packed.getvalue()
