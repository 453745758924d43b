"""Every setting, declared once: the flags, variables, config keys and Python API derive from it."""

import math
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args

from efalaunch.errors import UsageError
from efalaunch.model.conversion import convert, convert_duration, key_value_pairs
from efalaunch.util.durations import parse_duration

MAX_NODES = 1000
MAX_TEST_TIMEOUT = 86400
#: The words that lift a deadline.
NO_DEADLINE = ("off", "none", "never", "lift")

Level = Literal["quick", "standard", "deep"]
Route = Literal["public", "private", "ssm", "eice"]
NicLayout = Literal["auto", "efa", "efa-only"]


def option(
    help: str, metavar: str | None = None, parse: Callable[[str], Any] | None = None
) -> dict[str, Any]:
    """A field's metadata. `parse` turns what people type into the field's value."""
    return {"help": help, "metavar": metavar, "parse": parse}


def require(condition: object, message: str, remedy: str) -> None:
    """Refuse a setting."""
    if not condition:
        raise UsageError(message, remedy)


def parse_seconds(text: str) -> float:
    """A duration, or a bare number of seconds."""
    try:
        return float(text)
    except ValueError:
        return parse_duration(text)


@dataclass(frozen=True, kw_only=True)
class Options:
    """A group of settings. Each is converted to its declared type, and None means its default."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            name, value = setting.name, getattr(self, setting.name)
            parse = setting.metadata.get("parse")
            if value is None and setting.default is not MISSING:
                value = setting.default
            elif parse and float in get_args(setting.type):
                value = convert_duration(name, value, parse)
            elif parse and isinstance(value, str):
                value = parse(value)
            elif isinstance(value, Mapping) and setting.metadata.get("metavar") == "KEY=VALUE":
                value = tuple(key_value_pairs(name, value))
            else:
                value = convert(name, value, setting.type)
            object.__setattr__(self, name, value)


@dataclass(frozen=True, kw_only=True)
class AwsOptions(Options):
    """Which account and region, and whose clusters."""

    region: str | None = field(
        default=None, metadata=option("AWS region, as in the AWS CLI.", "REGION")
    )
    profile: str | None = field(
        default=None, metadata=option("AWS profile, as in the AWS CLI.", "NAME")
    )
    owner: str | None = field(
        default=None,
        metadata=option("Whose clusters these are. Default: the caller's identity.", "NAME"),
    )

    def command(self, *words: str) -> str:
        """An efalaunch command line that acts in this account and region.

        Elsewhere `down` would find nothing and exit 0, which reads as all clear.
        """
        flags = [word for key, value in vars(self).items() if value for word in (f"--{key}", value)]
        return shlex.join(["efalaunch", *words, *flags])


@dataclass(frozen=True, kw_only=True)
class AccessOptions(Options):
    """How to reach the nodes."""

    connect: Route | None = field(
        default=None,
        metadata=option("Route to the nodes. Default: the cluster's own; at launch, public."),
    )
    jump: str | None = field(
        default=None, metadata=option("Go through this SSH host.", "[USER@]HOST[:PORT]")
    )
    ssh_cidr: str | None = field(
        default=None,
        metadata=option("Addresses to admit to SSH. Default: yours, looked up.", "CIDR"),
    )
    ssh_user: str | None = field(default=None, metadata=option("Login user.", "USER"))
    ssh_key: Path | None = field(
        default=None, metadata=option("Private key to log in with.", "FILE")
    )
    ssh_port: int | None = field(default=None, metadata=option("The nodes' SSH port.", "PORT"))
    ssh_config: Path | None = field(
        default=None, metadata=option("Read this in place of ~/.ssh/config.", "FILE")
    )
    known_hosts: Path | None = field(
        default=None, metadata=option("Check host keys against this file.", "FILE")
    )
    trust_on_first_use: bool = field(
        default=False, metadata=option("Accept and pin a host key that nothing vouches for.")
    )
    connect_timeout: float | None = field(
        default=None,
        metadata=option(
            "Give up on a node that does not answer in this time.", "DURATION", parse_duration
        ),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.ssh_port is None or 0 < self.ssh_port < 65536,
            f"--ssh-port {self.ssh_port} is not a port.",
            "Give 1 to 65535.",
        )

    def flags(self) -> list[str]:
        """What a later command needs in order to get in the same way."""
        settings = vars(self) | {"connect_timeout": None}
        given = {key.replace("_", "-"): value for key, value in settings.items() if value}
        return [f"--{key}" + f"={value}" * (value is not True) for key, value in given.items()]


@dataclass(frozen=True, kw_only=True)
class LaunchOptions(Options):
    """What to launch, and where."""

    type: str | None = field(
        default=None,
        metadata=option(
            "Instance type; `efalaunch types` lists them. Default: the reservation's.", "TYPE"
        ),
    )
    count: int | None = field(
        default=None,
        metadata=option("Number of nodes. Default: all that the reservation has free.", "N"),
    )
    name: str | None = field(
        default=None, metadata=option("Cluster name. Default: a new one.", "NAME")
    )
    ami: str | None = field(
        default=None,
        metadata=option(
            "Image id, flavour or name pattern. Default: the latest Base DLAMI.", "IMAGE"
        ),
    )
    nic_layout: NicLayout = field(default="auto", metadata=option("Network interface layout."))
    zone: str | None = field(
        default=None, metadata=option("Zone name or id. Default: any that has capacity.", "ZONE")
    )
    placement_group: str | None = field(
        default=None,
        metadata=option("Placement group, or none. Default: the stack's.", "NAME|none"),
    )
    capacity_reservation: str | None = field(
        default=None, metadata=option("Launch into this reservation or Capacity Block.", "ID")
    )
    spot: bool = field(default=False, metadata=option("Use Spot Instances."))
    wait: float | None = field(
        default=None,
        metadata=option(
            "Wait this long for capacity, or for a block to start.", "DURATION", parse_duration
        ),
    )
    subnet: tuple[str, ...] = field(
        default=(), metadata=option("Your own subnet; repeat for more zones.", "ID")
    )
    security_group: tuple[str, ...] = field(
        default=(), metadata=option("Your own EFA security group; repeatable.", "ID")
    )
    instance_profile: str | None = field(
        default=None, metadata=option("Your own instance profile, or none.", "NAME|ARN|none")
    )
    tag: tuple[str, ...] = field(
        default=(), metadata=option("Tag everything made; repeatable.", "KEY=VALUE")
    )
    volume_size: int | None = field(
        default=None, metadata=option("Root volume size. Default: the image's.", "GIB")
    )
    user_data: Path | None = field(
        default=None, metadata=option("A script or cloud-config for first boot.", "FILE")
    )
    authorize_key: tuple[Path, ...] = field(
        default=(), metadata=option("Also admit these public keys; repeatable.", "FILE")
    )
    ttl: float | None = field(
        default=None,
        metadata=option("Nodes terminate themselves after this long.", "DURATION", parse_duration),
    )
    max_cost: float | None = field(
        default=None, metadata=option("Nodes terminate themselves on reaching this cost.", "USD")
    )
    conda: str | None = field(
        default=None,
        metadata=option("Install these specs from the deprecated aws-ml-conda channel.", "SPECS"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.capacity_reservation is not None or None not in (self.type, self.count),
            "Nothing says what to launch.",
            "Give --type and --count, or --capacity-reservation.",
        )
        require(
            self.count is None or 1 <= self.count <= MAX_NODES,
            f"--count {self.count} is out of range.",
            f"Give 1 to {MAX_NODES} nodes.",
        )
        require(
            self.max_cost is None or 0 < self.max_cost < math.inf,
            f"--max-cost {self.max_cost} is not an amount.",
            "Give US dollars above 0.",
        )


@dataclass(frozen=True, kw_only=True)
class KeepOptions(Options):
    """What `accept` does with the cluster once it has a verdict."""

    keep: bool = field(default=False, metadata=option("Keep a cluster that passed."))
    hold: float | None = field(
        default=None,
        metadata=option(
            "Leave a cluster that did not pass running for this long.", "DURATION", parse_duration
        ),
    )
    min_good: int | None = field(
        default=None,
        metadata=option("With --keep: remove bad nodes, and keep the rest if N or more pass.", "N"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.hold != 0, "--hold 0 would hold nothing.", "Give a duration, such as 2h.")
        require(self.keep or self.min_good is None, "--min-good needs --keep.", "Add --keep.")

    def check_count(self, count: int) -> None:
        """Refuse a `min_good` that a cluster of this size cannot meet."""
        require(
            self.min_good is None or 1 <= self.min_good <= count,
            f"--min-good {self.min_good} is out of range.",
            f"Give 1 to {count}, the number of nodes.",
        )


@dataclass(frozen=True, kw_only=True)
class JudgeOptions(Options):
    """How strictly to judge the evidence."""

    thresholds: Path | None = field(
        default=None, metadata=option("A TOML file of bandwidth floors.", "FILE")
    )
    strict: bool = field(default=False, metadata=option("Let warnings fail the run."))
    waive: tuple[str, ...] = field(
        default=(), metadata=option("Let this finding only warn; repeatable.", "ID")
    )


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(JudgeOptions):
    """Which tests to run, and where to keep the results."""

    level: Level | None = field(
        default=None, metadata=option("How much to test. Default: standard; for up, quick.")
    )
    test_timeout: float | None = field(
        default=None,
        metadata=option(
            "End any one test after this long: 5m, or 300. Default: by its size.",
            "DURATION",
            parse_seconds,
        ),
    )
    out: Path | None = field(
        default=None,
        metadata=option("The run folder. Default: a new one in ./efalaunch-runs.", "DIR"),
    )
    soak: float | None = field(
        default=None,
        metadata=option(
            "Repeat pair rounds for this long, to catch flaky nodes.", "DURATION", parse_duration
        ),
    )
    burn: float | None = field(
        default=None,
        metadata=option("Keep every GPU computing for this long.", "DURATION", parse_duration),
    )
    python: str | None = field(
        default=None,
        metadata=option(
            "Interpreter on the nodes for the PyTorch test, or none. Default: the image's.",
            "PATH|none",
        ),
    )
    container: str | None = field(
        default=None, metadata=option("Also prove EFA from inside this image.", "REF")
    )
    container_python: str | None = field(
        default=None,
        metadata=option("The image's interpreter. Default: python3, or else python.", "PATH"),
    )
    env: tuple[str, ...] = field(
        default=(), metadata=option("Set this in every rank; repeatable.", "KEY=VALUE")
    )
    force: bool = field(default=False, metadata=option("Load the GPUs even if they are in use."))
    baseline: Path | None = field(
        default=None, metadata=option("Compare with this run; a regression fails.", "DIR")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.test_timeout is None or 1 <= self.test_timeout <= MAX_TEST_TIMEOUT,
            f"--test-timeout {self.test_timeout or 0:g} is out of range.",
            f"Give 1 to {MAX_TEST_TIMEOUT} seconds.",
        )
        if (python := self.container_python) is not None:
            require(self.container, "--container-python needs --container.", "Add --container.")
            require(
                re.fullmatch(r"[\w/][\w ./+@-]{0,499}", python) and python == python.strip(),
                f"--container-python {python[:60]!r} is not a program's name or path.",
                "Write it like /opt/conda/bin/python.",
            )
        for setting in self.env:
            require(
                re.match(r"[A-Za-z_][A-Za-z0-9_]*=[^\x00]*\Z", setting),
                f"--env {setting.partition('=')[0][:60]!r} is not KEY=VALUE.",
                "Write it like --env NCCL_ALGO=Ring.",
            )

    @property
    def environment(self) -> dict[str, str]:
        """`env` as a mapping; the last value for a name wins."""
        return dict(setting.split("=", 1) for setting in self.env)


@dataclass(frozen=True, kw_only=True)
class TargetOptions(Options):
    """Someone else's cluster."""

    hosts: Path | None = field(
        default=None,
        metadata=option("Test the hosts in this file, over SSH. Needs no AWS.", "FILE"),
    )
    slurm: bool = field(
        default=False, metadata=option("Test this Slurm cluster's nodes, through srun.")
    )
    partition: str | None = field(
        default=None, metadata=option("With --slurm. Default: Slurm's default partition.", "NAME")
    )
    kubernetes: bool = field(
        default=False, metadata=option("Test a Kubernetes cluster's nodes, in pods of --container.")
    )
    context: str | None = field(
        default=None, metadata=option("With --kubernetes. Default: the current one.", "NAME")
    )
    namespace: str | None = field(
        default=None, metadata=option("Where the pods go. Default: the context's.", "NAME")
    )
    selector: str | None = field(
        default=None,
        metadata=option("Node labels, as in kubectl. Default: nodes with GPUs and EFA.", "LABELS"),
    )
    tolerate: tuple[str, ...] = field(
        default=(), metadata=option("Also test nodes that have this taint; repeatable.", "KEY")
    )
    type: str | None = field(
        default=None,
        metadata=option("The hosts' instance type. Default: the one that they report.", "TYPE"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.slurm or not self.partition, "--partition needs --slurm.", "Add --slurm.")
        for name in ("context", "namespace", "selector", "tolerate"):
            given = getattr(self, name)
            require(self.kubernetes or not given, f"--{name} needs --kubernetes.", "Add it.")
        require(
            not (self.kubernetes and (self.slurm or self.hosts)),
            "--kubernetes cannot go with --hosts or --slurm.",
            "Give only one. --selector picks among Kubernetes's nodes.",
        )
        require(
            not self.namespace or re.fullmatch(r"[a-z0-9][a-z0-9-]{0,62}", self.namespace),
            f"--namespace {(self.namespace or '')[:70]!r} is not a namespace's name.",
            "See `kubectl get namespaces`.",
        )
        for key in self.tolerate:
            require(
                re.fullmatch(r"[\w./-]+", key),
                f"--tolerate {key[:60]!r} is not a taint's key.",
                "Give the key alone, without its value or effect.",
            )
