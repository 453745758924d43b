"""The compute test's figures, as the page, the baseline and the ticket use them."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from efalaunch.model.record import GpuFigures, NodeRecord
from efalaunch.report.charts import Scale
from efalaunch.report.words import measured, rate
from efalaunch.util.text import plural

#: Up to this many GPUs, the page lists them all.
FEW = 64
_MOST_LISTED = 40
_SLOWEST = 3
#: The room that a label needs, in percent of a panel.
_LABEL_WIDTH, _LABEL_HEIGHT = 25, 12
_GRAVITY = {"wrong": 0, "slow": 1, "suspect": 2, "untested": 3, "ok": 4}

STATUS = {
    "ok": "ok",
    "suspect": "suspect",
    "slow": "slow",
    "wrong": "wrong results",
    "untested": "not tested",
}


@dataclass(frozen=True)
class Metric:
    """One of the three figures."""

    name: str
    unit: str
    value: Callable[[GpuFigures], float | None]
    share: Callable[[GpuFigures], float | None]

    def median(self, gpus: Iterable[GpuFigures]) -> float | None:
        """Over those that have it."""
        values = [value for value in map(self.value, gpus) if measured(value)]
        return median(values) if values else None


SPEED = Metric("matrix-multiply speed", "TFLOPS", lambda g: g.tflops, lambda g: g.tflops_share)
MEMORY = Metric("memory bandwidth", "GB/s", lambda g: g.memory_gbs, lambda g: g.memory_share)
HOST = Metric("host-to-device bandwidth", "GB/s", lambda g: g.host_gbs, lambda g: g.host_share)
METRICS = (SPEED, MEMORY, HOST)


def gpus_of(nodes: Iterable[NodeRecord]) -> list[GpuFigures]:
    """All their GPUs' figures."""
    return [gpu for node in nodes for gpu in node.compute]


def medians(gpus: Sequence[GpuFigures]) -> str:
    """The three medians in words; empty if nothing was measured."""
    found = ((metric, metric.median(gpus)) for metric in METRICS)
    return ", ".join(f"{m.name} {rate(value)} {m.unit}" for m, value in found if value is not None)


def figure(metric: Metric, gpu: GpuFigures, *, unit: bool = False) -> str:
    """A figure with its share of the peers', such as '584.0 (80%)'."""
    share = metric.share(gpu)
    value = rate(metric.value(gpu)) + (f" {metric.unit}" if unit else "")
    return value + (f" ({share:.0%})" if measured(share) else "")


def drift(gpu: GpuFigures) -> str:
    """The end of the load against its start, such as '-3%'."""
    if not measured(gpu.end_over_start):
        return "-"
    percent = round(100 * (gpu.end_over_start - 1))
    return f"{percent:+}%" if percent else "0%"


def vote_note(gpus: Sequence[GpuFigures]) -> str:
    """How the vote on the results went."""
    counts = Counter(gpu.results for gpu in gpus)
    note = f"{counts['agreed']:,} of {plural(len(gpus), 'GPU')} gave the majority's results"
    return note + (f", and {counts['dissented']:,} did not" if counts["dissented"] else "")


@dataclass(frozen=True)
class Place:
    """A GPU, and its distance from the picture's left in percent."""

    node: NodeRecord
    gpu: GpuFigures
    x: float

    @cached_property
    def lowest_share(self) -> float:
        """Its worst figure against its peers."""
        return min(filter(measured, (metric.share(self.gpu) for metric in METRICS)), default=1)


@dataclass(frozen=True)
class Mark:
    """A GPU in one panel."""

    place: Place
    y: float
    #: It is marked as at fault, or in doubt, in this panel.
    stands_out: bool
    labelled: bool


@dataclass(frozen=True)
class Panel:
    """Every GPU's figure, in percent of its peers'."""

    metric: Metric
    median: float | None
    scale: Scale
    marks: list[Mark]

    @property
    def dots(self) -> str:
        """An SVG path with a dot for each ordinary GPU: thousands of them in a few kilobytes."""
        return "".join(f"M{m.place.x:g} {m.y:.1f}h0" for m in self.marks if not m.stands_out)


@dataclass(frozen=True)
class Picture:
    """All the GPUs of a run, from left to right."""

    places: list[Place]
    panels: list[Panel]
    #: Those that the table names, the worst first.
    listed: list[Place]


def picture(nodes: Sequence[NodeRecord]) -> Picture | None:
    """None where no GPU has a figure."""
    pairs = [(node, gpu) for node in nodes for gpu in node.compute]
    if not medians(gpus_of(nodes)):
        return None
    places = [Place(*pair, round(100 * (n + 0.5) / len(pairs), 2)) for n, pair in enumerate(pairs)]
    worst = sorted(places, key=lambda place: (_GRAVITY[place.gpu.status], place.lowest_share))
    amiss = sum(place.gpu.status != "ok" for place in places)
    # The axis always reaches well down, so that a healthy spread looks as small as it is.
    shares = filter(measured, (m.share(place.gpu) for m in METRICS for place in places))
    scale = Scale.over([80, 100, *(100 * share for share in shares)], from_zero=False)
    panels = [_panel(metric, worst, scale) for metric in METRICS]
    listed = worst[: min(amiss + _SLOWEST, _MOST_LISTED)]
    return Picture(places, [panel for panel in panels if panel.marks], listed)


def _panel(metric: Metric, worst_first: list[Place], scale: Scale) -> Panel:
    shares = [(p, share) for p in worst_first if measured(share := metric.share(p.gpu))]
    marks, labelled = [], list[tuple[float, float]]()
    for place, share in shares:
        gpu, y = place.gpu, scale.y(100 * share)
        # A GPU is marked where it is worst, and one that dissented where it multiplied.
        own = metric is SPEED if gpu.results == "dissented" else share == place.lowest_share
        stands_out = own and gpu.status not in ("ok", "untested")
        has_room = stands_out and all(
            abs(place.x - across) >= _LABEL_WIDTH or abs(y - down) >= _LABEL_HEIGHT
            for across, down in labelled
        )
        labelled += [(place.x, y)] if has_room else []
        marks.append(Mark(place, y, stands_out, has_room))
    return Panel(metric, metric.median(place.gpu for place in worst_first), scale, marks)
