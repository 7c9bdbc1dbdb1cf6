from urllib.parse import urlsplit

import pytest

from tests.page.browser import chromium
from tests.page.visit import Visit


@pytest.fixture(scope="package")
def microphone(tmp_path_factory):
    """The file that a page hears when it opens the microphone. A test writes it first."""
    return tmp_path_factory.mktemp("microphone") / "microphone.wav"


@pytest.fixture(scope="package")
def window(microphone):
    with chromium(microphone) as browser:
        context = browser.new_context()
        context.new_page()  # It keeps the window open: a tab costs a third as much.
        yield context


@pytest.fixture
def visit(window):
    """Whatever happened, the page threw nothing, kept to its policy, and asked no other host."""
    window.grant_permissions(["microphone", "camera"])
    visit = Visit(window)
    with visit.page:
        yield visit
        visit.page.evaluate("localStorage.clear()")
        assert visit.errors == visit.page.evaluate("breaches") == []
        hosts = {urlsplit(url.removeprefix("blob:")).netloc for url in visit.urls}
        assert hosts == {urlsplit(visit.page.url).netloc}
