"""The probe's readings on the real ip, df, chronyc, fi_info and /proc, each in namespaces.

The simulator's stand-ins for these programs, and for lsblk, are compared with them.
"""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

import efalaunch.sim.node
from efalaunch.checks.catalog import clock, disks, efa, host, network
from efalaunch.checks.check import Subject, readings_of, run_checks
from efalaunch.checks.probe import parse_probe
from efalaunch.checks.readings import Answers, script_for
from tests.checks.node import Node, brief
from tests.real import fetch
from tests.real.hosts import PATH, Host, need, wait_for
from tests.real.userlands import wrap

STAND_INS = Path(efalaunch.sim.node.__file__).parent
#: A P5 with an address on each of its 32 cards, all in one subnet.
INTERFACES = {f"enp{71 + card}s0": f"198.18.40.{200 - card}" for card in range(32)}


class Machine:
    """Namespaces with a /run of their own. Programs put in `bin` come first on the PATH."""

    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "bin"
        self.bin.mkdir()
        self.host = Host("node", folder, "mount -t tmpfs -o mode=755 run /run")

    def sh(self, script, **variables):
        """Both streams, and then the exit status."""
        env = {"PATH": f"{self.bin}:{PATH}", "LC_ALL": "C", **variables}
        return subprocess.run(
            self.host.enter("sh"),
            input=f"exec 2>&1\n{script}\necho status $?",
            env=env,
            capture_output=True,
            text=True,
            timeout=120,
        ).stdout

    def read(self, *readings, before="", **variables):
        return Answers(self.sh(before + script_for("read", readings), **variables), readings)

    def judge(self, *checks, **options):
        answers = self.read(*readings_of(checks), **options)
        subject = Subject(answers, parse_probe("").toolchain, {}, None, answers)
        return run_checks(checks, {"node": subject})

    def stand_in(self, program, arguments, files):
        """What the simulator's program prints on a node that has these files."""
        root = self.folder / "simulated"
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        line = f"sh {shlex.quote(str(STAND_INS / program))} {arguments}"
        return self.sh(line, EFALAUNCH_NODE_ROOT=str(root), USER="root")


@pytest.fixture
def machine(tmp_path):
    need("ip", "unshare", "nsenter", "setpriv", "lsblk")
    made = Machine(tmp_path)
    yield made
    made.host.close()


def add_interfaces(machine, routes=True):
    """As cloud-init leaves them: each has a lease and a default route, whose metrics rise."""
    commands = []
    for number, (name, address) in enumerate(INTERFACES.items(), 1):
        mac = "02:00" + "".join(f":{int(part):02x}" for part in address.split("."))
        commands += [
            f"link add name {name} index {1 + number} mtu 9001 address {mac} type veth "
            f"peer name far{number} index {100 + number}",
            f"link set far{number} up",
            f"link set {name} up",
            f"addr add {address}/19 brd + dev {name} metric {number}00 "
            "valid_lft 3600 preferred_lft 3600",
        ]
        route = f"via 198.18.32.1 dev {name} proto dhcp src {address} metric {number}00"
        commands += [f"route add default {route}"] * routes
    machine.host.sh("ip -batch - <<END\n" + "\n".join(commands) + "\nEND")
    wait_for(lambda: machine.sh("ip -br link").count(" UP ") == 64, "the links")


def hops(*names):
    return " ".join(f"nexthop via 198.18.32.1 dev {name}" for name in names)


@pytest.mark.parametrize(
    ("change", "primary"),
    [
        ("", "enp71s0"),
        ("ip route add default via 198.18.32.1 dev enp90s0", "enp90s0"),
        ("ip route add default via 198.18.32.1 dev enp90s0 table 10019", "enp71s0"),
        (f"ip route add default metric 9000 {hops('enp90s0', 'enp91s0')}", "enp71s0"),
        (f"ip route add default metric 9 {hops('enp90s0', 'enp91s0')}", "enp90s0"),
        ("ip route add unreachable default metric 9", "enp71s0"),
        ("ip route prepend default via 198.18.32.1 dev enp90s0 metric 100", "enp90s0"),
        ("ip link set far1 down; until ip route | grep -q linkdown; do sleep 0.1; done", "enp72s0"),
        ("ip addr add 198.18.40.9/19 dev enp71s0 metric 100 label enp71s0:1", "enp71s0"),
        ("ip addr add 169.254.7.7/16 dev enp71s0 scope link", "enp71s0"),
    ],
)
def test_the_primary_of_32_interfaces_in_one_subnet(machine, change, primary):
    add_interfaces(machine)
    machine.host.sh(change)
    found = machine.read(network.NETWORK)[network.NETWORK]
    assert (found.interface, found.address) == (primary, INTERFACES[primary])
    assert set(found.names) == {"lo", *INTERFACES}


def test_without_a_default_route_the_dialled_interface_is_primary(machine):
    add_interfaces(machine, routes=False)
    dialled = f"198.18.32.9 5000 {INTERFACES['enp80s0']} 22"
    answers = machine.read(network.NETWORK, SSH_CONNECTION=dialled)
    assert answers[network.NETWORK].interface == "enp80s0"


def test_the_simulators_ip_prints_the_same(machine):
    def plain(text):
        """Without what tells a veth from an ENA, and the age of the lease."""
        text = re.sub(r"@far\d+", lambda found: " " * len(found[0]), text)
        return re.sub(r" +:", ":", re.sub(r"\d+sec|qdisc \w+", "", text))

    add_interfaces(machine)
    files = {".sim/boot/interfaces": "".join(f"{n} {a}\n" for n, a in INTERFACES.items())}
    for arguments in (
        *("-o -4 addr show", "-4 addr", "-br -4 addr", "-o -4 addr show scope global"),
        *("-o -4 route show default", "route", "route show dev enp72s0"),
        *("route get 198.18.33.3", "route get 198.19.0.1"),
        *("link show enp72s0", "-o link show lo", "-br link show enp72s0"),
        *("addr show absent", "route show dev absent", "nonsense"),
    ):
        real = machine.sh(f"ip {arguments}")
        assert plain(machine.stand_in("bin/ip", arguments, files)) == plain(real), arguments


@pytest.mark.parametrize(
    ("mount", "expected"),
    [
        ("-t tmpfs -o size=2g tmpfs", []),
        ("-t tmpfs -o size=2g 'a 1 2 3 name'", []),
        ("-t tmpfs -o size=64m shm", ["disk-low:warning", "shm-too-small:warning"]),
        ("-t tmpfs -o size=1m tmpfs", ["disk-full:fix", "shm-too-small:warning"]),
        # These two have no limit, and df gives them no room.
        ("-t tmpfs -o size=0 tmpfs", []),
        ("-t ramfs ramfs", []),
    ],
)
def test_free_space_by_real_df(machine, mount, expected):
    root = machine.folder / "a root"
    for place in ("tmp", "dev/shm"):
        (root / place).mkdir(parents=True)
        machine.host.sh(f"mount {mount} {shlex.quote(str(root / place))}")
    assert brief(machine.judge(disks.TMP, disks.SHM, EFALAUNCH_NODE_ROOT=str(root))) == expected


@pytest.mark.parametrize("flags", ["-Pk", "-k", "-h"])
def test_the_simulators_df_prints_the_same(machine, flags):
    root = machine.folder / "simulated"
    files = {"proc/meminfo": f"MemTotal: {500 << 20} kB\n", "dev/shm/.keep": ""}
    simulated = machine.stand_in("bin/df", f"{flags} {root}/dev/shm /absent", files)
    machine.host.sh("mount -t tmpfs -o size=250g tmpfs /dev/shm")
    real = machine.sh(f"df {flags} /dev/shm /absent")
    # The real one fits its columns to their contents.
    assert sorted(map(str.split, simulated.splitlines())) == sorted(
        map(str.split, real.splitlines())
    )


def test_the_simulators_lsblk_prints_the_same(machine):
    files = {"proc/self/mountinfo": ""}
    drives = [(300 << 30, "Amazon Elastic Block Store")]
    drives += [(3800 * 10**9, "Amazon EC2 NVMe Instance Storage")] * 2
    root = machine.folder / "simulated"
    (root / "sys/dev/block").mkdir(parents=True)
    for number, (size, model) in enumerate(drives):
        drive = {"size": size // 512, "device/model": f"{model:40}", "dev": f"259:{number}"}
        for name, text in (drive | {"ro": 0, "removable": 0}).items():
            files[f"sys/block/nvme{number}n1/{name}"] = f"{text}\n"
        (root / f"sys/dev/block/259:{number}").symlink_to(f"../../block/nvme{number}n1")
    for arguments in ("", "-dbn -o NAME,SIZE", "-o NAME,MODEL,SIZE,TYPE", "-o NONSENSE"):
        simulated = machine.stand_in("bin/lsblk", arguments, files)
        assert simulated == machine.sh(f"lsblk --sysroot {root} {arguments}"), arguments


@pytest.fixture
def chrony(machine):
    """Starts a chronyd, with -x and without the capability to set the clock."""
    tree = fetch.debian("chrony", "libedit2", depends=True)
    env = ("env", f"LD_LIBRARY_PATH={':'.join(map(str, tree.glob('**/lib/*-linux-gnu')))}")
    wrap(machine.bin / "chronyc", *env, tree / "usr/bin/chronyc")

    def start(name, *directives):
        daemon = (*env, tree / "usr/sbin/chronyd", "-x", "-d", "-u", "root")
        machine.host.start(
            "setpriv", "--bounding-set=-sys_time", *daemon, f"pidfile /run/{name}", *directives
        )

    return start


def shape(text):
    """chronyc's report without its figures."""
    text = re.sub(r"(Reference ID    |Ref time \(UTC\)  ):.*", r"\1", text)
    return re.sub(r"[-+]?[0-9.]+|fast|slow", "#", text)


@pytest.mark.parametrize(("offset", "expected"), [(0, []), (0.25, ["clock:warning"])])
def test_a_real_chronyd_that_follows_a_server(machine, chrony, offset, expected):
    chrony("server", "local stratum 3", "allow 127.0.0.1", "cmdport 0", "bindcmdaddress /")
    chrony("client", "port 0", f"server 127.0.0.1 minpoll -3 maxpoll -3 offset {offset}")
    wait_for(lambda: ": Normal" in machine.sh("chronyc -n tracking"), "a source")
    findings = machine.judge(clock.CLOCK)
    assert brief(findings) == expected
    assert all(f.evidence[0].endswith("seconds slow of NTP time") for f in findings)
    simulated = machine.stand_in("bin/chronyc", "-n tracking", {})
    assert shape(simulated) == shape(machine.sh("chronyc -n tracking"))


def test_a_real_chronyd_that_is_absent_and_then_has_no_source(machine, chrony):
    assert brief(machine.judge(clock.CLOCK)) == ["check-unknown:warning"]
    chrony("client", "port 0")
    wait_for(lambda: "Leap" in machine.sh("chronyc -n tracking"), "chronyd")
    [finding] = machine.judge(clock.CLOCK)
    assert (finding.id, finding.evidence) == ("clock", ("Leap status     : Not synchronised",))


@pytest.mark.parametrize(("suite", "release"), [("bookworm", "1.17.0"), ("trixie", "2.1.0")])
def test_real_fi_info_finds_no_efa_device(machine, suite, release):
    """Debian's program runs over conda-forge's library, which has the efa provider."""
    program = fetch.debian("libfabric-bin", suite=suite) / "usr/bin/fi_info"
    library = f"LD_LIBRARY_PATH={fetch.conda('libfabric=2.6')}/lib"
    node = Node(machine.folder / "node", efa_devices=2)
    wrap(node.root / "opt/amazon/efa/bin/fi_info", "env", library, program)
    root = {"EFALAUNCH_NODE_ROOT": str(node.root), "FI_PROVIDER": "tcp", "FI_LOG_LEVEL": "info"}
    if Path("/dev/infiniband").exists():
        pytest.skip("this machine has RDMA devices")

    assert machine.read(efa.LIBFABRIC_VERSION, **root)[efa.LIBFABRIC_VERSION].startswith("2.6.")
    [finding] = machine.judge(efa.PROVIDER, **root)
    assert finding.id == "no-efa-provider"

    files = {".sim/facts": f"sim_libfabric={release}\n", ".sim/boot/efa": ""}
    files[".sim/boot/interfaces"] = "enp71s0 198.18.40.200\n"
    simulated = machine.stand_in("libexec/fi_info", "-p efa -t FI_EP_RDM", files)
    assert simulated == f"{finding.evidence[0]}\nstatus 61\n"

    add_interfaces(machine)
    arguments = "-p tcp -t FI_EP_MSG"
    real = machine.sh(f"env {library} {program} {arguments} -d enp71s0").splitlines()
    files[".sim/facts"] = "sim_libfabric=2.6.0\n"
    assert machine.stand_in("libexec/fi_info", arguments, files).splitlines()[:6] == real[:6]


@pytest.mark.parametrize("shell", ["dash", "bash"])
def test_the_real_proc(machine, shell):
    (machine.bin / "sh").symlink_to(f"/bin/{shell}")
    found = machine.read(host.HOST, before="ulimit -S -l 64\n")[host.HOST]
    assert (found.hostname, found.user, found.kernel) == ("node", "root", os.uname().release)
    assert (found.memlock, found.uptime > 0, found.huge_pages >= 0) == (65536, True, True)
    [finding] = machine.judge(host.MEMLOCK, before="ulimit -S -l 64\n")
    assert finding.evidence[0].startswith("Max locked memory         65536 ")
