"""Keys, user data, names and tags, as people give them."""

import email
import gzip
import os
import random
import subprocess

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given
from hypothesis import strategies as st

from efalaunch.cluster.connect import state
from efalaunch.cluster.connect.keys import generate_key_pair, public_half, read_public_keys
from efalaunch.cluster.plan.naming import check_name, parse_tags
from efalaunch.cluster.plan.userdata import (
    MAX_BYTES,
    assemble,
    authorize_part,
    read_user_data,
    text_part,
)
from efalaunch.errors import UsageError

PAIR = generate_key_pair()
OURS = text_part("00-ours", "#!/bin/sh\necho ours\n")


def written(tmp_path, data):
    path = tmp_path / "given"
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def parts_of(document):
    leaves = [
        part for part in email.message_from_string(document).walk() if not part.is_multipart()
    ]
    return [(part.get_content_type(), part.get_payload(decode=True)) for part in leaves]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_public_keys_read_the_same_however_they_were_saved(tmp_path, encoding):
    text = f'# the team\r\n\r\n  {PAIR.public} ann@lab \r\nfrom="10.0.0.0/8" {PAIR.public}\r\n'
    assert read_public_keys(written(tmp_path, text.encode(encoding))) == [
        f"{PAIR.public} ann@lab",
        f'from="10.0.0.0/8" {PAIR.public}',
    ]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (PAIR.private, "private key"),
        ("", "no key"),
        ("hello", "not a public key"),
        (PAIR.public[:-8], "damaged"),
        (PAIR.public.replace("ssh-ed25519", "ssh-rsa"), "damaged"),
        ("---- BEGIN SSH2 PUBLIC KEY ----", "ssh-keygen -i"),
    ],
    ids=["private", "empty", "words", "cut", "mislabelled", "ssh2"],
)
def test_what_is_not_a_public_key_is_refused_without_being_shown(tmp_path, content, complaint):
    with pytest.raises(UsageError, match=complaint) as refusal:
        read_public_keys(written(tmp_path, content))
    assert PAIR.private.decode().splitlines()[3] not in str(refusal.value)


@pytest.mark.parametrize(
    ("form", "encryption"),
    [
        ("OpenSSH", serialization.NoEncryption()),
        ("OpenSSH", serialization.BestAvailableEncryption(b"secret")),
        ("TraditionalOpenSSL", serialization.NoEncryption()),
    ],
)
def test_the_public_half_is_found_without_a_passphrase(tmp_path, form, encryption):
    key = ec.generate_private_key(ec.SECP256R1())
    private = key.private_bytes(
        serialization.Encoding.PEM, getattr(serialization.PrivateFormat, form), encryption
    )
    public = key.public_key().public_bytes(
        serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    )
    assert public_half(written(tmp_path, private)) == public.decode()


def test_the_boot_script_appends_keys_as_text(tmp_path):
    keys = tmp_path / "home/efalaunch-test/.ssh/authorized_keys"
    keys.parent.mkdir(parents=True)
    keys.write_text("first")
    line = f"""command="echo '$HOME' `id`" {PAIR.public}"""
    script = authorize_part("efalaunch-test", [line]).body
    environment = {"PATH": os.environ["PATH"], "EFALAUNCH_NODE_ROOT": str(tmp_path)}
    subprocess.run(["sh"], input=script, env=environment, check=True, capture_output=True)
    assert keys.read_text() == f"first\n{line}\n"


def test_a_users_script_alone_is_sent_as_it_is_but_for_its_line_ends(tmp_path):
    theirs = read_user_data(written(tmp_path, "#!/bin/bash\r\necho é\r\n".encode("utf-16")))
    assert assemble([], theirs) == "#!/bin/bash\necho é\n"


@given(st.text(st.characters(codec="utf-8", exclude_characters="\r"), max_size=200))
def test_any_script_survives_beside_ours(body):
    theirs = text_part("50-user-data", f"#cloud-config\n{body}")
    assert parts_of(assemble([OURS], [theirs])) == [
        ("text/x-shellscript", OURS.body),
        ("text/cloud-config", theirs.body),
    ]


def test_a_mime_file_keeps_its_parts(tmp_path):
    theirs = [text_part("a", "#cloud-config\nx: 1\n"), text_part("b", "#!/bin/sh\necho é\n")]
    again = read_user_data(written(tmp_path, assemble([], theirs)))
    assert [body for _, body in parts_of(assemble([OURS], again))] == [
        part.body for part in (OURS, *theirs)
    ]


def test_a_script_that_only_fits_alone_is_compressed_to_make_room(tmp_path):
    script = ("#!/bin/sh\n" + "echo hello\n" * 2000)[:MAX_BYTES]
    document = assemble([OURS], read_user_data(written(tmp_path, script)))
    assert len(document) <= MAX_BYTES
    assert gzip.decompress(parts_of(document)[1][1]).decode() == script


def test_user_data_that_cannot_fit_or_would_be_ignored_is_refused(tmp_path):
    with pytest.raises(UsageError, match="16,384"):
        read_user_data(written(tmp_path, "#!/bin/sh\n" + "#" * MAX_BYTES))
    noise = bytes(random.Random(0).choices(range(33, 127), k=MAX_BYTES - 20)).decode()
    with pytest.raises(UsageError, match="16,384"):
        assemble([OURS], [text_part("50-user-data", f"#!/bin/sh\n{noise}")])
    with pytest.raises(UsageError, match="#!/bin/bash"):
        read_user_data(written(tmp_path, "echo hello\n"))


@pytest.mark.parametrize("name", ["", "a b", "a*", "-a", "../a", "é", "a\n", "a" * 64])
def test_odd_names_are_refused(name):
    with pytest.raises(UsageError):
        check_name(name)


def test_tags():
    assert parse_tags(["a=1", "b = x=y", "c=", "a=2"]) == {"a": "2", "b": "x=y", "c": ""}
    for bad in (["a"], ["=1"], ["AWS:a=1"], ["efalaunch:id=1"], ["a=" + "x" * 257]):
        with pytest.raises(UsageError):
            parse_tags(bad)
    with pytest.raises(UsageError, match="too many"):
        parse_tags(f"k{n}=1" for n in range(45))


def test_local_state_is_private_and_an_edited_id_cannot_lead_out_of_it(tmp_path, monkeypatch):
    monkeypatch.setenv("EFALAUNCH_STATE_DIR", str(tmp_path))
    state.store_private_key("abc", PAIR.private)
    assert state.private_key_path("abc").stat().st_mode & 0o777 == 0o600
    assert state.cluster_dir("abc").stat().st_mode & 0o777 == 0o700
    state.forget("..")
    assert state.private_key_path("abc").exists()
    state.forget("abc")
    assert not state.private_key_path("abc").parent.exists()
