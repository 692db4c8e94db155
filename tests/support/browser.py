"""One real headless Chromium for the whole test session, and a fresh page for each test.

Playwright's async API runs on rlmenv's engine loop, behind a blocking proxy. Its sync API would leave an event loop
running on the main thread, which breaks every async test that comes after it.
"""

import atexit
import contextlib
import functools
import inspect
import os
import shutil
from pathlib import Path

from rlmenv import run_blocking

NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PATIENCE_MS = 30_000

HOSTILE_TEXT = (
    '</script></textarea><!--<script>window.injected = 1</script><img src=x onerror="window.injected = 1">'
    "<b id=injected>&amp; $data ${script}</b>"
)


class Blocking:
    """A Playwright object whose methods block."""

    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        return _wrap(getattr(self.target, name))

    def __call__(self, *arguments, **keywords):
        async def call():
            result = self.target(*[a.target if isinstance(a, Blocking) else a for a in arguments], **keywords)
            return await result if inspect.isawaitable(result) else result

        return _wrap(run_blocking(call()))


def _wrap(value):
    return Blocking(value) if callable(value) or type(value).__module__.startswith("playwright") else value


def expect(locator):
    """Playwright's assertions, which wait for the page."""
    from playwright.async_api import expect

    expect.set_options(timeout=PATIENCE_MS)
    return Blocking(expect)(locator)


@functools.cache
def _playwright():
    from playwright.async_api import async_playwright

    playwright = Blocking(async_playwright)().start()
    atexit.register(playwright.stop)
    return playwright


def find_chromium():
    """RLMENV_CHROMIUM, else a browser on PATH, else Playwright's own download, else `None`."""
    if named := os.environ.get("RLMENV_CHROMIUM"):
        if not shutil.which(named):
            raise FileNotFoundError(f"RLMENV_CHROMIUM names {named!r}, which is not a program. Correct it or unset it.")
        return shutil.which(named)
    if on_path := next(filter(None, map(shutil.which, NAMES)), None):
        return on_path
    downloaded = _playwright().chromium.executable_path
    return downloaded if Path(downloaded).exists() else None


@functools.cache
def _window():
    """Pages share it, since each new one costs Chromium several processes. Our pages store nothing."""
    if (path := find_chromium()) is None:
        raise FileNotFoundError("Chromium was not found. Run scripts/ensure_browser.py, or set RLMENV_CHROMIUM.")
    browser = _playwright().chromium.launch(executable_path=path, args=FLAGS)
    atexit.register(browser.close)
    window = browser.new_context(viewport={"width": 1440, "height": 860})
    window.new_page()  # Keeps the window open between tests.
    return window


@contextlib.contextmanager
def open_page(color_scheme="light"):
    """A page that must raise no error, break no content security policy and run no injected markup."""
    page = _window().new_page()
    page.emulate_media(color_scheme=color_scheme)
    page.set_default_timeout(PATIENCE_MS)
    problems = []
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("console", lambda message: "Security Policy" in message.text and problems.append(message.text))
    try:
        yield page
        assert page.evaluate("window.injected") is None  # A script would set it, and so would an element's id.
        assert problems == []
    finally:
        page.close()
