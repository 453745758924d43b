"""Reads NCCL, nccl-tests and PyTorch logs, and says what they show."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from os import PathLike
from os.path import realpath
from pathlib import Path
from typing import Any

from efalaunch.diagnosis.collector import Collector
from efalaunch.diagnosis.env_file import read_env_file
from efalaunch.diagnosis.expectations import judge_against
from efalaunch.diagnosis.hosts import HostEvidence
from efalaunch.diagnosis.job import Claim, Job, claim
from efalaunch.diagnosis.judge import findings_of, in_order, judge
from efalaunch.diagnosis.observations import UNNAMED, Observations
from efalaunch.diagnosis.settings import judge_settings
from efalaunch.diagnosis.source import STDIN, LogFile, NotTextError, files_in
from efalaunch.diagnosis.tables import Table
from efalaunch.errors import ExitCode, UsageError
from efalaunch.model.findings import Finding, Transport
from efalaunch.model.hardware import Hardware
from efalaunch.util.text import name_list, plural

SCHEMA_VERSION = 1


@dataclass(frozen=True)
class Reading:
    """What one log shows."""

    findings: list[Finding]
    tables: list[Table]
    hosts: dict[str, HostEvidence]


@dataclass(frozen=True)
class Diagnosis(Reading):
    """What several logs show together."""

    transport: Transport
    #: Where hosts differ, the most common.
    nccl_version: str | None
    plugin_version: str | None
    libfabric_version: str | None
    files: list[str]
    #: False if the logs hold nothing that the reader knows.
    recognised: bool

    @property
    def peak_busbw(self) -> float | None:
        """The largest in either half of any row, in GB/s."""
        return max((t.peak_busbw for t in self.tables if t.peak_busbw is not None), default=None)

    @property
    def exit_code(self) -> ExitCode:
        """1 for any error, 3 if nothing was recognised, and otherwise 0."""
        if any(finding.severity == "error" for finding in self.findings):
            return ExitCode.FAIL
        return ExitCode.OK if self.recognised else ExitCode.INCONCLUSIVE

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        tables = [table for table in self.tables if table.rows]
        return {
            "schema_version": SCHEMA_VERSION,
            "transport": self.transport,
            "nccl_version": self.nccl_version,
            "plugin_version": self.plugin_version,
            "libfabric_version": self.libfabric_version,
            "peak_busbw": self.peak_busbw,
            "findings": [finding.to_json() for finding in self.findings],
            "hosts": [{"name": name} | host.to_json() for name, host in self.hosts.items()],
            "results": [
                row.to_json() | {"table": index, "collective": table.collective}
                for index, table in enumerate(tables)
                for row in table.rows
            ],
            "files": self.files,
        }


def read_log(
    path: Path,
    host: str | None = None,
    *,
    hardware: Hardware | None = None,
    name: str | None = None,
    bare_proof: bool = False,
) -> Reading:
    """Read one log. Every line is put down to `host`, if given, which is then always in `hosts`.

    With `hardware`, running without GPUDirect RDMA is an error on types that have it and is not
    mentioned on the others. Lines are cited as `name:line: text`, by default with the path for a
    name; with `bare_proof`, each host's proof is the text alone. Settings are not judged. Raises
    UsageError for a missing or binary file.
    """
    collector = Collector(host)
    if host:
        collector.seen.host(host)
    collector.read(LogFile(path, name))
    job = Job(collector.seen, hardware, bare_proof)
    return Reading(judge(job), collector.seen.tables.tables, _named_hosts(job))


def diagnose_logs(
    paths: Iterable[str | PathLike[str]],
    *,
    hardware: Hardware | None = None,
    env_file: str | PathLike[str] | None = None,
) -> Diagnosis:
    """Read files, folders and `-` for standard input as one job, and judge it."""
    given = [Path(paths)] if isinstance(paths, str) else [Path(path) for path in paths]
    if not given and env_file is None:
        raise UsageError("There is no log to read.", "Name a file or a folder, or - for a pipe.")
    from_file = [] if env_file is None else read_env_file(Path(env_file))
    collector = Collector()
    files, claims = _read_all(given, collector)
    seen = collector.seen
    job = Job(seen, hardware)
    recognised = _recognised(seen) or not given
    if not recognised:
        claims.append(claim("no-nccl-output", UNNAMED, []))
    if hardware:
        claims += judge_against(hardware, job)
    findings = judge(job, claims)
    if not any(finding.severity == "error" for finding in findings):
        findings += _possible_hang(job)
    findings += judge_settings([*from_file, *seen.settings.values()], job)
    return Diagnosis(
        [replace(f, unproven=f.id == "no-nccl-output") for f in in_order(findings)],
        seen.tables.tables,
        _named_hosts(job),
        job.transport,
        _usual(job, "nccl", "nccl linked", "nccl quoted"),
        _usual(job, "plugin"),
        _usual(job, "libfabric"),
        files,
        recognised,
    )


def _read_all(paths: list[Path], collector: Collector) -> tuple[list[str], list[Claim]]:
    """Read every log. Returns their names, and what could not be read."""
    names: list[str] = []
    binary: list[str] = []
    claims: list[Claim] = []
    for log, in_folder in _logs(paths):
        try:
            collector.read(log)
        except NotTextError:
            if not in_folder:
                raise
            binary.append(log.name)
            continue
        names.append(log.name)
        if log.damage:
            claims.append(claim("log-incomplete", UNNAMED, [], f"{log.name}: {log.damage}."))
    if paths and not names:
        raise UsageError(
            f"There is no text log in {name_list(map(str, paths))}.", "Check the folder."
        )
    if binary:
        claims.append(claim("files-skipped", UNNAMED, [], f"Binary: {name_list(binary)}."))
    if dropped := collector.seen.tables.rows_dropped:
        detail = f"The results omit {plural(dropped, 'row')}, which were still judged."
        claims.append(claim("log-incomplete", UNNAMED, [], detail))
    return names, claims


def _logs(paths: list[Path]) -> Iterator[tuple[LogFile, bool]]:
    """Each file once, and whether it was found in a folder."""
    done: set[str] = set()
    for path in paths:
        in_folder = path != STDIN and _is_folder(path)
        for file in files_in(path) if in_folder else [path]:
            if (real := realpath(file)) not in done:
                done.add(real)
                yield LogFile(file), in_folder


def _is_folder(path: Path) -> bool:
    try:
        return path.is_dir()
    except OSError:
        return False  # Opening it will give the reason.


def _recognised(seen: Observations) -> bool:
    # PyTorch can print its NCCL's version whether or not it ever uses it.
    return bool(
        seen.saw_nccl
        or any(t.rows or t.ranks or t.has_header or t.out_of_bounds for t in seen.tables.tables)
        or any(found.signature.severity != "info" for found in seen.sightings.values())
        or any(host.facts.keys() - {"nccl quoted"} for host in seen.hosts.values())
    )


def _possible_hang(job: Job) -> list[Finding]:
    tables = job.seen.tables.tables
    stalled = tables and tables[-1].has_header and not tables[-1].rows
    if any(table.rows for table in tables) or not (job.seen.ends_at_init or stalled):
        return []
    return findings_of(
        [claim("possible-hang", UNNAMED, [job.seen.ends_at_init or tables[-1].start])], job
    )


def _named_hosts(job: Job) -> dict[str, HostEvidence]:
    return {name: evidence for name, evidence in job.hosts.items() if name != UNNAMED}


def _usual(job: Job, *kinds: str) -> str | None:
    """The most common value of the first kind of fact that the logs give."""
    return next((value for kind in kinds for value in job.said(kind)), None)
