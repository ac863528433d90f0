"""A real browser, and real trainers. With SCREENSHOTS set, each page leaves a picture there."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

from tests.cli.conftest import cli, no_twins  # noqa: F401
from tests.training.conftest import launcher, run  # noqa: F401

pytest.register_assert_rewrite("tests.dashboard.kit")

QUIET = ["gpu", "quic", "background-networking", "component-update", "sync"]
NODE_AWAY = ("503", "net::ERR_")


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=45_000)
    names = ["chromium", "chromium-browser", "google-chrome"]
    if (found := next(filter(None, map(shutil.which, names)), None)) is None:
        pytest.skip("needs Chromium on PATH")
    with api.sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{feature}" for feature in QUIET)]
        made = playwright.chromium.launch(executable_path=found, args=flags)
        with contextlib.closing(made):
            yield made


@pytest.fixture
def visit(browser, request):
    """Also checks that the page logs no error, and loads nothing from elsewhere."""

    @contextlib.contextmanager
    def visiting(url, width=1280, **options):
        errors, fetched = [], []
        viewport = {"width": width, "height": 800}
        with contextlib.closing(browser.new_page(viewport=viewport, **options)) as page:
            page.on("pageerror", lambda error: errors.append(str(error)))
            page.on("console", lambda message: errors.append(message.text))
            page.on("request", lambda request: fetched.append(request.url))
            page.goto(url)
            page.wait_for_selector("#pulse.good")
            try:
                yield page
            finally:
                if folder := os.environ.get("SCREENSHOTS"):
                    path = Path(folder, f"{request.node.name}-{width}.png")
                    page.screenshot(path=path, full_page=True)
            assert page.evaluate("() => document.documentElement.scrollWidth") <= width
        assert [error for error in errors if not any(sign in error for sign in NODE_AWAY)] == []
        assert all(address.startswith(url) for address in fetched)

    return visiting


@pytest.fixture
def watched(launcher, stack):  # noqa: F811
    """Makes a `Watched` swarm."""
    from tests.dashboard.kit import Watched

    return lambda *arguments, **options: Watched(launcher, stack, *arguments, **options)
