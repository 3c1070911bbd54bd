"""The page of `score --html`."""

import csv
import json
import re
import shutil

import pytest

from openood_replicas import load_detector
from openood_replicas.cli import main
from openood_replicas.data.images import ImageSet
from openood_replicas.deploy.batch import ScoredBatch
from openood_replicas.deploy.detector import Verdict
from openood_replicas.deploy.page import render_page

HOSTILE_NAME = "<img src=x onerror=alert(1)><!--<script>.png"
BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)


def read_page_data(path):
    return json.loads(re.search(r'id="data">(.*?)</script>', path.read_text("utf-8"))[1])


@pytest.fixture(scope="module")
def page_path(tile_detector_path, tiles, tmp_path_factory):
    directory = shutil.copytree(tiles / "new", tmp_path_factory.mktemp("page") / "new")
    (directory / "odd/slide0_0.png").rename(directory / "odd" / HOSTILE_NAME)
    (directory / "broken.png").write_text("no image")
    assert (
        main(
            [
                "score",
                str(tile_detector_path),
                str(directory),
                "--html",
                str(directory.parent / "odd.html"),
            ]
        )
        == 1
    )
    return directory.parent / "odd.html"


def test_page_lists_outliers_first_with_neighbors_of_same_class(page_path):
    data = read_page_data(page_path)
    assert all(row[0].startswith("odd/") and row[3] for row in data["rows"][:6])
    for name, _, _, _, neighbors, _ in data["rows"][6:]:
        assert {data["references"][str(index)][0].split("/")[0] for index in neighbors} == {
            name.split("/")[0]
        }


def test_page_omits_pictures_and_protects_other_files(tile_detector_path, tiles, tmp_path, fails):
    score = [
        "score",
        str(tile_detector_path),
        str(tiles / "new/odd"),
        "--html",
        str(page := tmp_path / "p"),
    ]
    assert not main(score) and "/9j/" in page.read_text("utf-8")  # how a JPEG starts
    assert not main([*score, "--no-pictures"]) and "/9j/" not in page.read_text("utf-8")
    (other_path := tmp_path / "other").write_text("<!doctype html>")
    assert "did not write it" in fails(*score[:-1], other_path)


def test_page_limits_thumbnails_but_covers_every_filter(
    tile_detector_path, tiles, tmp_path, monkeypatch
):
    monkeypatch.setattr("openood_replicas.deploy.page.MAX_THUMBNAIL_COUNT", 20)
    detector = load_detector(tile_detector_path)
    batch = ScoredBatch(
        ImageSet.from_source([str(tiles / "new/red/slide0_0.png")] * 1000), detector.guarantee
    )
    for row in range(1000):
        batch.verdicts[row] = Verdict("red" if row < 990 else "blue", row, 0.5, row < 500, 2)
        batch.neighbors[row] = [0]
    (tmp_path / "p").write_bytes(render_page(detector, batch))
    thumbnail_indices = {
        index for index, row in enumerate(read_page_data(tmp_path / "p")["rows"]) if row[5:]
    }
    assert len(thumbnail_indices) == 20 and {0, 5, 500, 990} <= thumbnail_indices


@pytest.fixture(scope="module")
def browser():
    if not BROWSER:
        pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def page(browser, page_path):
    """The open page. It must cause no other request, error, console message or alert."""
    with browser.new_context(permissions=["clipboard-read"]) as context:
        page, events = context.new_page(), []
        for event in ("request", "pageerror", "console", "dialog"):
            page.on(event, lambda payload: events.append(payload))
        page.goto(page_path.as_uri())
        yield page
        assert {event.url for event in events} == {page_path.as_uri()}


def test_page_renders_and_filters_cards(page):
    cards = page.locator("article")
    assert cards.count() == 60
    assert any(f"odd/{HOSTILE_NAME}" in text for text in page.locator(".name").all_inner_texts())
    page.click("#more")
    assert cards.count() == 66 and page.locator("#more").is_hidden()
    assert "#66 · " in cards.last.inner_text()
    assert page.evaluate("[...document.images].filter(i => i.naturalWidth).length") == 4 * 66
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.select_option("#verdict", label="Not flagged")
    page.select_option("#class", label="<b>green & 'co'")
    texts = cards.all_inner_texts()
    assert len(texts) > 15 and all("Not flagged · <b>green & 'co' · p\xa0=" in t for t in texts)
    page.select_option("#verdict", label="Unreadable")
    assert "broken.png" in cards.inner_text()


def test_page_resets_scroll_on_filter_and_restores_filter_after_back(page):
    page.evaluate("scrollTo(0, 2000)")
    page.select_option("#verdict", label="Not flagged")
    assert page.evaluate("scrollY") == 0
    expected = page.locator("article").all_inner_texts()
    assert not expected[0].count("#1 · ")  # a rank is in the whole batch
    page.goto("about:blank")
    page.go_back()
    assert page.input_value("#verdict") == "0"
    assert page.locator("article").all_inner_texts() == expected


def test_page_copies_absolute_path_and_enlarges_image(page, page_path):
    name = read_page_data(page_path)["rows"][0][0]
    page.locator(".name").first.click(position={"x": 5, "y": 8})
    page.keyboard.press("ControlOrMeta+C")
    assert page.evaluate("navigator.clipboard.readText()") == str(page_path.parent / "new" / name)
    (thumbnail := page.locator("article img").first).click()
    actual = page.locator("dialog img").bounding_box()["height"]
    assert actual > 3 * thumbnail.bounding_box()["height"]
    page.click("dialog button")
    assert page.locator("dialog").is_hidden()


def test_page_keeps_marks_after_reload_and_downloads_them(page, page_path):
    assert page.locator("#download").is_disabled()
    for index, mark in [(0, "good"), (0, "bad"), (1, "bad"), (1, "bad"), (9, "good")]:
        page.locator(f".marks [value={mark}]").nth(index).click()
    page.reload()
    assert page.locator("[aria-pressed=true]").all_inner_texts() == ["Bad", "Good"]
    with page.expect_download() as download:
        page.click("#download")
    paths = [str(page_path.parent / "new" / row[0]) for row in read_page_data(page_path)["rows"]]
    actual = list(csv.reader(download.value.path().read_text("utf-8").splitlines()))
    assert actual == [["image", "mark"], [paths[0], "bad"], [paths[9], "good"]]
