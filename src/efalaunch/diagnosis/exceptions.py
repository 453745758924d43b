"""Finds the Python exceptions that ended a process, among the lines of many."""

import re
from dataclasses import dataclass, field
from itertools import islice

from efalaunch.diagnosis.origin import LABEL, labels_of, torch_rank
from efalaunch.diagnosis.scanner import Message

TRACEBACK_KEY = "Traceback (most recent call last)"
LINE_KEYS = ("Error: ", "Exception: ")
_MAX_EXCEPTIONS = 20_000
_MAX_TRACEBACK_LINES = 600
#: A frame is followed by its source, a line that points into that, and perhaps a gap.
_AFTER_FRAME = 4

_ENDINGS = "Error|Exception|Interrupt|Exit|Timeout|Iteration|Failure|Expired|NotFound|Quit"
_NAMED = re.compile(
    rf"(?:^|[:\]|>)] ?|\d |\dZ |stderr F )"
    rf"((?:[A-Za-z_]\w{{0,60}}\.){{0,12}}\w{{0,60}}(?:{_ENDINGS}))"
    rf"(?:(?:\(\w{{1,60}}\))?: ?(.*)| *$)"
)
_ANY = re.compile(
    r"((?:[A-Za-z_]\w{0,60}\.){0,12}(?:[A-Z][a-z]\w{0,60}|(?<=\.)\w{0,20}(?:error|timeout)))"
    r"(?:: (.*)|$)"
)
_RUN_IN = re.compile(r" ((?:\w{1,60}\.){0,12}\w{1,60}(?:Error|Exception)): (.{0,200})")
#: IPython, in which SageMaker's jobs are often started, names the exception in the heading.
_IPYTHON = re.compile(r"\b(\w{1,60}(?:Error|Exception)) {2,}$")
_ZEROES = str.maketrans("123456789", "0" * 9)
_FRAME = re.compile(r'File "([^"]{1,300})", line (\d{1,7})(?:, in (\S{1,80}))?')
_LIBRARY = re.compile(r"(?:site|dist)-packages/|lib/python[\d.]+/|^<")
#: What Python and libraries print before a traceback that does not end the process.
_SURVIVED = re.compile(
    r"Exception ignored|Exception in (?:thread|callback)|Logging error|Error in atexit"
    r"|never retrieved"
    r"|(?i:\bwarn(?:ing)?\b|retrying|ignoring)[^\n]*(?i:error|exception|fail|traceback)[^\n]*:\s*$"
)
#: What launchers, container runtimes and CloudWatch put before a line, and loggers do not.
_LABEL = re.compile(
    rf"(?:{LABEL}|[\d-]{{10}}T[\d:.]{{8,18}}(?:Z|[+-][\d:]{{5}}) (?:stderr F )?){{0,4}}"
)
_OUTER_FRAME = re.compile(r'  File "[^"]{1,300}", line \d{1,7}, in \S')
#: Headings of stacks that are printed while the program runs on.
_ONLY_A_STACK = re.compile(r"(?i)stack|traceback of|warn|Exception (?:ignored|in )")
_WARNING = re.compile(r"\bWARN(?:ING)?\b|\bDEBUG\b|(?:^|[\[\]: ])W\d{4} ")


@dataclass(frozen=True)
class Raised:
    """The last line of a traceback."""

    #: Empty if the traceback is cut off before it.
    name: str
    text: str
    message: Message
    rank: int | None
    #: It is known to have ended its process.
    uncaught: bool
    #: The innermost frame outside installed packages, as `train.py:17`.
    frame: str = ""


@dataclass
class Tracebacks:
    """Reads each traceback of a file once, whichever of its lines is met first."""

    _read: set[int] = field(default_factory=set)
    _count: int = 0

    def end_file(self) -> None:
        """Line numbers start again."""
        self._read.clear()

    def from_heading(self, message: Message) -> Raised | None:
        """The exception of the traceback that starts here, if the process did not survive it."""
        if not self._within_limit():
            return None
        rank, frame = torch_rank(message.text), ""
        prefix = message.text.partition(TRACEBACK_KEY)[0]
        # Only a process that is dying puts its rank before every line.
        uncaught = rank is not None and prefix.rstrip().endswith(f"[rank{rank}]:")
        before = message.preceding(1)
        survived = not uncaught and (_SURVIVED.search(before + prefix) or _WARNING.search(prefix))
        rest = message.text.partition(TRACEBACK_KEY)[2]
        # Some viewers and forms turn the ends of lines into spaces.
        if _FRAME.search(rest) and (flat := _RUN_IN.search(rest)) and not survived:
            return Raised(flat[1], flat[2].strip(), message, rank, uncaught, _own_frame(rest))
        own = ("", labels_of(message.text))
        lines = (
            line
            for line in message.following(_MAX_TRACEBACK_LINES)
            if torch_rank(line.text) == rank and (not own[1] or labels_of(line.text) in own)
        )
        since_frame: int | None = None
        for line in lines:
            if match := _FRAME.search(line.text):
                frame = frame if _LIBRARY.search(match[1]) else f"{match[1]}:{match[2]}"
                since_frame = 0
            elif match := _NAMED.search(line.text) or (
                None if since_frame is None else _unindented(line.text, prefix)
            ):
                break
            elif since_frame is not None:
                since_frame += 1
        else:
            if shown := _IPYTHON.search(prefix):
                return Raised(shown[1], "", message, rank, uncaught, frame)
            cut_off = uncaught or (
                since_frame is not None and since_frame <= _AFTER_FRAME and not survived
            )
            return Raised("", "", message, rank, uncaught, frame) if cut_off else None
        self._read.add(line.line)
        after = "\n".join(m.text for m in islice(lines, 5))
        # The program was handling this one, and the traceback that follows has the last word.
        if survived or ("During handling of the above" in after and TRACEBACK_KEY in after):
            return None
        return Raised(match[1], (match[2] or "").strip(), line, rank, uncaught, frame)

    def from_last_line(self, message: Message) -> Raised | None:
        """An exception whose traceback was cut off above."""
        match = _NAMED.search(message.text)
        if not match or message.pid or message.line in self._read or not self._within_limit():
            return None
        self._read.add(message.line)
        rank, before = torch_rank(message.text), message.preceding(4)
        tagged = message.text[: match.start(1)].rstrip().endswith(f"[rank{rank}]:")
        alone = _LABEL.fullmatch(message.text, 0, match.start(1)) and match[1] != "Error"
        if (tagged or alone or _FRAME.search(before)) and not _WARNING.search(
            message.text[: match.start()]
        ):
            return Raised(match[1], (match[2] or "").strip(), message, rank, tagged)
        return None

    def from_frames(self, tail: list[Message]) -> Raised | None:
        """A traceback with no heading, in which the last lines of a log end."""
        frames = [(n, at) for n, line in enumerate(tail) if (at := _OUTER_FRAME.search(line.text))]
        if len(frames) < 2 or any(TRACEBACK_KEY in line.text for line in tail):
            return None
        last, at = frames[-1]
        prefix, after = tail[last].text[: at.start()], tail[last + 1 :]
        if len(after) > _AFTER_FRAME or any(line.line in self._read for line in after):
            return None
        above = [line.text for line in tail[:last] if not line.text.startswith(" ", len(prefix))]
        if _WARNING.search(prefix) or any(map(_ONLY_A_STACK.search, above[-3:])):
            return None
        rank, frame = torch_rank(prefix), _own_frame("\n".join(tail[n].text for n, _ in frames))
        for line in after:
            if not line.text.startswith(" ", len(prefix)):
                match = _unindented(line.text, prefix)
                # With no heading, one plain word is more likely the program's own output.
                if not match or not ("." in match[1] or _NAMED.search(match[1])):
                    return None
                return Raised(match[1], (match[2] or "").strip(), line, rank, False, frame)
        return Raised("", "", tail[last], rank, False, frame)

    def _within_limit(self) -> bool:
        self._count += 1
        return self._count <= 2 * _MAX_EXCEPTIONS


def _own_frame(text: str) -> str:
    own = [f"{path}:{line}" for path, line, _ in _FRAME.findall(text) if not _LIBRARY.search(path)]
    return own[-1] if own else ""


def _unindented(text: str, prefix: str) -> re.Match[str] | None:
    """An exception of any name, which is known by standing where the heading did."""
    # The prefix may hold the time.
    alike = text[: len(prefix)].translate(_ZEROES) == prefix.translate(_ZEROES)
    return _ANY.fullmatch(text, len(prefix)) if alike else None
