"""Make a pod ready for our scripts. Its image need only have sh, coreutils, Python and PyTorch."""

import shlex
from importlib.resources import files

from efalaunch.kube.manifest import TOOLS

TIMEOUT = 120

# It fails without PyTorch, and prints the folders of the CUDA runtime that came with that.
_FIND_TORCH = """\
import importlib.util, pathlib, sys
torch = importlib.util.find_spec("torch")
if not (torch and torch.origin):
    sys.exit(1)
packages = pathlib.Path(torch.origin).parents[1]
folders = [*packages.glob("nvidia/*/lib"), pathlib.Path(sys.prefix, "lib")]
print("cuda", ":".join(str(each) for each in folders if any(each.glob("libcudart.so.*"))))
"""


def equip_script(python: str | None) -> str:
    """Find the interpreter that has PyTorch, and stand in for programs that the image may lack.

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
  "$path" -c {shlex.quote(_FIND_TORCH)} && python=$path && break
  why="$path has no PyTorch"
done
[ -n "$python" ] || fail "$why"
mkdir -p {TOOLS} && cd {TOOLS} || fail "/tmp cannot be written"
printf %s {shlex.quote(grep)} > grep.py
printf '#!/bin/sh\\nexec "%s" "$@"\\n' "$python" > python3
printf '#!/bin/sh\\nexec "%s" -IS {TOOLS}/grep.py "$@"\\n' "$python" > grep
printf '#!/bin/sh\\nexec "$@"\\n' > setsid
chmod +x python3 grep setsid && echo "python $python"
"""


def read_equipment(printed: str) -> tuple[str, str]:
    """From that script's output: the interpreter, and a search path for its CUDA libraries."""
    said = {key: rest for key, _, rest in (line.partition(" ") for line in printed.splitlines())}
    return said.get("python", "python3"), said.get("cuda", "")
