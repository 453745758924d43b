"""The GPUs' figures against those of an earlier run."""

from collections.abc import Iterator
from dataclasses import replace

from efalaunch.model.findings import Finding
from efalaunch.model.record import GpuFigures, RunRecord
from efalaunch.report.digest import final_nodes
from efalaunch.report.gpus import HOST, MEMORY, SPEED, Metric, gpus_of, medians
from efalaunch.report.words import measured, rate


def _at_start(gpu: GpuFigures) -> float | None:
    """A burn ends hotter than a short load does, but both start alike."""
    return gpu.tflops and gpu.tflops / (gpu.end_over_start or 1)


#: Losses within these shares count as noise. They are as wide as those between healthy peers.
_MARGINS = {replace(SPEED, value=_at_start): 0.10, MEMORY: 0.10, HOST: 0.25}
_MOST_LINES = 12


def compare_gpus(record: RunRecord, baseline: RunRecord) -> Iterator[Finding]:
    """The cluster's medians, and each GPU that was in both runs. A baseline may have neither."""
    now, before = gpus_of(final_nodes(record)), gpus_of(final_nodes(baseline))
    if not medians(before):
        return
    changes = []
    for metric, margin in _MARGINS.items():
        old, new = metric.median(before), metric.median(now)
        if not (old and new):
            continue
        changes.append(_change(metric, old, new))
        if new < (1 - margin) * old:
            yield Finding(
                id="baseline-slower",
                severity="error",
                summary=f"The GPUs' {metric.name} is {1 - new / old:.1%} under the baseline's: "
                f"{rate(new)} against {rate(old)} {metric.unit}, beyond the {margin:.0%} margin.",
                remedy="Look at what changed since the baseline, or run again to rule out noise.",
                evidence=(changes[-1],),
                action="retest",
            )
        else:
            yield from _single_gpus(record, before, metric, margin)
    if changes:
        summary = "The GPUs' medians, against those of the baseline."
        yield Finding(id="baseline-gpus", severity="info", summary=summary, evidence=tuple(changes))
    else:
        yield Finding(
            id="baseline-not-compared",
            severity="warning",
            summary="The GPUs could not be compared with the baseline: this run has no figures.",
            remedy="The compute test runs from --level standard on.",
        )


def _single_gpus(
    record: RunRecord, before: list[GpuFigures], metric: Metric, margin: float
) -> Iterator[Finding]:
    """A GPU that was among the fastest can lose much before it stands out from its peers."""
    earlier = {gpu.uuid: metric.value(gpu) for gpu in before}
    slowed = [
        (node.name, f"{node.name} GPU {gpu.index} ({gpu.uuid}), {_change(metric, old, new)}")
        for node in final_nodes(record)
        for gpu in node.compute
        if measured(old := earlier.get(gpu.uuid))
        and measured(new := metric.value(gpu))
        and 0 < new < (1 - margin) * old
    ]
    if slowed:
        yield Finding(
            id="baseline-gpu-slower",
            severity="warning",
            summary=f"A GPU has lost over {margin:.0%} of its own earlier {metric.name}.",
            remedy="--burn 10m shows whether it gets worse under a lasting load.",
            nodes=tuple(dict.fromkeys(name for name, _ in slowed)),
            evidence=tuple(line for _, line in slowed[:_MOST_LINES]),
        )


def _change(metric: Metric, old: float, new: float) -> str:
    return f"{metric.name}: {rate(old)} then, {rate(new)} {metric.unit} now ({new / old - 1:+.1%})"
