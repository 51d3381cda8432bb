"""The page in a real Chromium, with the network off."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

import otel_ml
from tests.recorded import ROOT
from tests.report.runs import write_full_run

SMDEBUG = ROOT / "tests/data/smdebug/runs"
MARKUP = "</script><!--<img src=x onerror=alert(1)>$name %{x}\"'&amp;\x1b[2J<a href='x'>a</a><b>b</b>"


@pytest.fixture(scope="module")
def full_run(tmp_path_factory):
    return write_full_run(tmp_path_factory.mktemp("runs") / "full")


def traces(page, title):
    """What plotly was given for a chart."""
    plot = page.locator(f"figure:has(figcaption h3:text-is('{title}')) .plot").first
    return plot.evaluate(
        "plot => plot.data.map(t => ({name: t.name, x: [...t.x], y: [...t.y ?? []], z: t.z}))"
    )


def undrawn(page):
    return page.locator("figure:visible:not(:has(.main-svg))").count()


def brightness(page):
    return np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("L")).mean()


def test_the_verdict_comes_first_and_every_chart_is_drawn(report, full_run):
    page = report(full_run)
    order = " ".join(section.get_attribute("id") for section in page.locator("section").all())
    assert order == "verdict scalars time ranks components layers tensors memory hyperparameters"
    finding = page.locator("section:first-of-type .finding").first.inner_text()
    assert all(words in finding for words in ("non_finite", "train step 160", "What to try"))
    assert (page.locator("figure").count(), undrawn(page)) == (12, 0)
    assert traces(page, "Loss")[-1]["x"] == list(range(160, 200))
    assert {each["name"]: each["x"] for each in traces(page, "The mean step")}["wait"] == [6, 1]
    assert traces(page, "Update ratio")[0]["z"] == [[pytest.approx(-3)] * 8]
    assert traces(page, "Gradient size")[-1]["z"] == [[None] * 7 + [1]]


def test_a_tensor_is_found_by_search_or_from_the_heat_map(report, full_run):
    page = report(full_run)
    shown = page.locator(".explorer h3")
    page.get_by_label("Search tensors").fill("OUT weights")
    assert page.locator(".names button").all_inner_texts() == ["Net_out.weight"]
    assert shown.inner_text() == "Net_out.weight"
    page.locator(".explorer input[type=range]").fill("2")
    assert page.locator(".explorer label").inner_text() == "Step 50"
    page.get_by_label("Search tensors").fill("(none")
    assert page.locator(".names button").count() == 0

    page.locator("#layers .nsewdrag").first.click(force=True)
    shown.get_by_text("gradient/Net_fc.weight").wait_for()


def test_it_follows_the_theme_and_fits_a_telephone(report, full_run):
    page = report(full_run, color_scheme="dark", viewport={"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    labels = page.locator(".xtick text").first
    dark, on_dark = brightness(page), labels.get_attribute("style")
    page.locator("#theme").click()
    page.wait_for_selector("body[data-ready]")
    assert dark < 70 and brightness(page) > 200
    assert labels.get_attribute("style") != on_dark


def test_markup_in_names_stays_text(report, tmp_path):
    page = report(write_full_run(tmp_path / "run", MARKUP), viewport={"width": 1280, "height": 900})
    text = MARKUP.replace("\x1b", "\\x1b")
    assert page.locator("h1").inner_text() == text
    assert page.title().startswith(text)
    for section in ("scalars", "time", "ranks", "components", "tensors", "hyperparameters"):
        assert text in page.locator(f"#{section}").inner_text()
    for section in ("time", "ranks", "components", "layers", "memory"):
        assert any(
            "</a><b>b</b>" in label for label in page.locator(f"#{section} svg text").all_text_contents()
        )
    page.locator("#layers .nsewdrag").first.hover(force=True)
    assert text in page.locator("#layers .hovertext").text_content()
    assert (undrawn(page), page.locator("img, svg a, svg tspan[style*=bold]").count()) == (0, 0)


def test_a_real_run_that_diverged(report, record):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    with record() as recorded:
        for step in range(30):
            optimizer.zero_grad()
            model(torch.randn(16, 4) / (step != 17)).square().mean().backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            torch.nn.MSELoss()(model(torch.randn(16, 4)), torch.zeros(16, 1))
    page = report(recorded.run.path)
    assert page.locator(".finding h3").first.inner_text().split() == [
        "non_finite",
        "input",
        "train",
        "step",
        "17",
    ]
    assert len(traces(page, "Gradient size")[0]["z"]) == len(traces(page, "Update ratio")[0]["z"]) == 4

    page.locator("#time summary").click()
    page.locator("#time details .main-svg").first.wait_for()


@pytest.mark.parametrize("run", ["torch_reductions", "writer_dtypes", "xgboost_all"])
def test_smdebugs_runs(report, run):
    page = report(SMDEBUG / run)
    for button in page.locator(".names button").all():
        button.dispatch_event("click")
    assert page.locator(".explorer h3").inner_text() == button.inner_text()
    assert undrawn(page) == 0


def test_a_run_shows_itself_in_a_notebook(visit, full_run, tmp_path):
    cell = tmp_path / "notebook.html"
    cell.write_text("<!doctype html><meta charset=utf-8>" + otel_ml.open_run(full_run)._repr_html_(), "utf-8")
    page = visit(cell)
    frame = page.frame_locator("iframe")
    frame.locator("body[data-ready]").wait_for()
    assert page.locator("p").inner_text() == f"Run fc: {frame.locator('.verdict h2').inner_text()}"
    frame.locator("nav a", has_text="Tensors").click()
    assert frame.locator(".explorer .main-svg").count() > 0
