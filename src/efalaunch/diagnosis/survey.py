"""The scripts that take evidence from the nodes of a hung job, and the parsers of their output.

They send no signal, attach to no process, call no GPU and write no file. The only thing that
reaches the job is what it offers: a question to NCCL's RAS, and a line to PyTorch's dump pipe.
"""

import base64
import binascii
import re
import shlex
from dataclasses import dataclass, field

from efalaunch.model.remote import NODE_ROOT

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
#: No other variable leaves a node, since the rest of an environment can hold secrets.
_VARIABLES = (
    *_RANK_VARIABLES, "HOME", "XDG_CACHE_HOME", "NCCL_RAS_ADDR", "NCCL_RAS_ENABLE",
    "TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_PIPE_FILE",
)  # fmt: skip
_RAS_ADDRESS = re.compile(r"\[?([\w.:-]{1,255}?)\]?:(\d{1,5})")
_KERNEL_WORDS = "NVRM|Xid|efa|infiniband|oom-kill|ut of memory|segfault|blocked for more than"
_STAMP = re.compile(r"\[ *(\d{1,12}\.\d+)\]")
#: Linux reports start times in these, whatever its own clock's rate.
_TICKS_A_SECOND = 100

_COUNTERS = """\
grep -H . "$root"/sys/class/infiniband/*/ports/1/hw_counters/* 2>/dev/null | sed 's/^/counter /'
"""
_SURVEY = rf"""
echo "hostname $(hostname)"
echo "uptime $(cat "$root/proc/uptime")"
for process in "$root"/proc/[0-9]*; do
  # Reading the maps of a process that is stuck in the driver can block.
  timeout -s KILL 3 grep -qsE 'libnccl|libtorch_cuda' "$process/maps" || continue
  echo "process ${{process##*/}} $(sed 's/.*) //' "$process/stat" | cut -d' ' -f20)"
  timeout -s KILL 3 cat "$process/environ" | tr '\n\0' ' \n' |
    grep -E '^({"|".join(_VARIABLES)})=' | sed 's/^/variable /'
done
dmesg | grep -E '{_KERNEL_WORDS}' | tail -n 2000 | sed 's/^/kernel /'
{_COUNTERS}"""
_DUMPS = """
state() { stat -L -c '%y %s' "$@" 2>/dev/null; }
# Arguments: the rank, its age in seconds, its pipe, and the files that may hold its dump.
take() {
  rank=$1 age=$2 pipe=$3
  shift 3
  before=$(state "$@")
  # The shell's > asks to create the file, which fs.protected_fifos refuses even to root in /tmp.
  if [ -p "$pipe" ] && echo 1 | timeout 3 dd of="$pipe" conv=nocreat,notrunc 2>/dev/null; then
    last=$before
    for _ in $(seq 40); do
      sleep 0.5
      now=$(state "$@")
      [ "$now" = "$before" ] || [ "$now" != "$last" ] || break
      last=$now
    done
  fi
  for file; do
    # A file that is older than the process is from an earlier job.
    [ -f "$file" ] && [ $(($(date +%s) - $(stat -L -c %Y "$file"))) -le "$age" ] || continue
    echo "dump $rank $(timeout 60 gzip -n <"$file" | base64 -w0)"
    break
  done
}
"""


@dataclass(frozen=True)
class JobProcess:
    """A process that has NCCL loaded."""

    pid: int
    #: Seconds since it started.
    age: float
    variables: dict[str, str] = field(default_factory=dict)


@dataclass
class Survey:
    """What one node reported."""

    hostname: str = ""
    uptime: float = 0
    processes: list[JobProcess] = field(default_factory=list)
    kernel: list[str] = field(default_factory=list)
    counters: dict[str, int] = field(default_factory=dict)
    #: Each rank's dump, compressed with gzip.
    dumps: dict[int, bytes] = field(default_factory=dict)

    def ranks(self) -> dict[int, int]:
        """The global rank of each process. srun's number for torchrun itself is no rank."""
        for name in _RANK_VARIABLES:
            values = {one.pid: one.variables.get(name, "") for one in self.processes}
            if ranks := {pid: int(v) for pid, v in values.items() if re.fullmatch(r"\d{1,6}", v)}:
                return ranks
        return {}

    def ras_address(self) -> tuple[str, int] | None:
        """Where the node's job answers, if it has one that would."""
        for process in self.processes:
            given = process.variables.get("NCCL_RAS_ADDR", "localhost:28028")
            match = _RAS_ADDRESS.fullmatch(given)
            if match and process.variables.get("NCCL_RAS_ENABLE") != "0":
                return match[1], int(match[2])
        return None

    def kernel_lines(self, seconds: float | None) -> list[str]:
        """Those of the last `seconds`, or all."""
        since = self.uptime - seconds if seconds is not None else 0
        return [x for x in self.kernel if not (m := _STAMP.match(x)) or float(m[1]) >= since]


def _as_root(name: str, script: str) -> str:
    """With sudo where it is allowed, since the job may be another user's or a container's."""
    quoted = shlex.quote(f"root=$1\n{script}\ntrue")
    return (
        f'# {name}\nsudo=; sudo -n true 2>/dev/null && sudo="sudo -n"\n'
        f"$sudo sh -c {quoted} sh {NODE_ROOT}\n"
    )


def survey_script() -> str:
    """Lists the job's processes, the kernel's telling lines and the EFA counters."""
    return _as_root("survey a hung job", _SURVEY)


def dumps_script(survey: Survey, since: float) -> str:
    """Asks each rank for a dump and prints it, with the counters. `since` is the survey's age."""
    ranks, calls = survey.ranks(), {}
    # A rank's data loader workers inherit its number, and are younger.
    for process in sorted(survey.processes, key=lambda one: one.age):
        if (rank := ranks.get(process.pid)) is not None:
            pipe = process.variables.get("TORCH_NCCL_DEBUG_INFO_PIPE_FILE")
            paths = [_inside(process, f"{pipe}{rank}.pipe") if pipe else "''"]
            paths += (_inside(process, f"{prefix}{rank}") for prefix in _prefixes(process))
            calls[rank] = f"take {rank} {int(process.age + since) + 2} {' '.join(paths)}\n"
    return _as_root("take flight-recorder dumps", _DUMPS + "".join(calls.values()) + _COUNTERS)


def _prefixes(process: JobProcess) -> list[str]:
    given = process.variables
    if own := given.get("TORCH_FR_DUMP_TEMP_FILE") or given.get("TORCH_NCCL_DEBUG_INFO_TEMP_FILE"):
        return [own]
    cache = given.get("XDG_CACHE_HOME") or f"{given.get('HOME', '')}/.cache"
    names = ("comm_lib_trace_rank_", "nccl_trace_rank_")
    return [*(f"{cache}/torch/{name}" for name in names), "/tmp/nccl_trace_rank_"]


def _inside(process: JobProcess, path: str) -> str:
    """A path as the process sees it, which may be in a container."""
    start = "root" if path.startswith("/") else "cwd/"
    return '"$root"' + shlex.quote(f"/proc/{process.pid}/{start}{path}")


def ras_script(host: str, port: int) -> str:
    """Prints a RAS report: in JSON, which lists every rank, or before NCCL 2.28.7 in text."""
    # RAS takes one command at a time, and answers the first with OK or with an error.
    dialogue = (
        'exec 3<>"/dev/tcp/$1/$2" && echo "set format json" >&3 && read -r _ <&3 && '
        'echo "verbose status" >&3 && exec cat <&3'
    )
    command = shlex.join(["bash", "-c", dialogue, "bash", host, str(port)])
    return f"# ask NCCL's RAS\ntimeout 60 {command}\n"


def parse(output: str) -> Survey:
    """The output of `survey_script` or `dumps_script`. A line that is garbled is left out."""
    survey = Survey()
    for line in output.split("\n"):
        try:
            _add(survey, *line.split(" ", 1))
        except (ValueError, TypeError, IndexError, binascii.Error):
            continue
    return survey


def _add(survey: Survey, kind: str, rest: str) -> None:
    if kind == "hostname":
        survey.hostname = rest.strip()[:255]
    elif kind == "uptime":
        survey.uptime = float(rest.split()[0])
    elif kind == "process":
        pid, ticks = map(int, rest.split())
        survey.processes.append(JobProcess(pid, max(0, survey.uptime - ticks / _TICKS_A_SECOND)))
    elif kind == "variable":
        name, value = rest.split("=", 1)
        survey.processes[-1].variables[name] = value
    elif kind == "kernel":
        survey.kernel.append(rest)
    elif kind == "counter":
        path, value = rest.rsplit(":", 1)
        parts = path.split("/")
        survey.counters[f"{parts[-5]}/{parts[-1]}"] = int(value)
    elif kind == "dump":
        rank, data = rest.split()
        survey.dumps[int(rank)] = base64.b64decode(data, validate=True)
