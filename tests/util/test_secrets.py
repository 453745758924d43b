import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from efalaunch.util import secrets
from efalaunch.util.secrets import REDACTED, hide_values, is_secret_name, redact, redact_bytes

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
        ("[rank3]: WANDB_API_KEY=0123abcd python t.py", "[rank3]: WANDB_API_KEY=# python t.py"),
        ("HF_TOKEN=abc NCCL_DEBUG=INFO python t.py", "HF_TOKEN=# NCCL_DEBUG=INFO python t.py"),
        ("train.py --hf-token abc --lr 3", "train.py --hf-token # --lr 3"),
        ("train.py --wandb_api_key  'a b' --lr 3", "train.py --wandb_api_key  # --lr 3"),
        ("train.py --db-pass abc", "train.py --db-pass #"),
        ("Command ['t', '--hf-token', 'abc', '-v']", "Command ['t', '--hf-token', '#', '-v']"),
        ("  HF_TOKEN: abc\n  lr: 3", "  HF_TOKEN: #\n  lr: 3"),
        ("using token: 0123456789abcdef now", "using token: # now"),
        ("  wandb_api_key ........ abc", "  wandb_api_key ........ #"),
        ("INFO MY_AUTH set by environment to abc", "INFO MY_AUTH set by environment to #"),
        ('os.environ["MY_KEY"] = "abc"', 'os.environ["MY_KEY"] = "#"'),
        (r'{"log": "{\"MY_KEY\": \"abc\"}"}', r'{"log": "{\"MY_KEY\": \"#\"}"}'),
        ("\x1b[1mMY_KEY\x1b[0m=abc", "MY_KEY=#"),
        ("s3://id:ab/cd+e@bucket/x redis://:pw@db", "s3://id:#@bucket/x redis://:#@db"),
        ("git clone https://" + "a1" * 12 + "@host/x", "git clone https://#@host/x"),
        ("wandb login " + "a1" * 20, "wandb login #"),
        ("curl -s -u me:abc url", "curl -s -u me:# url"),
        ("sent Bearer " + "a1" * 9, "sent Bearer #"),
    ],
)
def test_secrets_go_and_the_rest_stays(text, expected):
    expected = expected.replace("#", REDACTED)
    assert redact(text) == redact(expected) == expected
    log = b"first \xff\n%b\n\nlast"
    assert redact_bytes(log % text.encode()) == log % expected.encode()
    assert redact_bytes(text.encode()) == expected.encode()


@pytest.mark.parametrize(
    "text",
    [
        "",
        "run.sh: line 3: HF_TOKEN: unbound variable",
        "ExpiredToken: The security token included in the request is expired",
        "Permission denied (publickey,password).",
        "train.py --use-auth-token --tokenizer gpt2 --max-tokens 5 --ssh-key id.pem",
        "docker://ubuntu:24.04@sha256:0123 http://host:8080/a@b ssh://ubuntu@host",
        "NCCL INFO NET/OFI Registered mr_key=0x1f, key: 0x7f3a00000000 via PAT",
        "\x1b[31mNCCL WARN NET/OFI Request completed with error\x1b[0m",
    ],
)
def test_evidence_stays(text):
    assert redact(text) == text
    assert redact_bytes(text.encode()) == text.encode()


def test_the_value_of_a_secret_variable_goes_wherever_it_appears(monkeypatch):
    monkeypatch.setattr(secrets, "_hidden", {})
    text = "got it's/s3cret, it%27s%2Fs3cret, hunter2, hunter22, 1048576, true, Libfabric"
    assert redact(text) == text
    hide_values({"A_TOKEN": "it's/s3cret", "B_PASS": "hunter2", "NCCL_NET": "Libfabric"})
    hide_values({"TOKEN_LIMIT": "1048576", "USE_TOKEN": "true", "NO_TOKEN": ""})
    expected = "got #, #, #, hunter22, 1048576, true, Libfabric".replace("#", REDACTED)
    assert redact(text) == expected
    assert redact_bytes(f"a\n{text}\n".encode()) == f"a\n{expected}\n".encode()
    secrets._cached.cache_clear()


def test_real_logs_lose_nothing(shared):
    for path in (shared / "samples").rglob("*"):
        if path.is_file():
            text = path.read_text(errors="replace")
            assert redact(text) == text, path.name
            assert redact_bytes(path.read_bytes()) == path.read_bytes(), path.name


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
