"""`efalaunch-sim`: run a command inside a throwaway simulated account."""

import argparse
import atexit
import gc
import importlib.util
import json
import os
import sys
import textwrap
from importlib.metadata import version
from pathlib import Path

from efalaunch.sim.command import Command
from efalaunch.sim.faults import ACCOUNT_FAULTS, NODE_FAULTS, Fault, parse_fault

_EPILOG = """\
faults:
{nodes}
  between two nodes: bad-path@A,B
{account}

N counts instances in launch order from 0. Without @, a node fault is on every node.

Example:
  efalaunch-sim --fault xid@1 -- efalaunch accept --type p5.48xlarge --count 4
"""


def _fault(text: str) -> Fault:
    try:
        return parse_fault(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _ledger_path(text: str) -> Path:
    path = Path(text).absolute()
    target = path if os.path.exists(path) else path.parent  # noqa: PTH110 (it never raises)
    if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(target, os.W_OK):  # noqa: PTH112
        raise argparse.ArgumentTypeError(
            f"cannot write {text!r}. Name a file in a folder that exists."
        )
    return path


def _listed(title: str, kinds: tuple[str, ...]) -> str:
    text = f"  {title}: {', '.join(kinds)}"
    return textwrap.fill(text, 78, subsequent_indent="    ", break_on_hyphens=False)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="efalaunch-sim",
        usage="efalaunch-sim [OPTIONS] -- COMMAND...",
        description="Run a command inside a throwaway simulated AWS account, and exit with its\n"
        "code. With no command, start a shell there.",
        epilog=_EPILOG.format(
            nodes=_listed("on a node", NODE_FAULTS),
            account=_listed("in the account", ACCOUNT_FAULTS),
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--bare", action="store_true", help="Start without the stack deployed.")
    add("--seed", type=int, default=0, metavar="N", help="Fix the noise and the ids. Default: 0.")
    add(
        "--ledger",
        type=_ledger_path,
        metavar="FILE",
        help="At exit, write what was launched and what is left.",
    )
    add(
        "--fault",
        type=_fault,
        action="append",
        default=[],
        metavar="KIND[@N[,N...]]",
        help="Inject a fault; repeatable.",
    )
    add(
        "--operator-policy",
        action="store_true",
        help="Allow only what the stack's operator policy allows.",
    )
    add("--version", action="version", version=f"efalaunch-sim {version('efalaunch')}")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _write(path: Path, document: object) -> bool:
    try:
        path.write_text(json.dumps(document, indent=2) + "\n")
    except OSError as error:
        print(f"efalaunch-sim: cannot write {path}: {error.strerror}.", file=sys.stderr)
        return False
    return True


def main() -> int:
    """The command's exit code, or 2 if the simulator could not do its part."""
    # Starting and ending would otherwise spend a fifth of their time looking for cycles.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    parser = _parser()
    options = parser.parse_args()
    if importlib.util.find_spec("moto") is None:
        parser.exit(2, "efalaunch-sim needs the sim extra. Run: pip install 'efalaunch[sim]'\n")
    argv = options.command[1:] if options.command[:1] == ["--"] else options.command
    command = Command(argv or [os.environ.get("SHELL") or "/bin/sh"])

    from efalaunch.sim.account.ledger import ledger
    from efalaunch.sim.simulation import simulation

    with simulation(
        seed=options.seed,
        faults=options.fault,
        bare=options.bare,
        operator_policy=options.operator_policy,
    ) as (account, env):
        if not argv and sys.stdin.isatty():
            print("This shell is in a simulated AWS account. Exit to discard it.", file=sys.stderr)
        code = command.run(env)
        # Before the nodes are cleared away, since a cancelled job may have only seconds left.
        if options.ledger and not _write(options.ledger, ledger(account)):
            return code or 2
    return code
