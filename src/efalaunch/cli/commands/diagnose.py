"""`efalaunch diagnose`."""

import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import efalaunch
from efalaunch.cli.output import SEVERITY_STYLES, Output, table
from efalaunch.cli.progress import open_progress
from efalaunch.model.findings import Finding
from efalaunch.model.options import AccessOptions, AwsOptions
from efalaunch.util.text import name_list, plural, printable

if TYPE_CHECKING:
    from rich.console import RenderableType

    from efalaunch.diagnosis.hosts import HostEvidence
    from efalaunch.diagnosis.reader import Diagnosis

_MOST_LINES = 12
_INDENT = "    "


def diagnose(
    aws: AwsOptions,
    access: AccessOptions,
    output: Output,
    logs: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="LOG...",
            help="Logs, dumps and RAS reports, plain or compressed; folders; or - for a pipe.",
            readable=False,
        ),
    ] = None,
    type: Annotated[
        str | None,
        typer.Option(
            "--type", metavar="TYPE", help="Also judge NIC count and bandwidth for this type."
        ),
    ] = None,
    env: Annotated[
        Path | None,
        typer.Option(
            "--env",
            metavar="FILE",
            help="Also check these settings: `env` output, nccl.conf, JSON or a Dockerfile.",
        ),
    ] = None,
    cluster: Annotated[
        str | None,
        typer.Option(
            "--cluster", metavar="NAME", help="First collect evidence from this cluster's hung job."
        ),
    ] = None,
    save: Annotated[
        Path | None,
        typer.Option(
            "--save",
            metavar="DIR",
            help="Keep that evidence here. Default: a new folder in ./efalaunch-runs.",
        ),
    ] = None,
    apart: Annotated[
        float, typer.Option("--apart", metavar="SECONDS", help="Time between its two readings.")
    ] = 10,
) -> int:
    """Say why a job hung, died or is slow, from its logs and dumps.

    Exits 1 if it finds an error, and 3 if it recognises nothing. Only --cluster needs AWS.

    Example:
      efalaunch diagnose train.log
      kubectl logs trainer-0 | efalaunch diagnose --type p5.48xlarge -
      efalaunch diagnose --cluster train
    """
    with open_progress(plain=output.wants_json) if cluster else nullcontext() as progress:
        result = efalaunch.diagnose(
            *logs or [],
            type=type,
            env=env,
            cluster=cluster,
            save=save,
            apart=apart,
            access=access,
            aws=aws,
            progress=progress,
        )
    output.emit(result.to_json() if output.wants_json else None, lambda: _text(result))
    return result.exit_code


def _text(result: "Diagnosis") -> "RenderableType":
    lines = list(_lines(result))[1:]
    if not sys.stdout.isatty():
        return "\n".join(text for text, _ in lines)
    from rich.text import Text

    styled = (Text(printable(text), style) for text, style in lines)
    return Text("\n", no_wrap=True, overflow="ignore").join(styled)


def _lines(result: "Diagnosis") -> Iterator[tuple[str, str]]:
    """Text and its style, with an empty line before each part. Evidence is never wrapped."""
    for part in filter(None, (_overview(result), _hosts(result), _tables(result))):
        yield from (("", ""), (part, ""))
    for index, finding in enumerate(result.findings):
        label = "first cause" if index == 0 and finding.severity == "error" else finding.severity
        heading = _wrapped(f"{label}: {finding.summary} [{finding.id}]", "")
        yield from (("", ""), (heading, SEVERITY_STYLES[finding.severity]))
        if seen := _seen(finding):
            yield _wrapped(f"Seen {seen}."), ""
        yield from ((f"{_INDENT}{line}", "dim") for line in finding.evidence)
        yield _wrapped(("" if finding.severity == "info" else "Fix: ") + finding.remedy), ""
    if result.folder:
        yield from (("", ""), (f"The evidence is in {result.folder}.", ""))
    if result.exit_code == 0:
        yield from (("", ""), (_conclusion(result), ""))


def _wrapped(text: str, indent: str = _INDENT) -> str:
    width = max(40, min(100, shutil.get_terminal_size((100, 24)).columns))
    return textwrap.fill(
        text,
        width,
        initial_indent=indent,
        subsequent_indent=_INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _seen(finding: Finding) -> str:
    times = f"{finding.count:,} times" if finding.count > 1 else ""
    where = f"on {name_list(finding.nodes)}" if finding.nodes else ""
    return f"{times} {where}".strip()


def _conclusion(result: "Diagnosis") -> str:
    if result.dumps or result.ras_reports:
        return "No error found: no rank is seen to wait for another."
    if result.files and result.transport == "unknown" and result.info_on:
        return "No error found, but these lines do not show the transport."
    if result.files and result.transport == "unknown":
        return "No error found, but nothing here shows the transport: that needs NCCL_DEBUG=INFO."
    return "No error found."


def _overview(result: "Diagnosis") -> str:
    if not (result.files and result.recognised):
        return ""
    versions = {
        "NCCL": result.nccl_version,
        "aws-ofi-nccl": result.plugin_version,
        "libfabric": result.libfabric_version,
    }
    known = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    lines = [f"Transport: {result.transport}", f"Versions:  {known or 'not in the log'}"]
    counts = {"flight-recorder dump": result.dumps, "RAS report": result.ras_reports}
    if read := name_list(plural(count, noun) for noun, count in counts.items() if count):
        lines.append(f"Read:      {read}")
    return "\n".join(lines)


def _describe(host: "HostEvidence") -> tuple[str | None, ...]:
    return (
        host.transport,
        ",".join(sorted(host.providers)) or None,
        ",".join(map(str, sorted(host.nic_counts))) or None,
        ("yes" if host.gdr_channels else "no") if host.net_channels else None,
        host.nccl_version,
        host.plugin_version,
    )


def _hosts(result: "Diagnosis") -> str:
    """Hosts that are alike share a line, and the rarest kind comes first."""
    alike: dict[tuple[str | None, ...], list[str]] = {}
    for name, host in result.hosts.items():
        alike.setdefault(_describe(host), []).append(name)
    if not any(kind[0] != "unknown" or any(kind[1:]) for kind in alike):
        return ""
    kinds = sorted(alike.items(), key=lambda item: (item[0][0] == "unknown", len(item[1])))
    rows = [(name_list(names, 3), *kind) for kind, names in kinds]
    headers = ("HOSTS", "TRANSPORT", "PROVIDER", "NICS", "GPUDIRECT", "NCCL", "PLUGIN")
    return _shortened(headers, rows)


def _tables(result: "Diagnosis") -> str:
    rows = [
        (
            run.collective or "nccl-tests",
            len(run.ranks) or None,
            len(run.rows),
            f"{run.peak_busbw:.2f} GB/s",
            _size(max(run.rows, key=lambda row: row.busbw).size),
            run.peak_place,
        )
        for run in result.tables
        if run.rows
    ]
    return _shortened(("TEST", "RANKS", "ROWS", "PEAK BUSBW", "AT SIZE", "LINE"), rows)


def _shortened(headers: tuple[str, ...], rows: Sequence[Sequence[object]]) -> str:
    more = len(rows) - _MOST_LINES
    tail = f"\n... and {plural(more, 'more line')}; --json has all." if more > 0 else ""
    return table(headers, rows[:_MOST_LINES]) + tail if rows else ""


def _size(size: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << power:
            return f"{size / (1 << power):.4g} {unit}"
    return f"{size} B"
