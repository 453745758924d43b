"""Turn a plain function into a command, with flags for each options dataclass that it takes."""

import dataclasses
import inspect
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer

from efalaunch.cli import settings
from efalaunch.cli.arguments import ClusterName, ConfiguredName
from efalaunch.cli.ending import guarded
from efalaunch.cli.help import HEADINGS, HelpfulCommand
from efalaunch.cli.output import Output
from efalaunch.errors import UsageError
from efalaunch.model.options import AwsOptions

Command = Callable[..., int | None]

_KEYWORD = inspect.Parameter.KEYWORD_ONLY
_CONFIGURED_NAME = inspect.Parameter(
    "configured_name", _KEYWORD, default=None, annotation=ConfiguredName
)
#: Flags that say which nodes are meant, so that a name in the settings does not apply.
_IN_PLACE_OF_NAME = ("all", "hosts", "slurm", "kubernetes")
_CONFIG = inspect.Parameter(
    "config",
    _KEYWORD,
    default=None,
    annotation=Annotated[
        Path | None,
        typer.Option(
            "--config",
            metavar="FILE",
            help="Read settings from this file. Default: ./efalaunch.toml.",
            is_eager=True,
            callback=settings.supply_defaults,
        ),
    ],
)


def declare(app: typer.Typer, name: str, function: Command) -> None:
    """Add the function to the app as a command."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(function, eval_str=True).parameters.values():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            parameters += [_flag(parameter, f) for f in _settings_of(parameter.annotation)]
        else:
            parameters.append(parameter.replace(kind=_KEYWORD))
        if parameter.annotation == ClusterName:
            parameters.append(_CONFIGURED_NAME)

    def command(**values: Any) -> None:
        del values["config"]
        _apply_configured_name(values)
        typed = {key: _take(values, key, group) for key, group in groups.items()}
        json = any(groups[key] is Output and given["json"] for key, given in typed.items())

        def call() -> int | None:
            return function(**values, **{key: _build(groups[key], typed[key]) for key in groups})

        account = [given for key, given in typed.items() if groups[key] is AwsOptions]
        flags = [f"--{k}={v}" for given in account for k, v in given.items() if v]
        raise typer.Exit(guarded(call, json=json, account_flags=shlex.join(flags)))

    parameters.append(_CONFIG)
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    text = _help(function)
    app.command(name, cls=HelpfulCommand, help=text, short_help=text.partition("\n")[0])(command)


def _apply_configured_name(values: dict[str, Any]) -> None:
    configured = values.pop(_CONFIGURED_NAME.name, None)
    otherwise = any(v for key, v in values.items() if key.rpartition("__")[2] in _IN_PLACE_OF_NAME)
    if configured is not None and values["name"] is None and not otherwise:
        values["name"] = configured


def _help(function: Command) -> str:
    """The docstring, with its examples marked as not to be rewrapped."""
    text = inspect.getdoc(function) or ""
    prose, found, examples = text.partition("\n\nExample")
    if not found:
        return text
    return f"{prose}\n\n\b\nExample" + examples.replace("\n\n", "\n")


def _settings_of(group: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(group) if "help" in field.metadata]


def _flag_name(field: dataclasses.Field[Any]) -> str:
    return "--" + field.name.replace("_", "-")


def _flag(group: inspect.Parameter, field: dataclasses.Field[Any]) -> inspect.Parameter:
    kind: Any = field.type
    default = inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default
    names = [_flag_name(field)]
    if field.metadata["parse"]:
        kind = str | None
    elif get_origin(kind) is tuple:
        kind, default = list[get_args(kind)[0]] | None, None  # type: ignore[misc]
    elif field.name == "verbose":
        names.append("-v")
    elif kind is bool and field.name != "json":
        # The negative lets a flag overrule a variable or the config file.
        names = [f"{names[0]}/--no-{names[0][2:]}"]
    declared = typer.Option(
        *names,
        help=field.metadata["help"],
        metavar=field.metadata["metavar"],
        show_default=isinstance(default, str),
        case_sensitive=False,
        rich_help_panel=HEADINGS.get(field.name) or HEADINGS.get(group.annotation.__name__),
    )
    return inspect.Parameter(
        f"{group.name}__{field.name}",
        _KEYWORD,
        default=default,
        annotation=Annotated[kind, declared],
    )


def _take(values: dict[str, Any], key: str, group: Any) -> dict[str, Any]:
    return {field.name: values.pop(f"{key}__{field.name}") for field in _settings_of(group)}


def _build(group: Any, given: dict[str, Any]) -> Any:
    values = {}
    for field in _settings_of(group):
        value = given[field.name]
        if value is None:
            continue
        if field.metadata["parse"]:
            try:
                value = field.metadata["parse"](value)
            except UsageError as error:
                raise UsageError(f"{_flag_name(field)}: {error.message}", error.remedy) from None
        values[field.name] = tuple(value) if isinstance(value, list) else value
    return group(**values)
