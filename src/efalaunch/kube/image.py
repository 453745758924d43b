"""Make a pod ready for our scripts. Its image need only have sh, coreutils, Python and PyTorch."""

import shlex
from importlib.resources import files

from efalaunch.kube.manifest import TOOLS

TIMEOUT = 120

_HAS_TORCH = "import importlib.util as u, sys; sys.exit(not u.find_spec('torch'))"


def equip_script(python: str | None) -> str:
    """Print the interpreter that has PyTorch, and stand in for programs that the image may lack.

    The stand-ins come last on PATH. Without a terminal there is no session to leave.
    """
    candidates = shlex.join([python] if python else ["python3", "python"])
    grep = files(__package__).joinpath("grep.py.txt").read_text(encoding="utf-8")
    return f"""\
# efalaunch: equip the pod
fail() {{ echo "$1" >&2; exit 1; }}
command -v timeout > /dev/null || fail "the image has no timeout, which is part of coreutils"
set -- {candidates}
why="the image has no $1" python=
for name; do
  path=$(command -v "$name") || continue
  "$path" -c {shlex.quote(_HAS_TORCH)} && python=$path && break
  why="$path has no PyTorch"
done
[ -n "$python" ] || fail "$why"
mkdir -p {TOOLS} && cd {TOOLS} || fail "/tmp cannot be written"
printf %s {shlex.quote(grep)} > grep.py
printf '#!/bin/sh\\nexec "%s" "$@"\\n' "$python" > python3
printf '#!/bin/sh\\nexec "%s" -IS {TOOLS}/grep.py "$@"\\n' "$python" > grep
printf '#!/bin/sh\\nexec "$@"\\n' > setsid
chmod +x python3 grep setsid && echo "$python"
"""
