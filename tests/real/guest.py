"""A Debian guest under QEMU, with real cloud-init, systemd and sshd, that can reach nothing.

QEMU runs in a network namespace of its own, and cloud-init looks only at a seed disk.
"""

import ctypes
import json
import os
import platform
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.real import fetch
from tests.real.hosts import PATH, need, wait_for

USER = "debian"
INSTANCE_ID = "i-0123456789abcdef0"
INSTANCE_TYPE = "p5.48xlarge"
ADDRESS = "192.0.2.15"
#: Seconds. An emulated boot on a busy machine is many times slower than on a quiet one.
PATIENCE = 900

_SUITE = "trixie"
_PACKAGES = (
    "linux-image-cloud-amd64,tiny-initramfs,systemd-sysv,udev,dbus,cloud-init,openssh-server,sudo,"
    "iproute2,procps,netbase,chrony,mawk,kmod,tzdata,login,netplan-generator"
)
_FILES = {
    "etc/fstab": "/dev/nvme0n1 / ext4 defaults 0 0\n",
    "etc/machine-id": "0123456789abcdef0123456789abcdef\n",
    "etc/hostname": "guest\n",
    "etc/hosts": "127.0.0.1 localhost guest\n",
    "etc/resolv.conf": "",
    "etc/ssh/sshd_config.d/slow.conf": "LoginGraceTime 0\n",
    "etc/chrony/chrony.conf": "driftfile /var/lib/chrony/chrony.drift\n",
    "etc/systemd/network/10-guest.network": (
        f"[Match]\nName=en* eth*\n[Network]\nAddress={ADDRESS}/24\nLinkLocalAddressing=no\n"
        "IPv6AcceptRA=no\n[Route]\nGateway=192.0.2.2\nMetric=100\n"
    ),
    "etc/systemd/system.conf.d/slow.conf": f"[Manager]\nDefaultTimeoutStartSec={PATIENCE}\n",
    # The modules that remain keep their stock order. RSA keys take long to make under emulation.
    "etc/cloud/cloud.cfg.d/90-guest.cfg": """\
datasource_list: [ NoCloud ]
network: {config: disabled}
ssh_genkeytypes: [ecdsa, ed25519]
cloud_init_modules: [bootcmd, write-files, users-groups, ssh]
cloud_config_modules: [runcmd]
cloud_final_modules: [scripts-user, ssh-authkey-fingerprints, keys-to-console, final-message]
""",
}
_MASKED = """
    getty.target ldconfig.service sshd-keygen.service systemd-binfmt.service
    systemd-firstboot.service systemd-hwdb-update.service systemd-journal-catalog-update.service
    systemd-networkd-wait-online.service systemd-sysusers.service dpkg-db-backup.timer fstrim.timer
    sys-kernel-config.mount sys-kernel-debug.mount sys-kernel-tracing.mount user@.service
    sys-fs-fuse-connections.mount modprobe@.service dev-mqueue.mount dev-hugepages.mount
    run-lock.mount tmp.mount systemd-random-seed.service systemd-journal-flush.service
    systemd-udev-load-credentials.service systemd-update-done.service systemd-modules-load.service
    systemd-networkd-persistent-storage.service systemd-tmpfiles-clean.timer
    systemd-tmpfiles-setup-dev-early.service kmod-static-nodes.service
"""
_UDEV_RULES = ("50-udev-default", "80-drivers", "99-systemd")
# With addresses that do not vary, QEMU translates each program once and not on every run.
_KERNEL_OPTIONS = (
    "root=/dev/nvme0n1 rw rootwait console=ttyS0 quiet norandmaps nokaslr mitigations=off "
    "init_on_alloc=0 no_timer_check cryptomgr.notests nowatchdog audit=0 lsm=capability"
)
_CLONE_NEWNET = 0x40000000


def _install(folder):
    skipped = [f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "locale")]
    fetch.run(
        *("unshare", "--mount", "--pid", "--fork", "--mount-proc", "mmdebstrap"),
        *("--variant=essential", "--dpkgopt=force-unsafe-io", *skipped, f"--include={_PACKAGES}"),
        *(_SUITE, folder / "root", f"deb {fetch.debian_mirror()} {_SUITE} main"),
    )


def _installed():
    need("mmdebstrap", "qemu-system-x86_64", "genisoimage", "mke2fs", "setpriv")
    if platform.machine() != "x86_64":
        fetch.unavailable("the guest is built for x86-64")
    return fetch.cached("guest-packages", (_SUITE, _PACKAGES), _install) / "root"


def run_python(program, stdin):
    """Run the guest's Python, which can import cloud-init, without a boot or a network."""
    script = 'mount -t tmpfs scratch "$0/tmp"; exec chroot "$0" python3 -Bc "$1"'
    alone = ("unshare", "--net", "--mount", "--pid", "--fork", "sh", "-ec", script)
    return fetch.run(*alone, _installed(), program, input=stdin, env={"PATH": PATH})


def image():
    """A folder with the guest's kernel and disk. The kernel reads NVMe, so needs no initrd."""
    installed = _installed()

    def build(folder):
        root = folder / "root"
        fetch.run("cp", "-a", installed, root)
        shutil.move(next(root.glob("boot/vmlinuz-*")), folder / "kernel")
        generators = root / "usr/lib/systemd/system-generators"
        rules = [p for p in root.glob("usr/lib/udev/rules.d/*") if p.stem not in _UDEV_RULES]
        for path in (*root.glob("etc/ssh/ssh_host_*"), *generators.glob("[!c]*"), *rules):
            path.unlink()
        for name, text in _FILES.items():
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).unlink(missing_ok=True)
            (root / name).write_text(text)
        units = root / "etc/systemd/system"
        for name in _MASKED.split():
            (units / name).symlink_to("/dev/null")
        networkd = "systemd-networkd.service"
        (units / "multi-user.target.wants" / networkd).symlink_to(f"/lib/systemd/system/{networkd}")
        fetch.run(
            shutil.which("mke2fs", path=PATH), "-qt", "ext4", "-d", root, folder / "disk", "2G"
        )
        shutil.rmtree(root)

    return fetch.cached("guest", (_SUITE, _PACKAGES, _FILES, _MASKED, _UDEV_RULES), build)


class Guest:
    """One instance, from its launch until it powers off. What it writes to its disk is dropped."""

    def __init__(self, folder, user_data, public_key):
        built = image()
        self._console = folder / "console"
        self._console.touch()
        about = {"instance-id": INSTANCE_ID, "public-keys": [public_key]}
        (folder / "meta-data").write_text(json.dumps(about))
        (folder / "user-data").write_text(user_data)
        seed = ("-quiet", "-o", "seed", "-V", "cidata", "-J", "-r", "user-data", "meta-data")
        fetch.run("genisoimage", *seed, cwd=folder)
        qemu = [
            *("qemu-system-x86_64", "-nodefaults", "-display", "none", "-accel", "tcg", "-m", "1G"),
            *("-kernel", built / "kernel", "-append", _KERNEL_OPTIONS),
            *("-serial", f"file:{self._console}", "-device", "virtio-rng-pci"),
            *("-drive", f"file={built / 'disk'},format=raw,if=none,id=root,snapshot=on"),
            *("-device", "nvme,drive=root,serial=root"),
            *("-drive", "file=seed,format=raw,if=virtio,readonly=on"),
            *("-netdev", "user,id=net,restrict=on,net=192.0.2.0/24,hostfwd=tcp:127.0.0.1:22-:22"),
            *("-device", "virtio-net-pci,netdev=net,romfile="),
            *("-smbios", f"type=1,product={INSTANCE_TYPE}"),
            *("-smbios", f"type=2,asset={INSTANCE_ID}"),
        ]
        alone = ["unshare", "--net", "sh", "-ec", 'ip link set lo up; echo up; exec "$@"', "sh"]
        self._qemu = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *alone, *qemu],
            cwd=folder,
            env={"PATH": PATH},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
        assert self._qemu.stdout.readline() == b"up\n"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._qemu.kill()
        self._qemu.communicate()

    @property
    def console(self):
        return self._console.read_text(errors="replace")

    @property
    def running(self):
        return self._qemu.poll() is None

    def wait_for_boots(self, count):
        def done():
            assert self.running, self.console[-3000:]
            return self.console.count(" finished at ") >= count

        wait_for(done, f"the end of boot {count}", PATIENCE)

    def wait_for_power_off(self):
        assert self._qemu.wait(PATIENCE) == 0
        assert "reboot: Power down" in self.console

    def dial(self):
        """A connection to its sshd. A socket stays in the namespace of the thread that made it."""

        def make():
            with Path(f"/proc/{self._qemu.pid}/ns/net").open() as space:
                if ctypes.CDLL(None, use_errno=True).setns(space.fileno(), _CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            return socket.create_connection(("127.0.0.1", 22))

        with ThreadPoolExecutor(1) as visitor:
            return visitor.submit(make).result()
