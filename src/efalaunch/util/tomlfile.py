"""Reading the versioned TOML files that users write."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from efalaunch.errors import UsageError
from efalaunch.util.text import read_text

MAX_TOML_BYTES = 1 << 20


def read_toml(path: Path, what: str, version: int) -> dict[str, Any]:
    """The file's table, less its optional `version` key."""
    import tomllib

    try:
        table = tomllib.loads(read_text(path, what, MAX_TOML_BYTES))
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"The {what} {path} is not valid TOML: {error}.",
            'Write each setting like name = "value", with straight quotes round text.',
        ) from None
    found = table.pop("version", version)
    if found not in range(1, version + 1):
        raise UsageError(
            f"The {what} {path} has version {found!r}, and this release reads version {version}.",
            "Upgrade efalaunch, or correct the version.",
        )
    return table


def unknown_key(path: Path, name: str, known: Iterable[str]) -> UsageError:
    """The refusal of a key, with the nearest that exists."""
    near = get_close_matches(name.lower()[:100], list(known), n=1)
    return UsageError(
        f"{path}: {name[:60]!r} is not a setting here.",
        f"Did you mean {near[0]}?" if near else "Remove it.",
    )
