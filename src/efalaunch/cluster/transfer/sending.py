"""Copying from this machine to nodes: once to one node, and from there between the nodes."""

import re
import secrets
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from efalaunch.cluster.transfer.packing import Parcel
from efalaunch.cluster.transfer.paths import Request, shell_word
from efalaunch.cluster.transfer.receipt import Meter, Receipt
from efalaunch.jobs.job import Member
from efalaunch.jobs.scripts import marked_script
from efalaunch.jobs.workspace import SCRIPT_TIMEOUT, Workspace
from efalaunch.model.cluster import Node
from efalaunch.model.progress import Progress
from efalaunch.model.remote import NODE_ROOT, Outcome, run_repeatable
from efalaunch.model.toolchain import Toolchain
from efalaunch.ssh.fleet import Fleet
from efalaunch.util.parallel import fan_out
from efalaunch.util.text import name_list

#: How many nodes one node serves at once. sshd starts to drop logins at ten.
FAN_OUT = 8
#: A node that this many others could not serve gets its copy from the user's machine.
MOST_PEERS = 3
#: How a pull exits when its own disk is not to blame.
_PEER_FAILED = 75
#: Any more and the fault is in the user's own link.
_MOST_DROPPED_UPLOADS = 3
_ARCHIVE = '"$stage/archive"'
_DF_ROW = re.compile(r" ([0-9]{1,18}) +[0-9]+ +([0-9]{1,18}) +[0-9]+% ")


def lack_of_room(df: str, size: int) -> str | None:
    """Why an archive and its files do not fit, by `df -Pk`. Some file systems give no size."""
    row = _DF_ROW.search(df)
    if not row or not int(row[1]) or int(row[2]) << 10 >= 2 * size:
        return None
    return (
        f"The destination has {int(row[2]) >> 10:,} MiB free, and the copy needs "
        f"{-(-2 * size >> 20):,} MiB, twice its size. Free some space, or copy to another disk."
    )


def pair_up(
    waiting: Sequence[str], holders: Sequence[str], tried: Mapping[str, Collection[str]]
) -> dict[str, str]:
    """For each waiting node that can be served in this round, the holder that serves it."""
    load: Counter[str] = Counter()
    pairs = {}
    for name in waiting:
        free = [each for each in holders if load[each] < FAN_OUT and each not in tried[name]]
        if free and len(tried[name]) < MOST_PEERS:
            pairs[name] = min(free, key=load.__getitem__)
            load[pairs[name]] += 1
    return pairs


class Send:
    """One copy to nodes. Each keeps the archive beside the destination, and unpacks it whole."""

    def __init__(
        self,
        fleet: Fleet,
        nodes: Sequence[Node],
        host_key: Callable[[Node], str | None],
        request: Request,
        parcel: Parcel,
        progress: Progress,
        timeout: float,
    ) -> None:
        """`host_key` gives the type and key of a node to which we have logged in."""
        self._fleet, self._host_key = fleet, host_key
        self._nodes = {node.name: node for node in nodes}
        self._request, self._parcel = request, parcel
        self._progress, self._timeout = progress, timeout
        self._id = secrets.token_hex(6)
        self._workspace = Workspace(fleet, {}, with_key=True)
        self._members: dict[str, Member | str] = {}
        self._touched: set[str] = set()
        self._receipts: dict[str, Receipt] = {}
        #: The folder that gets the copy on each node, and the node that first claimed that folder.
        self._folders: dict[str, str] = {}
        self._owners: dict[str, str] = {}
        self._size_of_files = parcel.size
        self._size = self._dropped = 0
        #: The bytes that have crossed the user's link.
        self.transferred = 0

    def run(self) -> dict[str, Receipt]:
        """Copy to every node that can take it, and leave nothing else on any."""
        try:
            self._progress.phase("Connecting", len(self._nodes))
            fan_out(self._claim, self._nodes)
            holders: list[str] = []
            while waiting := self._one_for_each_folder():
                received = self._spread(waiting, holders)
                self._progress.phase("Unpacking", len(received))
                fan_out(self._unpack, received)
        finally:
            self._fleet.end_scripts()
            self._clean_up()
        return {name: self._receipts[name] for name in self._nodes}

    def _script(self, title: str, body: str) -> str:
        """The script can use the destination, the `$folder` that gets it, and `$stage` there."""
        return (
            f"# {title}\ncd || exit 1\ntarget={shell_word(self._request.destination)}\n"
            f'folder=$target; {str(self._request.needs_folder).lower()} || [ -d "$target" ] || '
            f"folder=${{target%/*}}/\nstage=$folder/.efalaunch-{self._id}\n{body}"
        )

    def _claim(self, name: str) -> None:
        """Make the staging folder. Nodes that share a file system find the same owner in it."""
        body = f"""\
mkdir -p "$folder" && (umask 077; mkdir -p "$stage") || exit 1
ln -s {shlex.quote(name)} "$stage/owner" 2>/dev/null
printf '%s\\0' "$(readlink "$stage/owner")"
cd "$stage" && printf '%s\\0' "$PWD" || exit 1
LC_ALL=C df -Pk . 2>/dev/null || :
"""
        self._touched.add(name)
        outcome = run_repeatable(self._fleet, name, self._script("prepare", body), SCRIPT_TIMEOUT)
        if outcome.ok and len(words := outcome.stdout.split("\0")) == 3:
            self._owners[name], self._folders[name] = words[0] or name, words[1]
            # Otherwise each node in turn would be sent as much as fills its disk.
            if reason := lack_of_room(words[2], self._size_of_files):
                self._receipts[name] = Receipt(reason)
        else:
            self._fail(name, outcome)
        self._progress.advance()

    def _fail(self, name: str, outcome: Outcome) -> None:
        # A tool's last line may only say that there were errors.
        said = " ".join(outcome.stderr.split())[:300]
        self._receipts[name] = Receipt(outcome.detail or said or outcome.reason)
        if outcome.trouble in ("unreachable", "refused") and name not in self._owners:
            self._touched.discard(name)

    def _one_for_each_folder(self) -> list[str]:
        chosen: dict[str, str] = {}
        for name in self._nodes:
            if name not in self._receipts:
                chosen.setdefault(self._owners[name], name)
        return list(chosen.values())

    def _spread(self, names: Sequence[str], holders: list[str]) -> list[str]:
        """Get the archive to these nodes, adding to `holders`. Returns those that have it."""
        if len(names) + len(holders) > 1:
            new = [name for name in (*holders, *names) if name not in self._members]
            self._members |= dict.fromkeys(new, "")
            self._members |= fan_out(lambda n: self._workspace.prepare(n, Toolchain(), {}), new)
        tried: dict[str, list[str]] = {name: [] for name in names}
        reasons = {name: why for name in names if isinstance(why := self._members.get(name), str)}
        received: list[str] = []
        counting = False
        while waiting := [n for n in names if n not in received and n not in self._receipts]:
            able = [name for name in waiting if isinstance(self._members.get(name), Member)]
            if pairs := pair_up(able, [name for name in holders if self._serves(name)], tried):
                if not counting:
                    self._progress.phase("Copying between nodes", len(waiting))
                outcomes = fan_out(lambda pair: self._pull(*pair), pairs.items())
                for (name, holder), outcome in outcomes.items():
                    tried[name].append(holder)
                    reasons[name] = outcome.reason
                    if outcome.ok:
                        received.append(name)
                        holders.append(name)
                    elif outcome.exit_code != _PEER_FAILED and outcome.trouble != "dropped":
                        self._fail(name, outcome)
            elif self._upload(name := (able or waiting)[0], reasons.get(name)):
                received.append(name)
                holders.append(name)
            counting = bool(pairs)
        return received

    def _serves(self, name: str) -> bool:
        ready = isinstance(self._members.get(name), Member)
        return ready and self._host_key(self._nodes[name]) is not None

    def _upload(self, name: str, why_directly: str | None) -> bool:
        if self._dropped >= _MOST_DROPPED_UPLOADS:
            self._receipts[name] = Receipt("Uploads from this machine keep dropping or timing out.")
            return False
        if why_directly and self.transferred:
            self._progress.warn(f"No other node could serve {name}: {why_directly}")
        meter = Meter(self._progress, f"Sending to {name}", self._size_of_files)

        def counted() -> Iterator[bytes]:
            for piece in self._parcel.stream():
                yield piece
                meter.add(len(piece))

        script = self._script("receive", f"cat > {_ARCHIVE} && wc -c < {_ARCHIVE}\n")
        outcome = self._fleet.run(name, script, timeout=self._timeout, source=counted())
        self.transferred += meter.bytes
        if outcome.ok and outcome.stdout.strip() != str(meter.bytes):
            outcome = replace(outcome, exit_code=1, detail="Its copy was cut short.")
        if outcome.ok:
            meter.complete()
            self._size = meter.bytes
        elif outcome.trouble in ("dropped", "timeout"):
            self._dropped += 1
        if not outcome.ok:
            self._fail(name, outcome)
        return outcome.ok

    def _pull(self, name: str, holder: str) -> Outcome:
        own, theirs, node = self._members[name], self._members[holder], self._nodes[holder]
        assert isinstance(own, Member)
        assert isinstance(theirs, Member)
        options = (
            *("BatchMode=yes", "IdentitiesOnly=yes", "ConnectTimeout=15", "ServerAliveInterval=15"),
            *("StrictHostKeyChecking=yes", "UserKnownHostsFile=peer", "HostKeyAlias=peer"),
        )
        command = shlex.join(
            [
                *("ssh", "-F", "/dev/null", "-i", "key", "-p", str(theirs.ssh_port)),
                *(f"-o{option}" for option in options),
                *(node.address, shlex.join(["cat", f"{self._folders[holder]}/archive"])),
            ]
        )
        body = f"""\
(
  cd {NODE_ROOT}{own.workdir} && echo {shlex.quote(f"peer {self._host_key(node)}")} > peer &&
  exec {command}
) | cat > {_ARCHIVE} || exit 1
[ $(wc -c < {_ARCHIVE}) -eq {self._size} ] || exit {_PEER_FAILED}
"""
        script = self._script(f"copy from {holder}", body)
        marked = marked_script(self._workspace.marker("copy"), script)
        outcome = self._fleet.run(name, marked, timeout=self._timeout)
        self._progress.advance(outcome.ok)
        return outcome

    def _unpack(self, name: str) -> None:
        body = f"""\
if [ "$folder" = "$target" ]; then
  (cd "$folder" && tar -xof -) < {_ARCHIVE} || exit 1
else
  rm -rf "$stage/new" && mkdir "$stage/new" && (cd "$stage/new" && tar -xof -) < {_ARCHIVE} &&
  mv -f "$stage/new"/{shlex.quote(self._parcel.first_name)} "$target" || exit 1
fi
"""
        outcome = self._fleet.run(name, self._script("unpack", body), timeout=self._timeout)
        if outcome.ok:
            done = Receipt(None, self._parcel.files, self._size_of_files, self._request.destination)
            for other, owner in self._owners.items():
                if owner == self._owners[name]:
                    self._receipts[other] = done
        else:
            self._fail(name, outcome)
        self._progress.advance()

    def _clean_up(self) -> None:
        def clean(name: str) -> str:
            left = self._workspace.clear(name) if name in self._members else ""
            # By now the destination may have become a folder, so `$stage` may have moved.
            script = self._script("clean up", f'rm -rf "$stage" "${{target%/*}}/{stage}"\n')
            outcome = run_repeatable(self._fleet, name, script, SCRIPT_TIMEOUT)
            return left if outcome.ok or name not in self._owners else outcome.reason

        stage = f".efalaunch-{self._id}"
        if dirty := [name for name, left in fan_out(clean, list(self._touched)).items() if left]:
            traces = f", and {self._workspace.traces}" if self._members else ""
            self._progress.warn(
                f"Could not clean up {name_list(sorted(dirty))}. Remove {stage} beside the "
                f"copy{traces}."
            )
