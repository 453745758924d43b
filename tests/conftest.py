"""Keeps every test away from real credentials, real state and any address but loopback."""

import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def _sealed_environment(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "EFALAUNCH_", "SSH_AUTH", "KUBE")):
                patch.delenv(name)
        for name, value in {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "CDK_DISABLE_CLI_TELEMETRY": "true",
            "CDK_DISABLE_VERSION_CHECK": "true",
            "EFALAUNCH_ADDRESS_URL": "http://127.0.0.1:9",
            "EFALAUNCH_SSH_CIDR": "127.0.0.1/32",
            "EFALAUNCH_SSH_CONFIG": os.devnull,
            "EFALAUNCH_STATE_DIR": str(home / "state"),
            "KUBECONFIG": str(home / "kubeconfig"),
            "XDG_CONFIG_HOME": str(home / "config"),
        }.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of real samples beside the checkout, where there is one."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "samples").is_dir():
        pytest.skip("no ../shared/samples beside this checkout")
    return folder
