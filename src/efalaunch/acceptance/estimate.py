"""How long the tests take by the model in nccl/sizing.py, and how long they can take at worst."""

from efalaunch.checks.catalog.dcgm import DCGM_TIMEOUT
from efalaunch.checks.load import AFTER_TIMEOUT
from efalaunch.checks.probe import PROBE_TIMEOUT, STARTING_WAIT
from efalaunch.model.hardware import Hardware
from efalaunch.model.options import Level, VerifyOptions
from efalaunch.nccl import training
from efalaunch.nccl.catalog import ALLTOALL, NODE, PAIR, QUICK
from efalaunch.nccl.sizing import COLD_SECONDS, size_up

#: Bad nodes are replaced in batches, at most this many times in a run.
MAX_WAVES = 5

PROBE_SECONDS = 10.0
GATHER_SECONDS = 5.0
DCGM_SECONDS = 630.0

# The model errs towards slow by taking the largest GPUs, which get the largest messages.
_GPU_MEMORY_MIB = 192 * 1024
_LONGEST_BOOT = 1800.0
_LONGEST_DEFAULT_TIMEOUT = 300.0


def modelled_seconds(
    level: Level, hardware: Hardware, nodes: int, options: VerifyOptions, *, pytorch: bool = False
) -> float:
    """From the first SSH to the verdict on a healthy cluster, whose image may have `pytorch`."""
    total = PROBE_SECONDS + GATHER_SECONDS
    if not hardware.gpus:
        return total
    runs = [(benchmark, nodes) for benchmark in QUICK]
    if level != "quick":
        runs += [(NODE, 1), (PAIR, 2), (PAIR, 2), *((benchmark, nodes) for benchmark in ALLTOALL)]
        total += 2 * GATHER_SECONDS + (options.soak or 0)
    if level == "deep":
        total += DCGM_SECONDS
    if options.python.lower() != "none" if options.python else pytorch:
        total += training.SECONDS
    return total + sum(
        size_up(benchmark, hardware, size, hardware.gpus, _GPU_MEMORY_MIB).seconds
        for benchmark, size in runs
        if nodes > 1 or benchmark.scope == "node"
    )


def longest_seconds(level: Level, options: VerifyOptions, replacements: int = 0) -> float:
    """From launch to the verdict if nodes boot slowly and every test runs to its deadline."""
    # The whole cluster may be tested twice; nodes alone twice, and pairs five times and three more.
    jobs = 2 * len(QUICK) if level == "quick" else 2 * (len(QUICK) + len(ALLTOALL)) + 10
    wave = _LONGEST_BOOT + PROBE_TIMEOUT + 2 * AFTER_TIMEOUT + (options.soak or 0)
    wave += STARTING_WAIT + COLD_SECONDS
    wave += jobs * (options.test_timeout or _LONGEST_DEFAULT_TIMEOUT)
    wave += options.test_timeout or training.TIMEOUT
    wave += DCGM_TIMEOUT if level == "deep" else 0
    return wave * (1 + min(replacements, MAX_WAVES))
