"""What the tests of both playgrounds do."""

import contextlib
from urllib.parse import urlsplit

from tests.support.browser import expect, open_page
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


def restarted(page, app):
    """Serves `app` at the address of the page's server, which has stopped."""
    expect(page.locator("#problem")).to_contain_text("The session has ended")
    return serving(app, urlsplit(page.url).port)


def choose(page, label):
    """Answers the page's question."""
    page.locator("dialog").get_by_role("button", name=label).click()


def sign_in(page, token):
    page.fill("dialog[open] #token", token)
    page.press("dialog[open] #token", "Enter")


def asks_before_leaving(page):
    return not page.evaluate("dispatchEvent(new Event('beforeunload', { cancelable: true }))")
