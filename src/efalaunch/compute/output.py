"""Reading what the node program printed. Whatever is missing or malformed stays unmeasured."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from efalaunch.model.record import Gpu
from efalaunch.util.text import printable

FORMAT = 1
Metric = Literal["tflops", "memory_gbs", "host_gbs"]

_PREFIX = "efalaunch-compute "
_STEPS = ("start", "host", "memory", "load", "products")
_Figure = Annotated[float, Field(gt=1e-6, lt=1e9)]
_Word = Annotated[str, Field(pattern=r"^[a-z0-9-]{1,32}$")]


class _Line(BaseModel):
    """One line. Those without `gpu` are about the whole node."""

    format: int | None = None
    cuda: int | None = None
    error: str | None = None
    gpu: str | None = None
    step: _Word | None = None
    processors: int | None = None
    cublas: int | None = None
    precision: _Word | None = None
    host_gbs: _Figure | None = None
    memory_gbs: _Figure | None = None
    start_tflops: _Figure | None = None
    tflops: _Figure | None = None
    seconds: Annotated[float, Field(ge=0, lt=1e9)] | None = None
    hashes: dict[_Word, frozenset[_Word]] = Field(default_factory=dict)


@dataclass(frozen=True)
class Measurement:
    """One test of one GPU."""

    #: Its streaming multiprocessors.
    processors: int | None = None
    #: The versions of CUDA and cuBLAS, as they number themselves.
    cuda: int | None = None
    cublas: int | None = None
    precision: str | None = None
    #: `tflops` is that of the end of the load.
    figures: dict[Metric, float] = field(default_factory=dict)
    start_tflops: float | None = None
    seconds: float | None = None
    #: By problem, the hashes of its results. A sound GPU gives one.
    hashes: dict[str, frozenset[str]] = field(default_factory=dict)
    #: Why the test did not finish.
    error: str | None = None

    @property
    def started(self) -> bool:
        """Whether the GPU multiplied at all."""
        return self.processors is not None


def ending_line(reason: str) -> str:
    """What to add to the output of a program that did not end by itself."""
    return f"\n{_PREFIX}{_Line(error=reason).model_dump_json(exclude_defaults=True)}\n"


def parse_output(text: str, gpus: Sequence[Gpu]) -> dict[int, Measurement]:
    """A measurement for each of these GPUs, by index."""
    lines, other = [], []
    for row in text.splitlines():
        if row.startswith(_PREFIX):
            with suppress(ValidationError):
                lines.append(_Line.model_validate_json(row.removeprefix(_PREFIX)))
        elif row.strip() and not row.startswith("#"):
            other.append(row)
    if any(line.format not in (None, FORMAT) for line in lines):
        lines = [_Line(error="its output is from a newer release of efalaunch")]
    whole = [line for line in lines if line.gpu is None]
    cuda = next((line.cuda for line in whole if line.cuda), None)
    reasons = [line.error for line in whole if line.error] or other[-1:]
    reason = reasons[0] if reasons else "its output was cut off or not understood"
    return {
        gpu.index: _measurement([line for line in lines if line.gpu == gpu.uuid], cuda, reason)
        for gpu in gpus
    }


def _measurement(lines: list[_Line], cuda: int | None, reason: str) -> Measurement:
    steps = {line.step: line for line in lines if not line.error}
    start, host, memory, load, _ = (steps.get(step) or _Line() for step in _STEPS)
    figures: dict[Metric, float | None] = {
        "tflops": load.tflops,
        "memory_gbs": memory.memory_gbs,
        "host_gbs": host.host_gbs,
    }
    errors = [f"in the {line.step} step, {line.error}" for line in lines if line.error]
    finished = steps.keys() >= set(_STEPS) and all(figures.values()) and start.processors
    return Measurement(
        processors=start.processors,
        cuda=cuda,
        cublas=start.cublas,
        precision=start.precision,
        figures={metric: value for metric, value in figures.items() if value},
        start_tflops=load.start_tflops,
        seconds=load.seconds,
        hashes={name: found for s in steps.values() for name, found in s.hashes.items() if found},
        error=None if finished else " ".join(printable([*errors, reason][0]).split())[:300],
    )
