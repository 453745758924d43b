"""The node program of the compute test, against NVIDIA's headers and over cuda.c."""

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from efalaunch.compute.judge import Assessment
from efalaunch.compute.output import parse_output
from efalaunch.compute.program import Settings, compute_script, source
from efalaunch.compute.subject import Subject
from efalaunch.model.record import Gpu
from tests.compute import printed
from tests.real import fetch
from tests.sim import nodes

rig = nodes.rig
WHEELS = (
    "nvidia-cublas==13.1.0.3",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-cccl==13.0.85",
)
SMALL = Settings(seconds=0, warm_up=0, size=16, start_patience=120, patience=120)
PROGRAM = {"__name__": "gpu_compute"}
exec(source(), PROGRAM)


@pytest.fixture(scope="module")
def nvidia():
    """NVIDIA's headers and libraries."""

    def build(folder):
        fetch.run(sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, *WHEELS)
        for wheel in folder.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
            wheel.unlink()

    return fetch.cached("cuda", WHEELS, build) / "nvidia/cu13"


class Machine:
    """A node's root, with toolkits that are cuda.c."""

    def __init__(self, root, nvidia):
        self.root, self._nvidia = root, nvidia

    def install(self, cuda, folder=None, blas_folder=None):
        major, minor = map(int, cuda.split("."))
        code = Path(__file__).with_name("cuda.c")

        def build(into):
            options = ("-O2", "-shared", "-fPIC", "-Wall", "-Werror", "-Wmissing-prototypes")
            version = f"-DRUNTIME={1000 * major + 10 * minor}"
            headers = ("-isystem", self._nvidia / "include")
            fetch.run("cc", *options, version, *headers, "-o", into / "cuda.so", code)

        library = fetch.cached("cuda-mock", (cuda, WHEELS, code.read_text()), build) / "cuda.so"
        folder = folder or f"usr/local/cuda-{cuda}/lib64"
        for name, place in (("libcudart", folder), ("libcublas", blas_folder or folder)):
            (self.root / place).mkdir(parents=True, exist_ok=True)
            (self.root / place / f"{name}.so.{major}").symlink_to(library)
        return self

    def run(self, count=1, faults=(), settings=SMALL, **variables):
        """What the script prints, with the GPUs that it was about."""
        gpus = [Gpu(n, "mock", f"00000000:{n:02X}:00.0", f"GPU-{n}", "") for n in range(count)]
        environment = {
            "PATH": os.defpath,
            "EFALAUNCH_NODE_ROOT": str(self.root),
            "MOCK_CUDA": "".join(f"{fault} " for fault in faults),
            **variables,
        }
        script = compute_script(gpus, settings, sys.executable)
        options = {"cwd": self.root, "env": environment, "capture_output": True, "text": True}
        done = subprocess.run(["/bin/sh"], input=script, timeout=300, **options)
        assert done.returncode == 0, done.stdout
        return done.stdout, gpus

    def measure(self, *arguments, **options):
        return parse_output(*self.run(*arguments, **options))


@pytest.fixture
def bare(tmp_path, nvidia):
    return Machine(tmp_path, nvidia)


@pytest.fixture
def machine(bare):
    return bare.install("13.0")


def kind_of(ctype):
    """How a value is passed: its size, and whether it is a pointer."""
    return ctypes.sizeof(ctype), int(ctype in (ctypes.c_void_p, ctypes.c_char_p))


def test_every_constant_and_signature_is_that_of_nvidias_headers(nvidia, tmp_path):
    headers = "#include <cuda_runtime_api.h>\n#include <cublas_v2.h>\n"
    check, declared = tmp_path / "check.c", tmp_path / "declared"
    compile = ("cc", "-fsyntax-only", "-isystem", nvidia / "include", check)
    check.write_text(headers)
    fetch.run(*compile, "-aux-info", declared)
    found = re.findall(r"extern (.*?) ?(\w+) \((.*)\);", declared.read_text())
    prototypes = {name: [result, *parameters.split(", ")] for result, name, parameters in found}
    claims = [f"{name} == {value}" for name, value in PROGRAM["CONSTANTS"].items()]
    for name, ours in PROGRAM["SIGNATURES"].items():
        for theirs, ctype in zip(prototypes[name], ours, strict=True):
            size, pointer = kind_of(ctype)
            # GCC's classes: 1 to 3 are integers and enumerations, and 5 is a pointer.
            kind = f"__builtin_classify_type(({theirs})0) {'== 5' if pointer else '<= 3'}"
            claims.append(f"sizeof({theirs}) == {size} && {kind}")
    check.write_text(headers + "".join(f'_Static_assert({c}, "{c}");\n' for c in claims))
    fetch.run(*compile)
    # A header may turn a name into another symbol, and the old symbol then has other parameters.
    macros = fetch.run("cc", "-E", "-dM", "-isystem", nvidia / "include", check)
    assert not PROGRAM["SIGNATURES"].keys() & set(re.findall(r"#define (\w+)", macros))


def test_nvidias_libraries_have_every_function_and_say_why_they_cannot_start(nvidia, bare):
    if shutil.which("nvidia-smi"):
        pytest.skip("this machine has a driver")
    (test,) = bare.measure(LD_LIBRARY_PATH=str(nvidia / "lib")).values()
    assert test.error == "CUDA finds no NVIDIA driver"
    cuda = PROGRAM["Cuda"](
        *(str(nvidia / f"lib/{name}.so.13") for name in ("libcudart", "libcublas"))
    )
    assert all(cuda._function(name) for name in PROGRAM["SIGNATURES"])
    assert cuda.get(ctypes.c_int, "cudaRuntimeGetVersion") == 13000
    with pytest.raises(PROGRAM["CudaError"], match="cudaErrorInsufficientDriver, CUDA driver"):
        cuda("cudaSetDevice", 0)
    with pytest.raises(PROGRAM["CudaError"], match="CUBLAS_STATUS_NOT_INITIALIZED"):
        cuda.get(ctypes.c_void_p, "cublasCreate_v2")


def test_healthy_gpus_give_the_mocks_rates_and_the_same_bits(machine):
    first, second = machine.measure(2).values()
    assert first.error is None
    assert first.figures == pytest.approx(printed.H100, rel=1e-4)
    assert (first.processors, first.cuda, first.precision) == (132, 13000, "bf16")
    assert first.hashes == second.hashes
    assert [len(hashes) for hashes in first.hashes.values()] == [1] * 12
    # The mock works TF32 out as FP32. Every other problem has a result of its own.
    assert len(set(first.hashes.values())) == 10


def test_each_injected_fault_is_named_and_no_other_gpu_is(machine):
    faults = ("slow", "slow-hbm", "slow-link", "last-bit", "one-slip", "stuck-bit", "crash", "ecc")
    listed = [f"GPU-{n}:{fault}" for n, fault in enumerate(faults)]
    text, gpus = machine.run(8, listed)
    first, retest, sound = parse_output(text, gpus), machine.measure(8, listed), machine.measure()
    subjects = [Subject("odd", gpu, first[gpu.index], retest[gpu.index]) for gpu in gpus]
    subjects += [Subject("sound", gpu, sound[0]) for gpu in gpus]
    assessment = Assessment(subjects)
    statuses = [figures.status for figures in assessment.figures("odd")]
    assert statuses == [*["slow"] * 3, *["wrong"] * 3, *["untested"] * 2]
    found = assessment.findings()
    assert {node for finding in found for node in finding.nodes} == {"odd"}
    wrong = [f.evidence[0].split()[4] for f in found if f.id == "gpu-wrong-results"]
    assert sorted(wrong) == ["copy", "fp64-narrow", "load"]
    assert "load step, its process was killed by signal 11: the mock gives up" in first[6].error
    assert "cudaMemcpyAsync failed: cudaErrorECCUncorrectable" in first[7].error


def test_a_burn_lasts_as_long_as_it_is_told_and_shows_its_end(machine):
    (test,) = machine.measure(1, ["*:fades"], replace(SMALL, seconds=1)).values()
    assert test.seconds >= 1
    assert test.figures["tflops"] == pytest.approx(560, rel=1e-3)


def running_in(folder):
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        try:
            found += [link] if link.readlink() == folder else []
        except OSError:
            continue
    return found


def test_a_gpu_that_hangs_is_ended_and_costs_the_others_nothing(machine):
    hung, sound = machine.measure(2, ["GPU-0:hang"], replace(SMALL, patience=8)).values()
    assert hung.error == "in the load step, it hung, and was ended at its deadline"
    assert (set(hung.figures), sound.error) == ({"host_gbs", "memory_gbs"}, None)
    (stuck,) = machine.measure(1, ["*:stuck"], replace(SMALL, start_patience=1)).values()
    assert (stuck.started, "start step, it hung" in stuck.error) == (False, True)
    assert running_in(machine.root) == []


@pytest.mark.parametrize(
    ("driver", "major", "chosen", "precision"),
    [
        (13020, 9, 13020, "bf16"),
        (13000, 9, 13000, "bf16"),
        (12040, 9, 12080, "bf16"),
        (13000, 7, 12080, "fp16"),
    ],
    ids=["the newest", "not past the driver", "a later minor version", "one that has the GPU"],
)
def test_the_cuda_is_one_that_the_driver_and_the_gpu_can_run(
    bare, driver, major, chosen, precision
):
    for cuda in ("12.8", "13.0", "13.2"):
        bare.install(cuda)
    (test,) = bare.measure(MOCK_DRIVER=str(driver), MOCK_MAJOR=str(major)).values()
    assert (test.error, test.cuda, test.precision) == (None, chosen, precision)


@pytest.mark.parametrize(
    "site", ["opt/pytorch/lib/python3.12/site-packages", "usr/local/lib/python3.12/dist-packages"]
)
def test_pytorchs_own_libraries_serve_where_there_is_no_toolkit(bare, site):
    packages = f"{site}/nvidia"
    bare.install("12.8", f"{packages}/cuda_runtime/lib", f"{packages}/cublas/lib")
    assert bare.measure()[0].error is None


def test_a_test_that_cannot_start_says_why(bare):
    assert "no folder has libcudart and libcublas" in bare.measure()[0].error
    bare.install("13.0")
    assert "not from CUDA 11 to 12" in bare.measure(MOCK_DRIVER="12020")[0].error
    assert "cudaMalloc failed: cudaErrorMemoryAllocation" in bare.measure(1, ["*:full"])[0].error
    library = bare.root / "usr/local/cuda-13.0/lib64/libcublas.so.13"
    library.unlink()
    library.write_text("not a library")
    assert "libcublas.so.13: file too short" in bare.measure()[0].error


def shape(text):
    lines = (json.loads(line.partition(" ")[2]) for line in text.splitlines())
    return [(line.get("step"), sorted(line), sorted(line.get("hashes", ()))) for line in lines]


def test_the_simulator_and_the_tests_print_what_the_program_prints(machine, rig):
    real = shape(machine.run()[0])
    made_up = shape(printed.output({"GPU-0": printed.steps()}))
    assert [line[:2] for line in made_up] == [line[:2] for line in real]
    box = rig.boot()
    uuid = box.run("nvidia-smi --query-gpu=uuid --format=csv,noheader").out.split()[0]
    script = compute_script([Gpu(0, "", "", uuid, "")], SMALL)
    assert shape(box.run("sh", stdin=script).out) == real
