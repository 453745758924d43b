"""Works out who wrote a line, through whatever prefixes the launchers put before it."""

import re

#: The end of NCCL's "host:pid:tid [device] ". Starting at the colon keeps the search linear.
_STAMP = r":(\d{1,10}):\d{1,10} \[(-?\d{1,10})\] (?=NCCL |[^\n]{0,400}? NCCL [WT])"
STAMP = re.compile(_STAMP)
_STAMP_BYTES = re.compile(_STAMP.encode())

_GLUED = re.compile(r".*(?:\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)|\[[\d;]+m|\\n|\.\.)")
_NAME_BACKWARDS = re.compile(r"[A-Za-z0-9_.-]*")
_NAME = r"([A-Za-z0-9][\w.-]{0,62})"
_HOST_PREFIXES = (
    re.compile(rf"(?:^|[ :]){_NAME}: Test (?:NCCL|CUDA|timeout)"),
    re.compile(rf" \.\. {_NAME} pid \d+: Test failure"),
    re.compile(rf"\d\d:\d\d:\d\d\S{{0,16}} {_NAME} [\w.-]{{1,40}}(?:\[\d+\])?: "),  # syslog
    re.compile(rf"srun: error: {_NAME}: task"),
    re.compile(rf"slurmstepd-{_NAME}: "),
    re.compile(r"\[([A-Za-z][\w.-]{0,62}):\d{4,10}\] "),  # Open MPI
    re.compile(rf"mpi/pmix\w*: \w+: {_NAME} \[\d+\]: "),
    re.compile(rf"error: {_NAME} \[\d+\] pmixp_"),
    re.compile(rf"\[\d+,mpirank:\d+,{_NAME}\]<std"),  # SageMaker
    re.compile(rf"^\[pod/{_NAME}/"),  # kubectl logs --prefix
    re.compile(r"pid=\d+, ip=([\d.]{7,15})\)"),  # Ray
    re.compile(r"^(\d+\.\d+\.\d+\.\d+|[a-z][\w.-]{0,60}\d[a-z]?): "),  # pdsh
)
_NOT_HOSTS = re.compile(r"(?i)(info|warn(ing)?|error|debug|rank\d+|.*\.(py|cc|cpp|cu|h))")
_MPI_RANK = re.compile(r"[\[@]\d+,(?:mpirank:)?(\d{1,7})(?:,[\w.-]{1,63})?\]<std")
_TASK = re.compile(r" {0,5}(\d{1,6}): ")
#: One of the labels with which srun, mpirun, torchrun, Ray, kubectl and pdsh tell writers apart.
LABEL = (
    r" {0,5}\d{1,6}: |\[[\w@,:.-]{1,100}\]<std(?:err|out)>: ?|\[(?:default|trainer)\d+\]:"
    r"|\([\w\[\]=. ]{1,80} pid=\d+(?:, ip=[\d.]+)?\) |\[pod/[\w./-]{1,200}\] "
    r"|(?:[\d.]{7,15}|[a-z][\w.-]{0,60}\d): "
)
_LABELS = re.compile(f"(?:{LABEL}){{0,4}}")
_TORCH_RANK = re.compile(r"\[rank(\d{1,7})\]")
#: Ray's mark on a line that stands for several.
REPEATED = re.compile(r"\[repeated (\d{1,6})x across cluster\]")


def host_in(word: str) -> str:
    """The host name that ends a word such as `[1,0]<stdout>:node-a`; empty if there is none."""
    word = word[-200:]
    if glued := _GLUED.match(word):
        word = word[glued.end() :]
    backwards = _NAME_BACKWARDS.match(word[::-1])
    name = backwards[0][::-1].lstrip(".-") if backwards else ""
    # One or two digits are the hour of a timestamp.
    return "" if name.isdigit() and len(name) < 3 else name


def host_in_prefix(text: str) -> str:
    """The host that a launcher or syslog named, for a line that NCCL did not write."""
    for prefix in _HOST_PREFIXES:
        if (match := prefix.search(text, 0, 240)) and not _NOT_HOSTS.fullmatch(match[1]):
            return match[1]
    return ""


def rank_in_prefix(text: str) -> int | None:
    """The global rank that PyTorch or mpirun put before a line."""
    match = _TORCH_RANK.search(text, 0, 240) or _MPI_RANK.search(text, 0, 240)
    return int(match[1]) if match else None


def task_in_prefix(text: str) -> int | None:
    """The task that `srun --label` put before a line."""
    match = _TASK.match(text)
    return int(match[1]) if match else None


def labels_of(text: str) -> str:
    """The launchers' labels with which a line starts."""
    match = _LABELS.match(text)
    return match[0].strip() if match else ""


def torch_rank(text: str) -> int | None:
    """The global rank that PyTorch put before a line."""
    match = _TORCH_RANK.search(text, 0, 240)
    return int(match[1]) if match else None


def last_message_start(data: bytes, start: int, stop: int) -> int | None:
    """Where to cut an overlong line between two messages, if there is such a place."""
    cut = data.rfind(b"\r", start, stop)
    for stamp in _STAMP_BYTES.finditer(data, max(start, cut), stop):
        cut = max(cut, data.rfind(b" ", start, stamp.start()))
    return cut if cut > start else None
