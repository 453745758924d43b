"""What commands print: one JSON document or text on stdout, and progress on stderr."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from efalaunch.cli.progress import Status, open_progress, show_calls
from efalaunch.cli.streams import console
from efalaunch.errors import UsageError
from efalaunch.model.findings import Finding
from efalaunch.model.options import option
from efalaunch.util.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

SEVERITY_STYLES = {"error": "bold red", "warning": "yellow", "info": "cyan"}


@dataclass(frozen=True, kw_only=True)
class Output:
    """The flags that every command has."""

    json: bool = field(default=False, metadata=option("Print one JSON document."))
    query: str | None = field(
        default=None, metadata=option("Filter the JSON with JMESPath; implies --json.", "EXPR")
    )
    verbose: bool = field(default=False, metadata=option("Show every AWS call and remote command."))

    def __post_init__(self) -> None:
        # A bad query is refused now, not after the cluster has been paid for.
        if self.query is not None:
            _search(self.query, None)
        if self.verbose:
            show_calls()

    @property
    def wants_json(self) -> bool:
        """Whether stdout is for a program."""
        return self.json or self.query is not None

    def emit(self, document: Any, text: "Callable[[], RenderableType]") -> None:
        """Print the document, or else what `text` makes. No line is wrapped, so commands paste."""
        if self.wants_json:
            print(self._as_json(document, indent=2))
        elif isinstance(shown := text(), str):
            print(printable(shown).removesuffix("\n"))
        else:
            console().print(shown, soft_wrap=True)
        sys.stdout.flush()

    def emit_line(self, document: Any, text: str) -> None:
        """Print one of many documents on a line of its own, or else the text."""
        line = self._as_json(document) if self.wants_json else printable(text)
        print(line, flush=True)

    def _as_json(self, document: Any, indent: int | None = None) -> str:
        if self.query:
            document = _search(self.query, json.loads(json.dumps(document, default=_encode)))
        return json.dumps(document, default=_encode, indent=indent)

    def progress(self) -> AbstractContextManager[Status]:
        """Live on a terminal and plain lines elsewhere. Leave the block before you ask or emit."""
        return open_progress(plain=self.verbose)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns that are never cut or wrapped, so that ids can be copied and grepped."""
    cells = [
        ["-" if cell is None else " ".join(printable(str(cell)).split()) for cell in row]
        for row in (headers, *rows)
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in cells
    )


def findings_text(findings: Iterable[Finding], evidence_lines: int = 3) -> "RenderableType":
    """Each finding with some of its evidence and its remedy."""
    from rich.text import Text

    lines = []
    for finding in findings:
        severity = (f"{finding.severity}: ", SEVERITY_STYLES[finding.severity])
        lines.append(Text.assemble(severity, printable(f"{finding.summary} [{finding.id}]")))
        lines += [Text(f"    {printable(e)}", "dim") for e in finding.evidence[:evidence_lines]]
        if finding.remedy:
            lines.append(Text(f"    {printable(finding.remedy)}"))
    return Text("\n").join(lines)


def _encode(value: Any) -> Any:
    if isinstance(value, Finding):
        return value.to_json()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _search(query: str, document: Any) -> Any:
    import jmespath
    from jmespath import exceptions

    try:
        return jmespath.search(query, document)
    except (ValueError, TypeError, RecursionError) as error:
        if document is None and isinstance(error, exceptions.JMESPathTypeError):
            return None
        raise UsageError(
            f"--query cannot be used: {str(error)[:300]}",
            "Write JMESPath, such as \"nodes[?status=='bad'].name\".",
        ) from None
