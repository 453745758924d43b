"""The look through an image, with real shared libraries and this machine's real loader."""

import ast
import subprocess
import sys

import pytest

from efalaunch.containers.causes import why_not_efa
from efalaunch.containers.survey import read_survey, survey_files
from efalaunch.diagnosis.hosts import HostEvidence
from tests.real import fetch

AWS, HPCX = "opt/amazon/ofi-nccl/lib/x86_64-linux-gnu", "opt/hpcx/nccl_rdma_sharp_plugin/lib"
ON_SOCKETS = HostEvidence("socket", networks=frozenset({"Socket"}))


def library(path, text, *needed):
    """`needed` are libraries that it is linked to, and that then go."""
    path.parent.mkdir(parents=True, exist_ok=True)
    others = [library(path.with_name(name), "") for name in needed]
    flags = ("-shared", f"-Wl,-soname,{path.name},--no-as-needed", "-o", path, *others)
    fetch.run("cc", *flags, "-xc", "-", input=f'const char name[] = "{text}";')
    for other in others:
        other.unlink()
    return path


def test_the_program_is_python_3_6():
    ast.parse(survey_files()["survey.py"], feature_version=(3, 6))


@pytest.mark.parametrize(
    ("name", "needed", "search", "id", "words"),
    [
        (None, (), [HPCX], "container-no-plugin", "another network's"),
        ("libnccl-net.so", (), [], "container-plugin-off-path", AWS),
        ("libnccl-net-ofi.so", (), [AWS], "container-plugin-off-path", "NCCL_NET_PLUGIN=ofi"),
        ("libnccl-net.so", (), [HPCX, AWS], "container-plugin-shadowed", "HPC-X"),
        ("libnccl-net-ofi.so", (), [AWS, HPCX], "container-plugin-shadowed", "NET_PLUGIN=ofi"),
        ("libnccl-net.so", ("libcudart.so.99",), [AWS], "container-cuda-mismatch", "CUDA 99"),
        ("libnccl-net.so", ("libfabric.so.99",), [AWS], "container-plugin-broken", "libfabric"),
        # HPC-X's is in the image, but it is not what the loader finds.
        ("libnccl-net.so", (), [AWS], "container-not-efa", "did not take"),
    ],
)
def test_each_cause_is_told_from_the_others(tmp_path, name, needed, search, id, words):
    library(tmp_path / HPCX / "libnccl-net.so", "NCCL RDMA Plugin")
    if name:
        library(tmp_path / AWS / name, "aws-ofi-nccl 1.16.2", *needed)
    finding = surveyed(tmp_path, search)
    assert (finding.id, words in str(finding)) == (id, True), finding


def test_a_choice_of_plugin_in_nccl_conf_counts(tmp_path):
    library(tmp_path / HPCX / "libnccl-net-spcx.so", "Spectrum-X")
    library(tmp_path / AWS / "libnccl-net-ofi.so", "aws-ofi-nccl 1.16.2")
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/nccl.conf").write_text("#NCCL_NET=IB\nNCCL_NET_PLUGIN=spcx\n")
    finding = surveyed(tmp_path, [AWS, HPCX])
    assert finding.id == "container-plugin-shadowed"
    assert "NCCL_NET_PLUGIN=ofi" in finding.remedy


def surveyed(tmp_path, search):
    (tmp_path / "survey.py").write_text(survey_files()["survey.py"])
    (tmp_path / "torch.py").write_text("__version__ = '2.9.0'\nclass version: cuda = '12.8'\n")
    path = ":".join(str(tmp_path / folder) for folder in search)
    env = {"EFALAUNCH_IMAGE_ROOT": str(tmp_path), "LD_LIBRARY_PATH": path, "HOME": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, tmp_path / "survey.py"], env=env, text=True)
    return why_not_efa(read_survey(printed), ON_SOCKETS, [])
