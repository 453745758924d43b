"""The PyTorch test with real torch. There is no GPU, so gloo stands in for NCCL."""

import ast
import shlex
import subprocess
from contextlib import closing

import pytest

from efalaunch.nccl.training import read_result, training_files
from tests.real.cluster import PROGRAMS
from tests.real.fetch import torch_python
from tests.real.hosts import need
from tests.real.openssh import SshCluster
from tests.real.slurm import DAEMONS, SlurmCluster

ASK = "import sys, torch; print(torch.__version__, sys.prefix, sys.base_prefix, sep='\\n')"


def test_the_script_is_python_3_6():
    ast.parse(training_files("python")["torch_check.py"], feature_version=(3, 6))


@pytest.mark.parametrize("starter", ["mpirun", "srun"])
def test_two_ranks_compute_the_right_sum(starter, tmp_path):
    need(*PROGRAMS, *(DAEMONS if starter == "srun" else ("sshd", "ssh")))
    torch = torch_python()
    version, *folders = subprocess.check_output([torch, "-c", ASK], text=True).splitlines()
    kind = SlurmCluster if starter == "srun" else SshCluster
    with closing(kind(tmp_path, folders)) as cluster:
        if starter == "srun":
            cluster.boot()
            flags = ("--partition", "plain")
        else:
            cluster.boot([("ens5", "ens6")] * 2)
            flags = cluster.hosts_flag(2, 1)
        python = cluster.shared / "python"
        python.write_text(f'#!/bin/sh\nexec {shlex.quote(torch)} "$1" gloo "$3" "$4" "$5"\n')
        python.chmod(0o755)
        run = cluster.verify(*flags, "--python", "/mnt/python")

    logs = sorted(run.folder.glob("nodes/*/pytorch.nccl.log"))
    assert len(logs) == 2, str(run)
    for log in logs:
        result = read_result(log.read_text().splitlines())
        assert (result["torch"], result["world"], result["correct"]) == (version, 2, True)
        assert result["libraries"].keys() == {"libnccl", "plugin", "libfabric"}
    assert run.report["verdict"] != "pass", "gloo proves nothing of EFA"
