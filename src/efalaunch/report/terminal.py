"""The last screen of a run."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from rich.cells import cell_len, set_cell_size
from rich.console import Group
from rich.text import Text

from efalaunch.model.record import RunRecord
from efalaunch.report import digest
from efalaunch.report.digest import Bandwidth, Problem
from efalaunch.report.words import node_ranges, one_line, rate
from efalaunch.util.text import name_list, plural, printable

#: One row of a 24-row screen is left for the prompt.
MAX_ROWS = 23

_VERDICT_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}
_KIND_STYLES = {
    "bad": "bold red",
    "error": "bold red",
    **dict.fromkeys(("replaced", "removed", "baseline"), "bold"),
}
_LOG_PREFIX = re.compile(r".*?NCCL INFO ")
_INDENT = "  "
#: A command between backticks, with what touches it, counts as one word.
_WORD = re.compile(r"(?:`[^`]+`|\S)+")
_SENTENCE_END = re.compile(r"(?<![ .]\w)[.!?]\)?$")
#: Rows enough for the whole of any remedy of ours.
_WHOLE = 8
_MORE = "(More in report.html.)"
#: How many tests and how many lines of proof are shown, as the problems take more of the screen.
_EVIDENCE = {"full": (12, 3), "tight": (12, 1), "brief": (2, 2), "least": (1, 1)}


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
        if _rows(evidence[detail] + listed, width) <= room:
            break
    else:
        listed = _as_many_as_fit(found, width, room - _rows(evidence[detail], width))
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
    """Text that fits, ending after a whole word where there is one."""
    if cell_len(text) <= width:
        return text
    start = set_cell_size(text, width - 3)
    whole = start.rpartition(" ")[0].rstrip()
    return f"{whole} ..." if whole.strip() else f"{start.rstrip()}..."


def _fold(words: Sequence[str], width: int, indent: str) -> list[str]:
    """Lines of whole words. One that is too long stands alone, for the terminal to fold."""
    lines: list[str] = []
    for word in words:
        if lines and cell_len(lines[-1]) + 1 + cell_len(word) <= width:
            lines[-1] += f" {word}"
        else:
            lines.append((_INDENT if lines else indent) + word)
    return lines


def _wrap(text: str, width: int, most: int, style: str = "", indent: str = "") -> list[Text]:
    """Up to `most` rows, those after the first indented. No word or command is ever broken.

    Longer text ends after a sentence where it can, and says that there is more.
    """
    words = _WORD.findall(one_line(text, width * (most + 2)))
    ends = range(len(words) - 1, 0, -1)
    for shortened in chain(
        [words],
        (
            [*words[:end], _MORE]
            for end in ends
            if most > 1 and _SENTENCE_END.search(words[end - 1])
        ),
        ([*words[:end], "..."] for end in ends),
    ):
        lines = _fold(shortened, width, indent)
        if sum(-(-cell_len(line) // width) for line in lines) <= most:
            return [Text(line, style) for line in lines]
    return [Text(_cut(indent + words[0], width), style)]


def _verdict(record: RunRecord, width: int) -> list[Text]:
    verdict = digest.standing(record)
    sentence = f"{verdict.upper()}: {digest.headline(record)} ({digest.subject(record)})"
    lines = _wrap(sentence, width, 3)
    lines[0].stylize(_VERDICT_STYLES[verdict], 0, len(verdict))
    return lines + _wrap(digest.endpoint_note(record) or "", width, 1, "yellow")


def _layouts(found: Sequence[Problem], width: int) -> Iterator[tuple[str, list[Text]]]:
    """How much evidence to show, and the problems' lines: the fullest layout first."""
    merged = digest.grouped(found)
    pressing = [problem for problem in merged if not _minor(problem)]
    warnings = sum(map(_minor, found))
    rest = [Text(f"And {plural(warnings, 'warning')}: see report.html.")] if warnings else []
    for detail, listed, depth, tail in (
        ("full", found, _WHOLE, []),
        ("tight", found, _WHOLE, []),
        ("brief", found, _WHOLE, []),
        ("brief", [problem for problem in found if not _minor(problem)], _WHOLE, rest),
        ("brief", pressing, _WHOLE, rest),
        ("least", pressing, _WHOLE, rest),
        ("least", pressing, 3, rest),
        ("least", pressing, 2, rest),
        ("least", pressing, 1, rest),
    ):
        if len(listed) <= MAX_ROWS:
            yield detail, [line for each in listed for line in _problem(each, width, depth)] + tail


def _minor(problem: Problem) -> bool:
    return problem.kind == "warning" and problem.id != digest.CONTRADICTED


def _problem(problem: Problem, width: int, depth: int) -> list[Text]:
    """The nodes and cause, then the action, each in up to `depth` rows."""
    label = problem.kind.upper()
    names = "" if problem.names_its_nodes else node_ranges(problem.nodes)
    ids = name_list(problem.instances, 3)
    style = _KIND_STYLES.get(problem.kind, "yellow")
    if len(names) > width // 2:
        # The spaces let a long list fold between numbers.
        listed = re.sub(r",(?=\d)", ", ", names)
        lines = _wrap(f"{label} {plural(len(problem.nodes), 'node')}: {listed}", width, depth)
        lines += _wrap(ids, width, 1, indent=_INDENT)
        lines += _wrap(problem.cause, width, depth, indent=_INDENT)
    else:
        who = f"{names} ({ids})" if names and ids else names or ids
        lines = _wrap(f"{label} {who and who + ': '}{problem.cause}", width, depth)
    lines[0].stylize(style, 0, len(label))
    lines += _wrap(problem.quote and f"> {problem.quote}", width, min(depth, 2), "dim", _INDENT)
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
        only = f"{problem.instances[0]}: " if len(problem.instances) == 1 else ""
        (line,) = _wrap(f"{label} {verb}{only}{names}{problem.cause}", width, 1)
        line.stylize(_KIND_STYLES.get(problem.kind, "yellow"), 0, len(label))
        lines.append(line)
    if left := len(merged) - keep:
        lines.append(Text(f"And {plural(left, 'more cause')}: see report.html."))
    return lines


def _bandwidth(record: RunRecord, width: int, most: int) -> list[Text]:
    results = digest.bandwidths(record)
    if not results:
        return [Text("No bandwidth was measured.")]
    left: list[Bandwidth] = []
    # The line that counts what is left out has the room of one result.
    if len(results) > most + 1:
        rest = sorted(results[1:], key=lambda b: (b.status == "ok", b.scope != "pair"))
        results, left = [results[0], *rest[: most - 1]], rest[most - 1 :]
    names = max(cell_len(one_line(result.name, 20)) for result in results)
    figures = max(len(result.figure) for result in results)
    title = "Bus bandwidth in GB/s (floors are provisional)"
    if results[0].split:
        title = "Bus bandwidth in GB/s (floors are provisional; * all bytes cross the network)"
    lines = [Text(_cut(title, width))]
    for result in results:
        style = "red" if result.status != "ok" else "bold" if result is results[0] else ""
        row = _result(result, names, figures)
        lines.append(Text(_cut(row, 2 * width), style))
    if left:
        amiss = sum(result.status != "ok" for result in left)
        tally = f"{amiss:,} not ok" if amiss else "all ok"
        note = f"{_INDENT}And {plural(len(left), 'more test')}, {tally}: see report.html."
        lines.append(Text(_cut(note, width), "red" if amiss else ""))
    return lines


def _result(result: Bandwidth, names: int, figures: int) -> str:
    mark = "* " if result.split else _INDENT
    floor = "no floor" if result.floor is None else f"floor {rate(result.floor)}"
    name = set_cell_size(one_line(result.name, 20), names)
    return f"{mark}{name}  {result.figure:>{figures}}  {floor:<11}  {one_line(result.outcome)}"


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
        if index and _rows([*lines, line], width) > 7:
            return [*lines, Text("More commands are in report.html.")]
        lines.append(line)
    return lines
