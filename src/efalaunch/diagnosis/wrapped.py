"""Finds messages that a terminal or a person wrapped over two lines."""

import re
from collections.abc import Iterator
from itertools import pairwise

from efalaunch.diagnosis.origin import STAMP

#: How a line of its own starts: a tag, a time, a heading, a stack frame or a name and a colon.
_NEW_LINE = re.compile(
    r"\s*(?:$|\[|\(\w+ pid=|[#$>+] |\*\*|==|--|\d+: "
    r"|\d\d:\d\d:|\d{4}-\d\d-|[EWIF]\d{4} |frame #|File \"|Traceback"
    r"|(?:srun|slurmstepd|libfabric|ssh):|NCCL (?:INFO|WARN)|[\w.]+(?:Error|Exception): )"
)
_SHORTEST = 20


def continues(text: str) -> bool:
    """Whether a line could be the rest of the one before it."""
    return not (_NEW_LINE.match(text) or STAMP.search(text))


def joined_lines(lines: list[str]) -> Iterator[tuple[int, str]]:
    """Each line that could go on in the next, by its index, joined with and without a space."""
    for index, (first, second) in enumerate(pairwise(lines)):
        if _SHORTEST <= len(first) <= 2000 and len(second) <= 2000 and continues(second):
            yield index, f"{first.rstrip()} {second.strip()}"
            if not (first[-1].isspace() or second[0].isspace()):
                yield index, first + second
