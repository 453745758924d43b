"""Reads the lines of PyTorch's NCCL watchdog, in the wordings of 1.10 to 2.13."""

import re
from dataclasses import dataclass, field

from efalaunch.diagnosis.hang.stall import operation_name
from efalaunch.diagnosis.origin import REPEATED, torch_rank
from efalaunch.diagnosis.scanner import Message

KEYS = (
    "WorkNCCL(", "Watchdog caught coll", "ast enqueued", "Timeout at NCCL work",
    "detected by watchdog at work", "Received a dump signal", "NCCL operations have failed",
)  # fmt: skip
NAMING_KEYS = ("didn't join collective", "are the lagging ranks", "failed to pass monitoredBarrier")
#: The name of the default group, and the stand-in for one that a line does not name.
DEFAULT, UNKNOWN = "0", ""
_MAX_REPORTS = 262_144

# These are matched without spaces, so that it makes no difference where a line was wrapped.
_PREFIX = re.compile(
    r"\[(?:PG(?:ID)?(?P<id>\d{1,7})(?:PGGUID(?P<guid>[^(\]]{1,80}?))?"
    r"(?:\((?P<description>[^)]{0,80})\))?)?Rank(?P<rank>\d{1,7})\]"
)
_WORK = re.compile(
    r"WorkNCCL\((?:SeqNum=(\d{1,18}),)?OpType=(\w{1,40})(?:,NumelIn=(\d{1,18}),NumelOut=(\d{1,18}))?[,)]"
)
_STUCK_AT = re.compile(r"(?:atwork|atNCCLwork|sequenceid):(\d{1,18})(?=[,P])")
_COUNTERS = re.compile(
    r"(?i:l)astenqueued(?:NCCL)?work:(-?\d{1,20}),(?:laststarted(?:NCCL)?work:-?\d{1,20},)?"
    r"lastcompleted(?:NCCL)?work:(-?\d{1,20})"
)
_NEXT_MESSAGE = re.compile(r"(?=\[rank\d+\]: ?\[[EWIF])")
_NOT_JOINED = re.compile(
    r"\[([\d, ]{1,2000})\] finished collective #\d+, but didn't join collective #(\d+)"
)
_NEVER_JOINED = re.compile(r"ranks \[([\d, ]{1,2000})\] are the lagging")
_SIGNALLED = re.compile(r"timeoutfromrank(\d{1,7})")
_NOT_AT_BARRIER = re.compile(r"Ranks? (\d[\d, ]{0,2000}) failed to pass monitoredBarrier")


@dataclass(slots=True)
class Report:
    """What one rank's watchdog said of one group."""

    #: In the job, and within the group.
    rank: int
    local_rank: int
    group: str
    line: str
    #: Its own watchdog fired; otherwise it only answered another rank's signal.
    timed_out: bool = False
    #: The collective that it stands in.
    seq: int | None = None
    enqueued: int | None = None
    operation: str = ""
    elements: tuple[int, int] | None = None


@dataclass
class WatchdogLines:
    """The first report of each rank for each group."""

    reports: dict[tuple[int, str], Report] = field(default_factory=dict)
    #: Ranks that are known to have timed out, even if their line was garbled.
    timed_out: set[int] = field(default_factory=set)
    #: Ranks that PyTorch itself names, with what they did not enter and the line.
    named: dict[int, tuple[str, str]] = field(default_factory=dict)
    #: A launcher dropped repeated lines, or two ranks' lines cannot be told apart.
    incomplete: bool = False
    ambiguous: bool = False

    def read(self, message: Message) -> None:
        """Any line with one of KEYS."""
        if "periodically" in message.text:
            return  # A verbose watchdog gives its counters while all is well.
        self.incomplete |= REPEATED.search(message.text) is not None
        parts = _NEXT_MESSAGE.split(message.text)
        for part in parts[:-1]:
            self._read(part, "", message)
        self._read(parts[-1], None, message)

    def read_named(self, message: Message) -> None:
        """TORCH_NCCL_DESYNC_DEBUG's report, and a monitored barrier's."""
        if match := _NOT_JOINED.search(message.text):
            call = f"collective {match[2][:18]}"
        elif match := _NEVER_JOINED.search(message.text):
            call = "any collective"
        elif match := _NOT_AT_BARRIER.search(message.text):
            call = "a monitored barrier"
        else:
            return
        line = message.cite(match[0])
        for rank in re.findall(r"\d{1,7}", match[1]):
            if len(self.named) < _MAX_REPORTS:
                self.named.setdefault(int(rank), (call, line))

    def _read(self, text: str, rest: str | None, message: Message) -> None:
        packed = text.replace(" ", "")
        rank = torch_rank(text)
        own = re.search(
            "Watchdogcaught|TimeoutatNCCL|bywatchdog|ingout|havefailed|thislocal", packed
        )
        if own and rank is not None and len(self.timed_out) < _MAX_REPORTS:
            self.timed_out.add(rank)
        if (sender := _SIGNALLED.search(packed)) and len(self.timed_out) < _MAX_REPORTS:
            self.timed_out.add(int(sender[1]))
        work, counters = _WORK.search(packed), _COUNTERS.search(packed)
        if rest is None and not (counters or (work and work[0][-1] == ")") or (work and work[3])):
            packed += message.continuation().replace(" ", "")
            work, counters = _WORK.search(packed), _COUNTERS.search(packed)
        prefix = _PREFIX.search(packed)
        if not (prefix and (counters or (work and own))):
            return
        if report := self._report(rank, prefix, message):
            stuck = _STUCK_AT.search(packed)
            seq = int(work[1]) if work and work[1] else int(stuck[1]) if stuck else None
            if seq is not None and report.timed_out and report.seq not in (None, seq):
                # Without [rankN], two groups' ranks of one number look the same.
                self.ambiguous |= rank is None and not report.group
                return
            _update(report, seq, work, counters, message)

    def _report(self, rank: int | None, prefix: re.Match[str], message: Message) -> Report | None:
        local = int(prefix["rank"])
        group = prefix["guid"] or prefix["id"] or UNKNOWN
        if prefix["description"] == "default_pg":
            group = DEFAULT
        if rank is None and group not in (DEFAULT, UNKNOWN):
            self.ambiguous = True
        key = (local if rank is None else rank, group)
        if key not in self.reports and len(self.reports) < _MAX_REPORTS:
            self.reports[key] = Report(key[0], local, group, message.cite("Rank "))
        return self.reports.get(key)


def _update(
    report: Report,
    seq: int | None,
    work: re.Match[str] | None,
    counters: re.Match[str] | None,
    message: Message,
) -> None:
    if seq is not None or work:
        report.timed_out, report.seq = True, seq
    if work:
        report.operation = operation_name(work[2])
        report.elements = (int(work[3]), int(work[4])) if work[3] else report.elements
    if counters and report.enqueued is None:
        # Unset counters are -1, which some releases print unsigned or leave uninitialised.
        enqueued, completed = (n if 0 <= n < 1 << 48 else 0 for n in map(int, counters.groups()))
        report.enqueued, report.line = enqueued, message.cite("ast enqueued")
        if not report.timed_out and completed < enqueued:
            report.seq = completed + 1
