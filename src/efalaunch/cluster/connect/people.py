"""Admitting people's keys to a running cluster."""

import shlex
from collections.abc import Sequence

from efalaunch.model.remote import Outcome, Shell, run_repeatable
from efalaunch.util.parallel import fan_out

_TIMEOUT = 60


def admit_keys(shell: Shell, names: Sequence[str], keys: Sequence[str]) -> dict[str, Outcome]:
    """Add these lines to each node's authorized_keys. A node prints `added` for each new one."""
    script = f"""\
# admit keys
set -e
umask 077
mkdir -p "$HOME/.ssh"
file=$HOME/.ssh/authorized_keys
for key in {shlex.join(keys)}; do
  grep -qsxF -e "$key" "$file" && continue
  [ -z "$(tail -c 1 "$file" 2>/dev/null)" ] || echo >> "$file"
  printf '%s\\n' "$key" >> "$file"
  echo added
done
"""
    return fan_out(lambda name: run_repeatable(shell, name, script, _TIMEOUT), names)
