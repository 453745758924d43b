"""The endpoint's tunnel over TLS, which the simulator does not speak."""

import shutil
import ssl
import subprocess
import threading
from contextlib import suppress

import pytest
from botocore.stub import Stubber
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from efalaunch.aws.session import Aws
from efalaunch.aws.tunnel_eice import ConnectEndpoint
from efalaunch.errors import AwsError
from efalaunch.model.options import AwsOptions


@pytest.mark.filterwarnings("error::DeprecationWarning:efalaunch")
def test_the_certificate_is_checked_and_frames_stay_small(tmp_path, monkeypatch):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -nodes -newkey rsa:2048 -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    argv = ["openssl", *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(argv, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "https://127.0.0.1:9")
    monkeypatch.setenv("no_proxy", "*")

    def echo(websocket):
        with suppress(ConnectionClosed):
            for frame in websocket:
                websocket.send(frame)

    with serve(echo, "127.0.0.1", 0, ssl=context, max_size=65_000) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        aws = Aws(AwsOptions(region="us-east-1"))
        found = {
            "InstanceConnectEndpointId": "eice-1",
            "SubnetId": "subnet-1",
            "DnsName": f"127.0.0.1:{server.socket.getsockname()[1]}",
        }
        with Stubber(aws.ec2) as stub:
            answer = {"InstanceConnectEndpoints": [found]}
            stub.add_response("describe_instance_connect_endpoints", answer)
            endpoint = ConnectEndpoint(aws, "vpc-1", "subnet-1")
        with pytest.raises(AwsError, match="CERTIFICATE_VERIFY_FAILED"):
            endpoint.open("127.0.0.2", 22, 60)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
        data = bytes(range(256)) * 400
        with endpoint.open("127.0.0.2", 22, 60) as tunnel, tunnel.makefile("rb") as back:
            tunnel.settimeout(60)
            threading.Thread(target=tunnel.sendall, args=(data,), daemon=True).start()
            assert back.read(len(data)) == data
