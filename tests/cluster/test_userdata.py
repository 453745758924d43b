"""User data reaches the node as it was written. tests/real repeats this on real cloud-init."""

import email
import gzip
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from efalaunch.cluster.plan.userdata import MAX_BYTES, Part, assemble, read_user_data, text_part
from efalaunch.errors import UsageError

OURS = text_part("00-ours", "#!/bin/sh\necho ours\n")
SCRIPT = "#!/bin/sh\nexit 0\necho 'pässword' \\0 %s\n".encode()
STRAY = SCRIPT + b"# it\x92s\n"
WINDOWS = SCRIPT.decode().replace("\n", "\r\n")
MIME = (
    b'Content-Type: multipart/mixed; boundary="b"\nMIME-Version: 1.0\n\n--b\n'
    b"Content-Type: text/x-shellscript\n\n%b\n--b--\n"
)
#: The file as it was saved, and the script that the node must run.
CASES = {
    "utf-8": (SCRIPT, SCRIPT),
    "stray byte": (STRAY, STRAY),
    "stray byte, BOM and CRLF": (b"\xef\xbb\xbf" + STRAY.replace(b"\n", b"\r\n"), STRAY),
    "a CR as data": (b"#!/bin/sh\nexit\ntr -d '\r'\n\r",) * 2,
    "binary tail": (SCRIPT + bytes(range(256)) + b"\r\n",) * 2,
    "words of MIME": (SCRIPT + b"MIME-Version: 1.0\n",) * 2,
    "CR": (SCRIPT.replace(b"\n", b"\r"), SCRIPT),
    "blank lines first": (b"\r\n\n" + SCRIPT, SCRIPT),
    **{
        codec: (WINDOWS.encode(codec), SCRIPT)
        for codec in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
    "MIME": (MIME % STRAY, STRAY),
    "gzip": (gzip.compress(SCRIPT), SCRIPT),
    "gzip of MIME": (gzip.compress(MIME % STRAY), STRAY),
    "gzip of more than fits": (gzip.compress(STRAY * 2000), STRAY * 2000),
    "only fits alone": (SCRIPT * (MAX_BYTES // len(SCRIPT)),) * 2,
}


def sent(folder, saved, ours=()):
    (folder / "given").write_bytes(saved)
    return assemble(ours, read_user_data(folder / "given"))


def last_part(document):
    """As cloud-init reads it: it takes only UTF-8, and unpacks only ASCII intact."""
    assert len(document.encode()) <= MAX_BYTES
    if "mime-version:" not in document[:4096].lower():
        return document.encode()
    part = list(email.message_from_string(document).walk())[-1]
    body = part.get_payload(decode=True)
    if part.get_content_type() == "application/x-gzip":
        return gzip.decompress(body).decode("ascii").encode()
    return body.decode().encode()


def as_run(folder, document):
    script = folder / "script"
    script.write_bytes(last_part(document).removeprefix(b"#cloud-boothook\n"))
    script.chmod(0o700)
    subprocess.run([script], check=True)
    return script.read_bytes()


@pytest.mark.parametrize("ours", [[], [OURS]], ids=["alone", "beside ours"])
@pytest.mark.parametrize("case", CASES)
def test_a_script_reaches_the_node_byte_for_byte(tmp_path, case, ours):
    saved, expected = CASES[case]
    assert as_run(tmp_path, sent(tmp_path, saved, ours)) == expected


@given(st.binary(max_size=80), st.sampled_from([b"", b"#cloud-boothook\n"]))
def test_any_bytes_do(tmp_path_factory, tail, first):
    script = b"#!/bin/sh\nexit\n" + tail
    kind = "text/cloud-boothook" if first else "text/x-shellscript"
    document = assemble([OURS], [Part("50", kind, first + script)])
    assert as_run(tmp_path_factory.getbasetemp(), document) == script


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_cloud_config_arrives_as_utf_8(tmp_path, codec):
    text = "#cloud-config\n# Zugänge für das Team\npassword: pässword\n"
    assert sent(tmp_path, text.replace("\n", "\r\n").encode(codec)) == text


def test_a_stray_byte_spoils_nothing_else_in_a_cloud_config(tmp_path):
    saved = "#cloud-config\npassword: pässword\n".encode() + b"# it\x92s\n"
    assert "password: pässword\n" in sent(tmp_path, saved)


@pytest.mark.parametrize(
    ("saved", "complaint"),
    [
        (gzip.compress(SCRIPT)[:-9], "damaged"),
        (b"\x1f\x8bnonsense", "damaged"),
        (gzip.compress(SCRIPT + bytes(2 << 20)), "limit"),
        (gzip.compress(b"echo hello"), "first line"),
        (b"\x7fELF\0\0\0", "not text"),
        (b"", "first line"),
    ],
    ids=["cut", "not gzip", "unpacks too far", "no first line", "program", "empty"],
)
def test_what_cloud_init_could_not_use_is_refused(tmp_path, saved, complaint):
    with pytest.raises(UsageError, match=complaint):
        sent(tmp_path, saved)
