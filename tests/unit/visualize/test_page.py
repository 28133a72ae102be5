"""The page, in a real browser."""

import pytest

from plait.visualize import show
from tests.unit.visualize.browser import DEADLINE
from tests.unit.visualize.cases import SHOWN, awkwardly_named, simulated

selenium = pytest.importorskip("selenium.webdriver", reason="selenium is not installed")
waiting = pytest.importorskip("selenium.webdriver.support.wait")

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * DEADLINE)]


class Page:
    def __init__(self, browser, folder):
        self.browser, self._folder = browser, folder

    def open(self, simulation, format="html"):
        path = self._folder / f"picture.{format}"
        path.write_text(show(simulation, format), "utf-8")
        self.browser.get(path.as_uri())

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def each(self, selector, value="e.textContent"):
        script = f"return [...document.querySelectorAll(arguments[0])].map(e => {value})"
        return self.browser.execute_script(script, selector)

    def press(self, *keys):
        codes = (getattr(selenium.Keys, key) for key in keys)
        selenium.ActionChains(self.browser).send_keys(*codes).perform()

    def hover(self, selector):
        selenium.ActionChains(self.browser, 0).move_to_element(self.find(selector)).perform()
        return self.find("#tip").text

    @property
    def clock(self):
        return self.find("#clock").text

    @property
    def chips(self):
        return sorted(self.each("#chips .chip", "[e.textContent, e.getAttribute('transform')]"))


@pytest.fixture
def page(browser, tmp_path):
    yield Page(browser, tmp_path)
    assert browser.get_log("browser") == []


def test_stepping_moves_chunks_and_completes_sums(page):
    page.open(simulated("all_reduce=ring", "ring:4"))
    assert page.clock.startswith("Start") and not page.chips
    assert len(page.each("#holdings .partial")) == 16

    page.find("#forward").click()
    first = page.chips
    assert [name for name, _ in first] == ["0", "1", "2", "3"]
    assert len(page.each("#chips .partial")) == len(page.each("#routes path")) == 4
    assert len(page.each("#chips .critical")) == 1
    page.press("ARROW_RIGHT")
    assert page.clock.startswith("Step 2 of 6") and page.chips != first
    assert "partial sum of ranks" in page.hover("#chips .chip")
    page.find("#back").click()
    assert page.chips == first

    page.press("END", "ARROW_RIGHT")
    assert page.clock.startswith("End") and not page.chips
    assert not page.each("#holdings .partial, #holdings .absent")
    assert "sum of ranks 0-3" in page.hover("#holdings .chip")
    page.press("ARROW_LEFT")
    assert page.clock.startswith("Step 6") and not page.each("#chips .partial")


def test_playing_pausing_and_seeking(page):
    page.open(simulated("all_gather=ring", "ring:16"))
    page.find("#play").click()
    waiting.WebDriverWait(page.browser, DEADLINE, 0.02).until(lambda _: page.chips)
    page.press("SPACE")
    paused = page.chips
    assert page.find("#play").text == "Play" and page.chips == paused
    for control in ("#slider", "#timeline"):  # A click lands in the middle.
        page.press("HOME")
        start = page.each("#now", "e.getAttribute('transform')")
        page.find(control).click()
        assert page.clock.startswith("Step 8 of 15")
        assert page.each("#now", "e.getAttribute('transform')") != start


def test_names_stay_text(page):
    page.open(awkwardly_named())
    assert page.find("h1").text.count(SHOWN) == page.browser.title.count(SHOWN) == 2
    assert SHOWN in page.each("dd")
    assert page.hover("#stage .vertices g:last-child") == SHOWN
    assert f"through {SHOWN}" in page.hover(".bars rect")
    assert len(page.each("script")) == 2 and not page.each("b")
    page.open(awkwardly_named(), "svg")
    assert page.each("#timeline") and not page.each("parsererror, script, b")


def test_the_page_has_a_dark_scheme(page):
    page.open(simulated("all_gather=ring", "ring:3"))
    grounds = set()
    for scheme in ("dark", "light"):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        page.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        grounds.add(page.find("body").value_of_css_property("background-color"))
    assert len(grounds) == 2


@pytest.mark.parametrize(
    "case",
    [
        ("all_reduce=ring", "line:1"),
        ("all_gather=ring", "ring:3,latency=0s", 0),
        ("all_to_all=direct", "switch:4,hosts=2"),
        ("all_gather=ring", "torus:8x8"),
    ],
    ids=lambda case: case[1],
)
def test_every_rank_ends_with_its_result(page, case):
    simulation = simulated(*case)
    page.open(simulation)
    page.press("ARROW_RIGHT")
    assert bool(page.chips) == bool(simulation.messages)
    page.press("END")
    assert page.each("#holdings .wanted", "1") and not page.each(".absent, .partial")
