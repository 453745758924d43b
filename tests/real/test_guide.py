"""The commands of docs/guide.md, as written and in order, under the operator policy."""

import json
import re
import shutil
import signal
from pathlib import Path

from efalaunch.cluster.connect.keys import generate_key_pair
from tests.simulator import Simulator

GUIDE = (Path(__file__).parents[2] / "docs/guide.md").read_text()
#: What a reader copies from an earlier command's output.
BLOCK, LOGS = r"cr-[0-9a-f]+", r"efalaunch-logs/[0-9a-f-]+"
#: Settings that only make it quicker.
QUICKER = {"EFALAUNCH_LEVEL": "quick", "EFALAUNCH_PYTHON": "none"}
#: The user's own script. It installs a torchrun that saves a checkpoint and keeps the GPUs busy.
SETUP = """\
#!/bin/sh
cd "$EFALAUNCH_NODE_ROOT/usr/local/bin"
printf '%s\\n' '#!/bin/sh' 'mkdir checkpoints' 'echo $PET_NNODES | cat "$1" - >checkpoints/last' \
    'exec train' >torchrun
chmod +x torchrun
"""


def sections():
    """Each heading, with its commands and their exit codes."""
    for heading, text in re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", GUIDE):
        script = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", text)).replace("\\\n", "")
        lines = script.splitlines()
        yield heading, [(line, int(*re.findall(r"# exits (\d+)", line))) for line in lines]


def run(sim, line, expected):
    with sim.start("sh", "-c", f"exec {line}", env=QUICKER) as process:
        try:
            first = ""
            if "--watch" in line:
                first = process.stdout.readline()
                process.send_signal(signal.SIGINT)
            stdout, stderr = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == expected, f"{line}\n{stdout}{stderr}"
    return first + stdout + stderr


def buy(sim, printed):
    offer = re.search(r"--capacity-block-offering-id (\S+)", printed)[1]
    bought = sim.client("ec2").purchase_capacity_block(
        CapacityBlockOfferingId=offer, InstancePlatform="Linux/UNIX"
    )
    return bought["CapacityReservation"]["CapacityReservationId"]


def test_a_block_from_its_first_day_to_its_last():
    with Simulator() as sim:
        folder, said, block, logs = sim.folder, {}, "", ""
        (folder / "setup.sh").write_text(SETUP)
        (folder / "alice.pub").write_text(generate_key_pair().public)
        (folder / "src").mkdir()
        (folder / "src/train.py").write_text("weights ")
        for heading, commands in sections():
            if heading == "The first day":
                block = buy(sim, said["Finding a block"])
                sim.enforce_operator_policy()
            elif heading == "A node goes bad":
                logs = re.search(LOGS, said["Getting to work"])[0]
                sim.strike("xid@2")
            said[heading] = "".join(
                run(sim, re.sub(LOGS, logs, re.sub(BLOCK, block, line)), expected)
                for line, expected in commands
                if not line.startswith("ssh ") or shutil.which("ssh")
            )

        assert "PASS, 4 of 4 nodes good" in said["Watching"]
        assert "Replaced node-2 by node-4" in said["A node goes bad"]
        assert "Removed node-4" in said["Giving nodes back"]
        assert (folder / "checkpoints/last").read_text() == "weights 4\n"
        assert not re.search("billing|unknown price", "".join(said.values()))
        nightly = max(folder.glob("efalaunch-runs/*/report.json"), key=lambda p: p.stat().st_mtime)
        assert "baseline-bandwidth" in [
            f["id"] for f in json.loads(nightly.read_text())["findings"]
        ]
        assert (sim.ledger()["launched"], sim.ledger()["alive"]) == (5, [])
