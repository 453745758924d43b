import resource
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from efalaunch.errors import UsageError
from efalaunch.report.folder import (
    create_run_folder,
    load_record,
    release_run_folder,
    write_reports,
)
from efalaunch.report.support import write_support_bundle
from tests.report import records

REPORTS = {"report.json", "report.html", "junit.xml", "summary.md"}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_runs_started_together_get_a_folder_each():
    with ThreadPoolExecutor(8) as pool:
        folders = set(pool.map(lambda _: create_run_folder(None, "../my run/"), range(16)))
    assert len(folders) == 16
    assert {folder.parent for folder in folders} == {Path("efalaunch-runs")}
    assert all("my-run" in folder.name for folder in folders)


def test_of_runs_given_one_folder_only_one_gets_it():
    with ThreadPoolExecutor(8) as pool:
        attempts = [pool.submit(create_run_folder, Path("a/b"), "x") for _ in range(16)]
    refusals = [str(attempt.exception()) for attempt in attempts if attempt.exception()]
    assert len(refusals) == 15
    assert all("already holds a run" in refusal for refusal in refusals)


def test_a_folder_with_other_files_is_used_and_they_are_kept(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write_reports(records.run(), create_run_folder(tmp_path, "x"))
    assert {path.name for path in tmp_path.glob("[!.]*")} == REPORTS | {"notes.txt"}


def test_a_copied_run_is_not_overwritten(tmp_path):
    write_reports(records.run(), tmp_path)
    with pytest.raises(UsageError, match="already holds a run"):
        create_run_folder(tmp_path, "x")


@pytest.mark.parametrize("out", ["file", "file/below", "x" * 300, "~no-such-user/x"])
def test_a_folder_that_cannot_be_made_is_refused(out):
    Path("file").touch()
    with pytest.raises(UsageError, match=r"Cannot make the run folder|no user's home|NUL"):
        create_run_folder(Path(out), "x")


def test_only_a_folder_with_nothing_recorded_is_released():
    release_run_folder(create_run_folder(None, "x"))
    assert list(Path("efalaunch-runs").iterdir()) == []
    release_run_folder(create_run_folder(Path("out"), "x"))
    write_reports(records.run(), create_run_folder(Path("out"), "x"))
    release_run_folder(Path("out"))
    assert load_record(Path("out")) == records.run()


def test_a_write_that_runs_out_of_room_keeps_the_last_reports(tmp_path):
    write_reports(records.run(2), tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(UsageError, match=r"Cannot write .*report\.json.*free space"):
            write_reports(records.run(4), tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("given", [".", "report.json", "report.html"])
def test_a_run_loads_however_it_was_saved_or_named(tmp_path, codec, given):
    write_reports(records.run(), tmp_path)
    path = tmp_path / "report.json"
    path.write_text(path.read_text(), encoding=codec, newline="\r\n")
    assert load_record(tmp_path / given) == records.run()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "There is no run"),
        ("", "not valid JSON"),
        ('{"schema_version": 1, "verd', "not valid JSON"),
        ("[" * 5000, "not valid JSON"),
        ("[]", "not an efalaunch report"),
    ],
    ids=["absent", "empty", "cut", "deep", "other"],
)
def test_what_is_not_a_run_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "report.json").write_text(content)
    with pytest.raises(UsageError, match=message):
        load_record(tmp_path)


def test_no_file_holds_a_secret_and_each_says_that_it_was_not_real_aws(tmp_path):
    record = records.awkward(" HF_TOKEN=hunter2 ")
    write_reports(record, tmp_path)
    archive, ticket = write_support_bundle(record, tmp_path)
    with tarfile.open(archive) as tar:
        assert not any(b"hunter2" in tar.extractfile(entry).read() for entry in tar)
    for name in (*REPORTS, ticket.name):
        text = (tmp_path / name).read_text()
        assert "hunter2" not in text, name
        assert ("127.0.0.1:5000" if name == "report.json" else "Not real AWS") in text
