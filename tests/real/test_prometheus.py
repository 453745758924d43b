"""The metrics of `health`, as Prometheus's own promtool judges them."""

import subprocess
import urllib.request
from dataclasses import replace

import pytest

from efalaunch.monitor.metrics import GAUGES, Metrics
from tests.monitor.memory import XID, Nodes
from tests.real import fetch


@pytest.fixture(scope="module")
def check():
    promtool = fetch.debian("promtool", suite="trixie") / "usr/bin/promtool"

    def check(text):
        done = subprocess.run([promtool, "check", "metrics"], input=text, capture_output=True)
        return done.returncode, (done.stdout + done.stderr).decode()

    return check


def test_promtool_finds_no_fault_with_the_file_or_the_port(check, tmp_path):
    nodes, metrics = Nodes(3), Metrics()
    nodes.reading(1, "xids", XID)
    nodes.silence(2)
    nodes.said['a "quoted\\\nnäme"'] = nodes.said.pop("node-0")
    health = nodes.sweep()
    metrics.health = replace(health, cluster="train", ends_at=health.checked_at)
    metrics.write(tmp_path / "a.prom")
    written = (tmp_path / "a.prom").read_bytes()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with metrics.served("0") as url, direct.open(url) as reply:
        assert check(reply.read()) == check(written) == (0, "")
    assert all(f"\n{name}{{".encode() in written for name in GAUGES)
    # Which is why the EFA counters, under AWS's names, are untyped.
    assert "_total" in check(written.replace(b" untyped", b" counter"))[1]
