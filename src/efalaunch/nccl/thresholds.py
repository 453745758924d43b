"""Bandwidth floors. The built-in ones derive from line rate and are provisional."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from efalaunch.errors import UsageError
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.nccl.catalog import BENCHMARKS, Benchmark, link_rate
from efalaunch.util.tomlfile import read_toml, unknown_key

FORMAT_VERSION = 1
#: A user's floor under this share of the built-in one is likelier a slip than a choice.
IMPLAUSIBLE = 0.5


@dataclass(frozen=True)
class Floor:
    """Bus bandwidths in GB/s, under which a test fails and under which it warns."""

    fail: float
    warn: float
    provisional: bool


@dataclass(frozen=True)
class Thresholds:
    """What a thresholds file set. Empty, it stands for the built-in floors."""

    #: GB/s by test name.
    floors: dict[str, float] = field(default_factory=dict)
    #: Shares of the link rate by test name.
    fractions: dict[str, float] = field(default_factory=dict)
    #: A node or pair under this share of its peers is a suspect.
    suspect_below: float = 0.90
    warn_below: float = 0.95

    def floor(
        self, benchmark: Benchmark, hardware: Hardware | None, nodes: int, bandwidth_share: float
    ) -> Floor | None:
        """The floor for one job, lowered by the share of its time that latency must take."""
        if benchmark.name in self.floors:
            return Floor(self.floors[benchmark.name], self.floors[benchmark.name], False)
        rate = link_rate(benchmark, hardware, nodes)
        if rate is None or hardware is None:
            return None
        if benchmark.name in self.fractions:
            chosen = rate * self.fractions[benchmark.name]
            return Floor(chosen, chosen, False)
        fail, warn = _built_in(benchmark, hardware, nodes)
        return Floor(rate * bandwidth_share * fail, rate * bandwidth_share * warn, True)

    def doubts(self, hardware: Hardware | None, nodes: int) -> list[Finding]:
        """A warning for each floor in the file that is so low that a faulty cluster would pass."""
        found = []
        for name, benchmark in BENCHMARKS.items():
            size = {"node": 1, "pair": 2, "cluster": max(nodes, 2)}[benchmark.scope]
            own = self.floor(benchmark, hardware, size, 1)
            usual = Thresholds().floor(benchmark, hardware, size, 1)
            if own is None or own.provisional:
                continue
            # Without a built-in floor to go by, only a number that looks like a share stands out.
            if own.fail < usual.fail * IMPLAUSIBLE if usual else own.fail <= 1:
                found.append(self._doubt(name, own, usual))
        return found

    def _doubt(self, name: str, own: Floor, usual: Floor | None) -> Finding:
        section = "floors" if name in self.floors else "fractions"
        value = self.floors.get(name, self.fractions.get(name, 0))
        beside = f", where the built-in one is {usual.fail:.3g}" if usual else ""
        remedy = "Raise it, or leave it out."
        if section == "floors" and 0 < value <= 1:
            remedy = f"[floors] is in GB/s. For {value:.0%} of the link rate, use [fractions]."
        return Finding(
            id="floor-implausible",
            severity="warning",
            summary=f"The thresholds file gives {name} a floor of only {own.fail:.3g} GB/s"
            f"{beside}, so a slow cluster would pass it.",
            remedy=remedy,
            evidence=(f"[{section}] {name} = {value:g}",),
            action="fix",
        )


def _built_in(benchmark: Benchmark, hardware: Hardware, nodes: int) -> tuple[float, float]:
    """The shares of the link rate under which a test fails and warns; see docs/bandwidth.md."""
    if benchmark.scope == "node":
        return 0.60, 0.60
    if benchmark.collective == "alltoall":
        return (0.40, 0.50) if hardware.gpudirect else (0.25, 0.35)
    if not hardware.gpudirect:
        # Through host memory, published runs range from 48% of line rate (P3dn) to 99% (G7e).
        return 0.30, 0.40
    if not benchmark.split:
        return 0.50, 0.60
    # A node that is 20% down must fail even where there are no peers to compare it with. Published
    # runs reach 80 to 88% of line rate on P5 and P5e, which that makes 64 to 70%.
    if hardware.family in ("p5", "p5e"):
        return 0.70, 0.78
    # The only published runs of more than eight P6-B300 nodes reach 73 to 80%.
    if hardware.family == "p6-b300" and nodes > 8:
        return 0.65, 0.70
    # Later types reach 91 to 96%, which it makes 73 to 77%.
    if hardware.nvswitch and (hardware.gbps or 0) >= 3200:
        return 0.78, 0.85
    return 0.70, 0.80


def read_thresholds(path: Path | None) -> Thresholds:
    """The thresholds in a file, or the built-in ones."""
    if path is None:
        return Thresholds()
    table = _lower(read_toml(path, "thresholds file", FORMAT_VERSION))
    keys = {"floors": BENCHMARKS, "fractions": BENCHMARKS, "peers": ("suspect_below", "warn_below")}
    values: dict[str, dict[str, float]] = {section: {} for section in keys}
    for section, entries in table.items():
        if section not in keys:
            if section in BENCHMARKS:
                raise UsageError(f"{path}: {section} is outside a table.", "Put [floors] above it.")
            raise unknown_key(path, section, keys)
        if not isinstance(entries, dict):
            raise UsageError(f"{path}: {section} must be a table.", f"Write [{section}].")
        for name, value in _lower(entries).items():
            if name not in keys[section]:
                raise unknown_key(path, name, keys[section])
            values[section][name] = _number(path, section, name, value)
    return Thresholds(values["floors"], values["fractions"], **values["peers"])


def _lower(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key.lower().replace("-", "_"): value for key, value in table.items()}


def _number(path: Path, section: str, name: str, value: Any) -> float:
    most, hint = (1e6, "GB/s, such as 42.5") if section == "floors" else (1, "a share from 0 to 1")
    numeric = isinstance(value, int | float) and not isinstance(value, bool)
    if not numeric or not 0 <= value <= most or math.isnan(value):
        raise UsageError(
            f"{path}: {section}.{name} cannot be {str(value)[:40]!r}.", f"Give {hint}."
        )
    return float(value)
