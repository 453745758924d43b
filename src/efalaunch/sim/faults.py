"""The faults that can be injected, and how `--fault` spells them."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass

NODE_FAULTS = (
    "efa-missing", "gpu-missing", "xid", "ecc", "row-remap", "nvlink", "fabric-manager",
    "version-drift", "slow-node", "slow-rail", "throttle", "gdr-off", "plugin-missing",
    "wrong-results", "hang", "flaky", "unreachable", "dies-pending", "conda-denied",
    "drop-connections", "dies", "freezes", "disk-full", "disk-fills", "garbage", "endless-output",
    "garbage-ranks", "endless-ranks", "no-datasource", "scheduled-event", "status-impaired",
    "slow-gpu", "slow-hbm", "silent-corruption",
)  # fmt: skip
ACCOUNT_FAULTS = (
    "no-egress-rule", "no-capacity", "quota", "api-throttle", "lost-reply", "eventual-consistency",
)  # fmt: skip
KINDS = (*NODE_FAULTS, "bad-path", *ACCOUNT_FAULTS)

_ZONE = re.compile(r"[a-z]{2}(-[a-z]+)+-\d[a-z]|[a-z]+\d-az\d", re.ASCII)
_INDEX = re.compile(r"\d{1,6}", re.ASCII)


@dataclass(frozen=True)
class Fault:
    """One `--fault`. With no indexes or zones, it applies to all."""

    kind: str
    indexes: frozenset[int] = frozenset()
    zones: frozenset[str] = frozenset()


def parse_fault(text: str) -> Fault:
    """Read `KIND[@N[,N...]]`. A ValueError says what is wrong and what to write."""
    kind, at, rest = (part.strip() for part in text.lower().partition("@"))
    if kind not in KINDS:
        close = difflib.get_close_matches(kind, KINDS, 1)
        advice = f"Did you mean {close[0]}?" if close else f"The kinds are {', '.join(KINDS)}."
        raise ValueError(f"{kind[:60]!r} is not a fault. {advice}")
    targets = [target.strip() for target in rest.split(",")] if at else []
    if kind == "no-capacity":
        if not all(_ZONE.fullmatch(target) for target in targets):
            raise ValueError(f"{rest[:60]!r} is not a zone. Write no-capacity@us-east-1a.")
        return Fault(kind, zones=frozenset(targets))
    if kind in ACCOUNT_FAULTS and targets:
        raise ValueError(f"{kind} applies to the whole account. Leave out the @.")
    if not all(_INDEX.fullmatch(target) for target in targets):
        raise ValueError(f"{rest[:60]!r} is not a list of node numbers. Write {kind}@0,3.")
    indexes = frozenset(map(int, targets))
    if kind == "bad-path" and len(indexes) != 2:
        raise ValueError("bad-path lies between two different nodes. Write bad-path@0,3.")
    return Fault(kind, indexes)


def node_faults(faults: Iterable[Fault], index: int) -> frozenset[str]:
    """The kinds that the instance launched at this index has."""
    return frozenset(
        fault.kind
        for fault in faults
        if fault.kind in NODE_FAULTS and (not fault.indexes or index in fault.indexes)
    )


def bad_paths(faults: Iterable[Fault], index: int) -> frozenset[int]:
    """The launch indexes to which this one's path is slow."""
    pairs = [f.indexes for f in faults if f.kind == "bad-path" and index in f.indexes]
    return frozenset(other for pair in pairs for other in pair if other != index)
