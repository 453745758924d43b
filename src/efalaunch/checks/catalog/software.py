"""Finding mpirun, nccl-tests and their libraries, which a shell that skips login files cannot see.

The node lists what it has, in order of preference. Which of it to use is decided here.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from posixpath import basename, dirname

from efalaunch.checks.catalog.gpus import INVENTORY
from efalaunch.checks.check import Check, Subject, error, gap, warning
from efalaunch.checks.readings import Output, Reading
from efalaunch.model.findings import Finding

#: The oldest driver for each major CUDA version, from NVIDIA's minor version compatibility table.
_OLDEST_DRIVER = {10: 410, 11: 450, 12: 525, 13: 580}

_CUDA_FOLDER = re.compile(r"(.*/cuda-([0-9]{1,3})\.([0-9]{1,3}))(?:/|$)")
_SYSTEM_FOLDER = re.compile(r"(/usr|/usr/local)?/lib(64|/[^/]+-linux-gnu)?")
_PLUGIN_VERSION = re.compile(r"aws-ofi-nccl ([0-9]\S*)")

# Open MPI 4 comes before 5, since the DLAMI's nccl-tests are built against it.
_FIND_MPIRUN = """
mpirun=
IFS=:; set -- "$R/opt/amazon/openmpi/bin" "$R/opt/amazon/openmpi5/bin" $PATH \\
  "$R/usr/lib64/openmpi/bin" "$R/usr/local/mpi/bin" "$R/usr/local/bin"; unset IFS
for folder; do
  case $folder in /*) ;; *) continue ;; esac
  [ -x "$folder/mpirun" ] && mpirun=$folder/mpirun && break
done
"""

_COMMAND = (
    _FIND_MPIRUN
    + r"""
say() { printf '%s %s\n' "$1" "$2"; }
first() { kind=$1; shift; for file; do [ -x "$file" ] && say "$kind" "$file" && break; done; }
target() {
  for file in "$1".*; do
    if [ ! -L "$file" ] && [ "$file" -ef "$1" ] && cd -P "${file%/*}"; then
      say target "$PWD/${file##*/}"; return
    fi
  done
  say target "$(readlink -f "$1")"
}
libraries() {
  case $1 in /*) [ -d "$1" ] || return ;; *) return ;; esac
  case $seen in *":$1:"*) return ;; esac
  seen=$seen:$1:
  if [ -e "$1/libnccl.so.2" ]; then say nccl "$1/libnccl.so.2"; target "$1/libnccl.so.2"; fi
  if [ -e "$1/libfabric.so.1" ]; then say fabric "$1/libfabric.so.1"; target "$1/libfabric.so.1"; fi
  for file in "$1"/libcudart.so.*; do [ -e "$file" ] && say cudart "$file"; break; done
  for file in "$1/libnccl-net.so" "$1/libnccl-net-ofi.so"; do
    [ -e "$file" ] || continue
    say plugin "$file"
    text=$(grep -aoE -m 1 'aws-ofi-nccl [0-9][0-9A-Za-z.+_-]*' "$file") || text=$(cksum <"$file")
    say target "${text%%
*}"
    break
  done
}
prefixes() {
  for prefix; do
    for folder in "$prefix/lib" "$prefix/lib64" "$prefix"/lib/*-linux-gnu; do
      libraries "$folder"
    done
  done
}
seen=
if [ -n "$mpirun" ]; then
  say mpirun "$mpirun"
  for folder in "${mpirun%/bin/*}/lib" "${mpirun%/bin/*}/lib64"; do
    [ -d "$folder" ] && say mpi-lib "$folder"
  done
fi
for folder in "$R"/usr/local/cuda-*.*; do
  [ "$folder" -ef "$R/usr/local/cuda" ] && say default-cuda "$folder"
done
IFS=:; set -- $PATH; unset IFS
for folder in "$R"/usr/local/cuda-*.*/efa/test-cuda-* "$R/opt/nccl-tests/build" "$@" \
  "$HOME/nccl-tests/build" "$R/usr/local/bin"; do
  case $folder in /*) [ -x "$folder/all_reduce_perf" ] || continue ;; *) continue ;; esac
  names=
  for name in all_reduce all_gather reduce_scatter alltoall broadcast reduce sendrecv; do
    [ -x "$folder/${name}_perf" ] && names="$names ${name}_perf"
  done
  say tests "$folder"; say target "$names"
done
prefixes "$R/opt/amazon/ofi-nccl" "$R/opt/aws-ofi-nccl" "$R/opt/aws-ofi-nccl/install" \
  "$R/opt/amazon/efa"
IFS=:; set -- ${LD_LIBRARY_PATH:-}; unset IFS
for folder; do libraries "${folder%/}"; done
prefixes "$R/opt/nccl/build" "$HOME/nccl/build" "$R"/usr/local/cuda-*.* \
  "$R"/usr/local/cuda-*.*/efa
[ -L "$R/usr/local/cuda" ] || prefixes "$R/usr/local/cuda"
prefixes "$R/usr/local" "$R/usr"
for file in "$R/etc/ld.so.conf" "$R"/etc/ld.so.conf.d/*.conf; do
  [ -f "$file" ] && [ -r "$file" ] || continue
  while read -r folder _ || [ -n "$folder" ]; do
    case $folder in /*) libraries "$R${folder%/}" ;; esac
  done <"$file"
done
first python "$R/opt/pytorch/bin/python" "$R/opt/conda/envs/pytorch/bin/python" \
  "$HOME"/anaconda3/envs/pytorch*/bin/python
first conda "$R/opt/conda/bin/conda" "${CONDA_EXE:-}" "$HOME/anaconda3/bin/conda" \
  "$HOME/miniconda3/bin/conda" "$HOME/miniforge3/bin/conda" "$(command -v conda)"
say root "$R"
"""
)


@dataclass(frozen=True, slots=True)
class Item:
    """Something installed."""

    kind: str
    path: str
    #: A library's real file, a plugin's version text or checksum, or the tests in a folder.
    target: str = ""

    @property
    def cuda(self) -> tuple[int, int] | None:
        """The version of the CUDA installation that holds it."""
        found = _CUDA_FOLDER.match(self.path)
        return (int(found[2]), int(found[3])) if found else None


@dataclass(frozen=True)
class Selection:
    """One of each, chosen to work together."""

    mpirun: Item | None
    tests: Item | None
    nccl: Item | None
    plugin: Item | None
    libfabric: Item | None
    python: Item | None
    conda: Item | None
    library_path: tuple[str, ...]

    @property
    def nccl_version(self) -> str | None:
        """From the name of the library's real file."""
        name = basename(self.nccl.target) if self.nccl else ""
        found = re.fullmatch(r"libnccl\.so\.([0-9]+\.[0-9]+\.[0-9]+)", name)
        return found[1] if found else None

    @property
    def plugin_version(self) -> str | None:
        """From the text that the plugin logs as it starts."""
        found = _PLUGIN_VERSION.fullmatch(self.plugin.target) if self.plugin else None
        return found[1] if found else None


def _parse(output: Output) -> tuple[Item, ...]:
    items: list[Item] = []
    for line in output.succeeded():
        kind, _, rest = line.partition(" ")
        if kind == "target" and items:
            items[-1] = Item(items[-1].kind, items[-1].path, rest.strip())
        elif rest.startswith("/") or kind == "root":
            items.append(Item(kind, rest))
    if not items or items[-1].kind != "root":
        raise output.unreadable(output.lines[-1] if output.lines else None)
    return tuple(items)


def _parse_mpi_version(output: Output) -> str:
    for line in output.succeeded():
        if found := re.search(r"\((?:Open MPI|OpenRTE)\) ([0-9]\S{0,40})", line):
            return found[1]
    raise output.unreadable()


INSTALLED = Reading("software", "the search for software", _COMMAND, _parse)
MPI_VERSION = Reading(
    "mpi",
    "mpirun",
    _FIND_MPIRUN + '[ -n "$mpirun" ] || exit 127\nexec "$mpirun" --version',
    _parse_mpi_version,
)


def driver_can_run(driver: str | None, cuda: tuple[int, int] | None) -> bool:
    """False only where the driver is known to be too old."""
    branch = re.match(r"[0-9]{3,4}", driver or "")
    if not (branch and cuda):
        return True
    known = [oldest for major, oldest in _OLDEST_DRIVER.items() if major <= cuda[0]]
    return int(branch[0]) >= max(known, default=0)


def select(items: Sequence[Item], driver: str | None) -> Selection:
    """Prefer the tests of the default CUDA, if the driver can run them, with their own NCCL."""

    def every(kind: str) -> list[Item]:
        return [item for item in items if item.kind == kind]

    def first(kind: str) -> Item | None:
        return next(iter(every(kind)), None)

    default = next((item.cuda for item in every("default-cuda")), None)
    tests = max(
        every("tests"),
        key=lambda t: (
            driver_can_run(driver, t.cuda),
            t.cuda is not None and t.cuda == default,
            t.cuda or (0, 0),
        ),
        default=None,
    )
    own = tests.cuda if tests else None
    cuda = own or default

    def best(kind: str) -> Item | None:
        # What sits inside another CUDA installation was built for that one.
        return min(every(kind), key=lambda i: i.cuda not in (None, cuda), default=None)

    nccl = next((item for item in every("nccl") if own and item.cuda == own), best("nccl"))
    plugin, libfabric = best("plugin"), first("fabric")
    # Tests built by hand may need any CUDA. The runtimes' names differ, so all can be offered.
    runtimes = sorted(every("cudart"), key=lambda item: item.cuda not in (None, cuda))
    runtimes = [item for item in runtimes if not own or item.cuda == own]
    folders = [dirname(item.path) for item in (plugin, libfabric, nccl) if item]
    folders += [item.path for item in every("mpi-lib")]
    folders += [dirname(item.path) for item in runtimes]
    return Selection(
        mpirun=first("mpirun"),
        tests=tests,
        nccl=nccl,
        plugin=plugin,
        libfabric=libfabric,
        python=first("python"),
        conda=first("conda"),
        library_path=_system_folders_last(folders, items[-1].path if items else ""),
    )


def _system_folders_last(folders: list[str], root: str) -> tuple[str, ...]:
    """They may hold the distribution's libfabric or MPI, which must not hide Amazon's."""

    def is_system(folder: str) -> bool:
        return folder.startswith(root) and bool(_SYSTEM_FOLDER.fullmatch(folder, len(root)))

    return tuple(sorted(dict.fromkeys(folders), key=is_system))


def _judge(node: Subject) -> Iterator[Finding]:
    items, tools = node.probe[INSTALLED], node.toolchain
    if not tools.plugin:
        yield error(
            "plugin-missing",
            "The aws-ofi-nccl plugin is not installed, so NCCL would use TCP instead of EFA.",
            "Run a current EFA installer, which includes it, or use a Deep Learning AMI. For a "
            "plugin elsewhere, put its folder on LD_LIBRARY_PATH in /etc/environment.",
            [
                "no libnccl-net.so in /opt/amazon/ofi-nccl, /opt/aws-ofi-nccl, /usr, "
                "LD_LIBRARY_PATH or the folders of ld.so.conf",
                *(f"found: {item.path}" for item in items if item.kind in ("fabric", "nccl")),
            ],
        )
    if not tools.mpirun:
        yield gap(
            "mpirun-missing",
            "mpirun is not installed, so no NCCL test can start.",
            "Run the EFA installer, which puts Open MPI in /opt/amazon/openmpi.",
            ["no mpirun in /opt/amazon/openmpi, /opt/amazon/openmpi5, PATH or /usr/local"],
        )
    if not tools.tests_dir:
        yield gap(
            "nccl-tests-missing",
            "nccl-tests is not installed, so bandwidth cannot be measured.",
            "Use a Base Deep Learning AMI, or build NVIDIA/nccl-tests with MPI=1 in "
            "/opt/nccl-tests or ~/nccl-tests.",
            ["no all_reduce_perf in /usr/local/cuda-*/efa, /opt/nccl-tests, PATH or ~/nccl-tests"],
        )
    driver = node.versions.get("driver")
    cuda = next((item.cuda for item in items if item.path == tools.tests_dir), None)
    if cuda and not driver_can_run(driver, cuda):
        yield warning(
            "cuda-driver-mismatch",
            f"nccl-tests was built for CUDA {cuda[0]}.{cuda[1]}, which driver {driver} cannot run "
            "without NVIDIA's compatibility package.",
            "Upgrade the driver, or build nccl-tests for an older CUDA.",
            [f"tests: {tools.tests_dir}", f"driver: {driver}"],
        )


TOOLS = Check(
    "the plugin, mpirun and nccl-tests",
    (INVENTORY, INSTALLED, MPI_VERSION),
    _judge,
    {
        "plugin-missing": "Error: neither `libnccl-net.so` nor `libnccl-net-ofi.so` was found.",
        "mpirun-missing": "Unproven: no mpirun.",
        "nccl-tests-missing": "Unproven: no `all_reduce_perf`.",
        "cuda-driver-mismatch": "Warning: every build of nccl-tests is too new for the driver.",
    },
)
