"""How names, figures and untrusted text are written, the same in every report."""

import math
import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from itertools import groupby
from typing import TypeGuard

from efalaunch.model.findings import Finding
from efalaunch.model.record import NodeRecord
from efalaunch.util.durations import format_duration
from efalaunch.util.secrets import REDACTED, is_secret_name, redact
from efalaunch.util.text import natural_key, printable

#: What a test's status means to a reader.
TEST_STATUS = {
    "ok": "ok",
    "slow": "slow",
    "failed": "failed",
    "hung": "hung",
    "unproven": "not proven",
}

_PURPOSES = {
    "ssh": "To log in:",
    "verify": "To test again:",
    "down": "To remove the cluster, which cannot be undone:",
    "report": "To prepare a case for AWS Support:",
    "ttl": "To change its deadline:",
}

_NUMBERED = re.compile(r"(.*[^0-9])([0-9]{1,9})", re.DOTALL)


def shown(text: str, most: int | None = None) -> str:
    """Untrusted text without secrets or control characters, cut after it is redacted."""
    clean = redact(text if text.isprintable() else printable(text))
    return clean if most is None or len(clean) <= most else clean[: most - 3] + "..."


def one_line(text: str, most: int | None = None) -> str:
    """`shown`, on a single line."""
    clean = shown(text)
    line = " ".join(clean.split())
    return line if line == clean and most is None else shown(line, most)


def evidence(finding: Finding) -> list[str]:
    """Its lines of evidence, redacted together, since a private key spans lines."""
    whole = "\n".join(finding.evidence)
    clean = redact(whole)
    return list(finding.evidence) if clean == whole else clean.split("\n")


def facts(table: Mapping[str, str]) -> dict[str, str]:
    """The table without the values of secret-looking names."""
    return {key: REDACTED if is_secret_name(key) else value for key, value in table.items()}


def code_spans(text: str, most: int) -> list[str]:
    """`shown`, split so that every second part is what stood between backticks."""
    return re.split(r"`([^`\n]+)`", shown(text, most))


def measured(value: float | None) -> TypeGuard[float]:
    """Whether there is a figure. nccl-tests can print inf and nan."""
    return value is not None and math.isfinite(value)


def rate(value: float | None) -> str:
    """A bandwidth in GB/s, without the unit."""
    if not measured(value):
        return "-"
    return f"{value:,.2f}" if abs(value) < 10 else f"{value:,.1f}"


def money(usd: float | None) -> str:
    """'$1,234.50'."""
    return f"${usd:,.2f}" if measured(usd) else "-"


def duration(seconds: float) -> str:
    """'3m 20s'."""
    return format_duration(seconds) if measured(seconds) else "-"


def size(count: float) -> str:
    """A message size: '8 B', '1 GiB'."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def moment(when: datetime) -> str:
    """'2026-01-31 09:30:00 UTC'."""
    return when.astimezone(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def action(finding: Finding) -> str:
    """What to do about a finding, which starts with Replace or Reboot where one is needed."""
    verb = finding.action or ""
    if not finding.remedy:
        return verb and f"{verb.capitalize()}."
    if verb in ("replace", "reboot") and verb not in finding.remedy[:60].lower():
        return f"{verb.capitalize()}: {finding.remedy}"
    return finding.remedy


def purpose(command: str) -> str:
    """The words that introduce a command to run next."""
    program, _, rest = command.partition(" ")
    subcommand = rest.partition(" ")[0] if program == "efalaunch" else ""
    return _PURPOSES.get(subcommand, "You can run:")


def status(node: NodeRecord) -> str:
    """Its status, with 'removed' for a node that left with no successor."""
    return "removed" if node.status == "replaced" and not node.replaced_by else node.status


def history(node: NodeRecord) -> str:
    """Its status in full: 'good', 'replaced by node-6 for slow-node', 'removed for gpu-xid'."""
    heir = f" by {node.replaced_by}" if node.replaced_by else ""
    cause = f" for {', '.join(node.replaced_for)}" if node.replaced_for else ""
    return status(node) + heir + cause


def node_ranges(names: Iterable[str]) -> str:
    """A few names in full, and many as a host list: 'node-[0-7,12]'."""
    ordered = sorted(set(names), key=natural_key)
    if len(ordered) <= 3:
        return ", ".join(ordered)
    parts = []
    split = [(m[1], m[2]) if (m := _NUMBERED.fullmatch(n)) else (n, "") for n in ordered]
    for (stem, numbered), members in groupby(split, key=lambda p: (p[0], bool(p[1]))):
        numbers = [number for _, number in members]
        many = numbered and len(numbers) > 1
        parts.append(f"{stem}[{_spans(numbers)}]" if many else stem + numbers[0])
    return ", ".join(parts)


def _spans(numbers: list[str]) -> str:
    runs = [[numbers[0]]]
    for number in numbers[1:]:
        if number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
