"""Keeps keys and credentials out of everything that is saved or shown."""

import re
from functools import lru_cache

REDACTED = "[redacted]"
_COMMAND_LENGTHS = range(200, 4096)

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

_SHAPES = re.compile(
    # Trying the first letter alone speeds up the search of a long log.
    r"(?=[-AIFhgsxne])(?:"
    # A key that was cut off has no end line, so the body is matched by its alphabet too.
    r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----"
    r"(?:(?:(?!-----BEGIN )[\s\S]){0,20000}?-----END [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----"
    r"|(?:(?:\s|\\n){1,40}[A-Za-z0-9+/=]{16,})*)"
    r"|\b(?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16}\b"
    r"|\b(?:IQoJb3JpZ2lu|F[wQ]oGZXIvYXdz)[A-Za-z0-9+/=%]{20,}"
    r"|\b(?:hf_|gh[pousr]_|sk-)[A-Za-z0-9]{30,}"
    r"|\b(?:github_pat_|glpat-|xox[abprs]-|nvapi-|sk-proj-|sk-ant-)[A-Za-z0-9_-]{20,}"
    r"|(?<![\w-])eyJ[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]*"
    r")"
)
_KEY_LINE = re.compile(r"[A-Za-z0-9+/=]+\r?")
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,200}:)[^\s/]{1,500}(?=@)")
_HEADER = re.compile(
    r"(?i)\b((?:authorization|x-amz-security-token|x-aws-ec2-metadata-token|password"
    r"|aws_secret_access_key|aws_session_token):[ \t]*+|x-amz-signature=)[^\r\n'\"&]+"
)
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{2,120}+)(?:=|[ \t]{1,8}=[ \t]{1,8}|["'][ \t]?:[ \t]*(?=["']))"""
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
_REST_OF_LINE = re.compile(r"[^\r\n\x00]*")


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


def redact(text: str) -> str:
    """The text without private keys, known kinds of token, or values of secret-looking names."""
    return _remembered(text) if len(text) in _COMMAND_LENGTHS else _redact(text)


@lru_cache(maxsize=4096)
def _remembered(text: str) -> str:
    """The reports are written after every phase, with every test's command in them."""
    return _redact(text)


def _redact(text: str) -> str:
    text = _SHAPES.sub(REDACTED, text)
    if "-----END " in text:
        text = _redact_key_tails(text)
    if "@" in text:
        text = _URL_PASSWORD.sub(rf"\1{REDACTED}", text)
    if ":" in text or "=" in text:
        text = _redact_assignments(_HEADER.sub(rf"\1{REDACTED}", text))
    return text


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


def _redact_assignments(text: str) -> str:
    lowered = text.lower()
    if not any(word in lowered for word in (*_SECRET_ENDINGS, *_SECRET_LAST_WORDS, "key")):
        return text
    parts, done = [], 0
    for found in _ASSIGNMENT.finditer(text):
        if found.start() < done or not is_secret_name(found["name"]):
            continue
        pattern = _value_pattern(text, found)
        value = pattern.match(text, found.end())
        if value and value[0]:
            quote = value[0][0] if pattern is _STRING else ""
            parts += [text[done : found.end()], quote, REDACTED, quote]
            done = value.end()
    return "".join(parts) + text[done:]


def _value_pattern(text: str, found: re.Match[str]) -> re.Pattern[str]:
    """How far the value reaches: JSON, a quoted shell word, a line of `env`, or a bare word."""
    if ":" in found[0]:
        return _STRING
    before = text[found.start() - 1] if found.start() else "\n"
    if before in "\n\x00":
        return _REST_OF_LINE
    if text.endswith(_QUOTE, 0, found.start()):
        return _REST_OF_INNER_QUOTE
    return _REST_OF_QUOTE.get(before, _VALUE)
