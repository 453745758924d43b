"""The official client, on kubeconfigs as people have them. Requests stay on loopback."""

import gzip
import json
import os
import socket
import ssl
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import urllib3
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

import efalaunch
from efalaunch.errors import AwsError, CredentialsError, UsageError
from efalaunch.kube import client
from efalaunch.kube.kubeconfig import Kubeconfig
from efalaunch.util.secrets import redact

PEM = Encoding.PEM
TOKEN = "k8s-aws-v1.aHR0cHM6Ly9zdHM"


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write(name="one", user=None, encoding="utf-8", server="https://127.0.0.1:9", **cluster):
        document = {
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "clusters": [
                {"name": name, "cluster": {"server": server, **cluster} if server else {}}
            ],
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


@pytest.fixture
def server(tmp_path, write, monkeypatch):
    """Gives a client of a server that takes one token. Like EKS's, its authority has no key id."""
    monkeypatch.setenv("no_proxy", "*")
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string

    def certificate(subject, extension):
        years = datetime(2020, 1, 1, tzinfo=UTC), datetime(2200, 1, 1, tzinfo=UTC)
        serial = x509.random_serial_number()
        made = x509.CertificateBuilder(
            name("CN=ca"), name(subject), key.public_key(), serial, *years
        )
        return made.add_extension(extension, True).sign(key, hashes.SHA256()).public_bytes(PEM)

    own = certificate("CN=api", x509.SubjectAlternativeName([x509.DNSName("kubernetes")]))
    private = key.private_bytes(PEM, PrivateFormat.PKCS8, NoEncryption())
    (tmp_path / "server.pem").write_bytes(own + private)
    (tmp_path / "ca.pem").write_bytes(certificate("CN=ca", x509.BasicConstraints(True, None)))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.headers["Authorization"] == "Bearer good" else 401)
            self.send_header("Content-Encoding", "gzip")
            self.end_headers()
            self.wfile.write(gzip.compress(b'{"items": [1], "message": "Unauthorized"}'))

    def connect(user, host="kubernetes"):
        cluster = {"certificate-authority": "ca.pem", "tls-server-name": host}
        write(user=user, server=f"https://127.0.0.1:{http.server_port}", **cluster)
        return client.Client(Kubeconfig(None))

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem")
    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        http.socket = context.wrap_socket(http.socket, server_side=True)
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield connect
        http.shutdown()


def test_eks_s_authority_is_taken_under_the_defaults_of_python_3_13(server, monkeypatch):
    def strict(make):
        def context(*arguments, **more):
            made = make(*arguments, **more)
            made.verify_flags |= ssl.VERIFY_X509_STRICT
            return made

        return context

    monkeypatch.setattr(ssl, "create_default_context", strict(ssl.create_default_context))
    theirs = strict(urllib3.connection.create_urllib3_context)
    monkeypatch.setattr(urllib3.connection, "create_urllib3_context", theirs)
    monkeypatch.setattr(client, "ATTEMPTS", 1)
    assert server({"token": "good"}).items("/api/v1/nodes") == [1]
    with pytest.raises(AwsError, match="not valid for 'another'"):
        server({"token": "good"}, "another").items("/api/v1/nodes")


def test_a_token_that_is_refused_before_its_time_is_renewed(server, tmp_path):
    def give(token):
        version = "client.authentication.k8s.io/v1beta1"
        answer = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}}
        (tmp_path / "answer").write_text(json.dumps(answer))

    give("stale")
    early, hopeless = (server(program("cat answer")) for _ in range(2))
    with pytest.raises(CredentialsError, match="does not take the credentials: Unauthorized"):
        hopeless.items("/api/v1/nodes")
    give("good")
    assert early.items("/api/v1/nodes") == [1]


def test_an_authority_that_is_no_certificate(write):
    write(**{"certificate-authority-data": "bm90IG9uZQ=="})
    with pytest.raises(UsageError, match="certificates are not usable"):
        client.Client(Kubeconfig(None))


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
