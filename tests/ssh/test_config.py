"""ssh_config, known_hosts, keys and the agent, against a real OpenSSH server."""

import os
import shutil
import subprocess
import time

import pytest

from efalaunch.errors import UsageError
from efalaunch.model.cluster import Node
from efalaunch.model.options import AccessOptions
from efalaunch.model.progress import Progress
from efalaunch.ssh.hosts import open_hosts
from tests.sshd import Sshds, make_key


@pytest.fixture(scope="module")
def sshds(tmp_path_factory):
    with Sshds(tmp_path_factory.mktemp("sshd")) as servers:
        for _ in range(3):
            servers.start()
        yield servers


class User(Progress):
    """Someone whose ~/.ssh has a default key and knows the servers."""

    def __init__(self, folder, sshds):
        self.ssh = folder / ".ssh"
        self.ssh.mkdir()
        self.config, self.key, self.known = (
            self.ssh / name for name in ("config", "id_ed25519", "known_hosts")
        )
        shutil.copy(sshds.key, self.key)
        shutil.copy(sshds.known_hosts, self.known)
        self.port = sshds.port
        self.name = f"[127.0.1.1]:{sshds.port}"
        self.warnings = []

    def warn(self, text):
        self.warnings.append(text)

    def run(self, config="", host="127.0.1.1", **options):
        self.config.write_text(f"{config}\nHost *\n  Port {self.port}\n")
        access = AccessOptions(ssh_config=self.config, **options)
        with open_hosts([Node(host, host)], access, self) as shell:
            return shell.run(host, 'printf %s "${HOME##*/}"', timeout=60)


@pytest.fixture
def user(tmp_path, sshds, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return User(tmp_path, sshds)


def test_defaults(user):
    assert user.run().stdout == "127.0.1.1"
    assert not user.warnings


def test_include_host_name_and_identity_file(user, sshds):
    user.key.rename(user.ssh / "a key")
    (user.ssh / "10.conf").write_text(
        f'Host gpu-* !gpu-9 # ours\r\n HostName=127.0.1.2\r\n IdentityFile "~/.ssh/a key"\r\n'
        f" User {sshds.user}\r\n"
    )
    assert user.run("Include *.conf\nUser nobody-here", "gpu-1").stdout == "127.0.1.2"
    assert user.run("Include *.conf", "GPU-1").stdout == "127.0.1.2"


def test_an_include_holds_only_within_its_block(user):
    (user.ssh / "other").write_text("Host *\nHostName 127.0.1.3\n")
    config = "Host a\nInclude other\nHost b\nHostName 127.0.1.2"
    assert [user.run(config, host).stdout for host in "ab"] == ["127.0.1.3", "127.0.1.2"]


def test_a_chain_of_jumps(user, sshds):
    before = [server.logins() for server in sshds.servers]
    config = "Host gpu\nHostName 127.0.1.1\nProxyJump edge,127.0.1.3\nHost edge\nHostName 127.0.1.2"
    assert user.run(config, "gpu").stdout == "127.0.1.1"
    assert [server.logins() - 1 for server in sshds.servers] == before


def test_proxy_command(user, sshds):
    before = sshds.servers[1].logins()
    ssh = f"ssh -F /dev/null -o UserKnownHostsFile={user.known} -i {user.key} -p %p"
    assert user.run(f"ProxyCommand echo hello; {ssh} -W %h:%p 127.0.1.2").stdout == "127.0.1.1"
    assert sshds.servers[1].logins() == before + 1


def test_a_failing_proxy_command_is_quoted(user):
    outcome = user.run("ProxyCommand echo token expired >&2", connect_timeout=1)
    assert outcome.trouble == "unreachable"
    assert "token expired" in outcome.reason


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ("Include config", "nest too deeply"),
        ("ProxyJump 127.0.1.2", "through itself"),
        ("ProxyJump -oProxyCommand=id", "not a jump host"),
        ("Port many", "port 'many'"),
        ('User "open', "Line 1"),
    ],
)
def test_a_bad_config_is_refused_before_dialling(user, config, complaint):
    with pytest.raises(UsageError, match=complaint):
        user.run(config)


def test_an_unknown_host_key_is_refused(user):
    user.known.unlink()
    outcome = user.run()
    assert outcome.trouble == "refused"
    assert "--trust-on-first-use" in outcome.reason
    assert not user.known.exists()


@pytest.mark.parametrize(
    "consent", [{"trust_on_first_use": True}, {"config": "StrictHostKeyChecking accept-new"}]
)
def test_with_consent_it_is_pinned_aloud(user, consent):
    user.known.write_text("# no line end")
    assert user.run(**consent).ok
    assert len(user.warnings) == 1
    assert user.run().ok


def test_a_changed_or_revoked_key_is_refused_even_with_consent(user, sshds):
    user.known.write_text(f"{user.name} {make_key(user.ssh / 'other')}\n")
    assert "not the known one" in user.run(trust_on_first_use=True).reason
    user.known.write_text(f"* {sshds.host_key}\n@revoked * {sshds.host_key}\n")
    assert "revoked" in user.run(trust_on_first_use=True).reason


def test_hashed_names_patterns_and_other_files(user, sshds):
    subprocess.run(["ssh-keygen", "-H", "-f", user.known], check=True, capture_output=True)
    assert "127.0" not in user.known.read_text()
    assert user.run().ok
    (user.ssh / "lab").write_text(f"junk\n[127.0.1.*]:*,![127.0.1.2]:* {sshds.host_key}\n")
    config = "UserKnownHostsFile ~/.ssh/missing ~/.ssh/lab"
    assert user.run(config).ok
    assert user.run(config, "127.0.1.2").trouble == "refused"


def test_the_known_kind_of_host_key_is_asked_for(user, sshds):
    public = make_key(user.ssh / "rsa_host", "rsa")
    server = sshds.start(options=[f"HostKey {user.ssh / 'rsa_host'}"])
    user.known.write_text(f"[{server.address}]:{sshds.port} {public}\n")
    assert user.run(host=server.address).ok


def test_a_wrong_key_or_user_is_named(user):
    make_key(user.ssh / "stranger")
    outcome = user.run(ssh_key=user.ssh / "stranger", ssh_user="nobody-here")
    assert outcome.trouble == "refused"
    assert "as nobody-here" in outcome.reason
    assert "stranger" in outcome.reason


def test_a_key_saved_on_windows(user):
    user.key.write_bytes(user.key.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert user.run().ok


@pytest.mark.parametrize(
    ("text", "complaint"), [(None, "Cannot read"), ("ssh-rsa AA", "not an RSA")]
)
def test_a_file_that_is_no_key(user, text, complaint):
    path = user.ssh / "chosen"
    if text:
        path.write_text(text)
    with pytest.raises(UsageError, match=complaint):
        user.run(ssh_key=path)


def test_a_locked_key_needs_the_agent(user, monkeypatch, tmp_path_factory):
    locked = shutil.copy(user.key, user.ssh / "locked")
    lock = ["ssh-keygen", "-p", "-a", "1", "-N", "open sesame", "-f", locked]
    subprocess.run(lock, check=True, capture_output=True)
    with pytest.raises(UsageError, match=r"passphrase.*ssh-add"):
        user.run(ssh_key=locked)
    path = tmp_path_factory.mktemp("a") / "s"
    with subprocess.Popen(["ssh-agent", "-D", "-a", path], stdout=subprocess.DEVNULL) as agent:
        try:
            while not path.exists() and agent.poll() is None:
                time.sleep(0.02)
            monkeypatch.setenv("SSH_AUTH_SOCK", os.fspath(path))
            subprocess.run(["ssh-add", "-q", user.key], check=True)
            user.key.unlink()
            assert user.run(ssh_key=locked).ok
            assert user.run().ok
        finally:
            agent.terminate()
