"""Asking nvidia-smi, and reading its tables."""

import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from efalaunch.checks.readings import Output, UnknownError, not_understood, whole_number
from efalaunch.util.text import name_list

K = TypeVar("K")
V = TypeVar("V")

CSV = "--format=csv,noheader,nounits"
ONE_LOST = "nvidia-smi reports on no GPU while one is lost"

_ABSENT = {"n/a", "not supported"}
#: A GPU that cannot be opened gets a line of its own, and up to driver 550 no other GPU gets a
#: row. One that fails after it was opened gets the error in the cells that need the hardware.
_LOST = re.compile(
    r"^Unable to determine the device handle(?!.*Permissions)"
    r"|\[GPU is lost\]|\[GPU requires reset\]"
)
#: A row with this many failed cells is that of a GPU that answers nothing.
_ALL_CELLS = 4


class Rows(dict[K, V]):
    """What nvidia-smi said of each GPU. A line that makes no sense costs no other GPU its row."""

    def __init__(self) -> None:
        super().__init__()
        #: The lines that report a GPU as lost.
        self.lost: list[str] = []
        #: The lines in wording that we do not know.
        self.unread: list[str] = []

    def set_aside(self, line: str) -> None:
        """Keep a line that gave no row."""
        (self.lost if is_lost(line) else self.unread).append(line)

    def require_understood(self) -> None:
        """Raise UnknownError for unknown wording, or if a lost GPU kept the rest from answering."""
        if self.lost and not self:
            raise UnknownError(ONE_LOST)
        if self.unread:
            raise not_understood("nvidia-smi", self.unread[0])


def query(*fields: str, of: str = "gpu") -> str:
    """The command for a table. One field that the driver lacks fails it all, so keep them apart."""
    return f"nvidia-smi --query-{of}={','.join(fields)} {CSV}"


def cells(line: str) -> list[str]:
    """One row."""
    return [cell.strip() for cell in line.split(",")]


def is_lost(line: str) -> bool:
    """Whether the line says that a GPU no longer answers."""
    return bool(_LOST.search(line)) or line.count("[Unknown Error]") >= _ALL_CELLS


def lines_of(output: Output) -> list[str]:
    """The lines of a call that succeeded or lost a GPU, less warnings such as a bad infoROM's."""
    lines = output.lines if any(map(is_lost, output.lines)) else output.succeeded()
    return [line for line in lines if not line.startswith("WARNING")]


def table(output: Output, read: Callable[[list[str]], tuple[K, V]]) -> Rows[K, V]:
    """The rows of a query. `read` raises ValueError for cells that it does not know."""
    rows: Rows[K, V] = Rows()
    for line in lines_of(output):
        try:
            if is_lost(line):
                raise ValueError(line)
            key, value = read(cells(line))
            rows[key] = value
        except ValueError:
            rows.set_aside(line)
    return rows


def is_absent(cell: str) -> bool:
    """Whether the GPU does not have this feature, as opposed to failing to report it."""
    return cell.strip("[]").lower() in _ABSENT


def count(cell: str) -> int | None:
    """A number, or None for a feature that the GPU lacks."""
    return None if is_absent(cell) else whole_number(cell)


def flag(cell: str) -> bool | None:
    """Yes or no, which drivers spell in words or as a number, or None for a feature it lacks."""
    if cell in ("Yes", "Enabled", "No", "Disabled"):
        return cell in ("Yes", "Enabled")
    return None if is_absent(cell) else whole_number(cell) > 0


def gpu_list(indexes: Iterable[int]) -> str:
    """'GPU 3', 'GPUs 0, 1 and 4'."""
    names = [str(index) for index in sorted(set(indexes))]
    return f"GPU{'s' if len(names) > 1 else ''} {name_list(names, most=8)}"
