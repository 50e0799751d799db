"""The report in real Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.support import TRAIN
from tests.views.made_runs import large_run
from tests.views.test_real_runs import run_hostile_job, view

pytestmark = pytest.mark.xdist_group("chromium")

CONTRAST = """element => {
    const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(part => (part / 255) ** 2.2)
        .reduce((sum, part, index) => sum + part * [0.2126, 0.7152, 0.0722][index], 0.05);
    let behind = element;
    while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)") behind = behind.parentElement;
    const ratio = light(getComputedStyle(element).color) / light(getComputedStyle(behind).backgroundColor);
    return Math.max(ratio, 1 / ratio);
}"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, work):
    """Fails if the page asks for anything but itself, or if the browser complains."""
    page, requests, complaints = browser.new_page(), set(), []
    page.on("request", lambda request: requests.add(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    yield page
    page.close()
    assert requests == {(work.run_dir / "report.html").as_uri()}
    assert complaints == []


def open_report(work, page):
    view(work, "report", work.run_dir)
    page.goto((work.run_dir / "report.html").as_uri())


def check_every_look(page):
    page.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
    backgrounds = set()
    for scheme in "light", "dark":
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        for selector in "h1", ".pill", ".muted", ".number", "pre", "footer":
            assert page.locator(selector).first.evaluate(CONTRAST) >= 4.5, (scheme, selector)
    assert len(backgrounds) == 2
    for width in 360, 1280:
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_real_recovery_on_two_ranks(work, page):
    job = [
        "torchrun",
        "--standalone",
        "--nproc-per-node",
        2,
        TRAIN,
        "--out",
        "out",
        "--fault",
        "exception@14",
    ]
    assert work.guard(job).returncode == 0
    open_report(work, page)
    assert page.inner_text("h1") == "Succeeded at step 30 of 30, after recovering from user-error."
    assert page.locator(".ranks i").all_inner_texts() == ["0", "1"]
    assert page.inner_text(".ranks .culprit") == "1"
    assert "injected failure" in page.inner_text(".evidence")
    assert page.locator(".chart path").count() == 2
    assert {"Training", "Redone work", "Start-up", "Detection"} <= {
        *page.locator(".shares th").all_inner_texts()
    }
    check_every_look(page)


def test_a_thousand_ranks(work, page):
    large_run(work.run_dir)
    open_report(work, page)
    assert not page.is_visible("#attempt-2")
    page.click(".flag[href='#attempt-2'] text")
    assert page.is_visible("#attempt-2")
    assert page.locator("#attempt-2 .ranks i").count() == 1024
    assert page.get_attribute("#attempt-2 .ranks .culprit", "title") == "rank 682"
    check_every_look(page)


def test_a_jobs_script_is_only_text(work, page):
    run_hostile_job(work)
    open_report(work, page)
    assert page.title() == "run: failed"
    assert page.locator("script").count() == 0
    assert "<script>document.title='taken'</script>" in page.inner_text("header")
    assert "Zq7" not in page.content()
    check_every_look(page)
