"""Runs benchmarks by name, each in a process of its own."""

import argparse
import os
import subprocess
import sys
import time

from benchmarks.peers import ROOT, without_network

USUAL = (
    "start_up",
    "ssh_sweep",
    "health_sweep",
    "health_memory",
    "accept",
    "paid_time",
    "isolation",
    "diagnose",
    "dumps",
    "install_size",
)
LONG = ("faults",)
WITH_PEERS = ("start_up", "ssh_sweep", "health_sweep")


def main() -> int:
    """1 if any benchmark failed. A missed target is a figure, and no failure."""
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=f"Run these, or the ones named: {', '.join(USUAL)}. "
        f"Only by name, as it is long: {', '.join(LONG)}.",
        epilog="For other sizes, run one alone: python -m benchmarks.accept 32 128",
    )
    parser.add_argument("names", nargs="*", metavar="NAME")
    names = parser.parse_args().names or USUAL
    if unknown := [name for name in names if name not in (*USUAL, *LONG)]:
        parser.error(f"no benchmark is named {unknown[0]!r}; --help lists them")
    # An installed program starts from cached bytecode, as the peers do.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    failed = []
    for name in names:
        print(f"\n## {name}\n", flush=True)
        argv, started = [sys.executable, "-m", f"benchmarks.{name}"], time.monotonic()
        if subprocess.call(without_network(argv) if name in WITH_PEERS else argv, cwd=ROOT):
            failed.append(name)
        print(f"\n({time.monotonic() - started:.0f} s)", flush=True)
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
