"""nccl-tests output, in every layout from 2017 on, with or without its header."""

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from efalaunch.diagnosis.origin import rank_in_prefix
from efalaunch.diagnosis.scanner import Message
from efalaunch.util.text import printable

#: Rows kept from one reading. Later ones still count for the peak and for wrong values.
MAX_ROWS = 20_000
MAX_RANKS = 100_000
MAX_TABLES = 10_000

_TYPES = r"(?:u?int(?:8|32|64)?|char|half|float|double|bfloat16|f8e4m3|f8e5m2|fp8_e[45]m[23])"
#: For the scanner: the start of a row, and the figures of a row that other output split off.
ROW_PATTERNS = (rf"\d[ |]+{_TYPES}", r"\d\.\d\d? +\d+\.\d\d? +[\dN]")

_TIME = r"(\d{1,12}(?:\.\d{1,6})?(?:e\+\d\d)?)"
_RATE = r"(\d{1,9}\.\d{1,6}|\d{5,9}|\d(?:\.\d{1,6})?e\+\d\d|inf|-?nan)"
_WRONG = r"(N/A|inf|-?nan|\d(?:\.\d{1,6})?e[+-]\d\d|(?:0|[1-9]\d{0,11})(?![\d.]|e[+-]?\d?$))"
_HALF = rf" +{_TIME} +{_RATE} +{_RATE} +{_WRONG}"
_PER_ITERATION = r"(?: +(?:[\d.e+]{1,12}%?|N/A)){4}"
_HEAD = re.compile(
    rf"(?<![\d.])(\d{{1,15}}) +(\d{{1,15}}) +({_TYPES})"
    r"(?: +(sum|prod|max|min|avg|mulsum|none))?"
)
_FIGURES = re.compile(
    rf"(?: +-?\d{{1,6}})?(?:{_HALF}{_HALF}|{_HALF}{_PER_ITERATION}{_HALF}{_PER_ITERATION})"
)
#: Launchers label each write, and a row takes three. Bars are from a table in Markdown.
_BETWEEN_CELLS = re.compile(r"\[\d{1,7}(?:,\d{1,7})?\](?:<stdout>:)?|(?<= )\d{1,7}: |\|")
#: A zero that ran into the next line's host name, which in a container often starts with a digit.
_ZERO_THEN_HOST = re.compile(r"(?<=\.\d\d)( {1,12}0)(?!e\+00)[\w.-]{1,80}:\d{1,10}:\d{1,10} \[")
_ONE_HALF = re.compile(rf"(?<! ){_HALF}")
_RANK = re.compile(
    r"Rank +(\d{1,7}) (?:Group +(\d{1,7}) )?Pid +(\d+) on +(\S{1,255}) device +(\d{1,4})"
)
_OUT_OF_BOUNDS = re.compile(r"Out of bounds values *: *(\d{1,18}) (?:OK|FAILED)")
_COLLECTIVE = re.compile(r"Collective test starting: (\w{1,40})")


@dataclass(frozen=True, slots=True)
class Half:
    """The out-of-place or the in-place half of a row."""

    #: Microseconds.
    time: float
    algbw: float
    busbw: float
    #: Wrong elements; None if unchecked. In the old layout, 1 for an error beyond rounding.
    wrong: int | None
    #: The old layout's largest difference from the expected value.
    error: float | None = None


@dataclass(frozen=True, slots=True)
class Row:
    """One message size."""

    size: int
    count: int
    type: str
    redop: str | None
    out_of_place: Half
    in_place: Half

    @property
    def busbw(self) -> float:
        """The better half, in GB/s."""
        return max(self.out_of_place.busbw, self.in_place.busbw)

    @property
    def wrong(self) -> int:
        """Wrong elements in both halves."""
        return (self.out_of_place.wrong or 0) + (self.in_place.wrong or 0)

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        return {"size": self.size, "busbw": self.busbw, "wrong": self.wrong} | asdict(self)


class Rank(NamedTuple):
    """One line of the "Using devices" list."""

    rank: int
    group: int | None
    host: str
    device: int


@dataclass
class Table:
    """One run of one nccl-tests program."""

    #: The line on which it starts.
    start: str
    collective: str | None = None
    ranks: list[Rank] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    out_of_bounds: int | None = None
    #: Both closing lines were seen.
    complete: bool = False
    has_header: bool = False
    peak_busbw: float | None = None
    peak_line: str = ""
    #: The file and line number of `peak_line`.
    peak_place: str = ""
    #: How many rows had wrong values, and the first of them.
    wrong_rows: int = 0
    wrong_line: str = ""
    #: The line of each rank 0, by host and process id. One run has one.
    leaders: dict[tuple[str, str], str] = field(default_factory=dict)
    #: mpirun's label shows that its rank 0 was printed by another rank.
    led_by_another_rank: bool = False
    #: It starts before the table before it has ended.
    interrupts: bool = False
    #: The line on which a second run starts in the middle of its heading.
    rival: str = ""


class TableReader:
    """Builds tables from the lines of a log, in order."""

    def __init__(self) -> None:
        self.tables: list[Table] = []
        self.rows_dropped = 0
        self._rows = self._ranks = 0
        self._open: Table | None = None
        #: The start of a row that other output interrupted.
        self._pending = ""
        #: The rows of the line being read. CloudWatch's console pastes each message twice.
        self._line, self._on_line = 0, set[Row]()
        #: The last line of options or of a rank, until the table's header.
        self._heading_at = 0

    def end_file(self) -> None:
        """No table continues into the next file."""
        self._open, self._pending, self._line = None, "", 0
        self._heading_at = 0

    def _table(self, message: Message, finished: Callable[[Table], object]) -> Table:
        """The open table, or a new one if this line cannot belong to it."""
        if self._open is None or finished(self._open):
            self._pending = ""
            if len(self.tables) < MAX_TABLES:
                interrupts = self._open is not None and not _closed(self._open)
                self.tables.append(Table(message.cite(), interrupts=interrupts))
            self._open = self.tables[-1]
        return self._open

    def on_start(self, message: Message) -> None:
        """`# Collective test starting`."""
        if match := _COLLECTIVE.search(message.text):
            self._note_rival(message)
            self._table(message, lambda _: True).collective = match[1]

    def on_options(self, message: Message) -> None:
        """`# nThread 1 nGpus 1 ...`, the first line in older versions."""
        self._note_rival(message)
        self._table(message, lambda t: t.ranks or t.rows or t.has_header or _closed(t))
        self._heading_at = message.line

    def _note_rival(self, message: Message) -> None:
        """A run that failed would have said so before the next began."""
        table, gap = self._open, message.line - self._heading_at
        if not (table and self._heading_at and 1 <= gap <= 4) or table.has_header or table.rows:
            return
        between = message.preceding(gap).split("\n")[:-1]
        # Some consoles repeat every line.
        if all("#" in line for line in between) and between[-1:] != [message.text]:
            table.rival = message.cite()

    def on_rank(self, message: Message) -> None:
        """`# Rank 0 Group 0 Pid ...`."""
        for match in _RANK.finditer(message.text):
            rank, group, pid, host, device = match.groups()
            table = self._table(message, lambda t: t.rows or _closed(t))
            self._heading_at = message.line
            if self._ranks < MAX_RANKS:
                if int(rank) == 0:
                    table.leaders[printable(host), pid] = message.cite()
                    label = "[" + message.text[: match.start()][-80:].rpartition("[")[2]
                    table.led_by_another_rank |= bool(rank_in_prefix(label))
                self._ranks += 1
                table.ranks.append(
                    Rank(int(rank), int(group) if group else None, host, int(device))
                )

    def on_header(self, message: Message) -> None:
        """The line that names the columns."""
        if "busbw" in message.text and "time" in message.text:
            self._table(message, lambda t: t.rows or _closed(t)).has_header = True

    def on_out_of_bounds(self, message: Message) -> None:
        """The first closing line, which has the last word on the old error column."""
        if not (match := _OUT_OF_BOUNDS.search(message.text)):
            return
        table = self._table(message, _closed)
        table.out_of_bounds = int(match[1])
        if table.out_of_bounds:
            table.wrong_line = table.wrong_line or message.cite()
        elif table.wrong_rows and not self.rows_dropped:
            table.rows = [_as_rounding(row) for row in table.rows]
            table.wrong_rows = sum(1 for row in table.rows if row.wrong)

    def on_average(self, _: Message) -> None:
        """The second closing line. Its figure averages all sizes, so it is not read."""
        if self._open and _closed(self._open):
            self._open.complete = True

    def on_row(self, message: Message) -> None:
        """A row, several that ran together, or part of one."""
        text, found = _BETWEEN_CELLS.sub(" ", _ZERO_THEN_HOST.sub(r"\1 ", message.text)), False
        for head in _HEAD.finditer(text):
            found = True
            if row := _row(head, _FIGURES.match(text, head.end())):
                self._add(row, message)
            else:
                half = re.match(rf"(?: +-?\d+)?{_HALF}", text[head.end() :])
                self._pending = head[0] + (half[0] if half else "")
        if self._pending and not found and (half := _ONE_HALF.search(" " + text)):
            self._continue_row(half.string[half.start() :], message)

    def _continue_row(self, figures: str, message: Message) -> None:
        """nccl-tests prints a row in three parts, and NCCL's lazy set-up logs between them."""
        text = self._pending + figures
        head = _HEAD.match(text)
        row = _row(head, _FIGURES.match(text, head.end())) if head else None
        if row and _consistent(row):
            self._add(row, message)
        elif not row and not _ONE_HALF.search(self._pending) and (half := _ONE_HALF.match(figures)):
            self._pending += half[0]
        else:
            self._pending = ""

    def _add(self, row: Row, message: Message) -> None:
        self._pending = ""
        if message.line != self._line or len(self._on_line) >= MAX_ROWS:
            self._line, self._on_line = message.line, set()
        if row in self._on_line:
            return
        self._on_line.add(row)
        table = self._table(message, lambda t: _closed(t) or _restarts(t, row))
        if self._rows < MAX_ROWS:
            self._rows += 1
            table.rows.append(row)
        else:
            self.rows_dropped += 1
        if table.peak_busbw is None or row.busbw > table.peak_busbw:
            line = message.cite()
            table.peak_busbw, table.peak_line, table.peak_place = row.busbw, line, line.place
        if row.wrong:
            table.wrong_rows += 1
            table.wrong_line = table.wrong_line or message.cite()


def _closed(table: Table) -> bool:
    return table.out_of_bounds is not None


def _restarts(table: Table, row: Row) -> bool:
    """With no header to go by, a smaller size begins another run."""
    return not table.has_header and bool(table.rows) and row.size < table.rows[-1].size


def _row(head: re.Match[str], figures: re.Match[str] | None) -> Row | None:
    if not figures:
        return None
    size, count, kind, redop = head.groups()
    cells = [cell for cell in figures.groups() if cell]
    row = Row(int(size), int(count), kind, redop, _half(kind, *cells[:4]), _half(kind, *cells[4:]))
    return None if _cut_short(row, cells[-1]) else row


def _cut_short(row: Row, last_cell: str) -> bool:
    """Whether the line was cut where its remains happen to have the shape of a whole row."""
    first, second = row.out_of_place, row.in_place
    if first.error is not None and last_cell.isdigit():
        return True  # The 5 of 5e-07.
    # The minimum, maximum and 99th percentile of the first half's iterations.
    statistics = second.time <= min(first.time, second.busbw) and (
        max(first.time, second.busbw) <= second.algbw
    )
    return statistics and not _consistent(row)


def _half(kind: str, time: str, algbw: str, busbw: str, check: str) -> Half:
    # Only the 2017 layout has three decimals, and its unit is the millisecond.
    micros = float(time) * (1000 if re.search(r"\.\d{3}$", time) else 1)
    rates = [float(rate) if rate[0].isdigit() else 0.0 for rate in (algbw, busbw)]
    if check == "N/A":
        return Half(micros, rates[0], rates[1], None)
    if not check[0].isdigit():
        return Half(micros, rates[0], rates[1], 1)
    value = float(check)
    # The count is printed with %g, which has no exponent below a million.
    if "e" not in check or value >= 1e6:
        return Half(micros, rates[0], rates[1], int(value))
    rounding = 0.9 if kind in ("half", "bfloat16") else 1e-2
    return Half(micros, rates[0], rates[1], int(value > rounding), value)


def _as_rounding(row: Row) -> Row:
    first, second = (
        half if half.error is None else replace(half, wrong=0)
        for half in (row.out_of_place, row.in_place)
    )
    return replace(row, out_of_place=first, in_place=second)


def _consistent(row: Row) -> bool:
    """Whether the figures fit the size. Old all-gathers report as little as half of size/time."""
    return all(
        half.time > 0
        and 0.45 * row.size / half.time - 10 <= half.algbw * 1000
        and half.algbw * 1000 <= 1.1 * row.size / half.time + 10
        for half in (row.out_of_place, row.in_place)
    )
