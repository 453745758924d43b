"""The tunnel stand-ins refuse what AWS would, asked by clients other than the launcher."""

import json
import time
from contextlib import ExitStack, contextmanager
from urllib.parse import urlencode

import boto3
import pytest
from botocore.exceptions import ClientError
from botocore.signers import RequestSigner
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.cluster.living import eventually, living
from tests.simulator import Simulator


@pytest.fixture(scope="module")
def sim():
    with Simulator() as simulator:
        done = simulator.run("efalaunch", "infra", "deploy", "--nat", "--connect-endpoint", "--yes")
        assert done.returncode == 0, done.stderr
        yield simulator


@pytest.fixture(scope="module")
def node(sim):
    with living(sim, "target", 1, "--connect", "eice") as cluster:
        yield cluster.instances()[0]


@pytest.fixture
def tunnel(sim, node):
    """Opens a tunnel with a URL presigned by botocore's RequestSigner, as the AWS CLI's is."""
    env = sim.env
    found = sim.client("ec2").describe_instance_connect_endpoints()["InstanceConnectEndpoints"]
    host, model = found[0]["DnsName"], sim.client("ec2-instance-connect").meta.service_model

    @contextmanager
    def opened(service=model.signing_name, secret=env["AWS_SECRET_ACCESS_KEY"], late=0, **changes):
        query = {
            "instanceConnectEndpointId": found[0]["InstanceConnectEndpointId"],
            "remotePort": 22,
            "privateIpAddress": node["PrivateIpAddress"],
        }
        session = boto3.Session(env["AWS_ACCESS_KEY_ID"], secret)
        credentials = session.get_credentials()
        signer = RequestSigner(
            model.service_id, env["AWS_REGION"], service, "v4", credentials, session.events
        )
        url = f"ws://{host}/openTunnel?{urlencode(query | changes)}"
        request = {
            "url": url,
            "body": {},
            "headers": {"host": host},
            "method": "GET",
            "context": {},
        }
        signed = signer.generate_presigned_url(request, "openTunnel", late or 60)
        time.sleep(late)
        with connect(signed, proxy=None, open_timeout=60, close_timeout=1) as websocket:
            yield websocket

    return opened


def status_of(tunnel, **changes):
    try:
        with tunnel(**changes) as websocket:
            return 101 if websocket.recv(60).startswith(b"SSH-2.0") else None
    except InvalidStatus as error:
        return error.response.status_code


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({}, 101),
        ({"secret": "wrong"}, 403),
        ({"service": "ec2"}, 403),
        ({"late": 1}, 403),
        ({"remotePort": 80}, 400),
        ({"maxTunnelDuration": 3601}, 400),
        ({"instanceId": "i-0"}, 400),
        ({"instanceConnectEndpointId": "eice-0123456789abcdef0"}, 400),
        ({"privateIpAddress": "127.9.9.9"}, 504),
    ],
)
def test_open_tunnel(tunnel, changes, status):
    assert status_of(tunnel, **changes) == status


def test_a_tunnel_ends_at_its_duration(tunnel):
    with tunnel(maxTunnelDuration=1) as websocket, pytest.raises(ConnectionClosed):
        list(iter(lambda: websocket.recv(60), None))


def test_twenty_connections_at_most(tunnel):
    with ExitStack() as held:

        def full():
            # sshd drops some of a crowd that never logs in, which frees their places.
            try:
                held.enter_context(tunnel())
            except InvalidStatus as error:
                return error.response.status_code == 429
            return False

        assert not any(full() for _ in range(15))
        eventually(full)
    eventually(lambda: status_of(tunnel) == 101)


def test_security_groups_apply_to_an_endpoint(sim, node, tunnel):
    ec2, interface = sim.client("ec2"), node["NetworkInterfaces"][0]["NetworkInterfaceId"]
    closed = ec2.create_security_group(GroupName="closed", Description="-", VpcId=node["VpcId"])
    ec2.modify_network_interface_attribute(NetworkInterfaceId=interface, Groups=[closed["GroupId"]])
    try:
        assert status_of(tunnel) == 504
    finally:
        groups = [group["GroupId"] for group in node["SecurityGroups"]]
        ec2.modify_network_interface_attribute(NetworkInterfaceId=interface, Groups=groups)


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"DocumentName": "AWS-StartSshSession"}, "InvalidDocument"),
        ({"Parameters": {"port": ["22"]}}, "InvalidParameters"),
        ({"Target": "i-0123456789abcdef0"}, "TargetNotConnected"),
    ],
)
def test_start_session(sim, node, changes, code):
    request = {"Target": node["InstanceId"], "DocumentName": "AWS-StartSSHSession"}
    with pytest.raises(ClientError, match=code):
        sim.client("ssm").start_session(**request | changes)


def test_the_plugin_takes_the_clis_six_arguments_and_a_token_once(sim, node):
    request = {"Target": node["InstanceId"], "DocumentName": "AWS-StartSSHSession"}
    session = json.dumps(sim.client("ssm").start_session(**request))
    rest = ["StartSession", "", json.dumps(request), sim.env["AWS_ENDPOINT_URL"]]

    def accepted(*arguments):
        said = sim.run("session-manager-plugin", session, *arguments, errors="replace").stdout
        return "Starting session" in said and "Cannot perform" not in said

    assert not accepted(sim.env["AWS_REGION"], *rest[:-1])
    assert not accepted("eu-north-1", *rest)
    assert accepted(sim.env["AWS_REGION"], *rest)
    assert not accepted(sim.env["AWS_REGION"], *rest)
