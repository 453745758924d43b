"""The product works as users install it: outside the checkout, in an environment of its own.

These tests fetch the pinned dependencies from the package index, or from uv's cache.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.real import fetch

ROOT = Path(__file__).parents[2]
ACCEPT = "efalaunch accept --type p5.48xlarge --count 2 --level quick --json"
#: Help loads no heavy library, and the constructs say what they lack.
LIGHT = """
import sys
from efalaunch.cli.main import build_app
build_app()(["--help"], standalone_mode=False)
assert not {"awscrt", "boto3", "paramiko", "pydantic"} & set(sys.modules)
try:
    import efalaunch.cdk
except ImportError as error:
    print(error)
"""


def run(*argv, cwd, env=None):
    done = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True, timeout=480)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Installation:
    """A new virtual environment."""

    def __init__(self, folder):
        self.folder = folder
        self.bin = folder / "venv" / "bin"
        run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)

    def install(self, requirement, *flags):
        shutil.copy(ROOT / "constraints.txt", self.folder)
        pip = ("uv", "pip", "install", "--python", self.bin / "python", "-c", "constraints.txt")
        run(*pip, *flags, requirement, cwd=self.folder)

    def run(self, command, *, path=os.defpath):
        env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "VIRTUAL_ENV"))}
        env["PATH"] = f"{self.bin}{os.pathsep}{path}"
        return run(*command.split(), cwd=self.folder, env=env)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    # With no flag, uv builds the wheel from the source distribution, which tests that too.
    run("uv", "build", "--out-dir", folder, ROOT, cwd=folder)
    [built] = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    installation = Installation(tmp_path_factory.mktemp("wheel"))
    installation.install(f"efalaunch[sim] @ {wheel.as_uri()}")
    return installation


def test_the_base_install_is_small_and_has_neither_cdk_nor_moto(wheel, tmp_path):
    base = Installation(tmp_path)
    base.install(wheel, "--compile-bytecode")  # As pip would.
    [packages] = tmp_path.glob("venv/lib/*/site-packages")

    assert "accept" in base.run("efalaunch --help")
    (tmp_path / "light.py").write_text(LIGHT)
    assert "efalaunch[cdk]" in base.run("python light.py")
    assert not {"aws_cdk", "infra", "jsii", "moto"} & {path.name for path in packages.iterdir()}
    assert sum(path.stat().st_size for path in packages.rglob("*") if path.is_file()) < 120e6


def test_accept_runs_from_a_wheel(from_wheel):
    assert json.loads(from_wheel.run(f"efalaunch-sim -- {ACCEPT}"))["verdict"] == "pass"


def test_infra_deploy_needs_no_node(from_wheel):
    deployed = from_wheel.run("efalaunch-sim --bare -- efalaunch infra deploy --json", path="")
    assert json.loads(deployed)["change"] == "created"


def test_the_constructs_install_and_compose_with_ordinary_cdk_code(wheel, tmp_path, monkeypatch):
    node = Path(fetch.installed("node"))
    monkeypatch.setenv("JSII_SILENCE_WARNING_END_OF_LIFE_NODE_VERSION", "20")
    installation = Installation(tmp_path)
    installation.install(f"efalaunch[cdk] @ {wheel.as_uri()}")
    shutil.copy(ROOT / "tests/infra/composed_app.py", tmp_path / "app.py")
    installation.run("python app.py", path=str(node.parent))

    def resources(stack, kind):
        template = json.loads((tmp_path / f"cdk.out/{stack}.template.json").read_text())
        return {k: r for k, r in template["Resources"].items() if r["Type"].endswith(f"::{kind}")}

    def ports_in(stack):
        rules = resources(stack, "SecurityGroupIngress").values()
        return sorted(rule["Properties"].get("FromPort", -1) for rule in rules)

    assert ports_in("ours") == [-1, 22]
    assert ports_in("storage") == [988]
    assert ports_in("theirs") == [-1, 22, 5432]
    for stack in ("ours", "theirs"):  # Whatever was connected, EFA's two ways out are as they were.
        egress = resources(stack, "SecurityGroupEgress")
        [to_self] = [
            k for k, r in egress.items() if "DestinationSecurityGroupId" in r["Properties"]
        ]
        [to_world] = [rule for key, rule in egress.items() if key != to_self]
        assert (to_world["Properties"]["CidrIp"], to_world["DependsOn"]) == ("0.0.0.0/0", [to_self])

    [login] = resources("ours", "Instance").values()
    assert login["Properties"]["SubnetId"]["Ref"].startswith("NetworkPrivate1")
    assert any(name.startswith("NetworkNatRoutesOut") for name in login["DependsOn"])
    [grant] = resources("ours", "Policy").values()
    assert grant["Properties"]["Roles"][0]["Ref"].startswith("NodesRole")
    [(policy_id, policy)] = resources("ours", "ManagedPolicy").items()
    statements = policy["Properties"]["PolicyDocument"]["Statement"]
    assert [len(s["Resource"]) for s in statements if s["Action"] == ["iam:PassRole"]] == [2]
    roles = resources("ours", "Role").values()
    assert [{"Ref": policy_id}] in [role["Properties"].get("ManagedPolicyArns") for role in roles]
    [node] = resources("ours", "LaunchTemplate").values()
    assert {"IamInstanceProfile", "SecurityGroupIds"} <= set(
        node["Properties"]["LaunchTemplateData"]
    )


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_accept_runs_from_a_git_url(tmp_path):
    head = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    installation = Installation(tmp_path)
    installation.install(f"efalaunch[sim] @ git+{ROOT.as_uri()}@{head}")
    assert json.loads(installation.run(f"efalaunch-sim -- {ACCEPT}"))["verdict"] == "pass"
