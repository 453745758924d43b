"""What this process has made, which EC2's describes may not show for some seconds."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from efalaunch.errors import EfalaunchError

Kind = Literal["instance", "address", "key-pair", "security-group", "network-interface", "volume"]
Result = TypeVar("Result")

#: How long an interrupt waits for the reply to a call that may be making something.
REPLY_SECONDS = 20


@dataclass
class Made:
    """For one cluster. Tags remain the record: this only spares teardown from waiting for them."""

    ids: dict[str, Kind] = field(default_factory=dict)
    #: Of its Elastic IPs, by id.
    border_groups: dict[str, str] = field(default_factory=dict)
    #: Calls that were sent and never answered, so what they made has no id here.
    unanswered: int = 0
    #: Different RunInstances requests so far. Each needs a client token of its own.
    requests: int = 0

    def of_kind(self, kind: Kind) -> list[str]:
        """Ids not yet removed."""
        return [id_ for id_, its in list(self.ids.items()) if its == kind]


def seen_through(
    call: Callable[[], Result], meanwhile: Callable[[], object] = lambda: None
) -> Result:
    """Make a call whose reply an interrupt must not lose.

    A request that has left will be carried out, perhaps after clean-up has looked for its result.
    So an interrupt is held back until the call ends, with `meanwhile` run about once a second.
    """
    reply: Future[Result] = Future()

    def work() -> None:
        try:
            reply.set_result(call())
        except BaseException as error:
            reply.set_exception(error)

    thread = threading.Thread(target=work, daemon=True)
    try:
        thread.start()
        while not reply.done():
            wait([reply], timeout=0.2)
    except KeyboardInterrupt:
        end = time.monotonic() + REPLY_SECONDS
        while wait([reply], timeout=1).not_done and thread.is_alive() and time.monotonic() < end:
            with suppress(EfalaunchError):
                meanwhile()
        raise
    return reply.result()
