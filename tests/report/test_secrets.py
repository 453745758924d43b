import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from efalaunch.util.secrets import REDACTED, is_secret_name, redact

# Built from parts, so that no scanner takes this file for a leak.
BODY = "b3BlbnNzaC1rZXktdjEAAAAABG5vbmU"
BEGIN, END = (f"-----{word} OPENSSH PRIVATE " + "KEY-----" for word in ("BEGIN", "END"))
ACCESS_KEY = "AKIA" + "X" * 16


@pytest.mark.parametrize(
    "name",
    [
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "AWS_ACCESS_KEY_ID",
        "HF_TOKEN",
        "WANDB_API_KEY",
        "PGPASSWORD",
        "SecretAccessKey",
        "db.password",
        "--api-key",
        "MYSQL_PWD",
        "NPM_AUTH",
        "token",
    ],
)
def test_secret_names(name):
    assert is_secret_name(name)


@pytest.mark.parametrize(
    "name",
    [
        "NCCL_DEBUG",
        "NCCL_IB_PKEY",
        "TOKENIZERS_PARALLELISM",
        "MAX_TOKENS",
        "FI_MR_PROV_KEY",
        "PWD",
        "KeyName",
        "key",
        "--ssh-key",
        "PasswordAuthentication",
        "AWS_SHARED_CREDENTIALS_FILE",
        "SSH_AUTH_SOCK",
        "42",
    ],
)
def test_ordinary_names(name):
    assert not is_secret_name(name)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"a\n{BEGIN}\n{BODY}\nAA==\n{END}\nb", "a\n#\nb"),
        (f"a {BEGIN}\\n{BODY}\\n{END} b", "a # b"),
        (f"{BEGIN}\r\n{BODY}\r\n{BODY}", "#"),
        (f"cut here\n{BODY}\nAA==\n{END}", f"cut here\n#\n#\n{END}"),
        (f"denied for {ACCESS_KEY}.", "denied for #."),
        ("hf_" + "a" * 30 + " is invalid", "# is invalid"),
        ("mpirun -x HF_TOKEN=abc -x NCCL_DEBUG=INFO", "mpirun -x HF_TOKEN=# -x NCCL_DEBUG=INFO"),
        ("env DB_PASSWORD='a b' run", "env DB_PASSWORD=# run"),
        ("DB_PASSWORD=a b c\nHOME=/root", "DB_PASSWORD=#\nHOME=/root"),
        ("up --env=HF_TOKEN=abc -v", "up --env=HF_TOKEN=# -v"),
        ("[default]\naws_secret_access_key = abc/+", "[default]\naws_secret_access_key = #"),
        ("{'SessionToken': 'a b', 'n': 1}", "{'SessionToken': '#', 'n': 1}"),
        ("https://me:p@ss@proxy:3128/x", "https://me:#@proxy:3128/x"),
        ("curl -H 'Authorization: Bearer abc' url", "curl -H 'Authorization: #' url"),
    ],
)
def test_secrets_go_and_the_rest_stays(text, expected):
    assert redact(text) == expected.replace("#", REDACTED)


def test_real_logs_lose_nothing(shared):
    for path in (shared / "samples").rglob("*"):
        if path.is_file():
            text = path.read_text(errors="replace")
            assert redact(text) == text, path.name


@given(st.text(" \t\n'\"\\$=:;ab"))
def test_a_value_goes_whole_however_it_is_quoted(middle):
    value = f"zzz{middle}zzz"
    words = ["mpirun", "-x", f"HF_TOKEN={value}", "-x", "NCCL_DEBUG=INFO"]
    for text in (
        shlex.join(words),
        shlex.join(["sh", "-c", shlex.join(words)]),
        f"env HF_TOKEN={shlex.quote(value)} NCCL_DEBUG=INFO",
        json.dumps({"HF_TOKEN": value, "NCCL_DEBUG": "INFO"}),
        json.dumps(words),
    ):
        cleaned = redact(text)
        assert "zzz" not in cleaned
        assert "NCCL_DEBUG" in cleaned
        assert redact(cleaned) == cleaned
