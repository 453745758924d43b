"""The docs' examples run in the simulator."""

import re
import subprocess
import sys

import pytest

from tests.simulator import Simulator
from tests.test_docs import PAGES, ROOT


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


EXAMPLES = sorted(
    {
        line
        for page in PAGES
        for block in blocks(page, "(?:sh|bash)")
        for line in block.splitlines()
        if line.startswith("efalaunch-sim ")
    }
)


@pytest.mark.parametrize("line", EXAMPLES)
def test_a_simulator_example_runs(line, tmp_path):
    pipeline = tmp_path / "my-pipeline.sh"
    pipeline.write_text("#!/bin/sh\nefalaunch ls\n")
    pipeline.chmod(0o755)
    done = subprocess.run(
        line, shell=True, cwd=tmp_path, input="", capture_output=True, text=True, timeout=300
    )
    unmended = "--fault" in line and "--replace" not in line
    assert done.returncode == (1 if unmended else 0), done.stdout + done.stderr


def test_the_python_and_config_examples_work():
    page = ROOT / "docs/commands.md"
    with Simulator() as simulator:
        done = simulator.run(sys.executable, "-c", blocks(page, "python")[0])
        assert done.stdout.startswith("pass efalaunch-runs/"), done.stderr

        (simulator.folder / "efalaunch.toml").write_text(blocks(page, "toml")[0])
        done = simulator.run("efalaunch", "ami", "--config", "efalaunch.toml")
        assert done.returncode == 0, done.stderr
