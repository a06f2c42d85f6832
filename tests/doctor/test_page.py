"""The HTML report, as Chromium lays it out."""

import time

import pytest

from lightning_distinit.doctor.diagnosis import diagnose
from lightning_distinit.doctor.render import html_report
from tests.doctor.chromium import Chromium
from tests.doctor.simulated import changed, healthy, troubled
from tests.support.processes import carrying, clean_environment, tagged

pytestmark = [pytest.mark.browser, pytest.mark.timeout(90)]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    home = tmp_path_factory.mktemp("chromium")
    with tagged() as tag:
        browser = Chromium(home / "profile", clean_environment(HOME=home, **tag))
        yield browser
        browser.close()
        deadline = time.monotonic() + 10
        while carrying(tag) and time.monotonic() < deadline:
            time.sleep(0.05)


@pytest.fixture
def show(browser, tmp_path):
    def show(records, **options):
        (tmp_path / "page.html").write_text(html_report.render(diagnose(records)), encoding="utf-8")
        browser.open(tmp_path / "page.html", **options)

    return show


def each(browser, selector, expression):
    return browser.evaluate(f"[...document.querySelectorAll('{selector}')].map(it => {expression})")


def test_hostile_names_stay_text_and_the_page_loads_nothing(browser, show):
    show(troubled())
    assert each(browser, "script, img, iframe, link, a, [src], [href]", "it.outerHTML") == []
    assert browser.evaluate("document.title").startswith("distinit doctor: gpu[")
    assert '<script>document.title="owned"</script>' in browser.evaluate("document.body.innerText")
    methods = [event.get("method") for event in browser.events]
    assert (methods.count("Network.requestWillBeSent"), methods.count("Log.entryAdded")) == (1, 0)


@pytest.mark.parametrize("width", [1100, 420])
def test_1024_ranks_fit_the_window_and_the_slow_ones_stand_out(browser, show, width):
    show(troubled(), width=width)
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
    assert browser.evaluate("document.documentElement.scrollHeight") < 3_500_000 / width
    assert each(browser, "h1", "it.innerText") == ["Training would work: 3 warnings."]
    assert len(each(browser, ".machine", "1")) == 2
    assert each(browser, "svg", "it.querySelectorAll('rect').length") == [1024] * 4
    dots = each(browser, "circle", "[it.textContent, it.getBoundingClientRect().width]")
    assert [text.split()[1] for text, _ in dots] == list(map(str, [777, *range(320, 328)]))
    assert min(size for _, size in dots) >= 3
    assert each(browser, "tr", "it.checkVisibility()") == [False] * 1025
    browser.evaluate("[...document.querySelectorAll('summary')].at(-1).click()")
    assert each(browser, "tr", "it.checkVisibility()") == [True] * 1025
    assert browser.evaluate("document.documentElement.scrollWidth") <= width


def test_the_picture_and_the_bars_show_the_records(browser, show):
    records = changed(healthy(["dgx-a100"]), range(8), gflops=[200.0])
    show(changed(records, [3], gflops=[100.0]))
    colour = "getComputedStyle(it).backgroundColor"
    cores = each(browser, ".core", f"[it.innerText, {colour}]")
    assert sorted(rank for rank, _ in cores) == sorted(list("01234567") * 16)
    gpus = dict(each(browser, ".gpu", f"[it.innerText.at(-1), {colour}]"))
    assert dict(cores) == gpus
    assert len(set(gpus.values())) == 8
    heights = each(browser, "figure:last-of-type rect", "it.getBoundingClientRect().height")
    assert [height / heights[0] for height in heights] == pytest.approx([1, 1, 1, 0.5, 1, 1, 1, 1], abs=0.01)
