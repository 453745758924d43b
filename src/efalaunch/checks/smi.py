"""Asking nvidia-smi, and reading its tables."""

from collections.abc import Iterable

from efalaunch.checks.readings import Output, whole_number
from efalaunch.util.text import name_list

CSV = "--format=csv,noheader,nounits"

_ABSENT = {"n/a", "not supported"}


def query(*fields: str, of: str = "gpu") -> str:
    """The command for a table. One field that the driver lacks fails it all, so keep them apart."""
    return f"nvidia-smi --query-{of}={','.join(fields)} {CSV}"


def cells(line: str) -> list[str]:
    """One row."""
    return [cell.strip() for cell in line.split(",")]


def table(output: Output, columns: int) -> list[list[str]]:
    """The rows of a query that succeeded, without warnings such as that of a corrupt infoROM."""
    rows = [cells(line) for line in output.succeeded() if not line.startswith("WARNING")]
    if any(len(row) != columns for row in rows):
        raise output.unreadable()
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
