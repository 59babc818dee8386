import os
import shutil

import pytest

from tests.ui.scripted import ScriptedApi
from tests.ui.site import Site
from tests.ui.visitor import PATIENCE, open_page

# The shell has the same engine and no windows, which are costly to draw without a GPU.
_BROWSERS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
]


@pytest.fixture(scope="module")
def launch():
    """For one module at a time: while Playwright runs, its thread can start no event loop."""
    if not (path := next(filter(None, map(shutil.which, _BROWSERS)), None)):
        if os.environ.get("VLM_REQUIRE_BROWSER") == "1":
            pytest.fail("Chromium is not on PATH")
        pytest.skip("needs Chromium on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield lambda *flags: playwright.chromium.launch(
            executable_path=path, args=[*_FLAGS, *flags]
        )


@pytest.fixture(scope="module")
def browser(launch):
    with launch() as browser:
        yield browser


@pytest.fixture(scope="module")
def _faults():
    return []


def _check(faults):
    found, faults[:] = [*faults], []
    assert not found


@pytest.fixture
def visit(browser, _faults):
    """Opens a URL as a new user."""
    visitors = []

    def visit(url, **options):
        visitors.append(open_page(browser, _faults, url, **options))
        return visitors[-1]

    yield visit
    for visitor in visitors:
        visitor.page.context.close()
    _check(_faults)


@pytest.fixture(scope="package")
def _servers(tmp_path_factory):
    api = ScriptedApi()
    site = Site(api.url, tmp_path_factory.mktemp("site"))
    yield api, site
    site.close()
    api.close()


@pytest.fixture
def api(_servers):
    _servers[0].reset()
    return _servers[0]


@pytest.fixture
def site(_servers):
    """`vlm ui`, in front of `api`."""
    _servers[1].mend()
    return _servers[1]


@pytest.fixture(scope="module")
def _regular(browser, _faults, _servers):
    _servers[1].mend()
    return open_page(browser, _faults, _servers[1].url)


@pytest.fixture
def user(_regular, _faults, api, site):
    """A user with nothing stored. A module's tests share the page, which is slow to load."""
    _regular.started().wipe()
    yield _regular.ready()
    _regular.page.unroute_all(behavior="ignoreErrors")
    for page in _regular.page.context.pages[1:]:
        page.close()
    _check(_faults)
