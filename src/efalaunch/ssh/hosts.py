"""Anyone's cluster: a file of hosts, reached as `ssh` would reach them."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from efalaunch.errors import UsageError
from efalaunch.model.cluster import Node
from efalaunch.model.options import MAX_NODES, AccessOptions
from efalaunch.model.progress import Progress
from efalaunch.ssh.addresses import Address, TooManyHostsError, expand_ranges, parse_address
from efalaunch.ssh.fleet import Fleet
from efalaunch.ssh.identity import Keyring
from efalaunch.ssh.resolver import Resolver
from efalaunch.ssh.scope import Scope
from efalaunch.util.text import read_text

log = logging.getLogger("efalaunch.ssh")

MAX_HOSTS_FILE_BYTES = 1 << 20
# Names before duplicates are dropped: a Slurm hostfile has a line for each GPU.
_MOST_MENTIONS = 200 * MAX_NODES
_LONGEST_WORD = 20_000

# What Open MPI and DeepSpeed allow after a host. Only the login's user and port matter to us.
_ATTRIBUTE = re.compile(
    r"(?<!\S)(slots|max[-_]slots|slots[-_]max|count|cpu|port|user[-_]?name) ?= ?(\S+)", re.I
)
# Commas part hosts too, except within a range.
_WORD = re.compile(r"(?:\[[^\[\]\s]*\]|[^\s,])+")


def read_hosts(path: Path) -> list[Node]:
    """The distinct hosts of a file, in order. Name and address are each host as written."""
    text = read_text(path, "hosts file", MAX_HOSTS_FILE_BYTES)
    found: dict[tuple[str, int], str] = {}
    mentions = 0
    for number, line in _distinct_lines(text):
        try:
            for written in _hosts_on(line):
                address = parse_address(written)
                found.setdefault((address.host.lower().rstrip("."), address.port or 22), written)
                mentions += 1
                if len(found) > MAX_NODES or mentions > _MOST_MENTIONS:
                    raise TooManyHostsError
        except TooManyHostsError:
            raise UsageError(
                f"{path} lists more than the limit of {MAX_NODES:,} hosts.", "Split it."
            ) from None
        except ValueError:
            raise UsageError(
                f"Line {number} of {path} is not a host: {line[:80]!r}.",
                "Write HOST, USER@HOST:PORT, `HOST slots=8` or a range such as gpu-[01-64].",
            ) from None
    if not found:
        raise UsageError(f"{path} lists no hosts.", "Write one on each line.")
    return [Node(written, written) for written in found.values()]


def _distinct_lines(text: str) -> Iterator[tuple[int, str]]:
    seen = {""}
    for number, raw in enumerate(text.replace("\ufeff", "").split("\n"), 1):
        line = " ".join(raw.partition("#")[0].split())
        if line not in seen:
            seen.add(line)
            yield number, line


def _hosts_on(line: str) -> Iterator[str]:
    attributes = {key.lower()[:4]: value for key, value in _ATTRIBUTE.findall(line)}
    user = f"{attributes['user']}@" if "user" in attributes else ""
    port = f":{attributes['port']}" if "port" in attributes else ""
    words = _WORD.findall(_ATTRIBUTE.sub("", line))
    # A number alone is a count of slots or a broken range, though a resolver would dial it.
    if not words or any(word.isdecimal() or len(word) > _LONGEST_WORD for word in words):
        raise ValueError(line)
    for word in words:
        for name in expand_ranges(word, MAX_NODES):
            yield user + name + port


def open_hosts(
    nodes: Sequence[Node], access: AccessOptions, progress: Progress | None = None
) -> Fleet:
    """A shell on these hosts. Mistakes in keys or config are raised now; nothing is dialled yet."""
    scope, keyring = Scope(), Keyring()
    scope.add(keyring.close)
    resolver = Resolver(access, scope, keyring, progress.warn if progress else log.warning)
    endpoints = {node.name: resolver.node(_address(node)) for node in nodes}
    if not any(endpoint.identities.keys() for endpoint in endpoints.values()):
        for endpoint in endpoints.values():
            endpoint.identities.require("Give --ssh-key FILE, or load a key with ssh-add.")
    return Fleet(endpoints, scope)


def _address(node: Node) -> Address:
    try:
        return parse_address(node.address)
    except ValueError:
        raise UsageError(
            f"{node.address[:80]!r} is not a host.", "Write it as [USER@]HOST[:PORT]."
        ) from None
