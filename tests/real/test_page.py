"""report.html, opened from a file in a real Chromium."""

import shutil
from dataclasses import replace

import pytest

from efalaunch.report.page import render_page
from efalaunch.report.words import shown
from tests.real import fetch
from tests.report import records

# These keep Chromium from calling home. Playwright adds --no-sandbox by itself.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
FAILING = records.run(16, slow=[3], endpoint="http://127.0.0.1:5000")


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    found = list(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))))
    if not found:
        fetch.unavailable("no Chromium on PATH")
    with playwright.sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=found[0], args=FLAGS)
        yield chromium
        chromium.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a record's page, and afterwards checks that it fetched nothing and had no errors."""
    page = browser.new_page(offline=True)
    page.set_default_timeout(120_000)
    path, noise = tmp_path / "report.html", []
    page.on("request", lambda request: request.url == path.as_uri() or noise.append(request.url))
    page.on("console", lambda message: noise.append(message.text))

    def open_page(record, width=1100):
        path.write_text(render_page(record), encoding="utf-8")
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert noise == []


def top(locator):
    box = locator.bounding_box()
    return box["y"] + box["height"] / 2


def test_a_failing_run_says_on_its_first_screen_what_to_do(show):
    page = show(FAILING)
    assert page.locator("#banner").bounding_box()["y"] == 0
    assert "Not real AWS" in page.inner_text("#banner")
    assert page.inner_text("h1").endswith("Fail")
    action = page.locator("#todo .action")
    assert action.inner_text() == FAILING.findings[0].remedy
    assert top(action) < 800
    assert FAILING.findings[0].evidence[0] in page.inner_text("#findings")
    assert "$127.20" in page.inner_text("#run")


@pytest.mark.parametrize(
    ("record", "verdict", "advice"),
    [
        (records.run(2), "Pass", "Nothing stands in the way"),
        (records.replaced(), "Pass", "Replaced by node-6"),
        (records.inconclusive(), "Inconclusive", "node-2 did not answer"),
        (records.unfinished(), "Inconclusive", "still running and billing"),
        (records.empty(), "Inconclusive", "cut short"),
    ],
)
def test_each_kind_of_run_has_its_verdict(show, record, verdict, advice):
    page = show(record)
    assert page.inner_text("h1").endswith(verdict)
    assert advice in page.inner_text("#todo")
    assert page.locator("#banner").count() == 0


def test_the_grid_follows_the_topology_and_needs_no_colour(show):
    statuses = ("good", "bad", "unknown", "replaced")
    nodes = tuple(records.node(i, s, topology=("top", "ab"[i % 2])) for i, s in enumerate(statuses))
    page = show(records.run(nodes=nodes))
    cells = [s.locator(".cell").all_inner_texts() for s in page.locator("#grid .switch").all()]
    assert cells == [["\u2713 node-0", "? node-2"], ["\u2715 node-1", "\u2212 node-3"]]


def test_a_slow_node_stands_below_the_rest(show):
    page = show(FAILING)
    healthy = [top(circle) for circle in page.locator("#pairs circle").all()]
    assert len(healthy) == 15
    assert top(page.locator("#pairs .mark")) > max(healthy) + 40
    assert page.text_content("#pairs .name") == "node-3"


def test_the_curve_is_drawn_to_scale_between_floor_and_ceiling(show):
    figure = show(FAILING).locator(".curves figure").first
    assert "all_reduce_split" in figure.inner_text()
    assert "floor 35.0 (provisional)" in figure.text_content()
    floor, ceiling = top(figure.locator(".floor")), top(figure.locator(".ceiling"))
    peak = top(figure.locator("circle").last)
    assert 35 + 15 * (floor - peak) / (floor - ceiling) == pytest.approx(46, abs=0.3)


def test_the_odd_version_is_marked(show):
    odd = records.node(2, versions=records.VERSIONS | {"nccl": "2.26.2"})
    page = show(records.run(nodes=(records.node(0), records.node(1), odd)))
    assert page.inner_text("#versions .odd").split() == ["2.26.2", "differs", "node-2"]
    page = show(records.run(nodes=(records.node(0), odd)))
    assert page.locator("#versions .odd").count() == 2


def test_at_512_nodes_a_click_leads_to_any_nodes_proof(show):
    record = records.run(512, slow=range(3, 512, 21))
    page = show(record)
    assert page.locator("#grid a.cell").count() == 512
    assert page.locator("#grid a.bad").count() == 25
    page.click("#grid a[title='node-400: good']")
    page.wait_for_selector(":target pre")
    assert page.inner_text(":target pre").splitlines() == list(record.nodes[400].proof)


def test_a_long_soak_with_hundreds_of_findings_stays_under_3_mb():
    evidence = tuple(f"{n} <&> " * 40 for n in range(40))
    findings = [replace(records.slow_finding(n % 512), evidence=evidence) for n in range(900)]
    page = render_page(records.run(512, slow=range(0, 512, 9), rounds=30, findings=findings))
    assert len(page.encode()) < 3_000_000
    assert page.count('<details class="node"') == 512
    assert "more of this kind are in report.json" in page


@pytest.mark.parametrize("record", [FAILING, records.run(64, slow=[5]), records.awkward()])
def test_nothing_spills_off_a_phone(show, record):
    assert show(record, width=360).evaluate("document.documentElement.scrollWidth") == 360


def test_it_is_dark_in_dark_mode_and_light_on_paper(show):
    page = show(FAILING)

    def brightness():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0])

    page.emulate_media(color_scheme="dark")
    assert brightness() < 60
    assert not page.is_visible(".sign")
    page.emulate_media(media="print")
    assert brightness() == 255
    assert page.is_visible(".sign")
    assert page.is_visible("#banner")


def test_untrusted_text_stays_text(show):
    names = "[...new Set([...document.querySelectorAll('*')].map(e => e.tagName))].sort()"
    plain = show(records.awkward("x")).evaluate(names)
    page = show(records.awkward())
    assert page.evaluate(names) == plain
    assert page.locator("#made").count() == 0
    for part in ("title", "#banner", "#todo", "#grid", "#pairs svg", "#findings", "#proof", "#run"):
        assert shown(records.AWKWARD) in page.locator(part).first.text_content(), part
