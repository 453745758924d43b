"""A mark is found wherever the pieces of a stream happen to end."""

from hypothesis import given, settings
from hypothesis import strategies as st

from efalaunch.util.marks import Divider

MARK = "@ab@"


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([b"@", b"a", b"b", b"@a", b"b@", b"@ab@", b"x", b""]), max_size=12))
def test_pieces_are_parted_as_the_whole_would_be(pieces):
    divider = Divider(MARK)
    passed = b"".join(map(divider.before, pieces))
    before, found, after = b"".join(pieces).partition(MARK.encode())
    assert divider.found == bool(found)
    if found:
        assert (passed, divider.kept) == (before, after)
    else:
        assert passed + divider.kept == before
        assert MARK.encode().startswith(divider.kept)
