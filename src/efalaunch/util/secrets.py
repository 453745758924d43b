"""Keeps keys and credentials out of everything that is saved or shown."""

import json
import re
import threading
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Any
from urllib.parse import quote

REDACTED = "[redacted]"
#: The reports repeat their strings, and are rewritten as a run goes, so short ones are cached.
_MOST_CACHED = 8192
#: A search of more than this, such as of each job's command, is worth setting hyperscan up for.
_LONG_LINE = 1000

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
#: Matched at the end of a word too, for names such as PGPASSWORD.
_SECRET_ENDINGS = (
    *("secret", "secrets", "token", "password", "passwd", "passphrase"),
    *("credential", "credentials", "apikey", "accesskey", "secretkey", "privatekey"),
)
_SECRET_LAST_WORDS = frozenset({"auth", "authorization", "cookie", "pass", "pat", "pwd", "dsn"})
#: A name that ends so says where a secret is, or how it is used, and holds none.
_HARMLESS_LAST_WORDS = frozenset({"file", "path", "dir", "name", "authentication"})
#: SSH key paths, and the memory keys that libfabric and NCCL log.
_HARMLESS_KEYS = frozenset({"ssh", "host", "public", "mr", "prov", "remote", "tag", "p", "q", "r"})

_LAST = "(?:" + "|".join([*sorted(_SECRET_LAST_WORDS), "key", "key[_.-]*id"]) + ")[0-9_.-]{0,8}"
#: In lower case, something that every secret below has on its line. Text with none is left alone.
_SIGNS = (
    "secret|token|passw|passphrase|credential|(?:api|access|private)key|private key",
    rf"""{_LAST}(?:[\\"'\]]*[ \t]*[:=]| set | \.\.\.|\x1b)""",
    rf"""--[a-z0-9_.-]{{0,120}}{_LAST}[ \t"']""",
    r"://[^\s@]{0,700}@|bearer |wandb|curl |x-amz-signature|hooks\.slack",
    r"akia|asia|abia|acca|iqojb3|ogzxiv|hf_|gh[pousr]_|\bsk-|github_pat_|glpat-|xox.-|nvapi-|eyj",
)
_SIGN = re.compile("|".join(_SIGNS))
_SHAPES = re.compile(
    # Trying the first letter alone speeds up the search of a long log.
    r"(?=[-AIFhgsxnew])(?:"
    # A key that was cut off has no end line, so the body is matched by its alphabet too.
    r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----"
    r"(?:(?:(?!-----BEGIN )[\s\S]){0,20000}?-----END [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----"
    r"|(?:(?:\s|\\n){1,40}[A-Za-z0-9+/=]{16,})*)"
    r"|\b(?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16}\b"
    r"|\b(?:IQoJb3JpZ2lu|F[wQ]oGZXIvYXdz)[A-Za-z0-9+/=%]{20,}"
    r"|\b(?:hf_|gh[pousr]_|sk-)[A-Za-z0-9]{30,}"
    r"|\b(?:github_pat_|glpat-|xox[abprs]-|nvapi-|sk-proj-|sk-ant-|wandb_v1_)[A-Za-z0-9_-]{20,}"
    r"|(?<![\w-])eyJ[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]*"
    r")"
)
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,40}[A-Za-z]")
_KEY_LINE = re.compile(r"[A-Za-z0-9+/=]+\r?")
_URL_PASSWORD = re.compile(
    # A port before a path is no password, and nor is an image's tag before its digest.
    r"(://[^\s/:@\[]{0,200}:)(?:[^\s/]{1,500}|(?!\d+/)[^\s@]{1,500})(?=@(?!sha256:))"
    r"|(://)[\w-]{20,500}(?=@)"
)
#: Secrets that the words before them give away.
_INTRODUCED = re.compile(
    r"(\bBearer (?=[\w.~+/=-]{16})|\bwandb login (?:--\S+ ){0,3}(?=[\w-]{20})"
    r"|\bcurl [^\n]{0,200}?(?<= )(?:-u|--user) [\"']?[^\s:]{1,200}:|hooks\.slack\.com/\w+/)"
    r"[^\s\"']+"
)
_HEADER = re.compile(
    r"(?i)\b((?:authorization|x-amz-security-token|x-aws-ec2-metadata-token|password"
    r"|x-api-key|private-token|aws_secret_access_key|aws_session_token):[ \t]*+"
    r"|x-amz-signature=)[^\r\n'\"&]+"
)
_ASSIGNMENT = re.compile(
    r"(?<![\w.-])(?P<name>[\w.-]{2,120}+)(?:"
    r"(?P<shell>=|[ \t]{1,8}=[ \t]{1,8})"
    r"""|(?P<string>["'](?:[ \t]?:|\][ \t]?=)[ \t]*(?=["']))"""
    r"""|(?P<escaped>\\"[ \t]?:[ \t]*\\")"""
    r"|(?P<colon>:[ \t]{1,40})"
    # How NCCL logs a variable, and how Megatron lists its arguments.
    r"|(?P<listed> set (?:by environment )?to | \.{3,80} )"
    r")"
)
#: `--flag value`, also as two items of a list.
_FLAG = re.compile(
    r"""(?<![\w.-])(?P<name>--[\w.-]{2,120}+)"""
    r"""(?:(?P<string>["'],[ \t]?(?=["'][^-]))|(?P<shell>["']?[ \t]{1,8}+(?![-=])))"""
)
#: One shell word, which may join quoted and bare parts.
_VALUE = re.compile(r"""(?:'[^']{0,20000}'|"(?:\\.|[^"\\]){0,20000}"|\\.|[^\s'"])+|['"].*""")
_STRING = re.compile(r"""'[^'\n]*'?|"(?:\\.|[^"\\\n])*"?""")
#: The rest of a word whose quote opened before the name, as shlex.quote writes it.
_REST_OF_QUOTE = {
    "'": re.compile(r"""(?:'"'"'|'\\''|[^'])*(?=')|.*"""),
    '"': re.compile(r"""(?:\\.|[^"\\])*(?=")|.*"""),
}
#: How shlex.quote writes a quote, and the rest of a word that was quoted twice over.
_QUOTE = "'\"'\"'"
_REST_OF_INNER_QUOTE = re.compile(rf"""(?:{_QUOTE}"{_QUOTE}"{_QUOTE}|[^'])*(?=')|.*""")
_FLAG_VALUE = re.compile(rf"{_QUOTE}.{{0,2000}}?{_QUOTE}(?![^\s'])|" + _VALUE.pattern)
#: A line of `env` runs to its end, and a command's variable to the next variable.
_REST_OF_LINE = re.compile(
    r"""['"][^\r\n\x00]*|(?:(?! [A-Z][A-Z0-9]{0,40}_[A-Z0-9_]{1,80}=)[^\r\n\x00])*"""
)
#: After a colon comes prose as often as a value: "HF_TOKEN: unbound variable", "ExpiredToken: The".
_AFTER_VARIABLE = re.compile(r"""'[^'\n]*'|"[^"\n]*"|\S{8,}|\S+(?=\r?$)""", re.MULTILINE)
_AFTER_WORD = re.compile(r"(?=\S{0,200}\d)\S{12,}")
_VALUES = {"string": _STRING, "escaped": re.compile(r'[^"\n]*(?=\\")'), "listed": _VALUE}

#: What `hide` was given, each with the pattern that finds it. Replaced whole, for other threads.
_hidden: dict[str, re.Pattern[str]] = {}
#: The database serves one scan at a time, and must not be compiled by each node's thread.
_scanning = threading.Lock()


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Whether a variable, flag or key of this name is likely to hold a secret."""
    words = [word.lower() for word in _WORD.findall(name)]
    if not words or words[-1] in _HARMLESS_LAST_WORDS:
        return False
    if any(word.endswith(_SECRET_ENDINGS) for word in words):
        return True
    if len(words) == 1:
        return False
    if words[-1] == "key":
        return words[-2] not in _HARMLESS_KEYS
    return words[-1] in _SECRET_LAST_WORDS or words[-3:] == ["access", "key", "id"]


def hide_values(variables: Mapping[str, str]) -> None:
    """`hide` the value of each variable whose name looks secret."""
    for name, value in variables.items():
        if is_secret_name(name):
            hide(value)


def hide(value: str) -> None:
    """From now on, redact this value wherever it appears, with or without a name before it.

    A short word or number is left alone: removing every "true" or "1048576" would ruin the logs.
    """
    global _hidden
    found = dict(_hidden)
    for line in map(str.strip, value.splitlines()):
        least = 12 if line.replace(".", "").isdigit() else 8 if line.isalpha() else 6
        if len(line) < least or line.lower() in ("disabled", "required") or line in REDACTED:
            continue
        encoded = quote(line, safe="", errors="replace")
        for form in (line, line.replace("'", _QUOTE), json.dumps(line)[1:-1], encoded):
            whole_word = rf"(?<![^\W_]){re.escape(form)}(?![^\W_])"
            found[form] = re.compile(whole_word if len(form) < 12 else re.escape(form))
    _hidden = dict(sorted(found.items(), key=lambda item: -len(item[0])))
    _cached.cache_clear()


def redact(text: str) -> str:
    """The text without private keys, known kinds of token, or values of secret-looking names."""
    if len(text) <= _MOST_CACHED:
        return _cached(text)
    return redact_bytes(text.encode(errors="surrogatepass")).decode(errors="surrogatepass")


def redact_bytes(data: bytes) -> bytes:
    """`redact` for whole lines of a large log. Lines without a secret stay byte for byte."""
    if not data:
        return data
    ends = _sign_ends(data)
    for value in _hidden:
        literal = value.encode(errors="surrogateescape")
        end = 0
        while (start := data.find(literal, end)) >= 0:
            ends.append(end := start + len(literal))
    if ends and b"PRIVATE KEY" in data:
        # Only a key spans lines.
        keyless = _redact_key_tails(_SHAPES.sub(REDACTED, data.decode("latin-1")))
        return b"\n".join(map(_redact_line, keyless.encode("latin-1").split(b"\n")))
    parts, done = [], 0
    for end in sorted(ends):
        if end > done:
            start = data.rfind(b"\n", 0, end - 1) + 1
            stop = data.find(b"\n", end - 1) % (len(data) + 1)
            parts += [data[done:start], _redact_line(data[start:stop])]
            done = stop
    return b"".join([*parts, data[done:]]) if parts else data


def _sign_ends(data: bytes) -> list[int]:
    ends: list[int] = []
    with _scanning:
        _database().scan(data, lambda _id, _start, end, *_: ends.append(end))
    return ends


def _has_sign(text: str) -> bool:
    if len(text) > _LONG_LINE:
        return bool(_sign_ends(text.encode(errors="replace")))
    return bool(_SIGN.search(text.lower()))


def _redact_line(line: bytes) -> bytes:
    return _redact(line.decode(errors="surrogateescape")).encode(errors="surrogateescape")


@cache
def _database() -> Any:
    import hyperscan

    database = hyperscan.Database(mode=hyperscan.HS_MODE_BLOCK)
    # Bounds keep `re` quick, and only make hyperscan slow to compile.
    signs = [re.sub(r"\{0,\d+\}", "*", sign).encode() for sign in _SIGNS]
    database.compile(signs, flags=hyperscan.HS_FLAG_CASELESS)
    return database


def _redact(text: str) -> str:
    if "\x1b" in text:
        # Colour codes can part a name from its value. They are dropped only where they do.
        plain = _COLOUR.sub("", text).replace("\x1b", "")
        if (clean := _redact(plain)) != plain:
            return clean
    for value, pattern in _hidden.items():
        if value in text:
            text = pattern.sub(REDACTED, text)
    if not _has_sign(text):
        return text
    text = _INTRODUCED.sub(rf"\1{REDACTED}", _SHAPES.sub(REDACTED, text))
    if "-----END " in text:
        text = _redact_key_tails(text)
    if "@" in text:
        text = _URL_PASSWORD.sub(rf"\1\2{REDACTED}", text)
    text = _redact_values(_HEADER.sub(rf"\1{REDACTED}", text), _ASSIGNMENT)
    return _redact_values(text, _FLAG) if "--" in text else text


_cached = lru_cache(maxsize=1 << 16)(_redact)
#: `redact` for the many short strings of a record, where the cost of a call in Python adds up.
redact_field: Callable[[str], str] = _cached


def _redact_key_tails(text: str) -> str:
    """A log's tail can start inside a key, which leaves the body and the end line alone."""
    lines = text.split("\n")
    for end, line in enumerate(lines):
        if line.startswith("-----END ") and "PRIVATE KEY" in line:
            start = end
            while start and _KEY_LINE.fullmatch(lines[start - 1]):
                start -= 1
                lines[start] = REDACTED
    return "\n".join(lines)


def _redact_values(text: str, names: re.Pattern[str]) -> str:
    parts, done = [], 0
    for found in names.finditer(text):
        if found.start() < done or not is_secret_name(found["name"]):
            continue
        pattern = _value_pattern(text, found)
        value = pattern.match(text, found.end())
        if value and value[0]:
            mark = value[0][0] if pattern is _STRING else ""
            parts += [text[done : found.end()], mark, REDACTED, mark]
            done = value.end()
    return "".join(parts) + text[done:]


def _value_pattern(text: str, found: re.Match[str]) -> re.Pattern[str]:
    """How far the value reaches: JSON, a quoted shell word, a line of `env`, or a bare word."""
    if found.lastgroup == "colon":
        return _AFTER_VARIABLE if "_" in found["name"] else _AFTER_WORD
    if found.lastgroup in _VALUES:
        return _VALUES[found.lastgroup]
    if found.re is _FLAG:
        return _FLAG_VALUE
    before = text[found.start() - 1] if found.start() else "\n"
    if before in "\n\x00":
        return _REST_OF_LINE
    if text.endswith(_QUOTE, 0, found.start()):
        return _REST_OF_INNER_QUOTE
    return _REST_OF_QUOTE.get(before, _VALUE)
