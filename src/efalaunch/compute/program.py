"""The script that runs the compute test on a node, and how long it may take."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from importlib.resources import files

from efalaunch.model.record import Gpu

#: Seconds for which the load is measured without --burn.
LOAD_SECONDS = 15.0
#: Modelled seconds of all the rest: starting CUDA, the copies, the warm-up and the products.
OTHER_SECONDS = 25.0
#: A retest repeats a burn for no longer than this.
LONGEST_RETEST = 300.0

_FILE = "gpu_compute.py"


@dataclass(frozen=True)
class Settings:
    """What the node program is told. Times are in seconds."""

    seconds: float = LOAD_SECONDS
    warm_up: float = 3.0
    #: The side of the load's matrices, from which every other size follows.
    size: int = 8192
    #: A new volume reads cuBLAS's hundreds of megabytes from its snapshot.
    start_patience: float = 240.0
    #: For each other step, beyond its planned length.
    patience: float = 90.0

    @property
    def timeout(self) -> float:
        """Past the program's own deadlines for eight GPUs, so that it can say what hung."""
        return 2 * self.start_patience + 5 * self.patience + self.warm_up + self.seconds


def settings_for(burn: float | None, *, retest: bool = False) -> Settings:
    """Those of a first test, or of its retest."""
    seconds = max(burn or 0, LOAD_SECONDS)
    return Settings(seconds=min(seconds, LONGEST_RETEST) if retest else seconds)


@cache
def source() -> str:
    """The text of the node program."""
    return (files(__package__) / f"{_FILE}.txt").read_text(encoding="utf-8")


def compute_script(gpus: Sequence[Gpu], settings: Settings, python: str | None = None) -> str:
    """It writes the program into its current folder. `python` serves where there is no python3."""
    listed = [{"uuid": gpu.uuid, "bus_id": gpu.bus_id} for gpu in gpus]
    argument = json.dumps({**asdict(settings), "gpus": listed})
    return f"""\
# efalaunch: test the GPUs
exec 2>&1
python=$(command -v python3) || python={shlex.quote(python or "")}
[ -n "$python" ] || {{ echo "the node has no python3"; exit 127; }}
printf %s {shlex.quote(source())} > {_FILE} || exit
ulimit -c 0
exec "$python" -I -S {_FILE} {shlex.quote(argument)}
"""
