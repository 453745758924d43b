"""`efalaunch cp`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated

import typer

import efalaunch
from efalaunch.cli.arguments import ConfiguredName, Nodes
from efalaunch.cli.output import Output
from efalaunch.cli.streams import say
from efalaunch.model.options import AccessOptions, AwsOptions, option
from efalaunch.util.durations import parse_duration
from efalaunch.util.text import name_list, plural

if TYPE_CHECKING:
    from efalaunch.api.cp import Copied


@dataclass(frozen=True, kw_only=True)
class CopyOptions:
    """How long a copy may take."""

    timeout: float | None = field(
        default=None,
        metadata=option("End a transfer after this long. Default: 1d.", "DURATION", parse_duration),
    )


def cp(
    options: CopyOptions,
    aws: AwsOptions,
    access: AccessOptions,
    output: Output,
    words: Annotated[list[str] | None, typer.Argument(metavar="[NAME] SOURCE... DEST")] = None,
    node: Nodes = None,
    configured: ConfiguredName = None,
) -> int:
    """Copy files and folders to all nodes, or from them, and exit 1 if that fails for any.

    A path on the nodes starts with a colon, and is relative to the home folder. What you send
    crosses your own link once. What you fetch goes into a folder for each node, unless --node
    names just one.

    Example:
      efalaunch cp train src data.tar :
      efalaunch cp ':logs/*.log' logs
      efalaunch cp --node 0 :checkpoints/latest .
    """
    words = words or []
    name, paths = (words[0], words[1:]) if _starts_with_name(words, aws) else (configured, words)
    with output.progress() as progress:
        result = efalaunch.cp(
            name,
            paths[:-1],
            paths[-1] if paths else "",
            node=node or None,
            timeout=options.timeout,
            access=access,
            aws=aws,
            progress=progress,
        )
    output.emit(result.to_json(), lambda: _summary(result))
    for failed in result.failed:
        say(f"{failed}: {result.nodes[failed].error}")
    if result.failed:
        nodes = plural(len(result.nodes), "node")
        say(f"Failed on {len(result.failed)} of {nodes}: {name_list(result.failed, 12)}.")
    return result.exit_code


def _starts_with_name(words: Sequence[str], aws: AwsOptions) -> bool:
    """A word that could be a file or a cluster is the cluster, if there is one of that name."""
    if len(words) < 3 or not re.fullmatch(r"[A-Za-z0-9][\w.-]*", words[0]):
        return False
    if words[1].startswith(":") or not (os.path.lexists(words[0]) or "." in words[0]):
        return True
    from efalaunch.api.cp import is_cluster

    return is_cluster(words[0], aws)


def _summary(result: "Copied") -> str:
    good = [receipt for receipt in result.nodes.values() if receipt.ok]
    sent = result.direction == "to-nodes"
    counted = good[:1] if sent else good
    files = plural(sum(receipt.files for receipt in counted), "file")
    size = plural(sum(receipt.bytes for receipt in counted), "byte")
    return f"Copied {files} ({size}) {'to' if sent else 'from'} {plural(len(good), 'node')}."
