"""Reads variables from `env` output, nccl.conf, a shell script, JSON or a Dockerfile."""

import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from efalaunch.diagnosis.citation import cite
from efalaunch.diagnosis.observations import Setting
from efalaunch.errors import UsageError
from efalaunch.util.text import printable, read_text

_NAME = r"[A-Za-z_]\w{0,99}"
_ASSIGNMENT = re.compile(rf"({_NAME})=(.*)", re.DOTALL)
_PLAIN_LINE = re.compile(rf"({_NAME}) *= *(.*)")
#: A member of a JSON object, copied without its braces.
_MEMBER = re.compile(rf'"({_NAME})" *: *(.*?),?')
_DOCKER_ENV = re.compile(r"ENV\s+|env\s+(?=\w+\s)")
#: An assignment with more after it. In the output of `env`, `A=b;c` is one value.
_SHELL_LINE = re.compile(rf"""{_NAME}=(?:"[^"]*"|'[^']*'|[^\s"']*);?\s+[^#\s]""")
_BEFORE_ASSIGNMENTS = {"export", "env", "sudo", "then", "do", "else", "RUN", "-x", "-e", "--env"}
_MAX_LINE = 20_000


def read_env_file(path: Path) -> list[Setting]:
    """The variables of a file, each with its last value. Cited lines hold that variable only."""
    text = read_text(path, "settings file")
    as_json = text.lstrip().startswith(("{", "[{", '["', "[\n"))
    pairs = _from_json(text, path) if as_json else _from_lines(text)
    settings = {
        name: Setting(
            name, value.strip(), cite(f"{printable(str(path))}:{line}", f"{name}={value}"), "file"
        )
        for name, value, line in pairs
    }
    if not (settings or as_json or re.search(r"(?im)^FROM ", text)) and any(_joined_lines(text)):
        raise UsageError(
            f"The settings file {path} sets no variable.",
            "Give the output of `env`, an nccl.conf, a JSON object or a Dockerfile.",
        )
    return list(settings.values())


def _from_lines(text: str) -> Iterator[tuple[str, str, int]]:
    for number, line in _joined_lines(text):
        plain = _PLAIN_LINE.fullmatch(line) or _MEMBER.fullmatch(line)
        if docker := _DOCKER_ENV.match(line):
            words = _words(line[docker.end() :])
            if words and "=" not in words[0]:
                words = [f"{words[0]}={' '.join(words[1:])}"]  # the older "ENV NAME value"
            yield from ((name, value, number) for name, value in _assigned(words))
        elif plain and not _SHELL_LINE.match(line):
            yield plain[1], plain[2].partition(" #")[0].strip().strip("\"'"), number
        else:
            yield from ((name, value, number) for name, value in _assigned(_words(line)))


def _assigned(words: list[str]) -> Iterator[tuple[str, str]]:
    """The assignments before each command, and those that `export`, `env` or `-x` is given."""
    expected = True
    for word in words:
        if expected and (match := _ASSIGNMENT.fullmatch(word)):
            yield match[1], match[2]
        else:
            expected = word in _BEFORE_ASSIGNMENTS or set(word) <= set(";&|(")


def _joined_lines(text: str) -> Iterator[tuple[int, str]]:
    """Lines with their continuations, and without comments."""
    first, held = 0, ""
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line.startswith("#") or not line:
            continue
        first = first if held else number
        held = (held + " " + line.removesuffix("\\"))[:_MAX_LINE]
        if not line.endswith("\\"):
            yield first, held.strip()
            held = ""
    if held:
        yield first, held.strip()


def _words(text: str) -> list[str]:
    lexer = shlex.shlex(text, posix=True, punctuation_chars=";&|")
    lexer.whitespace_split = True
    try:
        return list(lexer)
    except ValueError:
        return text.split()


def _from_json(text: str, path: Path) -> Iterator[tuple[str, str, int]]:
    try:
        pairs = list(_pairs(json.loads(text)))
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"The settings file {path} is not valid JSON: {error}.", "Correct it."
        ) from None
    lines: dict[str, int] = {}
    for number, line in enumerate(text.split("\n"), 1):
        lines |= dict.fromkeys(re.findall(rf'"({_NAME})["=]', line), number)
    return ((name, value, lines.get(name, 1)) for name, value in pairs)


def _pairs(data: Any) -> Iterator[tuple[str, str]]:
    """At any depth: an object, Docker's NAME=value strings, or Kubernetes' name and value."""
    if isinstance(data, list):
        for item in data:
            yield from _pairs(item)
    elif isinstance(data, str) and (match := _ASSIGNMENT.fullmatch(data)):
        yield match[1], match[2]
    elif isinstance(data, dict) and isinstance(data.get("name"), str) and "value" in data:
        yield from _pairs({data["name"]: data["value"]} if data["name"] != "name" else None)
    elif isinstance(data, dict):
        for name, value in data.items():
            if isinstance(value, dict | list):
                yield from _pairs(value)
            elif value is not None and re.fullmatch(_NAME, name):
                yield name, str(value)
