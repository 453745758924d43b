"""NCCL and libfabric settings that every job on the node inherits."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from efalaunch.checks.catalog.network import NETWORK, VIRTUAL
from efalaunch.checks.check import Check, Subject, warning
from efalaunch.checks.readings import Output, Reading
from efalaunch.diagnosis import observations
from efalaunch.diagnosis.job import Job
from efalaunch.diagnosis.settings import judge_settings
from efalaunch.model.findings import Finding
from efalaunch.util.text import name_list

_INTERFACE = "NCCL_SOCKET_IFNAME"
_PREFIXES = "NCCL_|FI_|OFI_NCCL_|RDMAV_"
_SETTING = re.compile(rf"(.+?):((?:{_PREFIXES})\w*)=(.*)")

# Only these names leave the node, since the rest of an environment may hold secrets. In the output
# of `env`, a line inside another variable's value would pass for a setting. The files are in NCCL's
# order: it never overwrites a variable that is already set.
_COMMAND = rf"""
awk 'BEGIN {{
  for (name in ENVIRON) if (name ~ /^({_PREFIXES})[A-Za-z0-9_]*$/) {{
    value = ENVIRON[name]; gsub(/\n/, " ", value)
    print "environment:" name "=" value
  }}
}}' || exit
set -- /dev/null
for file in "${{NCCL_CONF_FILE:-$HOME/.nccl.conf}}" "$R/etc/nccl.conf"; do
  [ -f "$file" ] && [ -r "$file" ] && set -- "$@" "$file"
done
[ $# = 1 ] || grep -aE '^({_PREFIXES})[A-Za-z0-9_]*=' "$@" || [ $? = 1 ]
"""


class Setting(NamedTuple):
    """A variable, and the file or environment that sets it."""

    name: str
    value: str
    source: str


def _parse(output: Output) -> tuple[Setting, ...]:
    """The settings in force."""
    settings: dict[str, Setting] = {}
    for line in output.succeeded():
        if not (found := _SETTING.fullmatch(line)):
            raise output.unreadable(line)
        settings.setdefault(found[2], Setting(found[2], found[3].strip(), found[1]))
    return tuple(sorted(settings.values()))


SETTINGS = Reading("settings", "the search for settings", _COMMAND, _parse)


@lru_cache(maxsize=64)
def _by_the_rules(settings: tuple[Setting, ...]) -> tuple[Finding, ...]:
    """What `diagnose` says of these settings, but for those that are merely not needed."""
    given = [
        observations.Setting(name, value, f"{source}: {name}={value}", "file")
        for name, value, source in settings
    ]
    findings = judge_settings(given, Job(observations.Observations(), None))
    return tuple(
        replace(finding, blames=finding.severity == "error")
        for finding in findings
        if finding.severity != "info"
    )


def _selects(value: str, interface: str) -> bool:
    """NCCL's syntax: a list of prefixes, of exact names after `=`, or of exclusions after `^`."""
    names = value.removeprefix("^")
    listed = [name.partition(":")[0] for name in names.removeprefix("=").split(",") if name]
    matches = interface in listed if names.startswith("=") else interface.startswith(tuple(listed))
    return not listed or matches != value.startswith("^")


def _judge(node: Subject) -> Iterator[Finding]:
    settings, network = node.probe[SETTINGS], node.probe.get(NETWORK)
    yield from _by_the_rules(tuple(s for s in settings if s.name != _INTERFACE))
    # Here the node's interfaces are known, so the choice can be judged against them.
    for name, value, source in settings:
        if name == _INTERFACE and network:
            names = network.names
            if not any(_selects(value, each) for each in names if not each.startswith(VIRTUAL)):
                yield warning(
                    "setting-harmful",
                    f"{name}={value[:100]} selects no interface that other nodes can reach.",
                    "Unset it, or use ^docker,lo,veth. efalaunch's own tests override it.",
                    [f"{source}: {name}={value}", f"interfaces: {name_list(names, 8)}"],
                )


HARMFUL = Check(
    "NCCL's settings",
    (SETTINGS, NETWORK),
    _judge,
    {
        "setting-harmful": "Error: `nccl.conf` or the environment rules EFA out. Warning: it slows "
        "or endangers jobs, by the rules of `diagnose`, or names an absent interface.",
        "setting-misspelt": "Warning: a variable is a slip away from a real one.",
    },
)
