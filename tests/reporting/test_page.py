"""The HTML page, read as text and tried in a real browser."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from feddg_bench.reporting.page import curves
from feddg_bench.store.runs import RunFolder
from helpers import ROOT, train
from records import PACS, store, store_row

AWKWARD = "</script><img src=x onerror=alert(1)><!--"


@pytest.fixture
def page_file(bench):
    for recipe, start in (("fedavg", 60), ("fedavg+ga", 9), ("fedsr", 70)):
        for place, target in enumerate(PACS):
            for seed in (0, 1):
                store(recipe, target, seed, tuple(start + place + seed + r for r in range(3)), rounds=3)
    rows = f'[[rows]]\nrecipe = "fedavg"\ntitle = "{AWKWARD}"\n'
    rows += "".join(f'[[rows]]\nrecipe = "{each}"\n' for each in ("fedprox", "fedavg+ga", "fedsr"))
    Path("paper.toml").write_text(f"format = 2\n{rows}")
    bench("report", "--suite", "paper.toml", "--out", "out")
    return Path("out/report.html").absolute()


def curve_data(html):
    return json.loads(re.search(r'id="curve-data">(.*?)</script>', html)[1])


def test_a_row_leads_to_its_classes_and_each_record_is_parsed_once(bench, tiny, monkeypatch):
    train("fedavg", tiny, {"rounds": 1}, results="results/runs", seeds="0,1")
    recalls = re.findall(r"(cat|dog|owl) +([\d.]+)", bench("report", "--per-class").raw)
    parsed, record = [], RunFolder.record
    monkeypatch.setattr(RunFolder, "record", lambda self: parsed.append(self.id) or record(self))
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    bench("report")
    for_the_listing = len(parsed)
    bench("report", "--out", "out")
    assert len(parsed) - 2 * for_the_listing == 2
    html = Path("out/report.html").read_text()
    assert len(recalls) == 3 and re.findall(r'>(cat|dog|owl)</td><td class="r">([\d.]+)', html) == recalls
    assert "Logged: train_loss" in curve_data(html)[0]["recipes"][0]["curves"]["d"]["a"]


def test_many_numbers_are_thinned_and_the_last_round_stays(bench, no_plots, monkeypatch):
    store_row("fedavg", [tuple(range(10))], rounds=10)
    monkeypatch.setattr(curves, "MOST_NUMBERS", 100)
    (own,) = curve_data(bench("report", "--format", "html").raw)
    assert (own["rounds"], own["clientRounds"]) == (list(range(10)), [0, 4, 8, 9])
    assert own["recipes"][0]["curves"]["photo"]["sketch"]["Gap in loss"] == [1] * 4


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        assert not os.environ.get("CI"), "CI must have chromium."
        pytest.skip("chromium is not on PATH.")
    quiet = [
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=quiet)


@pytest.mark.slow
def test_in_a_browser(page_file, browser):
    from playwright.sync_api import expect

    permissions = ["clipboard-read", "clipboard-write"]
    page = browser.new_page(viewport={"width": 1280, "height": 800}, permissions=permissions)
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(page_file.as_uri())

    main = page.locator("article").first
    names = main.locator("tbody td:first-child")
    for order in (
        ["fedsr", AWKWARD, "FedAvg + GA", "fedprox"],
        ["FedAvg + GA", AWKWARD, "fedsr", "fedprox"],
        [AWKWARD, "fedprox", "FedAvg + GA", "fedsr"],
    ):
        main.get_by_role("button", name="Avg").click()
        assert names.all_text_contents() == order

    main.get_by_role("button", name="Copy LaTeX").click()
    expect(main.locator(".copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == Path("out/paper.tex").read_text()

    def values_in_the_last_round():
        plot = page.locator(".u-over")
        plot.hover(position={"x": plot.bounding_box()["width"] - 5, "y": 50})
        expect(page.locator(".u-value").first).to_have_text("2")
        return dict(
            zip(
                *(page.locator(f".u-{s}").all_text_contents()[1:] for s in ("legend .u-label", "value")),
                strict=True,
            )
        )

    page.get_by_role("checkbox", name="fedsr").uncheck()
    page.select_option("#curve-measure", "Target accuracy (%)")
    assert values_in_the_last_round() == {AWKWARD: "64", "FedAvg + GA": "13"}
    page.select_option("#curve-target", "sketch")
    assert values_in_the_last_round() == {AWKWARD: "65.5", "FedAvg + GA": "14.5"}
    page.select_option("#curve-client", "photo")
    page.select_option("#curve-measure", "Weight")
    assert values_in_the_last_round() == {AWKWARD: "0.3333", "FedAvg + GA": "0.3333"}

    main.get_by_role("link", name="fedsr").click()
    expect(page.locator("details[open] pre")).to_contain_text("bench run --methods fedsr --dataset pacs")

    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 360")
    assert [url for url in requests if not url.startswith("data:")] == [page_file.as_uri()] and not errors

    plain = browser.new_page(java_script_enabled=False)
    plain.goto(page_file.as_uri())
    assert plain.get_by_role("cell", name="74.00 ± 0.71").first.is_visible()
    assert plain.locator("img").first.is_visible() and not plain.locator(".copy").first.is_visible()


def test_it_explains_itself_and_links_its_tables(page_file):
    html = page_file.read_text()
    for words in (
        "How to read this page",
        "A is art_painting",
        "lowest mean",
        "booktabs",
        "<h3>Results on held-out",
    ):
        assert words in html
    assert 'See also: <a href="#table-paper-protocol">' in html and 'alt="A plot. Scores by round' in html
    assert re.search(r"<td[^>]*>bench run --methods fedsr .*--targets sketch --seeds 1", html)


def test_the_papers_tables_lead_to_their_runs_and_stand_beside_their_twins(bench, no_plots):
    html = bench("report", "--results", ROOT / "results/reference", "--suite=table1", "--format=html").raw
    first, second = re.findall(r'<article id="table-(.*?)">(.*?)</article>', html, re.S)[:2]
    assert (first[0], second[0]) == ("table1", "table1-published") and "#table-table1-published" in first[1]
    links = re.findall(r'href="#(row-\w+)"', first[1])
    assert len(links) == 12 and all(f'id="{link}"' in html for link in links)


def contrast(page, selector):
    """WCAG's ratio between an element's text and the page."""

    def luminance(colour):
        channels = (int(value) / 255 for value in re.findall(r"\d+", colour)[:3])
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    text = luminance(page.locator(selector).first.evaluate("element => getComputedStyle(element).color"))
    paper = luminance(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    return max(text, paper) / min(text, paper)


@pytest.mark.slow
def test_on_a_phone_in_the_dark_and_by_keyboard(page_file, browser):
    from playwright.sync_api import expect

    page = browser.new_page(viewport={"width": 390, "height": 720}, color_scheme="dark")
    page.goto(page_file.as_uri())
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(22, 24, 27)"
    assert all(contrast(page, selector) > 7 for selector in ("td", "td a", ".caption", ".copy", ".u-label"))
    brightest_on_the_axis = """() => {
        const canvas = document.querySelector("canvas");
        const { data } = canvas.getContext("2d").getImageData(0, 0, 30, canvas.height);
        return Math.max(...data.filter((_, i) => i % 4 == 0 && data[i + 3] > 200));
    }"""
    assert page.evaluate(brightest_on_the_axis) > 200
    page.emulate_media(color_scheme="light")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.wait_for_timeout(300)
    assert page.evaluate(brightest_on_the_axis) < 100

    main = page.locator("article").first
    expect(main.locator(".more")).to_be_visible()
    main.locator(".scroll").focus()
    for _ in range(30):
        page.keyboard.press("ArrowRight")
    expect(main.locator(".scroll.cut")).to_have_count(0)
    name, last = (main.locator("tbody tr").last.locator("td").nth(at).bounding_box() for at in (0, -1))
    assert name["x"] >= 0 and name["x"] + name["width"] <= last["x"] + 1 and last["x"] + last["width"] <= 390
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.locator("#curve-recipes").evaluate("list => list.scrollHeight <= list.clientHeight")

    page.select_option("#curve-measure", "Target accuracy (%)")
    page.locator("#chart").focus()
    for key, (round, value) in [
        ("Home", ("0", "62")),
        ("ArrowRight", ("1", "63")),
        ("End", ("2", "64")),
    ]:
        page.keyboard.press(key)
        expect(page.locator(".u-value").nth(0)).to_have_text(round)
        expect(page.locator(".u-value").nth(1)).to_have_text(value)
    for key, span in (("+", "1 to 2"), ("0", "0 to 2")):
        page.keyboard.press(key)
        expect(page.locator("#chart")).to_have_attribute("aria-label", f"The curves, from round {span}")

    for box in page.get_by_role("checkbox").all():
        box.focus()
        page.keyboard.press("Space")
    expect(page.locator("#curve-note")).to_contain_text("Tick a recipe")
    page.keyboard.press("Space")
    assert page.input_value("#curve-measure") == "Target accuracy (%)"


@pytest.mark.slow
def test_curves_keep_a_clients_colour_and_name_what_they_lack(bench, tiny, no_plots, browser):
    train("fedavg,fedavg+ga", tiny, results="results/runs")
    train("am", tiny, {"track_target": False}, results="results/runs")
    bench("report", "--out=out")
    page = browser.new_page()
    page.goto(Path("out/report.html").absolute().as_uri())
    page.select_option("#curve-measure", "Target accuracy (%)")
    assert re.search("(No curve|One point) for AM", page.text_content("#curve-note"))
    page.select_option("#curve-client", "/")
    page.select_option("#curve-measure", "Weight")
    markers = page.locator(".u-marker").evaluate_all("all => all.map((each) => each.style.borderColor)")[-9:]
    assert markers[:3] == markers[3:6] == markers[6:] and len(set(markers)) == 3
