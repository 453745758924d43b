"""Reading hosts files."""

import re
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from efalaunch.errors import UsageError
from efalaunch.ssh.addresses import Address, parse_address
from efalaunch.ssh.hosts import read_hosts


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("hosts") / "hosts"

    def names(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return [node.name for node in read_hosts(path)]

    return names


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("a\n\n  b  # spare\n# c\n", "a b"),
        ("a slots=8\nb SLOTS = 8 max-slots=16\n", "a b"),
        ("a port=2222 username=me slots=4", "me@a:2222"),
        ("gpu-[08-10,70]", "gpu-08 gpu-09 gpu-10 gpu-70"),
        ("r[1-2]n[9-10].x", "r1n9.x r1n10.x r2n9.x r2n10.x"),
        ("a[1,3],b c\td,", "a1 a3 b c d"),
        ("10.0.0.[1-2] slots=8", "10.0.0.1 10.0.0.2"),
        ("me@a:22\nme@a:23", "me@a:22 me@a:23"),
        ("GPU-1\ngpu-1\ngpu-[1-2]\nme@gpu-2\ngpu-2.", "GPU-1 gpu-2"),
        ("a\na:22\n", "a"),
        ("[::1]:2222\nfd00::2", "[::1]:2222 fd00::2"),
    ],
)
def test_forms(read, text, hosts):
    assert read(text) == hosts.split()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(read, encoding, end):
    text = f"gpu-[1-2]\u00a0slots=8{end}# café{end}{end}gpu-3"
    assert read(text, encoding) == ["gpu-1", "gpu-2", "gpu-3"]


@pytest.mark.parametrize(
    "line",
    [
        *("-oProxyCommand=id", "-v", "me@-v", "-l@a", "a;id", "$(id)", "`id`", "a|b", "a/b", "a'"),
        *("a[3-1]", "a[1-", "a[]", "a[1,,2]", "a:0", "a:65536", "a:", "@a", "slots=8", "a 8"),
        *("a b=c", "a\x1b[31m", "gpü"),
    ],
)
def test_anything_else_is_refused_with_its_line(read, line):
    with pytest.raises(UsageError, match="Line 2 of"):
        read(f"good\n{line}\n")


@pytest.mark.parametrize(
    "text", ["a[1-1001]", "a[1-999999999]", "a[0-99]b[0-99]", "a[1-999]\nb[1-2]"]
)
def test_past_the_limit(read, text):
    with pytest.raises(UsageError, match="limit of 1,000 hosts"):
        read(text)


def test_at_the_limit_with_a_line_for_each_gpu(read):
    assert len(read("".join(f"gpu-{n}\n" * 8 for n in range(1000)))) == 1000


def test_no_hosts(read):
    with pytest.raises(UsageError, match="lists no hosts"):
        read("# nothing\n")


def test_the_parts_of_an_address():
    assert parse_address("me@corp.example@[::1]:2222") == Address("::1", "me@corp.example", 2222)


@given(st.text("ab01-[],@:.# \n$;'=", max_size=25))
def test_a_host_is_never_an_option_or_shell_code(read, text):
    with suppress(UsageError):
        for name in read(f"x\n{text}"):
            address = parse_address(name)
            assert re.fullmatch(r"[\w:][\w.:-]*", address.host)
            assert re.fullmatch(r"\w[\w.@-]*", address.user or "none")
