"""Writes docs/log-signatures.md. Run as `python -m tests.diagnosis.catalogue`."""

from pathlib import Path

from efalaunch.diagnosis.settings import RULES
from efalaunch.diagnosis.signatures import STAGES, causes, signatures

PAGE = Path(__file__).parents[2] / "docs" / "log-signatures.md"

INTRODUCTION = """\
# Log signatures

Every finding of [`efalaunch diagnose`](diagnose.md), in the order in which causes are listed. The
sample lines are written from each library's message formats. A finding with no samples follows
from several lines together. A severity can change with what the rest of the log shows.

This page is generated from `src/efalaunch/diagnosis/causes/` and `settings.py` by
`python -m tests.diagnosis.catalogue`.
"""

CONDITIONS = {
    "explained": "After another error",
    "info_on": "With `NCCL_DEBUG=INFO` on",
    "plugin_there": "Where other processes load it",
    "on_aws": "On AWS",
    "off_aws": "Where nothing shows AWS",
}


def _code(text):
    text = text.replace("|", "\\|")
    return f"`` {text} ``" if "`" in text else f"`{text}`"


def _section(cause):
    rows = [row for row in signatures() if row.cause is cause]
    lines = [f"## {cause.id}", "", f"**{cause.severity}.** {cause.summary}", "", cause.remedy, ""]
    for condition, remedy in cause.remedy_if.items():
        lines += [f"{CONDITIONS[condition]}: {remedy}", ""]
    if rows:
        lines += ["| Sample | Near miss | From | Notes |", "|---|---|---|---|"]
    for row in rows:
        severity = f"**{row.severity}.**" if row.severity != cause.severity else ""
        notes = f"{severity} {row.remedy}".strip()
        lines.append(f"| {_code(row.sample)} | {_code(row.near_miss)} | {row.source} | {notes} |")
    return "\n".join(lines).rstrip() + "\n"


def render():
    ordered = sorted(causes().values(), key=lambda cause: (STAGES.index(cause.stage), cause.id))
    settings = ["## Settings", "", "| Example | Verdict | It |", "|---|---|---|"]
    settings += (f"| {_code(r.example)} | {r.verdict} | {r.reason} |" for r in RULES)
    return "\n".join([INTRODUCTION, *map(_section, ordered), *settings, ""])


if __name__ == "__main__":
    PAGE.write_text(render())
