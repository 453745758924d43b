"""Reading the versioned TOML files that users write."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from efalaunch.errors import UsageError
from efalaunch.util.text import read_text

MAX_TOML_BYTES = 1 << 20
MAX_DEPTH = 32

_TOO_LONG = "has a whole number too large for 64 bits"

#: A key of over MAX_DEPTH parts, for which tomllib needs memory by the square of their number.
_PART = r"""[ \t]*+(?:[A-Za-z0-9_-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?m)(?:^|(?<=[\[{{,]))(?:{_PART}\.){{{MAX_DEPTH}}}")


def read_toml(path: Path, what: str, version: int) -> dict[str, Any]:
    """The file's table, less its optional `version` key."""
    import tomllib

    text = read_text(path, what, MAX_TOML_BYTES)
    too_deep = f"nests tables, lists or dotted keys more than {MAX_DEPTH} deep"
    if _LONG_KEY.search(text):
        raise _over_limit(path, what, too_deep)
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f"The {what} {path} is not valid TOML: {str(error)[-200:]}.",
            'Write each setting like name = "value", with straight quotes round text.',
        ) from None
    except RecursionError:
        raise _over_limit(path, what, too_deep) from None
    except ValueError:
        raise _over_limit(path, what, _TOO_LONG) from None
    level: list[Any] = [table]
    for _ in range(MAX_DEPTH + 1):
        if any(isinstance(value, int) and abs(value) >= 2**64 for value in level):
            raise _over_limit(path, what, _TOO_LONG)
        level = [inner for value in level for inner in _members(value)]
    if level:
        raise _over_limit(path, what, too_deep)
    found = table.pop("version", version)
    if found not in range(1, version + 1):
        raise UsageError(
            f"The {what} {path} has version {repr(found)[:40]}, "
            f"and this release reads version {version}.",
            "Upgrade efalaunch, or correct the version.",
        )
    return table


def _members(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _over_limit(path: Path, what: str, reason: str) -> UsageError:
    return UsageError(
        f"The {what} {path} {reason}.", "No setting needs that. Check that it is the right file."
    )


def unknown_key(path: Path, name: str, known: Iterable[str]) -> UsageError:
    """The refusal of a key, with the nearest that exists."""
    near = get_close_matches(name.lower()[:100], list(known), n=1)
    return UsageError(
        f"{path}: {name[:60]!r} is not a setting here.",
        f"Did you mean {near[0]}?" if near else "Remove it.",
    )
