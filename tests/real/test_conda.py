"""--conda's own script under real conda: today's, and the 23.3 of the 2023 images' time.

In a network namespace, the channels' names lead to an HTTPS server on its loopback.
"""

import json
import re
import shlex
import subprocess
import sys

import pytest

from efalaunch.acceptance import conda
from efalaunch.model.remote import Outcome
from tests.real import channels, fetch
from tests.real.channels import ANACONDA, AWS, write_channel
from tests.real.hosts import PATH, Host, need, wait_for
from tests.sim.nodes import OLD, Rig

CONDAS = {"current": ("conda",), "23.3": ("conda=23.3", "python=3.10")}
NAMES = f"127.0.0.1 localhost {AWS} {ANACONDA}\n"
#: AWS's build is the oldest, so only its channel's place can make it win.
CHANNELS = {
    AWS: [("pytorch", "2.0.1", "aws_py3.10_cuda12.1_0")],
    f"{ANACONDA}/pytorch": [("pytorch", "2.5.1", "py3.10_cuda12.1_0")],
    f"{ANACONDA}/nvidia": [],
    f"{ANACONDA}/conda-forge": [("pytorch", "2.9.0", "cpu_0")],
}
SKIPPED = re.compile(r"| +https://[\w.]+")
FAILURES = {
    "denied": ("pytorch", "conda-denied", "HTTP 403"),
    "no route": ("pytorch", "conda-no-route", "HTTP 000"),
    "absent": ("pytorch=9", "conda-unsatisfiable", "pytorch=9"),
    "only in a later channel": ("pytorch=2.5.1", "conda-unsatisfiable", "strict"),
}


class Internet:
    """The namespace, with its server."""

    def __init__(self, folder):
        self.folder = folder
        for name, packages in CHANNELS.items():
            write_channel(folder / name, packages)
        fetch.run(
            *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
            *("-nodes", "-keyout", "key.pem", "-out", "certificate.pem", "-subj", "/CN=channels"),
            *("-addext", f"subjectAltName=DNS:{AWS},DNS:{ANACONDA}"),
            cwd=folder,
        )
        (folder / "hosts").write_text(NAMES)
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        here = f"cd {shlex.quote(str(folder))}"
        binds = "".join(f"; mount --bind {name} /etc/{name}" for name in ("hosts", "nsswitch.conf"))
        self.host = Host("node", folder, here + binds)
        self.host.start("env", "-C", folder, sys.executable, channels.__file__, "ready")
        wait_for((folder / "ready").exists, "the channels' server")

    def install(self, prefix, home, specs, denied="", names=NAMES):
        """Run the launcher's script on a node that has this conda in /opt/conda."""
        (self.folder / "denied").write_text(denied)
        (self.folder / "hosts").write_text(names)
        if not (home / "opt").exists():
            (home / "opt").mkdir()
            (home / "opt/conda").symlink_to(prefix)
        done = subprocess.run(
            self.host.enter("sh"),
            input=conda.install_script(conda.parse_specs(specs)),
            env={
                "PATH": PATH,
                "HOME": home,
                "EFALAUNCH_NODE_ROOT": home,
                "CONDA_SSL_VERIFY": self.folder / "certificate.pem",
                "CONDA_CHANNEL_ALIAS": f"https://{ANACONDA}",
                "CONDA_PKGS_DIRS": home / "packages",
                "CONDA_REMOTE_MAX_RETRIES": "0",
            },
            capture_output=True,
            text=True,
            timeout=300,
        )
        return Outcome(done.returncode, done.stdout, done.stderr)


@pytest.fixture(scope="module")
def internet(tmp_path_factory):
    need("ip", "unshare", "nsenter", "openssl")
    made = Internet(tmp_path_factory.mktemp("channels"))
    yield made
    made.host.close()


@pytest.fixture(scope="module")
def simulator(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("nodes"))

    def install(specs, trouble=""):
        box = rig.boot(*["conda-denied"] * (trouble == "denied"), kind="g5.8xlarge", image=OLD)
        if trouble == "no route":
            rig.cloud.offline.add(box.id)
        done = box.run("sh", stdin=conda.install_script(conda.parse_specs(specs)))
        return Outcome(done.code, done.out, done.err)

    yield install
    rig.host.close()


@pytest.fixture(params=CONDAS)
def release(request):
    return request.param


@pytest.fixture
def install(internet, release, tmp_path):
    prefix = fetch.conda(*CONDAS[release])
    return lambda *args, **options: internet.install(prefix, tmp_path, *args, **options)


def installed_from(home):
    """Each package's one file names the channel that it was built for."""
    return (home / conda.ENVIRONMENT / "share/pytorch").read_text()


def judged(outcome):
    return conda.judge_install("node-0", outcome)


def error_text(outcome):
    """From conda's error to the end, without blank lines or the address of its search page."""
    start = re.search(r"^[A-Z]\w+(Error|Channel):", outcome.stderr, re.MULTILINE).start()
    return [line for line in outcome.stderr[start:].splitlines() if not SKIPPED.fullmatch(line)]


def test_the_first_channel_wins_over_newer_builds_and_a_condarc(install, simulator, tmp_path):
    (tmp_path / ".condarc").write_text("channels: [conda-forge]\nchannel_priority: disabled\n")
    outcome = install("pytorch")
    assert judged(outcome) == [], outcome.stderr
    assert installed_from(tmp_path) == AWS
    assert json.loads(simulator("pytorch").stdout) == json.loads(outcome.stdout)
    # A script that is run again after a dropped connection installs nothing.
    assert install("pytorch", denied=AWS) == Outcome(0, outcome.stdout, "")


def test_we_notice_when_an_administrators_setting_lets_a_later_channel_win(install, tmp_path):
    (tmp_path / ".condarc").write_text("channel_priority: disabled  #!final\n")
    [finding] = judged(install("pytorch"))
    assert installed_from(tmp_path) == "conda-forge"
    assert finding.id == "conda-wrong-channel"
    assert finding.evidence == (f"pytorch-2.9.0-cpu_0 from https://{ANACONDA}/conda-forge",)


def test_we_notice_when_conda_passes_over_a_first_channel_that_is_half_denied(
    install, release, tmp_path
):
    [finding] = judged(install("pytorch", denied=f"{AWS}/linux-64"))
    if release == "23.3":
        assert (finding.id, installed_from(tmp_path)) == ("conda-wrong-channel", "pytorch")
    else:
        assert finding.id == "conda-denied"


@pytest.mark.parametrize("trouble", FAILURES)
def test_each_failure_is_named_and_quoted(install, release, simulator, trouble):
    specs, id, words = FAILURES[trouble]
    network = {"denied": {"denied": AWS}, "no route": {"names": "127.0.0.1 localhost\n"}}
    outcome = install(specs, **network.get(trouble, {}))
    [finding] = judged(outcome)
    assert finding.id == id, outcome.stderr
    assert words in " ".join(finding.evidence[:2])
    assert ("s3:GetObject" in finding.remedy) == (trouble == "denied")
    if release == "23.3":
        assert error_text(simulator(specs, trouble)) == error_text(outcome)


def test_a_denied_download_is_quoted_and_can_be_tried_again(install, tmp_path):
    [finding] = judged(install("pytorch", denied=".tar.bz2"))
    assert (finding.id, "aws_py3.10" in finding.evidence[0]) == ("conda-denied", True)
    assert judged(install("pytorch")) == []
    assert installed_from(tmp_path) == AWS
