"""The shell scripts that prepare a node, run a job on it, and leave it as it was."""

import shlex
from collections.abc import Mapping

from efalaunch.jobs.job import Command
from efalaunch.model.remote import NODE_ROOT

MAX_JOB_OUTPUT_BYTES = 4 << 20
KILL_GRACE_SECONDS = 10

# A home folder may be shared by all the nodes, so edits of authorized_keys take turns: `edit A B`
# runs B under the lock if A still holds. A lock whose holder died is passed after 20 seconds.
_KEYS = """\
keys=$HOME/.ssh/authorized_keys
lock=$HOME/.efalaunch-lock
[ -w "$HOME" ] || lock=$HOME/.ssh/.efalaunch-lock
ours() { grep -as " efalaunch-$run\\$" "$keys"; }
edit() {
  n=0
  until $1 > /dev/null || return 0; mkdir "$lock" 2>/dev/null || [ $n -ge 100 ]; do
    n=$((n+1)); sleep 0.2
  done
  $1 > /dev/null && $2
  rmdir "$lock" 2>/dev/null
}
"""

# The line's comment records what else had to change, so that any node can undo it. A list that
# we may not write is left alone, and mpirun then relies on the user's own keys.
_ADMIT = """\
wanted() {
  for place in "$keys" "$HOME/.ssh" "$HOME"; do [ -e "$place" ] && break; done
  [ -w "$place" ] && ! ours
}
admit() {
  notes= gap=
  [ -d "$HOME/.ssh" ] || { mkdir "$HOME/.ssh" && notes=" new-folder"; }
  [ -e "$keys" ] || notes="$notes new-file"
  [ -z "$(tail -c 1 "$keys" 2>/dev/null)" ] || { notes="$notes new-line" gap='\\n'; }
  printf "${gap}restrict %s\\n" "$key$notes efalaunch-$run" >> "$keys"
}
edit wanted admit
"""

# Our line is usually the last, and cutting it off keeps the file itself, with its owner and links.
# Otherwise the list is replaced whole or not at all, so that a full disk cannot lock anyone out.
_WITHDRAW = """\
withdraw() {
  line=$(ours) size=$(wc -c < "$keys")
  real=$(readlink -f "$keys" 2>/dev/null) || real=$keys
  if [ "$(tail -n 1 "$keys")" = "$line" ]; then
    size=$((size - $(ours | wc -c)))
    case $line in *" new-line "*) [ $size -le 0 ] || size=$((size - 1));; esac
    dd if=/dev/null of="$real" bs=1 seek=$size 2>/dev/null
  else
    cp -p "$real" "$real.$run" && sed "/ efalaunch-$run\\$/d" "$real" > "$real.$run" &&
      mv "$real.$run" "$real" || rm -f "$real.$run"
  fi
  case $line in *" new-file "*) [ -s "$real" ] || rm -f "$real";; esac
  case $line in *" new-folder "*) rmdir "$HOME/.ssh" 2>/dev/null;; esac
}
edit ours withdraw
if ours > /dev/null; then echo "our line is still in $keys" >&2; status=1; fi
"""

# Our processes are those that carry our mark in their environment, and no others. What a
# signal cannot reach, such as a container of root's, has a script under undo/ that ends it.
_END_MARKED = f"""\
marked() {{
  grep -lsz "^EFALAUNCH_JOB=$1" {NODE_ROOT}/proc/[0-9]*/environ |
    while read -r file; do file=${{file%/environ}}; echo "${{file##*/}}"; done
}}
end_marked() {{
  n=0
  while pids=$(marked "$1"); [ -n "$pids" ]; do
    [ $n -lt 100 ] || {{ echo "still running:" $pids >&2; return 1; }}
    kill -9 $pids 2>/dev/null
    n=$((n+1)); sleep 0.2
  done
}}
undo() {{
  for file; do [ ! -f "$file" ] || sh "$file" < /dev/null || status=1; done
}}
"""

# One node's rank that prints without end must not fill the disk of the node that keeps the output.
# A pipe into `head` would instead keep the job from ending for as long as any stray child held it.
_TRIM_OUTPUT = f"""\
(
  trap 'kill $!; exit' TERM
  while sleep 2 & wait $!; do
    [ $(wc -c < output) -le {MAX_JOB_OUTPUT_BYTES} ] ||
      dd if=/dev/null of=output bs=1 seek={MAX_JOB_OUTPUT_BYTES}
  done
) &
"""


def _head(title: str, run: str) -> str:
    return f"# {title}\nrun={shlex.quote(run)}\nwork={NODE_ROOT}/tmp/efalaunch-$run\n"


def _write(name: str, text: str) -> str:
    return f"printf %s {shlex.quote(text)} > {name} || exit 1\n"


def stage_script(run: str, files: Mapping[str, str], public_key: str | None) -> str:
    """Make the run's folder and admit its key. Prints the node's SSH port. Safe to repeat."""
    script = _head("prepare the node for tests", run) + (
        'umask 077\nmkdir -p "$work/logs" "$work/jobs" && [ -O "$work" ] && cd "$work" || exit 1\n'
    )
    script += "".join(_write(name, text) for name, text in files.items())
    if public_key:
        script += f"key={shlex.quote(public_key)}\n{_KEYS}{_ADMIT}"
    return script + 'echo "ready ${SSH_CONNECTION##* }"\n'


def share_script(run: str, job_id: str, files: Mapping[str, str], undo: str) -> str:
    """Write a job's files where its ranks can read them, whichever user a container makes them.

    The folder above stays closed to the node's other users. `undo` is run when the job is killed.
    """
    name = shlex.quote(job_id)
    return (
        _head(f"share the files of {job_id}", run)
        + 'cd "$work" && umask 022 && chmod 777 logs || exit 1\n'
        + f"mkdir -p undo ranks/{name} && cd ranks/{name} || exit 1\n"
        + "".join(_write(name, text) for name, text in files.items())
        + (_write(f"../../undo/{name}", undo) if undo else "")
    )


def stop_script(run: str, job_id: str) -> str:
    """Ask the ranks that `share_script` provided for to end."""
    wanted = f'"$work/ranks"/{shlex.quote(job_id)}/wanted'
    return _head(f"stop the ranks of {job_id}", run) + f"rm -f {wanted}\n"


def start_script(run: str, job_id: str, command: Command, timeout: float) -> str:
    """Start the job detached, unless it has been started. `$started` says whether this did."""
    launch = (
        'ulimit -n "$(ulimit -H -n)" 2>/dev/null\n'
        + ("" if command.is_script else ". ../../environment\ncd /\n")
        + f"exec {shlex.join(command.argv)}\n"
    )
    errors = "errors" if command.is_script else "&1"
    supervise = (
        f"began=$(date +%s)\n{_TRIM_OUTPUT}"
        f"timeout -k {KILL_GRACE_SECONDS} {round(timeout)} sh launch.sh >> output 2>{errors}\n"
        'echo "$? $(($(date +%s) - began))" > ended.new && mv ended.new ended\n'
        "kill $!\n"
    )
    files = {**command.files, "launch.sh": launch, "supervise.sh": supervise}
    return (
        _head(f"run {job_id}", run)
        + f'cd "$work/jobs" || exit 1\njob={shlex.quote(job_id)} started=\n'
        + 'if ! mkdir "$job" 2>/dev/null; then\ncd "$job" || exit 1\n'
        + 'else\ncd "$job" || exit 1\n'
        + "".join(_write(name, text) for name, text in files.items())
        + "detach=nohup; command -v setsid > /dev/null && detach=setsid\n"
        + 'EFALAUNCH_JOB="$run/$job/" $detach sh supervise.sh < /dev/null > /dev/null 2>&1 &\n'
        + "started=$!\nfi\n"
    )


def wait_script(run: str, job_id: str, command: Command, timeout: float, patience: float) -> str:
    """Start the job if need be, wait for it, and print what it left.

    The first line is its exit code and its seconds. After a dropped connection the same script
    picks the job up again.
    """
    return (
        start_script(run, job_id, command, timeout)
        + '[ -z "$started" ] || wait $started\n'
        + f'n=0; until [ -n "$started" ] || [ -e ended ] || [ $n -ge {round(patience)} ]; do\n'
        + "  n=$((n+1)); sleep 1\ndone\n"
        + "[ ! -s errors ] || tail -c 20000 errors >&2\n"
        + "[ -s ended ] || exec cat ended\n"
        # One program's writes mostly travel in one packet.
        + f"[ $(wc -c < output) -gt {MAX_JOB_OUTPUT_BYTES} ] || exec cat ended output\n"
        + f"cat ended && head -c {MAX_JOB_OUTPUT_BYTES} output\n"
    )


def follow_script(run: str, job_id: str, offset: int) -> str:
    """Print a job's output from this byte on."""
    output = f'"$work/jobs"/{shlex.quote(job_id)}/output'
    return _head(f"follow {job_id}", run) + f"tail -c +{offset + 1} {output} 2>/dev/null\n"


def marked_script(marker: str, script: str) -> str:
    """The script, with a mark on all that it starts."""
    title, _, body = script.partition("\n")
    return f"{title}\nexport EFALAUNCH_JOB={shlex.quote(marker)}\n{body}"


def kill_script(run: str, job_id: str) -> str:
    """End whatever is left of a job. Fails if something outlives SIGKILL."""
    name = shlex.quote(job_id)
    return (
        _head(f"end what is left of {job_id}", run)
        + _END_MARKED
        + f'rm -f "$work/ranks"/{name}/wanted\nstatus=0\nend_marked "$run"/{name}/ || status=1\n'
        + f'undo "$work/undo"/{name}\nexit $status\n'
    )


def clear_script(run: str) -> str:
    """Undo everything that the other scripts did. Safe to repeat."""
    return (
        _head("remove what the tests left", run)
        + _END_MARKED
        # With its folder gone, no job can start behind the back of `end_marked`.
        + 'rm -rf "$work/jobs" "$work/ranks"\nstatus=0\nend_marked "$run" || status=1\n'
        + 'undo "$work"/undo/*\n'
        + _KEYS
        + _WITHDRAW
        + 'rm -rf "$work" || status=1\nexit $status\n'
    )


_PACK = """\
LC_ALL=C awk -v marker="$marker" '
  FNR == 1 {
    channels = 0
    split(FILENAME, part, ".")
    if (part[1] != job) { job = part[1]; print marker, job }
  }
  / via NET\\/.*\\/GDRDMA/ && ++channels > 2000 {
    if (channels == 2001) print "efalaunch: further such lines of this process are left out"
    next
  }
  { print }
  END { print marker, "end" }
' "$@" /dev/null | gzip -c"""


def gather_script(run: str, job_ids: list[str], marker: str, pack: str = _PACK) -> str:
    """Print these jobs' NCCL logs as one gzip stream, each job's under a marker line.

    An alltoall logs a line for every peer and channel, gigabytes in a large cluster, so healthy
    channel lines past the first 2,000 of a process are left out. Any other line stays.
    `pack` is the command that does so, given `$marker` and the files as `$@`.
    """
    patterns = " ".join(f"{shlex.quote(job_id)}.*" for job_id in job_ids)
    return (
        _head("gather NCCL logs", run)
        + f"""\
cd "$work/logs" || exit 1
set --
for file in {patterns}; do [ -f "$file" ] && set -- "$@" "$file"; done
marker={shlex.quote(marker)}
{pack}
"""
    )
