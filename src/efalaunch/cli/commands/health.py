"""`efalaunch health`."""

from contextlib import closing
from typing import TYPE_CHECKING

import efalaunch
from efalaunch.cli.arguments import ClusterName
from efalaunch.cli.output import Output
from efalaunch.cli.streams import ending_with_the_reader, say
from efalaunch.model.findings import Finding
from efalaunch.model.health import HealthOptions, WatchOptions
from efalaunch.model.options import AccessOptions, AwsOptions
from efalaunch.model.progress import Progress

if TYPE_CHECKING:
    from efalaunch.monitor.result import Health

_EVIDENCE_LINES = 3


def health(
    options: HealthOptions,
    watching: WatchOptions,
    access: AccessOptions,
    aws: AwsOptions,
    output: Output,
    name: ClusterName = None,
) -> int:
    """Judge the nodes without loading them, so a job may be running.

    Example:
      efalaunch health train
      efalaunch health train --watch 1m --listen 9400
      efalaunch health --hosts hosts.txt --metrics efalaunch.prom
    """
    if watching.watch is None and watching.listen is None:
        with output.progress() as progress:
            found = efalaunch.health(name, options, access=access, aws=aws, progress=progress)
        output.emit(found.to_json(), lambda: _text(found))
        return found.exit_code
    sweeps = efalaunch.watch_health(
        name, options, watching, access=access, aws=aws, progress=_Notes()
    )
    with closing(sweeps):
        for number, sweep in enumerate(sweeps):
            if sweep.changes or not number:
                with ending_with_the_reader():
                    output.emit_line(sweep.to_json(), _log_text(sweep))
    return 0


class _Notes(Progress):
    """A watch is silent while nothing changes."""

    def note(self, text: str) -> None:
        say(text)

    def warn(self, text: str) -> None:
        say(f"Warning: {text}")


def _details(finding: Finding) -> list[str]:
    lines = (*finding.evidence[:_EVIDENCE_LINES], finding.remedy)
    return [f"    {line}" for line in lines if line]


def _text(found: "Health") -> str:
    from efalaunch.monitor.result import Change

    lines = []
    for finding in found.findings:
        lines += [str(Change("found", finding.nodes, finding)), *_details(finding)]
    steps = [f"Next: {step}" for step in found.next_steps]
    return "\n".join([*lines, *([""] if lines else []), found.headline, *steps])


def _log_text(sweep: "Health") -> str:
    stamp, lines = f"{sweep.checked_at:%Y-%m-%dT%H:%M:%SZ}", []
    for change in sweep.changes:
        lines.append(f"{stamp} {change}")
        if change.finding and change.kind == "found":
            lines += _details(change.finding)
    lines.append(f"{stamp} {sweep.headline}")
    if any(change.kind == "found" and change.nodes for change in sweep.changes):
        lines += (f"    Next: {step}" for step in sweep.next_steps)
    return "\n".join(lines)
