"""A sweep in Prometheus's format, in a file or over HTTP."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric, generate_latest, start_http_server

from efalaunch.checks.catalog import efa, memory, telemetry, xid
from efalaunch.checks.probe import NodeFacts
from efalaunch.errors import UsageError
from efalaunch.model.record import Gpu
from efalaunch.monitor.result import Health
from efalaunch.report.folder import replacing

LOOPBACK = "127.0.0.1"

#: Our own, and those of dcgm-exporter that AWS's dashboards use. All are gauges.
GAUGES = {
    "efalaunch_verdict": "1 for the last sweep's verdict, and 0 for the other two.",
    "efalaunch_node_status": "1 for the node's status, and 0 for the other two.",
    "efalaunch_finding": "1 for each finding that stands, on each node that has it.",
    "efalaunch_sweep_timestamp_seconds": "When the last sweep read the nodes.",
    "efalaunch_sweep_duration_seconds": "How long the last sweep took.",
    "efalaunch_block_end_timestamp_seconds": "When EC2 starts to end the Capacity Block's nodes.",
    "DCGM_FI_DEV_GPU_UTIL": "GPU utilisation, in percent.",
    "DCGM_FI_DEV_GPU_TEMP": "GPU temperature, in degrees Celsius.",
    "DCGM_FI_DEV_POWER_USAGE": "Power draw, in watts.",
    "DCGM_FI_DEV_SM_CLOCK": "SM clock, in MHz.",
    "DCGM_FI_DEV_FB_USED": "GPU memory in use, in MiB.",
    "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL": "Uncorrectable memory errors since boot.",
    "DCGM_FI_DEV_ROW_REMAP_FAILURE": "1 if a row could not be remapped.",
    "DCGM_FI_DEV_XID_ERRORS": "The gravest Xid since boot, or 0.",
}
EFA_PREFIX = "node_amazonefa_"

_Sample = tuple[str, dict[str, str], float | None]


def _cluster_samples(health: Health) -> Iterator[_Sample]:
    for verdict in ("pass", "fail", "inconclusive"):
        yield "efalaunch_verdict", {"verdict": verdict}, health.verdict == verdict
    yield "efalaunch_sweep_timestamp_seconds", {}, health.checked_at.timestamp()
    yield "efalaunch_sweep_duration_seconds", {}, health.seconds
    if health.ends_at:
        yield "efalaunch_block_end_timestamp_seconds", {}, health.ends_at.timestamp()
    kinds = ((node, f.id, f.severity) for f in health.findings for node in f.nodes or ("",))
    for node, id, severity in dict.fromkeys(kinds):
        yield "efalaunch_finding", {"node": node, "id": id, "severity": severity}, 1


def _efa_samples(facts: NodeFacts) -> Iterator[_Sample]:
    devices, traffic = facts.answers.get(efa.DEVICES), facts.answers.get(telemetry.EFA_TRAFFIC)
    for name, device in devices.by_name.items() if devices else ():
        counts = dict(zip(efa.COUNTERS, device.counters, strict=True))
        for counter, count in (counts | (traffic or {}).get(name, {})).items():
            yield EFA_PREFIX + counter, {"device": name, "port": "1"}, count


def _xid_of(gpu: Gpu, events: tuple[xid.Event, ...]) -> int:
    """The kernel writes PCI:0000:53:00 where nvidia-smi writes 00000000:53:00.0."""
    place = gpu.bus_id.lower().partition(".")[0][-10:]
    own = [e for e in events if e.label.startswith("Xid ") and place in e.device.lower()]
    return int(max(own, key=lambda event: bool(event.action)).label[4:]) if own else 0


def _gpu_samples(facts: NodeFacts) -> Iterator[_Sample]:
    get = facts.answers.get
    states, eccs, remaps = get(telemetry.GPU_STATE), get(memory.ECC_STATE), get(memory.REMAPS)
    events = get(xid.KERNEL_LOG)
    for gpu in facts.gpus:
        labels = {"gpu": str(gpu.index), "UUID": gpu.uuid, "Hostname": facts.toolchain.hostname}
        if states and (state := states.get(gpu.index)):
            yield "DCGM_FI_DEV_GPU_UTIL", labels, state.utilization
            yield "DCGM_FI_DEV_GPU_TEMP", labels, state.celsius
            yield "DCGM_FI_DEV_POWER_USAGE", labels, state.watts
            yield "DCGM_FI_DEV_SM_CLOCK", labels, state.sm_mhz
            yield "DCGM_FI_DEV_FB_USED", labels, state.used_mib
        if eccs and (ecc := eccs.get(gpu.index)):
            yield "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", labels, ecc.uncorrected
        if remaps and (remap := remaps.get(gpu.bus_id.upper())):
            yield "DCGM_FI_DEV_ROW_REMAP_FAILURE", labels, remap.failed
        if events is not None:
            yield "DCGM_FI_DEV_XID_ERRORS", labels, _xid_of(gpu, events)


def _samples(health: Health) -> Iterator[_Sample]:
    yield from _cluster_samples(health)
    for node in health.nodes:
        own = {"node": node.name, "instance_id": node.instance_id or ""}
        for status in ("good", "bad", "unknown"):
            yield "efalaunch_node_status", own | {"status": status}, node.status == status
        if facts := health.facts.get(node.name):
            for name, labels, value in (*_efa_samples(facts), *_gpu_samples(facts)):
                yield name, own | labels, value


def _family(name: str) -> Metric:
    if name in GAUGES:
        return Metric(name, GAUGES[name], "gauge")
    # As a counter it would have to end in _total, which the dashboards' names do not.
    return Metric(name, f"The EFA device's counter {name.removeprefix(EFA_PREFIX)}.", "unknown")


class Metrics:
    """The latest sweep. What a node did not report has no sample, rather than a stale one."""

    def __init__(self) -> None:
        self.health: Health | None = None
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def collect(self) -> list[Metric]:
        """As prometheus_client asks for them."""
        families: dict[str, Metric] = {}
        if health := self.health:
            common = {"cluster": health.cluster} if health.cluster else {}
            for name, labels, value in _samples(health):
                if value is not None:
                    family = families.get(name) or families.setdefault(name, _family(name))
                    family.add_sample(name, common | labels, float(value))
        return list(families.values())

    def write(self, path: Path) -> None:
        """Replace the file in one step, so that a reader never sees half of it."""
        with replacing(path) as file:
            file.write(generate_latest(self._registry))

    @contextmanager
    def served(self, listen: str) -> Iterator[str]:
        """Answer scrapes at `[ADDRESS:]PORT`, and give the URL."""
        address, port = parse_listen(listen)
        try:
            server, _ = start_http_server(port, address, self._registry)
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise UsageError(
                f"Cannot listen on {address} port {port}: {reason}.",
                "Give a free port, and an address that this machine has.",
            ) from None
        try:
            host = f"[{address}]" if ":" in address else address
            yield f"http://{host}:{server.server_port}/metrics"
        finally:
            server.shutdown()
            server.server_close()


def parse_listen(text: str) -> tuple[str, int]:
    """The address and the port. With no address it is loopback, even after a bare colon."""
    found = re.fullmatch(r"(?:\[([\w:.%]+)\]:|([\w.-]*):)?([0-9]{1,5})", text.strip(), re.ASCII)
    if not found or int(found[3]) > 65535:
        raise UsageError(
            f"--listen {text[:60]!r} is not [ADDRESS:]PORT.",
            "Write it like 9400, 0.0.0.0:9400 or [::1]:9400.",
        )
    return found[1] or found[2] or LOOPBACK, int(found[3])
