"""The parts of `cp`: its words, who serves whom, and what a node's archive may do here."""

import io
import os
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from efalaunch import UsageError
from efalaunch.cluster.transfer.packing import pack
from efalaunch.cluster.transfer.paths import read_request
from efalaunch.cluster.transfer.sending import FAN_OUT, lack_of_room, pair_up
from efalaunch.cluster.transfer.unpacking import RefusedError, move_into_place, unpack


@pytest.mark.parametrize(
    ("words", "direction", "destination", "folder"),
    [
        (["a", ":"], "to-nodes", ".", True),
        (["a", ":~/b"], "to-nodes", "b", False),
        (["a/", ":/b"], "to-nodes", "/b", False),
        (["a/.", ":b"], "to-nodes", "b", True),
        (["a", "c", ":b"], "to-nodes", "b", True),
        (["./:a", ":b/"], "to-nodes", "b/", True),
        ([":a", "b"], "from-nodes", "b", False),
        ([":*.log", "b"], "from-nodes", "b", True),
    ],
)
def test_words(words, direction, destination, folder):
    request = read_request(words[:-1], words[-1])
    assert (request.direction, request.destination) == (direction, destination)
    assert request.needs_folder == folder


@pytest.mark.parametrize("words", [["a"], ["a", "b"], [":a", ":b"], ["a", ":b", "c"], ["", ":"]])
def test_words_that_are_no_copy(words):
    with pytest.raises(UsageError, match="colon"):
        read_request(words[:-1], words[-1])


def test_512_nodes_are_served_in_three_rounds():
    holders, waiting, rounds = ["0"], [str(n) for n in range(1, 512)], 0
    while waiting:
        pairs = pair_up(waiting, holders, dict.fromkeys(waiting, ()))
        assert max(map(list(pairs.values()).count, holders)) <= FAN_OUT
        holders, waiting = [*holders, *pairs], [name for name in waiting if name not in pairs]
        rounds += 1
    assert rounds == 3


def test_a_node_is_not_sent_to_a_holder_that_failed_it():
    assert pair_up(["x", "y"], ["a", "b"], {"x": ["a"], "y": ["a", "b"]}) == {"x": "b"}


@pytest.mark.parametrize(
    ("df", "fits"),
    [
        ("/dev/root 9000 6952 2048 78% /", True),
        ("my disk 1 9000 6953 2047 78% /", False),
        ("mountpoint-s3 0 0 0 0% /s3", True),
        ("", True),
    ],
)
def test_a_copy_needs_twice_its_size_where_df_knows(df, fits):
    assert (lack_of_room(df, 1 << 20) is None) == fits


def test_sources_that_cannot_be_sent(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "same").write_text("12345")
    os.mkfifo(tmp_path / "a/pipe")
    assert pack([f"{tmp_path}/a"]).skipped == [f"{tmp_path}/a/pipe"]
    for sources, complaint in (
        (["a/same", "b/."], "would both be"),
        (["nothing"], "No such file"),
        (["a/pipe"], "not a file"),
    ):
        with pytest.raises(UsageError, match=complaint):
            pack([f"{tmp_path}/{source}" for source in sources])
    parcel = pack([f"{tmp_path}/b"])
    (tmp_path / "b/same").write_text("1")
    with pytest.raises(UsageError, match="shrank"):
        list(parcel.stream())


def archive(*members):
    """Each member is a name, a type and a link's target."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        for name, kind, target in members:
            info = tarfile.TarInfo(name)
            info.type, info.linkname, info.mode = kind, target, 0o6755
            tar.addfile(info)
    return io.BytesIO(data.getvalue())


FILE, FOLDER, LINK, HARD = tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE


@pytest.mark.parametrize(
    "member",
    [("../x", FILE, ""), ("log/../../x", FILE, ""), (".bashrc", FILE, ""), ("log", HARD, "../x")],
)
def test_a_name_that_was_not_asked_for_is_refused(tmp_path, member):
    (tmp_path / "in").mkdir()
    with pytest.raises(RefusedError, match="not asked for"):
        unpack(archive(member), tmp_path / "in", ["log", "*rc"], one_item=False)
    assert list(tmp_path.rglob("*")) == [tmp_path / "in"]


def test_only_links_that_stay_inside_are_kept_and_no_file_is_setuid(tmp_path):
    members = [("d/f", FILE, ""), ("d/s/in", LINK, "../f"), ("d/out", LINK, "../f")]
    members += [("d/abs", LINK, "/f"), ("d/pipe", tarfile.FIFOTYPE, "")]
    got = unpack(archive(*members), tmp_path, ["d"], one_item=True)
    assert (got.files, got.skipped) == (2, ["d/out", "d/abs", "d/pipe"])
    assert (tmp_path / "d/s/in").stat().st_mode & 0o7100 == 0o100


PATHS = st.lists(st.sampled_from(["a", "b", "a", "b", ".", ".."]), min_size=1, max_size=3)
MEMBERS = st.tuples(
    PATHS.map("/".join), st.sampled_from([FILE, FOLDER, LINK, LINK, HARD]), PATHS.map("/".join)
)


@given(st.lists(st.lists(MEMBERS, max_size=3), min_size=1, max_size=3))
def test_no_series_of_archives_reaches_outside_the_destination(tmp_path_factory, archives):
    top = tmp_path_factory.mktemp("copy").resolve()
    (destination := top / "destination").mkdir()
    for number, members in enumerate(archives):
        (staging := destination / f".{number}").mkdir()
        try:
            unpack(archive(*members), staging, ["."], one_item=False)
            move_into_place(staging, destination)
        except (RefusedError, OSError):
            continue
    assert list(top.iterdir()) == [destination]
    for path in destination.rglob("*"):
        assert os.path.realpath(path).startswith(str(destination))


def test_a_link_in_the_destination_is_not_followed(tmp_path):
    for folder in ("elsewhere", "new/d", "destination"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "new/d/f").touch()
    (tmp_path / "destination/d").symlink_to("../elsewhere")
    with pytest.raises(RefusedError, match="is a link"):
        move_into_place(tmp_path / "new", tmp_path / "destination")
    assert not list((tmp_path / "elsewhere").iterdir())


def test_a_read_only_folder_arrives_so_that_it_can_be_filled_and_moved(tmp_path):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        folder = tarfile.TarInfo("kept")
        folder.type, folder.mode = FOLDER, 0o500
        tar.addfile(folder)
    unpack(io.BytesIO(data.getvalue()), tmp_path, ["kept"], one_item=False)
    assert (tmp_path / "kept").stat().st_mode & 0o777 == 0o700
