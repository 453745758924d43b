"""`nvidia-smi --loop`."""

from efalaunch.sim.node.calls import Call
from efalaunch.sim.node.gpus import Sampler


def nvidia_smi_loop(call: Call) -> int:
    """Carry on for nvidia-smi.awk, which has checked the query and printed its header."""
    interval, fields, indexes, units = call.argv[1:]
    sampler = Sampler(
        call.out,
        call.killed,
        float(interval),
        fields.split(","),
        list(map(int, indexes.split())),
        units == "1",
    )
    call.node.gpus.sample_until_killed(sampler)
    return 0
