"""Reads NCCL, nccl-tests and PyTorch logs, and says what they show."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from efalaunch.diagnosis.citation import safe
from efalaunch.diagnosis.claims import claims_of
from efalaunch.diagnosis.collector import Collector
from efalaunch.diagnosis.culprits import Culprit, hang_of
from efalaunch.diagnosis.deaths import deaths_of, outlived
from efalaunch.diagnosis.env_file import read_env_file
from efalaunch.diagnosis.expectations import judge_against
from efalaunch.diagnosis.hosts import HostEvidence
from efalaunch.diagnosis.inputs import read_all
from efalaunch.diagnosis.job import Claim, Job, claim
from efalaunch.diagnosis.judge import findings_of
from efalaunch.diagnosis.observations import UNNAMED, Observations
from efalaunch.diagnosis.settings import judge_settings
from efalaunch.diagnosis.signatures import causes
from efalaunch.diagnosis.source import LogFile
from efalaunch.diagnosis.tables import Table
from efalaunch.errors import ExitCode, UsageError
from efalaunch.model.findings import Finding, Transport
from efalaunch.model.hardware import Hardware

SCHEMA_VERSION = 1
_NOTHING_TO_JUDGE = ("no-nccl-output", "nothing-collected")
_VERSION = re.compile(r"\d+\.\d+\.\d+")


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
    #: The ranks that a hung job waits for.
    culprits: list[Culprit] = field(default_factory=list)
    #: How many ranks' flight-recorder dumps, and how many RAS reports, were read.
    dumps: int = 0
    ras_reports: int = 0
    #: The job ran with NCCL_DEBUG=INFO.
    info_on: bool = False
    #: Where the evidence from a cluster was kept.
    folder: Path | None = None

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
            "culprits": [culprit.to_json() for culprit in self.culprits],
            "dumps": self.dumps,
            "ras_reports": self.ras_reports,
            "folder": self.folder and str(self.folder),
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
    name; with `bare_proof`, each host's proof is the text alone. Settings are not judged, nor is
    how the job ended. Raises UsageError for a missing or binary file.
    """
    collector = Collector(host)
    if host:
        collector.seen.host(host)
    collector.read(LogFile(path, name))
    job = Job(collector.seen, hardware, bare_proof)
    claims = (
        replace(one, severity="warning") if one.signature and one.signature.survivable else one
        for one in claims_of(job)
        if not causes()[one.id].about_job
    )
    return Reading(findings_of(claims, job), collector.seen.tables.tables, _named_hosts(job))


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
    collector = Collector(whole_job=True)
    files, claims = read_all(given, collector)
    seen = collector.seen
    seen.info_on |= any((s.name, s.value.upper()) == ("NCCL_DEBUG", "INFO") for s in from_file)
    job = Job(seen, hardware)
    claims = outlived([*claims_of(job), *deaths_of(job), *claims], job)
    if hardware:
        claims += judge_against(hardware, job)
    hang = hang_of(job, claims)
    claims += hang.claims
    failed = any(one.severity == "error" for one in claims)
    recognised = failed or _recognised(seen) or not given
    if not recognised:
        claims.append(
            claim("nothing-collected" if seen.collected else "no-nccl-output", UNNAMED, [])
        )
    elif not failed:
        claims += _possible_hang(job)
    settings = judge_settings([*from_file, *seen.settings.values()], job)
    findings = findings_of(claims, job, settings)
    if hang.headline and findings[0].id != hang.id:
        findings[0] = replace(findings[0], summary=f"{findings[0].summary} {safe(hang.headline)}")
    versions = [one.nccl_version for one in seen.ras.readings]
    versions += (dump.nccl_version for dump in seen.dumps.values())
    return Diagnosis(
        [replace(f, unproven=f.id in _NOTHING_TO_JUDGE) for f in findings],
        seen.tables.tables,
        _named_hosts(job),
        job.transport,
        _usual(job, "nccl", "nccl linked", "nccl quoted")
        or next((match[0] for text in versions if (match := _VERSION.match(text))), None),
        _usual(job, "plugin"),
        _usual(job, "libfabric"),
        files,
        recognised,
        hang.culprits,
        len(seen.dumps),
        len(seen.ras.readings),
        seen.info_on,
    )


def _recognised(seen: Observations) -> bool:
    if seen.ras.readings or any(dump.entries or dump.idle for dump in seen.dumps.values()):
        return True
    signatures = [found.signature for found in seen.sightings.values()]
    # PyTorch can print its NCCL's version whether or not it ever uses it.
    return not seen.collected and bool(
        seen.saw_nccl
        or any(t.rows or t.ranks or t.has_header or t.out_of_bounds for t in seen.tables.tables)
        or any(row.severity != "info" and not row.inconclusive for row in signatures)
        or any(host.facts.keys() - {"nccl quoted"} for host in seen.hosts.values())
    )


def _possible_hang(job: Job) -> list[Claim]:
    seen, tables = job.seen, job.seen.tables.tables
    stalled = tables and tables[-1].has_header and not tables[-1].rows
    finished = seen.finished_at or seen.run_closed or any(table.rows for table in tables)
    if finished or not (seen.ends_at_init or stalled):
        return []
    return [claim("possible-hang", UNNAMED, [seen.ends_at_init or tables[-1].start])]


def _named_hosts(job: Job) -> dict[str, HostEvidence]:
    return {name: evidence for name, evidence in job.hosts.items() if name != UNNAMED}


def _usual(job: Job, *kinds: str) -> str | None:
    """The most common value of the first kind of fact that the logs give."""
    return next((value for kind in kinds for value in job.said(kind)), None)
