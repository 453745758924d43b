"""Posting changes to a chat. The URL is a secret, so no message repeats any part of it."""

import html
import http.client
import json
import re
import threading
import urllib.error
import urllib.request
from collections import deque
from contextlib import suppress
from urllib.parse import urlsplit

from efalaunch.errors import UsageError
from efalaunch.model.progress import Progress
from efalaunch.model.version import __version__
from efalaunch.monitor.result import Health
from efalaunch.util.secrets import hide

#: Slack asks for messages under 4,000 characters.
MOST_CHARACTERS = 3500
MOST_WAITING = 100
#: A post that is refused, and not merely put off, is given up after this many tries.
MOST_REFUSALS = 3
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0
_POST_SECONDS = 10.0
_LONGEST_LINE = 600


def check_url(url: str) -> str:
    """The URL, which from now on is redacted wherever it appears."""
    url = url.strip()
    hide(url)
    with suppress(ValueError):
        parts = urlsplit(url)
        plain = re.fullmatch(r"https?://[!-~]+", url, re.IGNORECASE) and "@" not in parts.netloc
        if plain and parts.hostname and parts.port != 0:
            return url
    raise UsageError(
        "--webhook is not a URL that can be posted to.",
        "Give one that starts with https:// or http://, with no spaces and no user name.",
    )


def message(health: Health) -> str:
    """The sweep's changes. Slack's three control characters are escaped, so none pings anyone."""
    lines = []
    for change in health.changes:
        finding = change.finding if change.kind == "found" else None
        details = (*finding.evidence[:1], finding.remedy) if finding else ()
        lines.append(" ".join(filter(None, (str(change), *details)))[:_LONGEST_LINE])
    if any(change.kind == "found" for change in health.changes):
        lines += (f"Next: {step}" for step in health.next_steps if len(step) < _LONGEST_LINE)
    text = html.escape(f"efalaunch: {health.headline}", quote=False)
    for number, line in enumerate(html.escape(line, quote=False) for line in lines):
        if len(text) + len(line) > MOST_CHARACTERS:
            return f"{text}\nand {len(lines) - number} more"
        text += f"\n{line}"
    return text


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow one with a GET, which loses the message and looks like success."""

    def redirect_request(self, *_: object) -> None:
        return None


class Webhook:
    """Posts in order from a thread of its own, so that a slow receiver never delays a sweep."""

    def __init__(self, url: str, progress: Progress) -> None:
        self._url, self._progress = check_url(url), progress
        self._opener = urllib.request.build_opener(_NoRedirects)
        #: When it is full, the oldest are dropped.
        self._waiting: deque[str] = deque(maxlen=MOST_WAITING)
        self._sending = self._closed = False
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="webhook", daemon=True).start()

    def send(self, text: str) -> None:
        """Returns at once."""
        with self._changed:
            self._waiting.append(text)
            self._changed.notify_all()

    def close(self, seconds: float) -> None:
        """Give what is waiting this long to get through."""
        with self._changed:
            sent = self._changed.wait_for(lambda: not (self._waiting or self._sending), seconds)
            self._closed = True
            self._changed.notify_all()
        if not sent:
            self._progress.warn("The webhook did not get the last changes.")

    def _run(self) -> None:
        while True:
            with self._changed:
                self._sending = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if self._closed:
                    return
                text, self._sending = self._waiting.popleft(), True
            self._deliver(text)

    def _deliver(self, text: str) -> None:
        pause, refusals = FIRST_PAUSE, 0
        while True:
            try:
                self._post(text)
                return
            except urllib.error.HTTPError as error:
                error.close()
                reason, asked = f"HTTP {error.code}", error.headers.get("Retry-After", "")
                refusals += error.code < 500 and error.code not in (408, 429)
            except (OSError, http.client.HTTPException, ValueError) as error:
                cause = getattr(error, "reason", error)
                # The text of a certificate's error names the host.
                reason, asked = type(cause).__name__, ""
            if refusals == MOST_REFUSALS:
                self._progress.warn(f"The webhook refused a post ({reason}). Check its URL.")
                return
            if pause == FIRST_PAUSE:
                self._progress.warn(f"A post to the webhook failed ({reason}), and is retried.")
            wait = max(pause, float(asked) if asked.isdecimal() else 0)
            with self._changed:
                if self._changed.wait_for(lambda: self._closed, min(wait, LONGEST_PAUSE)):
                    return
            pause = min(pause * 2, LONGEST_PAUSE)

    def _post(self, text: str) -> None:
        headers = {"Content-Type": "application/json", "User-Agent": f"efalaunch/{__version__}"}
        request = urllib.request.Request(self._url, json.dumps({"text": text}).encode(), headers)
        self._opener.open(request, timeout=_POST_SECONDS).close()
