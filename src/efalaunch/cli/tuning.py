"""The interpreter's settings. Our CPU time is billed at the cluster's rate.

Python's defaults spend a tenth of it looking for cycles, and on waking hundreds of threads that
wait for the interpreter.
"""

import atexit
import gc
import sys


def tune() -> None:
    """For any command, even one that runs for weeks."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    sys.setswitchinterval(0.05)


def tune_for_tests() -> None:
    """Nearly all that a run makes is evidence that it keeps, so looking for cycles finds few."""
    gc.set_threshold(1_000_000)
