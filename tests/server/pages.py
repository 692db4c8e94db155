"""What the tests of both playgrounds do."""

import contextlib

from tests.support.browser import open_page
from tests.support.serving import serving


@contextlib.contextmanager
def playground(app):
    """The app's page, which must load nothing from elsewhere."""
    with serving(app) as url, open_page() as page:
        elsewhere = []
        page.on("request", lambda request: request.url.startswith(url) or elsewhere.append(request.url))
        page.goto(url)
        yield page
        assert elsewhere == []


def choose(page, label):
    """Answers the page's question."""
    page.locator("dialog").get_by_role("button", name=label).click()


def sign_in(page, token):
    page.fill("dialog[open] #token", token)
    page.press("dialog[open] #token", "Enter")


def asks_before_leaving(page):
    return not page.evaluate("dispatchEvent(new Event('beforeunload', { cancelable: true }))")
