import itertools

import pytest
from playwright.sync_api import sync_playwright

from tests.cli.conftest import cli, training_run  # noqa: F401
from tests.tools import program

OFFLINE = [
    "--disable-background-networking",
    "--disable-breakpad",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-pings",
]
PATIENCE = 120_000


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: while playwright runs, no other test could start an event loop."""
    path = program("chromium", "chromium")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=path, args=OFFLINE, timeout=PATIENCE)
        yield chromium
        chromium.close()


@pytest.fixture
def visit(browser):
    """Opens a file with the network off. Any request, error, warning or dialog fails the test."""
    contexts, trouble = [], []

    def open_file(path, **settings):
        contexts.append(browser.new_context(offline=True, **settings))
        contexts[-1].set_default_timeout(PATIENCE)
        page = contexts[-1].new_page()
        page.on("request", lambda asked: asked.url == path.as_uri() or trouble.append(asked.url))
        page.on("console", lambda said: said.type in ("error", "warning") and trouble.append(said.text))
        page.on("pageerror", lambda error: trouble.append(error.stack))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.goto(path.as_uri())
        return page

    yield open_file
    for context in contexts:
        context.close()
    assert [text[:300] for text in trouble if not text.startswith("data:")] == []


@pytest.fixture
def report(cli, visit, tmp_path):  # noqa: F811
    """A run's page, once it is drawn."""
    paths = (tmp_path / f"page-{number}.html" for number in itertools.count())

    def open_report(folder, *arguments, **settings):
        path = next(paths)
        assert cli("report", folder, "--out", path, *arguments).status == 0
        page = visit(path, **settings)
        page.wait_for_selector("body[data-ready]")
        return page

    return open_report
