"""Where a setting comes from when its flag is absent: EFALAUNCH_*, then efalaunch.toml."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import typer

from efalaunch.cli.ending import report_error
from efalaunch.errors import UsageError
from efalaunch.util.paths import expand_path
from efalaunch.util.tomlfile import read_toml, unknown_key

FILE_NAME = "efalaunch.toml"
FORMAT_VERSION = 1

# `down --all` is too destructive to come from anywhere but the command line.
_NOT_SETTINGS = {"all", "config", "help"}


def supply_defaults(ctx: typer.Context, value: Path | None) -> Path | None:
    """Give the command that is being parsed its defaults. `value` is --config."""
    if ctx.resilient_parsing:
        return value
    root = ctx.find_root()
    # Flags typed before the command's name, as the AWS CLI allows.
    early = {key: given for key, given in root.params.items() if given}
    options = _options(ctx.command)
    try:
        chosen = _from_file(value or early.get("config"), root.command, ctx.command)
        chosen |= _from_environment(options) | early
    except UsageError as error:
        report_error(error, json=False)
        raise typer.Exit(error.exit_code) from None
    ctx.default_map = {options[key].name: chosen[key] for key in options if key in chosen}
    return value


def _options(command: Any) -> dict[str, Any]:
    """A command's options by key: --ssh-port is ssh_port."""
    found = {
        _key(max(parameter.opts, key=len).lstrip("-")): parameter
        for parameter in command.params
        if parameter.param_type_name == "option"
    }
    return {key: option for key, option in found.items() if key not in _NOT_SETTINGS}


def _key(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def _leaves(command: Any) -> Iterator[Any]:
    children = getattr(command, "commands", None)
    if children is None:
        yield command
    else:
        for child in children.values():
            yield from _leaves(child)


def _from_environment(options: Mapping[str, Any]) -> dict[str, Any]:
    """A repeatable option takes one value a line, since its values may hold commas and spaces."""
    found: dict[str, Any] = {}
    for key, option in options.items():
        text = os.environ.get(f"EFALAUNCH_{key.upper()}", "").strip()
        if text and not _meant_for_others(text, option):
            lines = [line.strip() for line in text.splitlines() if line.strip()]
            found[key] = lines if option.multiple else text
    return found


def _from_file(named: Path | None, root: Any, command: Any) -> dict[str, Any]:
    path = expand_path(named or os.environ.get("EFALAUNCH_CONFIG") or FILE_NAME)
    if not (named or os.environ.get("EFALAUNCH_CONFIG") or path.exists()):
        return {}
    return _read_table(read_toml(path, "config file", FORMAT_VERSION), path, root, command)


def _read_table(table: Mapping[str, Any], path: Path, scope: Any, command: Any) -> dict[str, Any]:
    """Check a table and all below it, and return what applies to the command."""
    known = {key: option for leaf in _leaves(scope) for key, option in _options(leaf).items()}
    sections = getattr(scope, "commands", {})
    applies = _options(command) if any(leaf is command for leaf in _leaves(scope)) else {}
    general: dict[str, Any] = {}
    specific: dict[str, Any] = {}
    for name, value in table.items():
        key = _key(name)
        if isinstance(value, dict) and key in sections:
            specific |= _read_table(value, path, sections[key], command)
        elif key not in known:
            raise unknown_key(path, name, [k.replace("_", "-") for k in (*known, *sections)])
        elif key in applies and not _meant_for_others(value, applies[key]):
            general[key] = _as_typed(value, name, path, applies[key])
    return general | specific


def _meant_for_others(value: Any, option: Any) -> bool:
    """`--env` is a file to `diagnose`, and KEY=VALUE to the commands that run tests."""
    variables = isinstance(value, list | dict) or re.match(r"\w+=", str(value))
    return bool(variables) and (option.name, option.metavar) == ("env", "FILE")


def _as_typed(value: Any, name: str, path: Path, option: Any) -> Any:
    """A TOML value as the text that a flag would have given."""
    if isinstance(value, dict) and option.multiple:
        value = [f"{key}={item}" for key, item in value.items()]
    items = value if isinstance(value, list) and option.multiple else [value]
    if any(isinstance(item, list | dict) for item in items) or (
        isinstance(value, bool) and not option.is_flag
    ):
        raise UsageError(
            f"{path}: {name} cannot be {str(value)[:60]}.",
            f"Give what you would type after {max(option.opts, key=len)}.",
        )
    texts = [str(item) for item in items]
    if option.metavar in ("FILE", "DIR"):
        texts = [str(path.parent / expand_path(text)) for text in texts]
    return texts if option.multiple else texts[0]
