"""A node of `tests.checks.node` as a pod sees it, in an image with the least that we allow."""

import shutil
import sys
from importlib.resources import files

from efalaunch.checks import confined
from tests.checks.node import Node


class PodNode(Node):
    def __init__(self, root, instance_type="p5.48xlarge", *, counters=False):
        super().__init__(root, instance_type)
        for name in ("awk", "ip", "dmesg", "sudo", "chronyc", "systemctl"):
            self.remove(f"bin/{name}")
        for path in ("sys/devices", "usr/local", "opt/amazon/openmpi"):
            self.remove(path)
        for device in () if counters else self.devices:
            shutil.rmtree(root / f"sys/class/infiniband/{device}/ports")
        self.link("bin/python3", sys.executable)
        grep = files("efalaunch.kube") / "grep.py.txt"
        self.program("bin/grep", f'exec python3 -IS "{grep}" "$@"')

    def printed(self):
        """The probe's output, and that of the look after load."""
        probe = self.run(confined.probe_script())
        (self.workdir / "gpu-samples.csv").write_text(self.samples)
        return probe, self.run(confined.after_script(str(self.workdir)))
