"""Reads files and folders, each file as what it is: a log, a dump or a RAS report."""

from collections.abc import Iterator
from itertools import chain
from os.path import realpath
from pathlib import Path

from efalaunch.diagnosis import collected
from efalaunch.diagnosis.collector import Collector
from efalaunch.diagnosis.hang import dump_file, dumps, ras
from efalaunch.diagnosis.job import Claim, claim
from efalaunch.diagnosis.observations import UNNAMED, Observations
from efalaunch.diagnosis.source import PIECE_BYTES, STDIN, LogFile, NotTextError, codec_of, files_in
from efalaunch.errors import UsageError
from efalaunch.util.text import name_list, plural


def read_all(paths: list[Path], collector: Collector) -> tuple[list[str], list[Claim]]:
    """Read every file. Returns their names, and what could not be read."""
    names: list[str] = []
    binary: list[str] = []
    refused: list[str] = []
    claims: list[Claim] = []
    folders = [path for path in paths if _is_folder(path)]
    hosts = collected.read_index(folders, collector.seen, claims)
    for log, in_folder in _files(paths, folders):
        try:
            _read(log, in_folder, hosts.get(log.path.parent, ""), collector)
        except NotTextError:
            if not in_folder:
                raise
            binary.append(log.name)
        except dump_file.DumpError as error:
            refused.append(f"{log.name} {error}.")
            _note_damaged(log, collector.seen)
        else:
            names.append(log.name)
            if log.damage:
                claims.append(claim("log-incomplete", UNNAMED, [], f"{log.name}: {log.damage}."))
    if refused and not names:
        raise UsageError(f"The dump {refused[0]}", "Give the files that PyTorch wrote, unchanged.")
    if paths and not (names or hosts):
        raise UsageError(
            f"There is no text log in {name_list(map(str, paths))}.", "Check the folder."
        )
    claims += (claim("dump-unreadable", UNNAMED, [], reason) for reason in refused)
    if binary:
        claims.append(claim("files-skipped", UNNAMED, [], f"Binary: {name_list(binary)}."))
    if dropped := collector.seen.tables.rows_dropped:
        detail = f"The results omit {plural(dropped, 'row')}, which were still judged."
        claims.append(claim("log-incomplete", UNNAMED, [], detail))
    return names, claims


def _read(log: LogFile, in_folder: bool, host: str, collector: Collector) -> None:
    rest = log.blocks()
    head = next(rest, b"")
    blocks: Iterator[bytes] = chain([head] if head else [], rest)
    # Other pickles, such as checkpoints, are only binary files among the logs of a folder.
    if dump_file.is_dump(head) or (dump_file.is_pickle(head) and not in_folder):
        _keep(dumps.summarise(dump_file.decode(dump_file.whole(blocks)), log.name), collector.seen)
        return
    if dump_file.is_pickle(head):
        raise NotTextError(f"{log.name} is a pickle.", "")
    if ras.has_json_report(head.replace(b"\0", b"")):
        start = b"".join(_up_to(dump_file.MAX_BYTES, blocks))
        text = start.decode(codec_of(head), errors="replace").removeprefix("\ufeff")
        data = collector.seen.ras.read_json(text, log.name).encode(errors="replace")
        pieces = (data[at : at + PIECE_BYTES] for at in range(0, len(data), PIECE_BYTES))
        blocks = chain(pieces, blocks)
    collector.read(log, blocks, host)


def _up_to(size: int, blocks: Iterator[bytes]) -> Iterator[bytes]:
    while size > 0 and (block := next(blocks, b"")):
        size -= len(block)
        yield block


def _keep(dump: dumps.Dump, seen: Observations) -> None:
    """Of several dumps of one rank, the latest counts."""
    earlier = seen.dumps.get(dump.rank)
    # The two readings of one collection are of one job, which other files need not be.
    seen.moved |= seen.collected and earlier is not None and earlier.time != dump.time
    if earlier is None or dump.time > earlier.time:
        seen.dumps[dump.rank] = dump


def _note_damaged(log: LogFile, seen: Observations) -> None:
    try:
        seen.damaged_dumps.add(dumps.rank_in_name(log.name))
    except dump_file.DumpError:
        return


def _files(paths: list[Path], folders: list[Path]) -> Iterator[tuple[LogFile, bool]]:
    """Each file once, and whether it was found in a folder."""
    done: set[str] = set()
    for path in paths:
        in_folder = path in folders
        for file in files_in(path) if in_folder else [path]:
            if (real := realpath(file)) not in done and file.name != collected.INDEX:
                done.add(real)
                yield LogFile(file), in_folder


def _is_folder(path: Path) -> bool:
    try:
        return path != STDIN and path.is_dir()
    except OSError:
        return False  # Opening it will give the reason.
