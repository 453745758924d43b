"""What nccl-tests prints, in the layout of each version."""

from collections.abc import Sequence
from dataclasses import dataclass

from efalaunch.sim.node.nccl.communicator import version_code
from efalaunch.sim.node.nccl.log import Process
from efalaunch.sim.node.nccl.options import Options


@dataclass(frozen=True)
class Half:
    """The out-of-place or the in-place half of a row. `wrong` is None where it is not checked."""

    microseconds: float
    algbw: float
    busbw: float
    wrong: int | None


@dataclass(frozen=True)
class Table:
    """The output of one program."""

    collective: str
    version: tuple[int, ...]
    options: Options

    def opening(self, first: Process) -> str:
        """Up to the list of devices."""
        options, lines = self.options, []
        if self.version >= (2, 17, 4):
            code = version_code(first.stack)
            name = ".".join(map(str, self.version))
            lines.append(f"# nccl-tests version {name} nccl-headers={code} nccl-library={code}")
        if self.version >= (2, 16, 7):
            lines.append(f"# Collective test starting: {self.collective}_perf")
        by_factor = options.stepfactor > 1
        step = f"{options.stepfactor}(factor)" if by_factor else f"{options.stepbytes}(bytes)"
        lines.append(
            f"# nThread {options.nthreads} nGpus {options.ngpus} minBytes {options.minbytes} "
            f"maxBytes {options.maxbytes} step: {step} warmup iters: {options.warmup_iters} "
            f"iters: {options.iters} agg iters: {options.agg_iters} "
            f"validation: {options.check} graph: {options.cudagraph}"
            + " unalign: 0"
            * (self.version >= (2, 18, 2))
        )
        return "\n".join(lines) + "\n#\n# Using devices\n"

    def devices(self, processes: Sequence[Process], groups: Sequence[int]) -> str:
        """A line for each rank."""
        lines: list[str] = []
        form = "0000:{:02x}:00" if self.version >= (2, 14, 1) else "0x{:02x}"
        for process, group in zip(processes, groups, strict=True):
            node = process.node
            assert node.hardware.gpu
            for device in process.devices:
                bus = form.format(node.hardware.gpu_bus(node.gpu_slots[device]))
                lines.append(
                    f"#  Rank {len(lines):2} Group {group:2} Pid {process.pid:6} on "
                    f"{node.hostname:>10} device {device:2} [{bus}] {node.hardware.gpu.name}\n"
                )
        return "".join(lines)

    def columns(self) -> str:
        """The table's heading."""
        width = self._wrong_width
        names = f"     time   algbw   busbw {'#wrong':>{width}}"
        units = f"     (us)  (GB/s)  (GB/s) {'':{width}}"
        return (
            f"#\n#{'':62}out-of-place{'':23}in-place{'':10}\n"
            f"#       size         count      type   redop    root{names}{names}\n"
            f"#        (B)    (elements){'':26}{units}{units}\n"
        )

    def row(self, size: int, count: int, halves: Sequence[Half]) -> str:
        """One size."""
        operation = self.options.op if "reduce" in self.collective else "none"
        text = f"{size:12}  {count:12}  {self.options.datatype:>8}  {operation:>6}  {-1:6}"
        for half in halves:
            wrong = "N/A" if half.wrong is None else half.wrong
            text += f"  {self._time(half.microseconds):>7}  {half.algbw:6.2f}  {half.busbw:6.2f}"
            text += f" {wrong:>{self._wrong_width}}"
        return text + "\n"

    def closing(self, failures: int, average: float) -> str:
        """After the last row."""
        text = f"# Out of bounds values : {failures} {'FAILED' if failures else 'OK'}\n"
        text += f"# Avg bus bandwidth    : {average:g} \n#\n"
        if self.version >= (2, 16, 7):
            text += f"# Collective test concluded: {self.collective}_perf\n"
        return text + "\n"

    @property
    def _wrong_width(self) -> int:
        return 7 if self.version >= (2, 17) else 6

    def _time(self, microseconds: float) -> str:
        """Newer versions keep as many decimals as fit in seven characters."""
        limits = (1e5, 1e4) if self.version >= (2, 17) else (1e4, 100)
        return f"{microseconds:.{sum(microseconds < limit for limit in limits)}f}"
