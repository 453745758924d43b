"""The last screen of a run."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.cells import cell_len, set_cell_size
from rich.console import Group
from rich.text import Text

from efalaunch.model.record import RunRecord
from efalaunch.report import digest
from efalaunch.report.digest import Bandwidth, Problem
from efalaunch.report.words import node_ranges, one_line, rate
from efalaunch.util.text import plural, printable

#: One row of a 24-row screen is left for the prompt.
MAX_ROWS = 23

_VERDICT_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}
_KIND_STYLES = {"bad": "bold red", "error": "bold red", "replaced": "bold", "baseline": "bold"}
_LOG_PREFIX = re.compile(r".*?NCCL INFO ")
_INDENT = "  "
#: How many tests and how many lines of proof are shown, as the problems take more of the screen.
_EVIDENCE = {"full": (9, 3), "brief": (2, 3), "least": (1, 1)}


def ending(record: RunRecord, folder: Path | None, width: int) -> Group:
    """The verdict and what to do, in at most `MAX_ROWS` rows.

    Paths and commands are never broken, so print it with `soft_wrap=True`.
    """
    width = max(width, 40)
    top, bottom = _verdict(record, width), _farewell(record, folder, width)
    found = digest.problems(record)
    evidence = {
        detail: _bandwidth(record, width, tests) + _proof(record, width, quotes)
        for detail, (tests, quotes) in _EVIDENCE.items()
    }
    room = MAX_ROWS - _rows(top + bottom, width) - 3
    for detail, listed in _layouts(found, width):
        if len(evidence[detail]) + len(listed) <= room:
            break
    else:
        listed = _as_many_as_fit(found, width, room - len(evidence[detail]))
    lines: list[Text] = []
    for section in filter(None, (top, listed, evidence[detail], bottom)):
        lines += [Text(), *section] if lines else section
    for line in lines:
        line.no_wrap, line.overflow = True, "ignore"
    return Group(*lines)


def _rows(lines: Sequence[Text], width: int) -> int:
    """Rows on the screen, where the terminal folds a long path by itself."""
    return sum(max(1, -(-line.cell_len // width)) for line in lines)


def _cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, width - 3).rstrip() + "..."


def _wrap(text: str, width: int, most: int, style: str = "", indent: str = "") -> list[Text]:
    """Up to `most` lines. Those after the first are indented."""
    lines = textwrap.wrap(
        one_line(text, width * (most + 1)),
        width,
        initial_indent=indent,
        subsequent_indent=_INDENT,
        break_on_hyphens=False,
    )
    if len(lines) > most:
        lines[most - 1 :] = [" ".join([lines[most - 1], *map(str.strip, lines[most:])])]
    return [Text(_cut(line, width), style) for line in lines]


def _verdict(record: RunRecord, width: int) -> list[Text]:
    verdict = digest.standing(record)
    sentence = f"{verdict.upper()}: {digest.headline(record)} ({digest.subject(record)})"
    lines = _wrap(sentence, width, 2)
    lines[0].stylize(_VERDICT_STYLES[verdict], 0, len(verdict))
    return lines + _wrap(digest.endpoint_note(record) or "", width, 1, "yellow")


def _layouts(found: Sequence[Problem], width: int) -> Iterator[tuple[str, list[Text]]]:
    """How much evidence to show, and the problems' lines: the fullest layout first."""
    merged = digest.grouped(found)
    pressing = [problem for problem in merged if problem.kind != "warning"]
    warnings = sum(problem.kind == "warning" for problem in found)
    rest = [Text(f"And {plural(warnings, 'warning')}: see report.html.")] if warnings else []
    for detail, listed, depth, tail in (
        ("full", found, 3, []),
        ("brief", found, 3, []),
        ("brief", [problem for problem in found if problem.kind != "warning"], 2, rest),
        ("brief", pressing, 3, rest),
        ("brief", pressing, 2, rest),
        ("least", pressing, 2, rest),
        ("least", pressing, 1, rest),
    ):
        shortlist = listed[: MAX_ROWS + 1]
        yield detail, [line for each in shortlist for line in _problem(each, width, depth)] + tail


def _problem(problem: Problem, width: int, depth: int) -> list[Text]:
    """The nodes and cause, then the action, each in up to `depth` lines."""
    label = problem.kind.upper()
    names = "" if problem.names_its_nodes else node_ranges(problem.nodes)
    style = _KIND_STYLES.get(problem.kind, "yellow")
    if len(names) > width // 2:
        # The spaces let a long list fold between numbers.
        listed = re.sub(r",(?=\d)", ", ", names)
        lines = _wrap(f"{label} {plural(len(problem.nodes), 'node')}: {listed}", width, depth)
        lines += _wrap(problem.cause, width, depth, indent=_INDENT)
    else:
        lines = _wrap(f"{label} {names and names + ': '}{problem.cause}", width, depth)
    lines[0].stylize(style, 0, len(label))
    return lines + _wrap(problem.action, width, depth, "cyan", _INDENT)


def _as_many_as_fit(found: Sequence[Problem], width: int, room: int) -> list[Text]:
    """One line a cause, and a count of the causes that are left out."""
    merged = digest.grouped(found)
    keep = len(merged) if len(merged) <= room else max(1, room - 1)
    lines = []
    for problem in merged[:keep]:
        label = problem.kind.upper()
        names = _cut(one_line(node_ranges(problem.nodes)), width // 2)
        names = "" if problem.names_its_nodes else f"{names}: "
        verb = problem.verb and f"({problem.verb}) "
        (line,) = _wrap(f"{label} {verb}{names}{problem.cause}", width, 1)
        line.stylize(_KIND_STYLES.get(problem.kind, "yellow"), 0, len(label))
        lines.append(line)
    if left := len(merged) - keep:
        lines.append(Text(f"And {plural(left, 'more cause')}: see report.html."))
    return lines


def _bandwidth(record: RunRecord, width: int, most: int) -> list[Text]:
    results = digest.bandwidths(record)
    if not results:
        return [Text("No bandwidth was measured.")]
    if len(results) > most:
        rest = sorted(results[1:], key=lambda b: (b.status == "ok", b.scope != "pair"))
        results = [results[0], *rest][:most]
    names = max(cell_len(one_line(result.name, 20)) for result in results)
    figures = max(len(result.figure) for result in results)
    title = "Bus bandwidth in GB/s (floors are provisional)"
    if results[0].split:
        title = "Bus bandwidth in GB/s (floors are provisional; * all bytes cross the network)"
    lines = [Text(_cut(title, width))]
    for result in results:
        style = "red" if result.status != "ok" else "bold" if result is results[0] else ""
        lines.append(Text(_cut(_result(result, names, figures), width), style))
    return lines


def _result(result: Bandwidth, names: int, figures: int) -> str:
    mark = "* " if result.split else _INDENT
    floor = "no floor" if result.floor is None else f"floor {rate(result.floor)}"
    name = set_cell_size(one_line(result.name, 20), names)
    return f"{mark}{name}  {result.figure:>{figures}}  {floor:<11}  {result.outcome}"


def _proof(record: RunRecord, width: int, most: int) -> list[Text]:
    witness = next((node for node in digest.final_nodes(record) if node.proof), None)
    note = digest.proof_note(record)
    if witness is None:
        return _wrap(f"{note}.", width, 1)
    # The provider, the network and GPUDirect are the proof; the plugin's banner is not.
    telling = ("provider is", "using network", "gdrdma")
    lines = sorted(witness.proof, key=lambda line: not any(t in line.lower() for t in telling))
    quoted = [_LOG_PREFIX.sub("", one_line(line, 400), 1) for line in lines[:most]]
    return _wrap(f"{note}. From {witness.name}:", width, 1) + [
        Text(_cut(_INDENT + line, width), "dim") for line in quoted
    ]


def _farewell(record: RunRecord, folder: Path | None, width: int) -> list[Text]:
    style = {"running": "yellow", "leftovers": "bold red"}.get(record.cluster_state or "", "")
    lines = _wrap(digest.fate(record) or "", width, 3, style)
    if folder is not None:
        page = printable(str(folder / "report.html")).replace("\n", " ")
        lines.append(Text.assemble(("Report: ", "bold"), page))
    for index, step in enumerate(record.next_steps[:3]):
        line = Text.assemble(("  or:   " if index else "Next:   ", "bold"), one_line(step))
        if _rows([line], width) > 3:
            line = Text.assemble((line.plain[:8], "bold"), "see report.html for a long command")
        if not index or _rows([*lines, line], width) <= 6:
            lines.append(line)
    return lines
