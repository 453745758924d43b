"""Nodes that are folders, on which the real scripts run under this machine's own sh."""

import os
import subprocess

from efalaunch.model.remote import Outcome


class LocalShell:
    """Each node's root is the folder of its name. All have this machine's /proc."""

    def __init__(self, folder):
        self.folder = folder

    def run(self, node, script, *, timeout, sink=None, **_):
        root = self.folder / node
        if not root.exists():
            root.mkdir()
            (root / "proc").symlink_to("/proc")
        path = f"{self.folder}/bin:{os.defpath}"
        env = {"PATH": path, "HOME": str(root), "EFALAUNCH_NODE_ROOT": str(root)}
        done = subprocess.run(
            "sh", input=script.encode(), env=env, capture_output=True, timeout=timeout
        )
        if sink:
            sink(done.stdout)
        return Outcome(done.returncode, "" if sink else done.stdout.decode(), done.stderr.decode())
