"""--container under real Slurm, where each node's container is a step.

The runtimes here are scripts that record their flags and start real PyTorch with no container.
"""

import shlex
import subprocess
from contextlib import closing

import pytest

from efalaunch.diagnosis.reader import read_log
from tests.real.cluster import GPUS, PROGRAMS
from tests.real.fetch import torch_python
from tests.real.hosts import PATH, need
from tests.real.image import _SITE
from tests.real.slurm import DAEMONS, SlurmCluster

_APPTAINER = """\
echo "$*" >> /mnt/ranks/flags
while [ "$1" != python3 ]; do shift; done
exec "$@"
"""
_SRUN_WITH_PYXIS = """\
[ "$1" != --help ] || exec echo '  --container-image=[USER@][REGISTRY#]IMAGE[:TAG]|PATH'
for word; do
  shift
  case $word in --*container-*) echo "$word" >> /mnt/ranks/flags;; *) set -- "$@" "$word";; esac
done
exec /usr/bin/srun "$@"
"""


def program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    need(*PROGRAMS, *DAEMONS)
    torch, ask = torch_python(), "import sys; print(sys.prefix, sys.base_prefix, sep='\\n')"
    folders = subprocess.check_output([torch, "-c", ask], text=True).splitlines()
    with closing(SlurmCluster(tmp_path_factory.mktemp("slurm"), folders)) as started:
        started.boot()
        programs = started.shared / "bin"
        program(programs / "python3", f'PYTHONPATH=/mnt/bin exec {shlex.quote(torch)} "$@"')
        program(programs / "apptainer", _APPTAINER)
        program(programs / "enroot", 'echo "$*" >> /mnt/ranks/flags')
        program(started.shared / "pyxis/srun", _SRUN_WITH_PYXIS)
        (programs / "sitecustomize.py").write_text(_SITE)
        (programs / "train.sif").write_text("an image")
        yield started


@pytest.mark.parametrize(
    ("reference", "path", "flags"),
    [
        ("/mnt/bin/train.sif", "/mnt/bin", ["exec --nv", " /mnt/bin/train.sif python3 "]),
        (
            "localhost/train:v1",
            "/mnt/pyxis:/mnt/bin",
            ["docker://localhost#train:v1", "/image/image.sqsh", "--container-mounts=/tmp/"],
        ),
    ],
)
def test_the_ranks_of_two_steps_meet(cluster, reference, path, flags):
    cluster.reset()
    run = cluster.verify("--partition", "plain", "--container", reference, PATH=f"{path}:{PATH}")
    assert "container-unproven" in run.ids("warning"), str(run)
    assert (run.report["verdict"], set(run.statuses.values())) == ("inconclusive", {"good"})
    (table,) = read_log(run.folder / "tests/container-all_reduce_split.out").tables
    assert (table.complete, len(table.ranks)) == (True, 2 * GPUS)
    recorded = (cluster.shared / "ranks/flags").read_text()
    assert [flag for flag in flags if flag not in recorded] == []
    assert [node.processes() for node in cluster.nodes] == [{}] * len(cluster.nodes)
