"""Flags, variables and efalaunch.toml, and the help that describes them."""

import json
import os
import subprocess
import sys

import pytest
import typer.main
from typer.testing import CliRunner

import efalaunch
from efalaunch.cli.declare import declare
from efalaunch.cli.main import COMMANDS, _root, build_app
from efalaunch.cli.output import Output
from efalaunch.model.options import AwsOptions, LaunchOptions, VerifyOptions


@pytest.fixture
def show(tmp_path, monkeypatch):
    """Runs a command that takes the launch's options and prints them."""

    def command(launch: LaunchOptions, tests: VerifyOptions, aws: AwsOptions, output: Output):
        output.emit(vars(launch) | vars(tests) | vars(aws), str)

    app = build_app()
    declare(app, "show", command)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*before, after=(), file=None, encoding="utf-8", **variables):
        if file is not None:
            (tmp_path / "efalaunch.toml").write_bytes(file.encode(encoding))
        done = CliRunner().invoke(app, [*before, "show", "--json", *after], env=variables)
        return json.loads(done.stdout) if done.exit_code == 0 else (done.exit_code, done.stderr)

    return run


FILE = 'type = "p5.48xlarge"\ncount = 2\n'


def test_a_flag_beats_a_variable_which_beats_the_file(show):
    assert show(file=FILE)["count"] == 2
    assert show(EFALAUNCH_COUNT="3")["count"] == 3
    assert show(after=["--count", "4"], EFALAUNCH_COUNT="3")["count"] == 4
    assert show(after=["--no-spot"], file=FILE + "spot = true")["spot"] is False
    assert show("--region", "eu-north-1", EFALAUNCH_REGION="us-east-2")["region"] == "eu-north-1"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_the_file_reads_the_same_however_it_was_saved(show, encoding):
    text = FILE + '\nTest-Timeout = 30\nttl = "1h 30m"\nlevel = "Deep"\n[tag]\nteam = "a b"\n'
    got = show(file=text.replace("\n", "\r\n"), encoding=encoding)
    assert (got["test_timeout"], got["ttl"], got["level"], got["tag"]) == (
        30,
        5400,
        "deep",
        ["team=a b"],
    )


def test_a_commands_own_table_beats_the_top_and_other_tables_do_not_apply(show):
    assert show(file=FILE + "[show]\ncount = 5\n[up]\ncount = 6\n")["count"] == 5


def test_paths_in_the_file_are_relative_to_it(show, tmp_path):
    (tmp_path / "team").mkdir()
    (tmp_path / "team/launch.toml").write_text(FILE + 'user-data = "boot.sh"')
    assert show(after=["--config", "team/launch.toml"])["user_data"] == "team/boot.sh"


def test_a_repeatable_variable_takes_a_value_a_line(show):
    assert show(file=FILE, EFALAUNCH_ENV="A=1, 2\nB=3")["env"] == ["A=1, 2", "B=3"]


@pytest.mark.parametrize(
    ("extra", "said"),
    [
        ("cuont = 1", "Did you mean count?"),
        ("[up]\nlevle = 'quick'", "Did you mean level?"),
        ("[ls]\ncount = 1", "not a setting here"),
        ("all = true", "not a setting here"),
        ("name = [1]", "after --name"),
        ("user-data = '~nosuchuser/x'", "home folder"),
        ("ttl = 5", "a number and a unit"),
        ("env = ['novalue']", "KEY=VALUE"),
        ("version = 2", "Upgrade"),
        ("name = \u201ctrain\u201d", "straight quotes"),
    ],
)
def test_a_bad_setting_exits_2_with_the_next_step(show, extra, said):
    code, stderr = show(file=FILE + extra)
    assert (code, said in stderr) == (2, True), stderr


def test_a_path_in_nobodys_home_is_refused_wherever_it_comes_from(show):
    path = "~nosuchuser/x"
    for code, said in (
        show(after=["--out", path], file=FILE),
        show(after=["--config", path]),
        show(EFALAUNCH_AUTHORIZE_KEY=path),
        show(EFALAUNCH_CONFIG=path),
    ):
        assert (code, "home folder" in said) == (2, True)


def test_a_test_timeout_is_a_duration_or_seconds(show):
    assert show(after=["--test-timeout", "5m"], file=FILE)["test_timeout"] == 300
    assert show(after=["--test-timeout", "7.5"])["test_timeout"] == 7.5
    assert show(after=["--test-timeout", "nan"])[0] == 2


@pytest.mark.parametrize(
    ("words", "name"),
    [
        *((line, "scratch") for line in ("down", "status", "verify", "hostfile", "allow", "ssh")),
        *((line, "scratch") for line in ("ttl", "ttl off", "exec -- true")),
        *((line, "prod") for line in ("down prod", "ttl prod 1h", "exec prod -- true")),
        *((line, None) for line in ("down --all --yes", "verify --slurm")),
    ],
)
@pytest.mark.parametrize("source", ["file", "variable"])
def test_the_name_follows_the_settings_unless_the_line_says_otherwise(
    words, name, source, tmp_path, monkeypatch
):
    def called(given, *_, **__):
        raise efalaunch.UsageError(f"called with {given}.")

    argv = words.split()
    monkeypatch.setitem(vars(efalaunch), "open_shell" if words == "ssh" else argv[0], called)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("sys.argv", argv)
    config = tmp_path / "team.toml"
    config.write_text('name = "scratch"' if source == "file" else 'name = "overruled"')
    variables = {"EFALAUNCH_NAME": "scratch"} if source == "variable" else {}
    done = CliRunner().invoke(app_with(argv[0]), ["--config", str(config), *argv], env=variables)
    assert f"called with {name}." in done.stderr


def app_with(name):
    """One command, which is much quicker to build than all."""
    app = typer.Typer(rich_markup_mode=None)
    app.callback()(_root)
    declare(app, name, COMMANDS[name])
    return app


def test_every_command_that_takes_a_name_has_the_setting():
    for command in typer.main.get_command(build_app()).commands.values():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        if any(p.name == "name" or "[NAME]" in (p.metavar or "") for p in arguments):
            assert any(p.opts == ["--name"] for p in command.params), command.name


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("up --instance-type p5", "(Possible options: --type)"),
        ("exec blk nvidia-smi -L", "Put `--` before the command"),
        ("down --name blk --all", "Give the name by itself"),
        ("accept --help", "What becomes of the cluster:\n  --ttl"),
    ],
)
def test_hints_and_headings(words, said):
    assert said in CliRunner().invoke(app_with(words.split()[0]), words.split()).output


def test_a_query_filters_and_a_bad_one_is_refused_before_any_work(show):
    assert show(after=["--query", "count"], file=FILE) == 2
    assert show(after=["--query", "nodes[?"])[0] == 2


@pytest.mark.parametrize("command", ["", "infra", *COMMANDS])
def test_every_help_has_an_example(command):
    done = CliRunner().invoke(build_app(), [*command.split(), "--help"])
    assert done.exit_code == 0
    assert f"efalaunch {command}" in done.stdout.partition("Example")[2]


def test_every_command_is_listed():
    listed = typer.main.get_command(build_app()).commands
    assert {name.split()[0] for name in COMMANDS} == set(listed)


def test_completion_offers_commands_and_flags():
    def complete(words):
        variables = {
            "_EFALAUNCH_COMPLETE": "complete_bash",
            "COMP_WORDS": words,
            "COMP_CWORD": str(len(words.split()) - 1),
        }
        done = subprocess.run(
            ["efalaunch"], env=os.environ | variables, capture_output=True, text=True
        )
        return done.stdout.split()

    assert complete("efalaunch acc") == ["accept"]
    assert complete("efalaunch accept --repl") == ["--replace"]


def test_help_imports_none_of_the_heavy_libraries():
    script = (
        "import sys; from efalaunch.cli.main import build_app; build_app(); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"boto3", "paramiko", "rich", "jinja2", "hyperscan"} & set(loaded)


@pytest.mark.parametrize(
    ("file", "variables"),
    [
        ('wait = "2h"\nenv = ["A=b"]', {}),
        ('env = "A=b"', {}),
        ('[env]\nA = "b"', {}),
        ("", {"EFALAUNCH_ENV": "A=b", "EFALAUNCH_WAIT": "2h"}),
    ],
)
def test_a_launchs_settings_do_not_reach_diagnose(tmp_path, monkeypatch, file, variables):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    (tmp_path / "efalaunch.toml").write_text(file)
    (tmp_path / "a.log").write_text("a:1:1 [0] NCCL INFO NCCL version 2.29.7+cuda13.2\n")
    done = CliRunner().invoke(build_app(), ["diagnose", "a.log"], env=variables)
    assert done.exit_code == 0, done.stderr
