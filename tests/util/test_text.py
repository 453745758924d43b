import pytest

from efalaunch.errors import UsageError
from efalaunch.util.text import encoding_of, read_text

FILES = (
    "h1\nh2",
    "10.0.0.1\n10.0.0.2\n",
    "gpu-[1-4] slots=8\n",
    "count = 2\n",
    "[floors]\npair = 42.5\n",
    "FI_PROVIDER=efa\nNCCL_DEBUG=INFO\n",
)
WESTERN = ("", "# Büro\n", 'owner = "José"\n', "# \u201cprod\u201d \u2013 5 €\n", "\xa0\n")
OTHER = ("# 日本語\n", "# ✓ 🚀\n", "# узлы\n")


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "file").write_bytes(data)
        return read_text(tmp_path / "file", "hosts file")

    return read


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_short_unicode_file_reads_exactly(read, codec, mark):
    for text in (line + body for body in FILES for line in WESTERN + OTHER):
        assert read((mark + text.replace("\n", "\r\n")).encode(codec)) == text


def test_a_short_cp1252_file_reads_exactly(read):
    for text in (line + body for body in FILES for line in WESTERN):
        assert read(text.encode("cp1252")) == text


@pytest.mark.parametrize(
    "data",
    [
        b"node1\n# \x81\n",
        b"\xef\xbb\xbfnode1\n# caf\xe9\n",
        "node1\n# 日本語\n".encode("shift_jis"),
        "node1\n".encode("utf-16") + b"\n",
        b"node1\n\x1a",
    ],
)
def test_a_damaged_comment_or_end_leaves_the_rest(read, data):
    assert read(data).startswith("node1\n")


def test_empty_is_text_and_binary_is_not(read):
    assert read(b"") == ""
    with pytest.raises(UsageError, match="is not text"):
        read(b"\x7fELF\x02\x01\x01" + bytes(40) + bytes(range(256)))


@pytest.mark.parametrize("head", [b"NCCL INFO", bytes(9000) + b"NCCL INFO\n", "é日".encode()[:-1]])
def test_a_log_with_a_hole_or_a_cut_character_is_utf_8(head):
    assert encoding_of(head) == "utf-8"


def test_a_path_under_no_users_home_is_refused(tmp_path):
    with pytest.raises(UsageError, match="~nosuchuser, which is no user's home"):
        read_text(type(tmp_path)("~nosuchuser/x"), "hosts file")
