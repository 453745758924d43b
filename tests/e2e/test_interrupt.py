"""Ctrl-C while a script job runs on the nodes."""

import signal
from pathlib import Path

from tests.cluster.living import eventually

SLOW_DCGMI = """\
cd "$EFALAUNCH_NODE_ROOT/usr/local/bin" && rm -f dcgmi && cat > dcgmi <<'END' && chmod +x dcgmi
#!/bin/sh
[ "$1" = diag ] || exit 0
touch "$HOME/diagnosing"
while sleep 1; do :; done
END
echo "$HOME"
"""


def test_ctrl_c_during_deep_verification_leaves_no_dcgmi(account):
    launch = ("--type", "g4dn.8xlarge", "--count", 1, "--no-verify")
    assert account.simulator.run("efalaunch", "up", *launch).returncode == 0
    account.may_leave_a_cluster = True
    (home,) = account.shell(SLOW_DCGMI)
    count = "pgrep -f 'bin/dcgm[i] diag' | wc -l"
    with account.simulator.start("efalaunch", "verify", "--level", "deep") as process:
        try:
            eventually(Path(home.strip(), "diagnosing").exists, 240)
            assert int(account.shell(count)[0]) == 1
        finally:
            process.send_signal(signal.SIGINT)
        process.communicate(timeout=120)
    assert process.returncode == 130
    assert int(account.shell(count)[0]) == 0
