"""Copying from nodes to this machine."""

import os
import re
import tarfile
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from efalaunch.cluster.transfer.paths import Request, shell_word
from efalaunch.cluster.transfer.receipt import Meter, Receipt
from efalaunch.cluster.transfer.unpacking import RefusedError, Unpacked, move_into_place, unpack
from efalaunch.errors import UsageError
from efalaunch.model.progress import Progress
from efalaunch.model.remote import Outcome, Shell, run_repeatable
from efalaunch.util.parallel import fan_out
from efalaunch.util.paths import expand_path
from efalaunch.util.text import name_list

#: More streams would only share the same link, and each holds open files.
_AT_ONCE = 16
_UNLIMITED = 1 << 62
_MEASURE_TIMEOUT = 120
#: GNU tar fills up a file that shrinks, and exits as it does for a log that grew.
_PADDED = "padding with zeros"
#: What a hostile or broken archive can make tarfile and the file system raise.
_UNREADABLE = (tarfile.TarError, OSError, ValueError, OverflowError, RecursionError)

# `each` calls a function for a path, or else for what it matches as a pattern.
_EACH = """\
cd || exit 2
IFS= status=0
each() {
  if [ -e "$2" ]; then $1 "$2"; else for match in $2; do $1 "$match"; done; fi
}
"""
_MEASURE = 'measure() { du -skH "$1" 2>/dev/null | head -n 1 | cut -f 1; }\n'
# "/." and -h follow a source that is a link, and no link inside it. GNU tar exits 1 when a file
# grew as it was read, as logs do. It would unescape a name that was given as an argument.
_SEND = """\
send() {
  [ -e "$1" ] || { printf '%s does not exist.\\n' "${1#./}" >&2; status=2; return; }
  path=${1%"${1##*[!/]}"} follow=-h
  folder=${path%/*}/ name=${path##*/}
  case $name in '' | ..) folder=$1 name=.;; esac
  [ ! -d "$1" ] || name=$name/. follow=
  (cd "$folder" || exit 2; printf './%s\\0' "$name" | LC_ALL=C tar $follow -cf - --null -T -)
  [ $? -le 1 ] || status=2
}
"""


def _script(title: str, function: str, sources: Sequence[str]) -> str:
    name = function.partition("(")[0]
    calls = "".join(f"each {name} {shell_word(source)}\n" for source in sources)
    return f"# {title}\n{_EACH}{function}{calls}exit $status\n"


class Fetch:
    """One copy from nodes. With `apart`, each node's files go into a folder of its name."""

    def __init__(
        self, request: Request, progress: Progress, timeout: float, *, apart: bool
    ) -> None:
        self._request, self._progress, self._timeout = request, progress, timeout
        self._apart = apart
        self._target = expand_path(request.destination)
        self._one_item = not (apart or request.needs_folder or self._target.is_dir())
        self._folder = self._target.parent if self._one_item else self._target
        self._readers = ThreadPoolExecutor(_AT_ONCE)
        #: The bytes that have crossed the user's link.
        self.transferred = 0

    def run(self, shell: Shell, names: Sequence[str]) -> dict[str, Receipt]:
        """Fetch from each node. One that is cut off leaves nothing behind."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            staging = tempfile.TemporaryDirectory(
                prefix=".efalaunch-", dir=self._folder, ignore_cleanup_errors=True
            )
        except OSError as error:
            raise UsageError(
                f"Cannot write to the folder {self._folder}: {error.strerror}.",
                "Give another destination.",
            ) from None
        with staging, self._readers:
            script = _script("measure files", _MEASURE, self._request.sources)
            self._progress.phase("Connecting")
            sizes = fan_out(lambda n: run_repeatable(shell, n, script, _MEASURE_TIMEOUT), names)
            kib = (re.findall(r"(?m)^[0-9]{1,15}$", outcome.stdout) for outcome in sizes.values())
            meter = Meter(self._progress, "Fetching", sum(sum(map(int, k)) for k in kib) << 10)

            def fetch(name: str) -> Receipt:
                if sizes[name].trouble in ("unreachable", "refused"):
                    return Receipt(sizes[name].reason)
                return self._fetch(shell, name, Path(staging.name, name), meter)

            try:
                receipts = fan_out(fetch, names, _AT_ONCE)
            except BaseException:
                # This ends the readers, which must be done before their folder is removed.
                shell.close()
                raise
        if all(receipt.ok for receipt in receipts.values()):
            meter.complete()
        self.transferred = meter.bytes
        return receipts

    def _fetch(self, shell: Shell, name: str, staging: Path, meter: Meter) -> Receipt:
        outcome, got = self._receive(shell, name, staging, meter)
        if outcome.trouble or (isinstance(got, str) and not outcome.ok):
            return Receipt(outcome.reason)
        if isinstance(got, str):
            return Receipt(got)
        # tar's last line only says that there were errors.
        said = " ".join(outcome.stderr.split())[:300]
        if outcome.ok and _PADDED in outcome.stderr:
            return Receipt(f"A file shrank as it was read, so nothing was kept. {said}")
        if outcome.ok and said:
            self._progress.warn(f"{name}: {said}")
        error = None if outcome.ok else said or outcome.reason
        items = list(staging.iterdir())
        if not (items or outcome.ok):
            return Receipt(error)
        target = self._target / name if self._apart else self._target
        try:
            for item in items if self._one_item else [staging]:
                # The user may name a link as the destination; only links below it are distrusted.
                move_into_place(item, target if self._apart else target.resolve())
        except (RefusedError, OSError) as problem:
            return Receipt(_explain(problem))
        if got.skipped:
            self._progress.warn(
                f"{name}: left out {name_list(path[:200] for path in got.skipped)}. Links that "
                "lead out of the copy, pipes and devices are not fetched."
            )
        return Receipt(error, got.files, got.size, str(target))

    def _receive(
        self, shell: Shell, name: str, staging: Path, meter: Meter
    ) -> tuple[Outcome, Unpacked | str]:
        """How the node's script ended, and what came of its stream or why nothing did."""
        sources = self._request.sources
        reading, writing = os.pipe()

        def read() -> Unpacked | str:
            with os.fdopen(reading, "rb") as stream:
                try:
                    staging.mkdir()
                    if not stream.peek(1):
                        return Unpacked()
                    return unpack(stream, staging, sources, one_item=self._one_item)
                except (RefusedError, *_UNREADABLE) as problem:
                    return _explain(problem)

        # If the reader gives up, the pipe breaks, and its reason is the one to tell.
        outcome = Outcome(0)
        unpacked = self._readers.submit(read)
        with suppress(BrokenPipeError), os.fdopen(writing, "wb") as pipe:
            outcome = shell.run(
                name,
                _script("send files", _SEND, sources),
                timeout=self._timeout,
                sink=lambda data: meter.add(pipe.write(data)),
                limit=_UNLIMITED,
            )
        return outcome, unpacked.result()


def _explain(problem: Exception) -> str:
    if isinstance(problem, RefusedError):
        return str(problem)
    if isinstance(problem, OSError):
        return f"Cannot write its files here: {problem.strerror}."
    return f"What it sent is not a whole archive: {problem}."
