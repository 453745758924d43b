"""Finding the toolchain on each kind of image."""

import pytest

from tests.checks.node import brief


def tools(node):
    """The toolchain, with paths as a real node would have them."""

    def strip(value):
        if isinstance(value, tuple):
            return [strip(item) for item in value]
        return value.removeprefix(str(node.root)) if isinstance(value, str) else value

    return {name: strip(value) for name, value in vars(node.probe().toolchain).items()}


@pytest.fixture
def bare(node):
    for path in ("usr", "opt/amazon/ofi-nccl", "opt/amazon/openmpi", "opt/amazon/efa/lib"):
        node.remove(path)
    return node


def test_a_current_dlami(node):
    node.add_mpi("opt/amazon/openmpi5")
    node.program("opt/pytorch/bin/python")
    assert tools(node) == {
        "root": "",
        "user": "ubuntu",
        "hostname": "ip-10-0-0-5",
        "interface": "enp71s0",
        "address": "10.0.0.5",
        "gpus": 8,
        "gpu_memory_mib": 81559,
        "mpirun": "/opt/amazon/openmpi/bin/mpirun",
        "mpi_version": "4.1.7",
        "tests_dir": "/usr/local/cuda-12.8/efa/test-cuda-12.8",
        "tests": ["all_reduce_perf", "all_gather_perf", "reduce_scatter_perf"],
        "library_path": [
            "/opt/amazon/ofi-nccl/lib",
            "/opt/amazon/efa/lib",
            "/usr/local/cuda-12.8/lib",
            "/opt/amazon/openmpi/lib",
            "/usr/local/cuda-12.8/lib64",
        ],
        "plugin": "/opt/amazon/ofi-nccl/lib/libnccl-net.so",
        "plugin_version": "1.16.2",
        "libnccl": "/usr/local/cuda-12.8/lib/libnccl.so.2.27.7",
        "libfabric": "/opt/amazon/efa/lib/libfabric.so.1.27.0",
        "libfabric_version": "2.1.0amzn5.0",
        "python": "/opt/pytorch/bin/python",
        "conda": None,
    }


def test_the_2023_amazon_linux_dlami(bare):
    bare.add_cuda("12.1", "18.3")
    bare.add_mpi("opt/amazon/openmpi", "lib64")
    bare.add_library("opt/amazon/efa/lib64", "libfabric.so.1", "21.1")
    bare.add_plugin("opt/aws-ofi-nccl/lib/libnccl-net.so", "1.7.1-aws")
    bare.program("opt/conda/envs/pytorch/bin/python")
    bare.program("opt/conda/bin/conda")
    found = tools(bare)
    assert found["library_path"][:4] == [
        "/opt/aws-ofi-nccl/lib",
        "/opt/amazon/efa/lib64",
        "/usr/local/cuda-12.1/lib",
        "/opt/amazon/openmpi/lib64",
    ]
    assert found["plugin_version"] == "1.7.1-aws"
    assert found["python"] == "/opt/conda/envs/pytorch/bin/python"
    assert found["conda"] == "/opt/conda/bin/conda"


def test_an_older_dlami_has_a_plugin_for_each_cuda(bare):
    for cuda in ("11.6", "11.7", "11.8"):
        bare.add_cuda(cuda, "12.12")
        bare.add_plugin(f"usr/local/cuda-{cuda}/efa/lib/libnccl-net.so", "1.4.0aws")
    bare.link("usr/local/cuda", "cuda-11.7")
    assert tools(bare)["plugin"] == "/usr/local/cuda-11.7/efa/lib/libnccl-net.so"


def test_a_parallelcluster_node_with_nccl_built_in_opt(bare):
    bare.add_tests("opt/nccl-tests/build")
    bare.add_library("opt/nccl/build/lib", "libnccl.so.2", "26.6")
    bare.add_plugin("opt/amazon/ofi-nccl/lib/aarch64-linux-gnu/libnccl-net-ofi.so", "1.14.2")
    bare.write("usr/local/cuda-12.4/lib64/libcudart.so.12")
    bare.write("usr/local/cuda-11.8/lib64/libcudart.so.11.0")
    bare.link("usr/local/cuda", "cuda-12.4")
    found = tools(bare)
    assert found["tests_dir"] == "/opt/nccl-tests/build"
    assert found["library_path"] == [
        "/opt/amazon/ofi-nccl/lib/aarch64-linux-gnu",
        "/opt/nccl/build/lib",
        "/usr/local/cuda-12.4/lib64",
        "/usr/local/cuda-11.8/lib64",
    ]


def test_a_hand_built_host_keeps_system_folders_behind_amazons(bare):
    bare.add_tests("home/nccl-tests/build")
    bare.add_mpi("usr/lib64/openmpi")
    bare.add_plugin("usr/local/lib/libnccl-net.so", "1.9.2")
    bare.add_library("opt/amazon/efa/lib", "libfabric.so.1", "27.0")
    bare.add_library("usr/lib/x86_64-linux-gnu", "libfabric.so.1", "9.0")
    bare.write("store/libnccl.so.2.20.5")
    bare.link("usr/lib/x86_64-linux-gnu/libnccl.so.2", bare.root / "store/libnccl.so.2.20.5")
    found = tools(bare)
    assert found["tests_dir"] == "/home/nccl-tests/build"
    assert found["libnccl"] == "/store/libnccl.so.2.20.5"
    assert found["library_path"] == [
        "/opt/amazon/efa/lib",
        "/usr/lib64/openmpi/lib",
        "/usr/local/lib",
        "/usr/lib/x86_64-linux-gnu",
    ]


def test_the_users_own_paths_are_searched(bare):
    bare.add_tests("fsx/bin")
    bare.add_mpi("fsx")
    bare.add_plugin("fsx/lib/libnccl-net.so", "1.9.2")
    bare.env["PATH"] += f":{bare.root}/fsx/bin"
    bare.env["LD_LIBRARY_PATH"] = f":{bare.root}/fsx/lib/"
    found = tools(bare)
    assert (found["tests_dir"], found["mpirun"]) == ("/fsx/bin", "/fsx/bin/mpirun")
    assert found["plugin"] == "/fsx/lib/libnccl-net.so"


def test_a_plugin_that_only_the_loaders_settings_name_is_found(bare):
    bare.add_plugin("fsx/ofi/lib/libnccl-net.so", "1.9.2")
    bare.write("etc/ld.so.conf", "include /etc/ld.so.conf.d/*.conf\n")
    bare.write("etc/ld.so.conf.d/100_ofi.conf", "# The plugin\n\n/fsx/ofi/lib/")
    assert tools(bare)["plugin"] == "/fsx/ofi/lib/libnccl-net.so"


def test_a_default_cuda_that_the_driver_cannot_run_is_passed_over(node):
    node.link("usr/local/cuda", "cuda-13.0")
    assert tools(node)["libnccl"] == "/usr/local/cuda-12.9/lib/libnccl.so.2.27.9"
    node.change("gpus", "570.172.08", "580.65.06", times=8)
    assert tools(node)["libnccl"] == "/usr/local/cuda-13.0/lib/libnccl.so.2.28.3"
    node.change("gpus", "580.65.06", "470.1.1", times=8)
    assert brief(node.findings()) == ["cuda-driver-mismatch:warning"]


def test_what_is_missing_is_named(bare):
    findings = bare.findings()
    assert all(finding.evidence for finding in findings)
    assert brief(findings) == [
        "mpirun-missing:unproven",
        "nccl-tests-missing:unproven",
        "plugin-missing:error",
    ]


def test_without_a_default_route_the_dialled_interface_is_primary(node):
    node.answer("route", "")
    node.env["SSH_CONNECTION"] = "10.9.9.9 5000 10.0.0.5 22"
    assert tools(node)["interface"] == "enp71s0"
    del node.env["SSH_CONNECTION"]
    assert tools(node)["interface"] == "enp72s0"
