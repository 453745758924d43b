"""The official client, on kubeconfigs as people have them. Nothing is sent anywhere."""

import os
import socket

import pytest
import yaml

import efalaunch
from efalaunch.errors import AwsError, CredentialsError, UsageError
from efalaunch.kube import client
from efalaunch.kube.kubeconfig import Kubeconfig
from efalaunch.util.secrets import redact

TOKEN = "k8s-aws-v1.aHR0cHM6Ly9zdHM"


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write(name="one", user=None, encoding="utf-8", server="https://127.0.0.1:9"):
        document = {
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "clusters": [{"name": name, "cluster": {"server": server} if server else {}}],
            "users": [{"name": name, "user": user or {"token": TOKEN}}],
        }
        path = tmp_path / name
        path.write_text(yaml.safe_dump(document), encoding, newline="\r\n")
        monkeypatch.setenv("KUBECONFIG", str(path))
        return path

    return write


def program(script):
    version = "client.authentication.k8s.io/v1beta1"
    return {"exec": {"apiVersion": version, "command": "sh", "args": ["-c", script]}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_is_sent_and_kept_out_of_reports(write, encoding):
    write(encoding=encoding)
    config = Kubeconfig(None)
    assert (config.context, config.namespace) == ("one", "default")
    assert config.headers() == {"authorization": f"Bearer {TOKEN}"}
    assert TOKEN not in redact(f"it was {TOKEN}")


def test_the_first_file_s_context_is_current_as_with_kubectl(write, monkeypatch):
    paths = [write("one"), "/absent", write("two")]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, paths)))
    assert [Kubeconfig(name).context for name in (None, "two")] == ["one", "two"]
    with pytest.raises(UsageError, match=r"no context 'three'.*one and two"):
        Kubeconfig("three")


def test_an_exec_token_is_renewed_until_the_login_expires(write, tmp_path):
    answer = tmp_path / "answer"

    def give(token, expiry):
        status = f'{{"token": "{token}", "expirationTimestamp": "{expiry}-01-01T00:00:00Z"}}'
        version = "client.authentication.k8s.io/v1beta1"
        answer.write_text(f'{{"apiVersion": "{version}", "kind": "x", "status": {status}}}')

    give("first", 2001)
    write(user=program(f"cat {answer} || {{ echo Token has expired >&2; exit 255; }}"))
    config, other = Kubeconfig(None), Kubeconfig(None)
    give("second", 2999)
    assert config.headers()["authorization"] == "Bearer second"
    answer.unlink()
    assert config.headers()["authorization"] == "Bearer second"
    for attempt in (other.headers, lambda: Kubeconfig(None)):
        with pytest.raises(CredentialsError, match=r"Token has expired.*aws sso login"):
            attempt()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no current context"),
        (f"users:\n- token: {TOKEN}\n  a: b: c\n", "not a valid kubeconfig, at line 3"),
        ("- a list\n", "not a valid kubeconfig"),
        ("current-context: a\ncontexts: [{name: a, context: {cluster: b}}]", "not usable"),
    ],
)
def test_a_damaged_kubeconfig(write, text, words):
    write().write_text(text)
    with pytest.raises(UsageError, match=words) as raised:
        Kubeconfig(None)
    assert TOKEN not in str(raised.value)


def test_a_cluster_without_a_server_is_not_taken_for_localhost(write):
    write(server=None)
    with pytest.raises(UsageError, match="no server"):
        Kubeconfig(None)


def test_verify_says_what_is_missing_and_leaves_no_run_folder(write, tmp_path, monkeypatch):
    def verify(**options):
        efalaunch.verify(kubernetes=True, out=tmp_path / "run", **options)

    with pytest.raises(UsageError, match="needs the image"):
        verify()
    with pytest.raises(UsageError, match="cannot run an image file"):
        verify(container="/fsx/train.sqsh")
    with pytest.raises(UsageError, match=r"no kubeconfig at .*update-kubeconfig"):
        verify(container="train:1")
    monkeypatch.setattr(client, "ATTEMPTS", 1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        write(server=f"https://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "*")
        with pytest.raises(AwsError, match=r"could not be reached: .*refused.*private endpoint"):
            verify(container="train:1")
    assert not (tmp_path / "run").exists()
