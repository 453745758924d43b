"""Finding a mark in bytes that arrive in pieces."""

import secrets


def new_mark() -> str:
    """A word that no output holds by chance, and that sh needs no quotes for."""
    return f"@efalaunch-{secrets.token_hex(8)}@"


class Divider:
    """Parts a stream at the first occurrence of a mark."""

    def __init__(self, mark: str) -> None:
        self._mark = mark.encode()
        self.found = False
        #: What follows the mark. Until that is found, the last bytes if it may have begun in them.
        self.kept = bytearray()

    def before(self, data: bytes) -> bytes:
        """Take the next piece, and return whatever is now known to come before the mark."""
        if self.found:
            self.kept += data
            return b""
        data = bytes(self.kept) + data
        before, found, after = data.partition(self._mark)
        if not found:
            start = data.find(self._mark[:1], -len(self._mark))
            while start >= 0 and not self._mark.startswith(data[start:]):
                start = data.find(self._mark[:1], start + 1)
            if start >= 0:
                before, after = data[:start], data[start:]
        self.found, self.kept = bool(found), bytearray(after)
        return before
