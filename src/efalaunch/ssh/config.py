"""Reading ssh_config. paramiko does the matching; Include and a few of its gaps are filled here."""

import glob
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import paramiko

from efalaunch.errors import UsageError
from efalaunch.util.paths import expand_path
from efalaunch.util.text import read_text

USER_CONFIG = Path("~/.ssh/config")
SYSTEM_CONFIG = Path("/etc/ssh/ssh_config")

# OpenSSH's own limit, which also ends a file that includes itself.
_MOST_NESTED = 16
_SETTING = re.compile(r"\s*(\w+)(?:\s*=\s*|\s+)(\S.*?)\s*$")
_USED = frozenset(
    [
        "connecttimeout",
        "globalknownhostsfile",
        "hostkeyalias",
        "hostname",
        "identitiesonly",
        "identityfile",
        "port",
        "proxycommand",
        "proxyjump",
        "stricthostkeychecking",
        "user",
        "userknownhostsfile",
    ]
)


def load_config(chosen: Path | None) -> paramiko.SSHConfig:
    """The chosen file alone, as with `ssh -F`; else the user's and then the system's."""
    defaults = [USER_CONFIG.expanduser(), SYSTEM_CONFIG]
    files = [chosen] if chosen else [path for path in defaults if os.access(path, os.R_OK)]
    lines: list[str] = []
    for path in files:
        base = (SYSTEM_CONFIG if path == SYSTEM_CONFIG else USER_CONFIG).expanduser().parent
        lines += ["Host *", *_flatten(path, base, "", 0)]
    try:
        return paramiko.SSHConfig.from_text("\n".join(lines))
    except paramiko.ConfigParseError as error:
        raise UsageError(f"Cannot read {files[0]}: {error}.", "Correct it.") from None


def _flatten(path: Path, base: Path, outer: str, depth: int) -> Iterator[str]:
    """The lines that matter, each block as a Match that adds the conditions of its Include."""
    if depth > _MOST_NESTED:
        raise UsageError(f"Include lines nest too deeply at {path}.", "Look for a loop.")
    conditions = outer
    for keyword, value, words in _settings(path):
        if keyword in ("host", "match"):
            conditions = f"{outer} {_conditions(keyword, words)}"
            yield _header(conditions)
        elif keyword == "include":
            for pattern in words:
                for name in sorted(glob.glob(str(base / expand_path(pattern)))):  # noqa: PTH207
                    if Path(name).is_file():
                        yield from _flatten(Path(name), base, conditions, depth + 1)
            yield _header(conditions)
        elif keyword in ("proxycommand", "proxyjump"):
            # Whichever comes first wins, so they share a key; this also stops paramiko's expansion.
            yield f"proxy {keyword} {value if keyword == 'proxycommand' else words[0]}"
        elif keyword.endswith("knownhostsfile"):
            yield f"{keyword} {shlex.join(words)}"
        elif keyword in _USED:
            yield f"{keyword} {words[0]}"


def _settings(path: Path) -> Iterator[tuple[str, str, list[str]]]:
    for number, line in enumerate(read_text(path, "SSH config").split("\n"), 1):
        found = _SETTING.match(line)
        keyword = found[1].lower() if found else ""
        if not found or keyword not in {*_USED, "host", "match", "include"}:
            continue
        try:
            words = [found[2]] if keyword == "proxycommand" else _words(found[2])
        except ValueError:
            words = []
        if not words or not words[0]:
            raise UsageError(f"Line {number} of {path} is not a setting.", "Check its quotes.")
        yield keyword, found[2], words


def _words(value: str) -> list[str]:
    """Split as ssh does, where only a word that starts with # starts a comment."""
    lexer = shlex.shlex(value, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    words = []
    for word in lexer:
        if word.startswith("#"):
            break
        words.append(word)
    return words


def _conditions(keyword: str, words: list[str]) -> str:
    if keyword == "host":
        return shlex.join(["originalhost", ",".join(words)])
    # paramiko lets a criterion that it does not know match every host.
    if any(word.lower().lstrip("!") in ("localnetwork", "tagged") for word in words):
        return "originalhost !*"
    return shlex.join(word for word in words if word.lower() != "all")


def _header(conditions: str) -> str:
    return f"Match {conditions}" if conditions.strip() else "Host *"
