"""A profile made by `aws login`, whose refresh is signed with awscrt."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from efalaunch.aws.session import Aws
from efalaunch.model.options import AwsOptions

SESSION = "arn:aws:iam::123456789012:user/ann"


class SignIn(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.proofs.append(self.headers["DPoP"])
        keys = {"accessKeyId": "RENEWED", "secretAccessKey": "s", "sessionToken": "t"}
        body = json.dumps({"accessToken": keys, "expiresIn": 3600, "refreshToken": "r2"}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def sign_in(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), SignIn) as server:
        server.proofs = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


def test_a_login_profile_loads_and_renews_its_credentials(sign_in, tmp_path, monkeypatch):
    key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    expired = {
        "accessKeyId": "EXPIRED",
        "secretAccessKey": "s",
        "sessionToken": "t",
        "accountId": "123456789012",
        "expiresAt": "2020-01-01T00:00:00Z",
    }
    token = {"accessToken": expired, "refreshToken": "r", "clientId": "c", "dpopKey": key.decode()}
    cached = tmp_path / f"{hashlib.sha256(SESSION.encode()).hexdigest()}.json"
    cached.write_text(json.dumps(token))
    (tmp_path / "config").write_text(f"[profile me]\nlogin_session={SESSION}\nregion=us-east-1\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_LOGIN_CACHE_DIRECTORY", str(tmp_path))

    credentials = Aws(AwsOptions(profile="me")).session.get_credentials()

    assert credentials.get_frozen_credentials().access_key == "RENEWED"
    [proof] = sign_in.proofs
    assert proof.count(".") == 2
