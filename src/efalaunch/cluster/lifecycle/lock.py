"""One repair at a time on a cluster, from whatever machines.

Tags have no compare-and-swap, but EC2 keeps key pair names unique. So the lock is a key pair, which
opens nothing, and which has the cluster's tags so that `down` removes it. Its holder counts up a
tag every few seconds. Another command takes over once it has itself watched that tag stand still,
so no two clocks are compared. It deletes the old key pair by id, which cannot hit a newer one.
"""

import fcntl
import secrets
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from efalaunch.aws.calls import despite_lag
from efalaunch.aws.resources import Resource, claim_key_pair, find_resources, remove_resource
from efalaunch.aws.session import Aws
from efalaunch.cluster.connect.keys import generate_key_pair
from efalaunch.cluster.connect.state import cluster_dir
from efalaunch.errors import AwsError, EfalaunchError, UsageError
from efalaunch.model import tags
from efalaunch.model.progress import Progress
from efalaunch.report.folder import file_name
from efalaunch.util.durations import format_duration

#: Random, and different for each command.
HOLDER = tags.PREFIX + "lock"
#: The command and its owner, for people.
PURPOSE = tags.PREFIX + "lock-for"
BEAT = tags.PREFIX + "lock-beat"

BEAT_SECONDS = 10
#: A lock whose beat stands still for this long is taken over.
LEASE_SECONDS = 60
_LAG_SECONDS = 15


class RepairLock:
    """A context manager that holds the lock, or raises UsageError if a live command has it."""

    def __init__(
        self, aws: Aws, cluster_tags: Mapping[str, str], command: str, progress: Progress
    ) -> None:
        self._aws, self._tags, self._progress = aws, cluster_tags, progress
        self._id, self._name = cluster_tags[tags.CLUSTER_ID], cluster_tags[tags.CLUSTER]
        self._token, self._purpose = secrets.token_hex(8), f"{command} by {aws.owner}"[:200]
        self._beats, self._done, self._exits = count(1), threading.Event(), ExitStack()

    def __enter__(self) -> "RepairLock":
        with ExitStack() as exits:
            exits.enter_context(_alive(self._sign_of_life(self._token)))
            exits.callback(self._release)
            self._key = self._acquire()
            threading.Thread(target=self._keep_beating, daemon=True).start()
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._exits.close()

    def check(self) -> None:
        """Call it before each change. It raises unless the lock is ours for a while yet."""
        # By the wall clock too, since the other stops while a laptop sleeps.
        clock, (steady, wall) = self._aws.clock, self._renewed
        age = max(clock.monotonic() - steady, clock.now().timestamp() - wall)
        if age > LEASE_SECONDS / 2 and self._holder() == self._key:
            self._beat()
        if not any(self._holder() == self._key for _ in clock.tries(_LAG_SECONDS)):
            raise UsageError(
                f"This command no longer holds the lock on {self._name}, so it stopped. Another "
                "repair has taken over, or the cluster has been removed.",
                f"`{self._aws.options.command('status', self._name)}` shows how it stands.",
            )

    def _acquire(self) -> Resource:
        # No cluster's name has a colon, so this is no cluster's own key pair.
        name, public = f"efalaunch-lock:{self._id}", generate_key_pair().public
        own = {**self._tags, HOLDER: self._token, PURPOSE: self._purpose}
        for _ in self._aws.clock.tries(3 * LEASE_SECONDS):
            if (held := self._holder()) is None:
                self._renewed = self._moment()
                claim_key_pair(self._aws, name, public, own)
                seen = (self._holder() for _ in self._aws.clock.tries(_LAG_SECONDS))
                held = next(filter(None, seen), None)
            if held and held.tags[HOLDER] == self._token:
                return held
            if held and self._is_abandoned(held):
                self._remove(held)
        raise AwsError(
            f"The lock on {self._name} could not be taken.",
            f"Try again. If no repair is running, delete the key pair {name}.",
        )

    def _is_abandoned(self, held: Resource) -> bool:
        """False if it has been released meanwhile. Raises if its holder is at work."""
        purpose = held.tags.get(PURPOSE, "a repair")
        busy = UsageError(
            f"Another command is changing {self._name} ({purpose}), so this one changed nothing.",
            "Run it again when that one has ended.",
        )
        with suppress(OSError), (path := self._sign_of_life(held.tags[HOLDER])).open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                raise busy from None
            path.unlink()
            return True
        self._progress.note(
            f"{self._name} is locked ({purpose}). Watching for up to "
            f"{format_duration(LEASE_SECONDS)} to see whether that command still runs."
        )
        for _ in self._aws.clock.tries(LEASE_SECONDS, first=1, most=3):
            now = self._holder()
            if now is None or now != held:
                return False
            if now.tags.get(BEAT) != held.tags.get(BEAT):
                raise busy
        return True

    def _holder(self) -> Resource | None:
        pairs = find_resources(self._aws, "key-pair", self._id)
        return next((pair for pair in pairs if HOLDER in pair.tags), None)

    def _remove(self, held: Resource) -> None:
        try:
            remove_resource(self._aws, held)
        except EfalaunchError:
            # One that someone else has just removed may be refused as denied, not as missing.
            if all(self._holder() == held for _ in self._aws.clock.tries(_LAG_SECONDS)):
                raise

    def _release(self) -> None:
        self._done.set()
        # A lock that stays is taken over by the next command, and removed by `down`.
        with suppress(EfalaunchError):
            if (held := self._holder()) and held.tags[HOLDER] == self._token:
                self._remove(held)

    def _keep_beating(self) -> None:
        while not self._done.wait(BEAT_SECONDS):
            with suppress(EfalaunchError):
                self._beat()

    def _beat(self) -> None:
        aws, began, beat = self._aws, self._moment(), str(next(self._beats))
        despite_lag(
            aws,
            "renewing the lock",
            self._key.id,
            (),
            lambda: aws.ec2.create_tags(
                Resources=[self._key.id], Tags=[{"Key": BEAT, "Value": beat}]
            ),
        )
        self._renewed = began

    def _moment(self) -> tuple[float, float]:
        return self._aws.clock.monotonic(), self._aws.clock.now().timestamp()

    def _sign_of_life(self, token: str) -> Path:
        """A file that a holder on this machine keeps locked, so that its death shows at once."""
        return cluster_dir(self._id) / file_name(f"repair-{socket.gethostname()}-{token}")[-200:]


@contextmanager
def _alive(path: Path) -> Iterator[None]:
    """Hold a lock on a new file. Where that cannot be done, others go by the beat."""
    with ExitStack() as exits:
        try:
            fcntl.flock(exits.enter_context(path.open("x")), fcntl.LOCK_EX)
        except OSError:
            path.unlink(missing_ok=True)
        exits.callback(path.unlink, missing_ok=True)
        yield
