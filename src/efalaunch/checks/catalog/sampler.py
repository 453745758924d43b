"""Sampling the GPUs twice a second while the tests run, and what the samples say of throttling."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from efalaunch.checks import smi
from efalaunch.checks.catalog.gpus import cards_of
from efalaunch.checks.check import Check, Subject, fault, warning
from efalaunch.checks.readings import Output, Reading, UnknownError, whole_number
from efalaunch.model.findings import Finding

#: Utilisation, in percent, from which a sample counts as taken under load. It is averaged over up
#: to a second, and a test keeps the GPUs busy for little longer.
BUSY = 10

# NVML's clock event reasons. Idling (0x1) and the power cap (0x4) are normal.
_SLOWDOWN = 0x8
_HARDWARE_REASONS = {_SLOWDOWN: "hardware slowdown", 0x40: "overheating", 0x80: "power brake"}
_SOFTWARE_REASONS = {0x2: "a clock setting", 0x20: "software thermal slowdown"}

_FIELDS = (
    "index",
    "utilization.gpu",
    "pcie.link.gen.current",
    "pcie.link.width.current",
    "temperature.gpu",
)
_NO_SAMPLES = 66

# Driver 535 renamed the field, and nvidia-smi exits 2 on one that it does not know. The trap makes
# the shell outlive nvidia-smi, so that its last rows are written by the time that `timeout` ends.
_SAMPLER = f"""trap : TERM
{smi.query(*_FIELDS, "clocks_event_reasons.active")} -lms 500
[ $? != 2 ] || {smi.query(*_FIELDS, "clocks_throttle_reasons.active")} -lms 500
"""

# The sampler may have ended long ago and its id have gone to another process, so its command line
# must name this folder. Process ids are the running kernel's, whatever the node's root.
STOP = """
ours() { grep -qsaF -e "$EFALAUNCH_WORKDIR/gpu-samples" "/proc/$pid/cmdline"; }
if read -r pid 2>/dev/null <"$EFALAUNCH_WORKDIR/gpu-samples.pid" && ours; then
  kill "$pid" 2>/dev/null
  for pause in 0.02 0.05 0.1 0.3 0.5 1 1 1; do sleep $pause; ours || break; done
fi
"""

# Equal samples are counted on the node, so that a soak of hours sends no more than a short run.
_COLLECT = rf"""
[ -s "$EFALAUNCH_WORKDIR/gpu-samples.csv" ] || exit {_NO_SAMPLES}
exec awk -F ', *' '
  NF == 6 && $1 ~ /^[0-9]+$/ && $2 + 0 >= {BUSY} {{
    key = $1 ", " $3 ", " $4 ", " $6
    count[key]++
    if ($5 + 0 >= hottest[key]) hottest[key] = $5 + 0
  }}
  NF && $2 !~ /^[0-9]+$/ && !/not a valid field/ {{ odd = $0 }}
  END {{
    for (key in count) print key ", " hottest[key] ", " count[key]
    if (odd != "") print "odd " odd
  }}
' <"$EFALAUNCH_WORKDIR/gpu-samples.csv"
"""


def in_workdir(workdir: str) -> str:
    """The line that tells the sampler's commands where its files are."""
    return f"export EFALAUNCH_WORKDIR={shlex.quote(workdir)}"


def start_command(seconds: int) -> str:
    """Start a sampler that ends by itself, in the place of any earlier one in the same folder."""
    return f"""{STOP}
samples=$EFALAUNCH_WORKDIR/gpu-samples
: >>"$samples.csv" || exit
LC_ALL=C setsid timeout -k 2 {max(seconds, 1)} sh -c {shlex.quote(_SAMPLER)} "$samples" \\
  </dev/null >>"$samples.csv" 2>/dev/null &
echo $! >"$samples.pid" || {{ kill $!; exit 1; }}
"""


@dataclass
class Load:
    """One GPU's samples under load. A link figure is its best, or 0 where none was reported."""

    generation: int = 0
    width: int = 0
    hottest: int = 0
    #: How many samples gave each mask of clock event reasons.
    masks: tuple[tuple[int, int], ...] = ()

    def samples(self, reason: int | None = None) -> int:
        """How many samples gave this reason, or any mask at all."""
        return sum(count for mask, count in self.masks if reason is None or mask & reason)


def _parse(output: Output) -> smi.Rows[int, Load]:
    if output.status == _NO_SAMPLES:
        raise UnknownError("nvidia-smi took no samples during the tests")
    loads: smi.Rows[int, Load] = smi.Rows()
    for line in sorted(output.succeeded()):
        if line.startswith("odd "):
            loads.set_aside(line.removeprefix("odd "))
            continue
        index, generation, width, mask, hottest, count = smi.cells(line)
        load = loads.setdefault(whole_number(index), Load())
        if generation.isdigit() and width.isdigit():
            load.generation = max(load.generation, whole_number(generation))
            load.width = max(load.width, whole_number(width))
        load.hottest = max(load.hottest, whole_number(hottest))
        # A row that was cut short would read as a mask without its low bits.
        if re.fullmatch(r"0x[0-9A-Fa-f]{16}", mask):
            load.masks += ((int(mask, 16), whole_number(count)),)
        else:
            loads.set_aside(line)
    return loads


SAMPLES = Reading("samples", "the GPU sampler", STOP + _COLLECT, _parse)


def loaded_gpus(node: Subject) -> dict[int, Load]:
    """Every GPU's load, or UnknownError."""
    loads = node.latest[SAMPLES]
    indexes = [card.gpu.index for card in cards_of(node)]
    if idle := [index for index in indexes if index not in loads or not loads[index].samples()]:
        loads.require_understood()
        raise UnknownError(f"no sample shows {smi.gpu_list(idle)} under load")
    return loads


def _held_back_by_hardware(load: Load) -> bool:
    # NVML also raises the plain slowdown flag for a moment while clocks change.
    slowed = load.samples(_SLOWDOWN)
    lasting = slowed * 2 > load.samples() or slowed > max(2, load.samples() / 20)
    return lasting or any(load.samples(r) for r in _HARDWARE_REASONS if r != _SLOWDOWN)


def _describe(index: int, load: Load) -> list[str]:
    return [
        f"GPU {index}: {name} in {count} of {load.samples()} samples, at up to {load.hottest} C"
        for reason, name in (_HARDWARE_REASONS | _SOFTWARE_REASONS).items()
        if (count := load.samples(reason))
    ]


def _judge(node: Subject) -> Iterator[Finding]:
    loads = node.latest[SAMPLES]
    slowed = {index: lines for index, load in loads.items() if (lines := _describe(index, load))}
    if severe := [index for index in slowed if _held_back_by_hardware(loads[index])]:
        yield fault(
            "throttle",
            f"The hardware slowed {smi.gpu_list(severe)} down under load.",
            "replace",
            "Replace the node: its cooling or power supply is at fault.",
            (line for index in severe for line in slowed[index]),
        )
    if mild := [index for index in slowed if index not in severe]:
        yield warning(
            "throttle",
            f"The clocks of {smi.gpu_list(mild)} were held down under load.",
            "Reset fixed clocks with `sudo nvidia-smi -rac`. Watch a GPU that runs hot.",
            (line for index in mild for line in slowed[index]),
        )
    loaded_gpus(node)


THROTTLING = Check(
    "throttling",
    (SAMPLES,),
    _judge,
    {
        "throttle": "Error: overheating, the power brake, or a lasting hardware slowdown. Warning: "
        "a brief one, a software thermal slowdown or a clock setting. The power cap is normal."
    },
)
