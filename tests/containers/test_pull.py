"""What --container takes, and the real pull script over stand-ins for the runtimes."""

import random
import shlex
import sys

import pytest

from efalaunch.containers.pull import Pulled, pull_script, read_pull, runtimes_for
from efalaunch.containers.reference import Reference, parse_reference
from efalaunch.containers.runtimes import command_for, wrapper
from efalaunch.errors import UsageError
from efalaunch.model.options import VerifyOptions
from tests.jobs.local import LocalShell

ECR, DIGEST = "123456789012.dkr.ecr.cn-north-1.amazonaws.com.cn", f"@sha256:{'ab' * 32}"


@pytest.mark.parametrize(
    ("text", "registry", "name"),
    [
        ("ubuntu", "", "ubuntu"),
        ("train:2.1", "", "train:2.1"),
        (" sim/train:efa\r\n", "", "sim/train:efa"),
        ("nvcr.io#nvidia/pytorch:25.06-py3", "nvcr.io", "nvidia/pytorch:25.06-py3"),
        (f"docker://host:5000/a/b:V1{DIGEST}", "host:5000", f"a/b:V1{DIGEST}"),
        (f"{ECR}/train", ECR, "train"),
        ("/fsx/my images/train.sqsh", "", "/fsx/my images/train.sqsh"),
    ],
)
def test_each_runtime_s_spelling_is_read(text, registry, name):
    reference = parse_reference(text)
    assert reference == Reference(name, registry)
    assert reference.ecr_region == ("cn-north-1" if registry == ECR else None)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("docker.io/pytorch/pytorch:2", "pytorch/pytorch:2"),
        (f"host:5000/a:v1{DIGEST}", f"host:5000#a:{DIGEST[1:]}"),
        (f"a{DIGEST}", f"a:{DIGEST[1:]}"),
        ("/fsx/me@work/a.sqsh", "/fsx/me@work/a.sqsh"),
    ],
)
def test_enroot_gets_a_name_that_its_old_releases_read(text, name):
    assert parse_reference(text).for_enroot == name


@pytest.mark.parametrize(
    "text",
    [
        *("", "--privileged", "a b", "a;id", "$(id)", "Train", "a\nb", "train.sif", "/a\n.sif"),
        *("https://host/a", "a@sha256:12", "a" * 2000, "me:hunter2@host.io/a"),
    ],
)
def test_anything_else_is_refused_and_no_password_is_repeated(text):
    with pytest.raises(UsageError, match="--container") as raised:
        parse_reference(text)
    assert "hunter2" not in raised.value.message


@pytest.mark.parametrize("options", [{}, {"container": "a", "container_python": "--help"}])
def test_a_stray_interpreter_is_refused(options):
    with pytest.raises(UsageError, match="--container-python"):
        VerifyOptions(**{"container_python": "python", **options})


def test_a_path_stays_one_word_of_every_command():
    dice = random.Random(1)
    for _ in range(200):
        path = "/" + "".join(dice.choices("a '\"$`;\\*#-é", k=8)) + ".sif"
        reference, pulled = parse_reference(path), Pulled("apptainer")
        assert shlex.split(command_for(reference, pulled, {}))[-1] == path
        argv = wrapper(reference, pulled, "python3", workdir="/w", folders=(), marker="m").argv
        assert argv[-2:] == (path, "python3")


@pytest.fixture
def pull(tmp_path):
    if sys.platform != "linux":
        pytest.skip("nodes run Linux")

    def run(text, offered, **programs):
        (tmp_path / "bin").mkdir(exist_ok=True)
        roomy = {"df": "printf '\\n/dev/root 9 9 99999999\\n'", "sleep": "/bin/sleep 0.05"}
        # This machine's own are never to be reached.
        absent = dict.fromkeys(("docker", "sudo", "aws"), "exit 127")
        for name, body in (roomy | absent | programs).items():
            (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / "bin" / name).chmod(0o755)
        reference = parse_reference(text)
        script = pull_script(reference, runtimes_for(reference, offered), str(tmp_path))
        outcome = LocalShell(tmp_path).run("node", script, timeout=120)
        return read_pull(str(outcome.exit_code), outcome.stdout, outcome.stderr)

    return run


def test_a_file_s_name_is_text_to_the_shell(pull, tmp_path):
    path = tmp_path / "it's $(: > made) `id`.sif"
    assert "No such file" in pull(str(path), ["apptainer"], apptainer="").summary
    path.write_text("image")
    assert pull(str(path), ["docker", "apptainer"], apptainer="") == Pulled("apptainer")
    assert not [*tmp_path.rglob("made")]


def test_docker_is_used_through_sudo_where_the_user_may_not(pull):
    docker = '[ "$ROOT" ] || { echo permission denied >&2; exit 1; }; echo image sha256:ab'
    assert pull("a", ["docker"], docker=docker).evidence == ("permission denied",)
    pulled = pull("a", ["docker"], docker=docker, sudo='shift; ROOT=1 "$@"')
    assert pulled == Pulled("sudo -n docker", "sha256:ab")
    started = wrapper(Reference("a"), pulled, "python3", workdir="/w", folders=(), marker="m")
    assert started.argv[:4] == ("sudo", "-n", "docker", "run")
    assert "sudo -n docker rm --force" in started.undo


def test_a_squash_file_needs_pyxis(pull):
    assert "Pyxis" in pull("/fsx/a.sqsh", ["docker", "apptainer"]).summary


def test_a_pull_is_given_up_before_it_fills_the_disk(pull):
    docker = "case $1 in version) ;; pull) exec /bin/sleep 600;; *) exit 1;; esac"
    failed = pull("a", ["docker"], docker=docker, df="printf '\\n/dev/root 9 9 1000000\\n'")
    assert (failed.id, "under 2 GiB" in failed.summary) == ("container-pull-failed", True)


@pytest.mark.parametrize(
    ("error", "failures", "tries", "remedy"),
    [
        ("toomanyrequests: Rate exceeded", 2, 3, None),
        ("URL https://a returned error code: 429", 9, 5, "limits pulls"),
        ("URL https://a returned error code: 401", 9, 1, "log in"),
    ],
)
def test_only_a_passing_refusal_is_tried_again(pull, tmp_path, error, failures, tries, remedy):
    enroot = (
        f"[ ! -e image.sqsh ] || exit 1; : > image.sqsh; echo >> {tmp_path}/tries\n"
        f"[ $(wc -l < {tmp_path}/tries) -gt {failures} ] || {{ echo '{error}'; exit 1; }}"
    )
    pulled = pull("a", ["pyxis"], enroot=enroot)
    assert remedy in pulled.remedy if remedy else pulled == Pulled("pyxis")
    assert len((tmp_path / "tries").read_text()) == tries


def test_a_pull_of_root_s_is_ended_though_sudo_passes_on_no_signal(pull, tmp_path):
    docker = (
        '[ "$ROOT" ] && [ $1 != image ] || exit 1\n'
        f"[ $1 = version ] || {{ : > {tmp_path}/pulling; exec /bin/sleep 600; }}"
    )
    sudo = 'shift; trap : TERM; ROOT=1 "$@"; exit $?'
    # The disk fills once the pull has started.
    df = f"[ -e {tmp_path}/pulling ] && printf '\\n/dev/root 9 9 1000000\\n'"
    assert "under 2 GiB" in pull("a", ["docker"], docker=docker, sudo=sudo, df=df).summary


def test_enroot_gets_ecr_s_password_in_a_file_that_then_goes(pull, tmp_path):
    enroot = (
        f'[ "$*" = "import --output image.sqsh docker://{ECR}#train" ] && grep -qsx '
        f'"machine {ECR} login AWS password hunter2" "$ENROOT_CONFIG_PATH/.credentials"'
    )
    assert pull(f"{ECR}/train", ["pyxis"], enroot=enroot, aws="echo hunter2") == Pulled("pyxis")
    assert not [*(tmp_path / "image").iterdir()]
    denied = pull(f"{ECR}/train", ["pyxis"], enroot=enroot, aws="echo AccessDenied >&2; exit 254")
    assert "nodes' role" in denied.remedy
