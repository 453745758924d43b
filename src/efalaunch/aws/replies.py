"""Sparing botocore the interfaces that we do not read: 31 of a P5's 32, and most of each reply."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

# XML escapes every "<" in a value, so these match nothing but EC2's own tags.
_OPEN, _CLOSE = b"<networkInterfaceSet>", b"</networkInterfaceSet>"
_ITEM = re.compile(rb"<(/?)item>")
_SECONDARY = re.compile(rb"<(?:deviceIndex|networkCardIndex)>[1-9]")

_wanted = ContextVar("primary interfaces only", default=False)


@contextmanager
def primary_interfaces_only() -> Iterator[None]:
    """Instances that this thread is told of may lack all their interfaces but the primary."""
    token = _wanted.set(True)
    try:
        yield
    finally:
        _wanted.reset(token)


def before_parse(response_dict: dict[str, Any], **_: object) -> None:
    """A handler for botocore's event of that name."""
    if _wanted.get():
        response_dict["body"] = without_secondary_interfaces(response_dict["body"])


def without_secondary_interfaces(xml: bytes) -> bytes:
    """The reply, less each interface that says that it is on a later card or device."""
    head, *sets = xml.split(_OPEN)
    return _OPEN.join([head, *(b"".join(_kept(each)) for each in sets)])


def _kept(xml: bytes) -> Iterator[bytes]:
    depth = start = done = 0
    for tag in _ITEM.finditer(xml, 0, max(0, xml.find(_CLOSE))):
        start = start if depth else tag.start()
        depth += -1 if tag[1] else 1
        if not depth and _SECONDARY.search(xml, start, tag.end()):
            yield xml[done:start]
            done = tag.end()
    yield xml[done:]
