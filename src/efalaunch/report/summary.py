"""summary.md, for a CI job page."""

import re
from collections.abc import Iterable, Iterator, Sequence

from efalaunch.model.findings import Finding, worst_first
from efalaunch.model.record import RunRecord
from efalaunch.report import digest, gpus
from efalaunch.report.words import action, evidence, node_ranges, one_line, rate
from efalaunch.util.text import name_list, plural

#: GitHub refuses a job summary over 1 MiB, and a comment over 64 KiB. This fits both.
MAX_BYTES = 60_000
_MOST_ROWS = 30

_MARKUP = re.compile(r"[\\`*\[\]<>|~&#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.I)


def render_summary(record: RunRecord) -> str:
    """The verdict, what to do and the bandwidth, then as much evidence as fits."""
    blocks, room = [], MAX_BYTES - 100
    for block in _blocks(record):
        room -= len(block.encode()) + 2
        if room < 0:
            blocks.append("There is more in report.html.")
            break
        blocks.append(block)
    return "\n\n".join(blocks) + "\n"


def _blocks(record: RunRecord) -> Iterator[str]:
    yield f"## efalaunch: {digest.standing(record).upper()}"
    if note := digest.endpoint_note(record):
        yield f"> **{_text(note)}**"
    yield f"**{_text(digest.headline(record))}** {_text(digest.subject(record))}."
    yield f"{_text(digest.proof_note(record))}. {_text(digest.fate(record) or '')}".strip()
    yield from _problems(record)
    if results := digest.bandwidths(record):
        yield "### Bus bandwidth"
        yield _table(
            ("Test", "GB/s", "Floor (provisional)", "Ceiling", "Result"),
            ((r.label, r.figure, rate(r.floor), rate(r.ceiling), r.outcome) for r in results),
        )
    figures = gpus.gpus_of(digest.final_nodes(record))
    if usual := gpus.medians(figures):
        yield "### GPUs"
        yield f"Medians: {usual}. {gpus.vote_note(figures)}."
    if record.next_steps:
        yield "### Next"
        # One block each: they are choices, and one of them may remove the cluster.
        yield from (_code([step], 2000) for step in record.next_steps)
    if record.findings:
        yield "### Findings"
        yield from map(_finding, worst_first(record.findings))


def _problems(record: RunRecord) -> Iterator[str]:
    found = digest.problems(record)
    if len(found) > _MOST_ROWS:
        found = digest.grouped(found)
    if found:
        yield "### What to do"
        yield _table(
            ("Status", "Nodes", "Cause", "Action"),
            ((p.kind, node_ranges(p.nodes), _cause(p), p.action) for p in found[:_MOST_ROWS]),
        )
    if len(found) > _MOST_ROWS:
        yield f"And {plural(len(found) - _MOST_ROWS, 'more cause')}: see report.html."


def _cause(problem: digest.Problem) -> str:
    ids = f" ({name_list(problem.instances)})" if problem.instances else ""
    return problem.cause + ids + (problem.quote and f" Raw line: {problem.quote}")


def _finding(finding: Finding) -> str:
    parts = [f"**{digest.kind_of(finding).capitalize()}:** {_text(finding.summary)}"]
    parts[0] += f" ({_text(finding.id)})"
    parts += [f"Nodes: {_text(node_ranges(finding.nodes))}"] if finding.nodes else []
    parts += [f"To do: {_text(action(finding))}"] if action(finding) else []
    if finding.evidence:
        lines = _code(evidence(finding)[:12], 400)
        parts.append(f"<details><summary>Evidence</summary>\n\n{lines}\n\n</details>")
    return "\n\n".join(parts)


def _text(text: str) -> str:
    """Text that stays text inside a line. A backslash disarms any ASCII punctuation."""
    return _MARKUP.sub(r"\\\g<0>", one_line(text, 400))


def _code(lines: Iterable[str], most: int) -> str:
    body = "\n".join(one_line(line, most) for line in lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"{fence}text\n{body}\n{fence}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
