"""Metrics and webhooks, on loopback."""

import json
import socket
import threading
import urllib.request
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from prometheus_client.parser import text_string_to_metric_families

import efalaunch
from efalaunch import HealthOptions, Progress, UsageError
from efalaunch.model.findings import Finding
from efalaunch.monitor import webhook
from efalaunch.monitor.metrics import parse_listen
from efalaunch.monitor.outlets import open_outlets
from efalaunch.monitor.result import Change
from tests.monitor.memory import XID, Nodes

SECRET = "T000/B000/XXXXsecretXXXX"


class Heard(Progress):
    def __init__(self):
        self.lines = []
        self.note = self.warn = self.lines.append


@pytest.fixture(scope="module")
def health():
    nodes = Nodes(3)
    nodes.reading(1, "xids", f"{XID} <!channel> & co")
    nodes.silence(2)
    return nodes.sweep()


def values(text, name, **labels):
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]


def test_the_file_and_the_port_give_the_last_sweep(health, tmp_path):
    path, heard = tmp_path / "a.prom", Heard()
    with open_outlets(HealthOptions(metrics=path), "0", heard) as publish:
        publish(health)
        url = heard.lines[0].split()[-1]
        assert url.startswith("http://127.0.0.1:")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
            text = reply.read().decode()
    assert (text, list(tmp_path.iterdir())) == (path.read_text(), [path])
    assert values(text, "efalaunch_node_status", status="good") == [1, 0, 0]
    assert values(text, "efalaunch_node_status", status="unknown") == [0, 0, 1]
    assert values(text, "efalaunch_finding", id="gpu-xid", node="node-1") == [1]
    assert values(text, "DCGM_FI_DEV_XID_ERRORS", gpu="3") == [0, 79]
    assert values(text, "DCGM_FI_DEV_POWER_USAGE", node="node-0") == [612.5] * 8
    assert values(text, "node_amazonefa_rdma_write_bytes", port="1") == [7] * 64
    assert values(text, "node_amazonefa_retrans_bytes") == []


def test_a_file_that_can_no_longer_be_written_warns_once(health, tmp_path):
    (tmp_path / "gone").mkdir()
    heard = Heard()
    with open_outlets(HealthOptions(metrics=tmp_path / "gone/a.prom"), None, heard) as publish:
        (tmp_path / "gone").rmdir()
        publish(health)
        publish(health)
    assert len(heard.lines) == 1


def test_listening_is_on_loopback_unless_an_address_is_given():
    assert parse_listen("9400") == parse_listen(":9400") == ("127.0.0.1", 9400)
    assert parse_listen("[::1]:80") == ("::1", 80)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UsageError, match="in use"):
        next(efalaunch.watch_health(listen=taken.getsockname()[1]))


@pytest.mark.parametrize(
    ("keywords", "said"),
    [
        ({"listen": "99999"}, "is not .ADDRESS"),
        ({"listen": "localhost"}, "is not .ADDRESS"),
        ({"watch": 0}, "out of range"),
        ({"watch": "nan"}, "out of range"),
        ({"metrics": "absent/a.prom"}, "Cannot write metrics"),
        ({"metrics": "."}, "Cannot write metrics"),
        ({"waive": "status-impared"}, "Did you mean status-impaired"),
        ({"name": "train", "hosts": "hosts"}, "cannot go with"),
        ({"webhook": f"127.0.0.1/{SECRET}"}, "not a URL"),
        ({"webhook": f"http://127.0.0.1:x/{SECRET}"}, "not a URL"),
        ({"webhook": f"http://me:{SECRET}@127.0.0.1/"}, "not a URL"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_asked(keywords, said):
    with pytest.raises(UsageError, match=said) as raised:
        next(efalaunch.watch_health(**keywords))
    assert "secret" not in str(raised.value)


@contextmanager
def receiver(*codes):
    """Answers with these codes, where 0 hangs up, and then with 200."""
    posts, answers = [], list(codes)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.headers["Content-Type"] == "application/json"
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if code := answers.pop(0) if answers else 200:
                self.send_response_only(code)
                self.send_header("Location", "/elsewhere")
                self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/{SECRET}", posts
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("codes", "tries", "warning"),
    [
        ((), 1, ""),
        ((500, 0, 429, 503), 5, "is retried"),
        ((404, 404, 404), 3, "refused a post (HTTP 404)"),
        ((302, 302, 302), 3, "refused a post (HTTP 302)"),
    ],
)
def test_posts_are_retried_in_order_and_never_show_the_url(
    health, monkeypatch, codes, tries, warning
):
    monkeypatch.setattr(webhook, "FIRST_PAUSE", 0.001)
    monkeypatch.setenv("no_proxy", "*")
    heard = Heard()
    with receiver(*codes) as (url, posts):
        options = HealthOptions(webhook=url)
        with open_outlets(options, None, heard) as publish:
            publish(health)
            publish(replace(health, changes=()))
            publish(replace(health, changes=(Change("joined", ("node-9",)),)))
    assert ["node-9 joined" in post["text"] for post in posts] == [False] * tries + [True]
    assert list(posts[0]) == ["text"]
    assert "error on node-1: The kernel logged Xid 79" in posts[0]["text"]
    assert "&lt;!channel&gt; &amp; co" in posts[0]["text"]
    said = " ".join(heard.lines)
    assert (warning in said, bool(said)) == (True, bool(warning))
    assert "secret" not in said + repr(options)


def test_a_message_fits_however_much_changed(health):
    finding = Finding(id="x", severity="error", summary="<" * 5000)
    text = webhook.message(replace(health, changes=(Change("found", ("a",), finding),) * 500))
    assert (len(text) < 4000, text.endswith("and 499 more")) == (True, True)
