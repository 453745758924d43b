"""The Python interface: what it exports, what it takes and what it refuses."""

import inspect
import pickle
from datetime import timedelta
from pathlib import Path

import pytest

import efalaunch
from efalaunch import AwsOptions, LaunchOptions, Node, UsageError, VerifyOptions
from efalaunch.api.arguments import with_keywords
from efalaunch.cli.main import COMMANDS
from efalaunch.cluster.connect.commands import pick_nodes

P5 = {"type": "p5.48xlarge", "count": 2}
RELEASED = """
    accept preview up diagnose rejudge down verify Preview Result AwsError EfalaunchError UsageError
    Finding AccessOptions AwsOptions JudgeOptions LaunchOptions TargetOptions VerifyOptions Progress
    __version__
"""


def test_every_command_has_a_function_and_every_released_name_is_there():
    renamed = {"report": "rejudge", "ssh": "open_shell"}
    for command in COMMANDS:
        function = getattr(
            efalaunch, renamed.get(command, command.replace(" ", "_").replace("-", "_"))
        )
        assert inspect.isfunction(function), command
        assert pickle.loads(pickle.dumps(function)) is function
    assert set(RELEASED.split()) <= set(efalaunch.__all__)
    assert all(getattr(efalaunch, name) for name in efalaunch.__all__)


def test_options_take_what_people_would_write():
    launch = LaunchOptions(
        **P5, subnet="subnet-1", ttl="8h", wait=timedelta(minutes=1), tag={"a": "b", "n": 1}
    )
    assert (launch.subnet, launch.tag) == (("subnet-1",), ("a=b", "n=1"))
    assert (launch.ttl, launch.wait) == (28800, 60)
    assert LaunchOptions(**P5, authorize_key=["~/a"]).authorize_key == (Path.home() / "a",)
    tests = VerifyOptions(out="run", level="Deep", env={"A": "1=2"}, soak=90, waive=None)
    assert (tests.out, tests.level, tests.soak, tests.waive) == (Path("run"), "deep", 90, ())
    assert tests.environment == {"A": "1=2"}


@with_keywords
def launching(
    launch: LaunchOptions,
    tests: VerifyOptions | None = None,
    *,
    hold: float | None = None,
    aws: AwsOptions | None = None,
):
    return launch, tests, hold, aws


def test_plain_keywords_go_to_their_options():
    assert launching(**P5, out="run", hold="1m") == (
        LaunchOptions(**P5),
        VerifyOptions(out=Path("run")),
        60,
        None,
    )
    launch, _, _, aws = launching(LaunchOptions(**P5, spot=True), count=4, region="us-east-2")
    assert (launch.count, launch.spot, aws.region) == (4, True, "us-east-2")


@pytest.mark.parametrize(
    ("function", "args", "keywords", "said"),
    [
        ("up", (), {**P5, "count": "2"}, "count cannot be '2'. Give a whole number"),
        ("up", (), {**P5, "count": True}, "count cannot be True"),
        ("up", (), {**P5, "spot": "no"}, "Give True or False"),
        ("up", (), {**P5, "ttl": "8"}, "ttl: '8' is not a duration"),
        ("up", (), {**P5, "ttl": -1}, "ttl cannot be -1"),
        ("up", (), {**P5, "out": 1}, "Give a path"),
        ("up", (), {**P5, "subnet": [1]}, "subnet cannot be 1"),
        ("up", (), {**P5, "tag": {"a": None}}, "a string or a number"),
        ("up", (), {**P5, "level": "fast"}, "one of quick, standard, deep"),
        ("up", (), {"instance_type": "p5"}, "Did you mean type?"),
        ("up", (), {}, "Nothing says what to launch"),
        ("up", ("p5.48xlarge",), {}, "an instance of LaunchOptions"),
        ("accept", (), {**P5, "keep": "yes"}, "keep cannot be 'yes'"),
        ("down", (["a"],), {}, "name cannot be of type list"),
        ("down", (), {"all": "no"}, "all cannot be 'no'"),
        ("ls", ("us-east-1",), {}, "too many positional"),
        ("exec", ("train", ["ls", 1]), {}, "command cannot be 1"),
        ("exec", ("uptime",), {}, "no command to run"),
        ("ttl", ("train", 0), {}, 'give "off"'),
        ("ttl", ("train", False), {}, "duration cannot be False"),
        ("hostfile", (), {"format": "pbs"}, "one of openmpi"),
        ("rejudge", (), {}, "run_dir"),
        ("diagnose", (7,), {}, "cannot be 7"),
    ],
)
def test_a_wrong_argument_is_a_usage_error(function, args, keywords, said):
    with pytest.raises(UsageError) as raised:
        getattr(efalaunch, function)(*args, **keywords)
    assert said in str(raised.value)


NODES = [
    Node(f"node-{n}", f"127.0.0.{n + 1}", f"i-0a{n}", public_address=f"127.1.0.{n}")
    for n in (0, 1, 10)
]


@pytest.mark.parametrize(
    "choice",
    [
        *(1, "1", "1-9", " Node-1", "train-1", "i-0a1", "127.0.0.2", "127.1.0.1", ["1", 1]),
        *("ip-127-0-0-2", "IP-127-0-0-2.ec2.internal", "i-0a1.us-east-2.compute.internal"),
    ],
)
def test_a_node_has_many_names(choice):
    assert pick_nodes(NODES, choice, "train") == [NODES[1]]


def test_nodes_come_in_their_own_order_and_nothing_never_means_all():
    assert pick_nodes(NODES, ["10,0"]) == [NODES[0], NODES[2]]
    assert pick_nodes(NODES, None) == NODES
    assert pick_nodes([Node("gpu7.lab", "gpu7.lab")], "GPU7.lab")
    for nothing in ("", [], "2-9", "127.0.0", "0,"):
        with pytest.raises(UsageError):
            pick_nodes(NODES, nothing)
