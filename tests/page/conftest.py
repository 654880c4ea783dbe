import shutil
from urllib.parse import urlsplit

import pytest

from ntransformer.server.guards import Access
from tests.cli.conftest import cli  # noqa: F401 - a fixture
from tests.engine.conftest import cache_home  # noqa: F401 - a fixture
from tests.page.tab import LAN_NAME, Tab
from tests.server.live import serving, until, write_model

SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 800}},
    "phone": {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True},
}
_REPORT_VIOLATIONS = """addEventListener("securitypolicyviolation", (event) =>
  reportError(new Error(`${event.violatedDirective} blocked ${event.blockedURI}`)))"""


@pytest.fixture(scope="package")
def path(tmp_path_factory, cache_home):  # noqa: F811
    return write_model(tmp_path_factory.mktemp("model") / "tiny.gguf")


@pytest.fixture(scope="package")
def live(path):
    with serving(path, Access(hosts=frozenset({LAN_NAME}))) as server:
        yield server


# Not the session's: while Playwright runs, no other test can start an event loop on this thread.
@pytest.fixture(scope="package")
def browser():
    """No other name resolves, so neither the page nor the browser can reach beyond loopback."""
    api = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    rules = f"MAP {LAN_NAME} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
    flags.append(f"--host-resolver-rules={rules}")
    api.expect.set_options(timeout=30_000)
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture(scope="package")
def profiles(browser):
    """One for each screen, since a new one costs more than most tests."""
    profiles = {name: browser.new_context(**screen) for name, screen in SCREENS.items()}
    for profile in profiles.values():
        profile.add_init_script(_REPORT_VIOLATIONS)
        profile.new_page()  # keeps its window open
    return profiles


@pytest.fixture(params=SCREENS)
def visit(profiles, live, request):
    """Opens tabs, with nothing stored. None may raise, break the policy or ask another server."""
    profile, pages = profiles[request.param], []
    visited, asked, errors = set(), set(), []

    def origin(url):
        return "http://" + urlsplit(url).netloc

    def visit(url=live.url, server=live, before=None):
        pages.append(page := profile.new_page())
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("request", lambda request: asked.add(origin(request.url)))
        if origin(url) not in visited:
            stored = {"origin": origin(url), "storageTypes": "local_storage"}
            profile.new_cdp_session(page).send("Storage.clearDataForOrigin", stored)
        visited.add(origin(url))
        if before:
            page.add_init_script(before)
        page.goto(url)
        return Tab(page, server)

    yield visit
    for page in pages:
        page.close()
    until(lambda: not live.service.dispatcher.unfinished)
    live.puppet.script.clear()
    live.puppet.seconds = 0
    assert errors == []
    assert asked == visited


@pytest.fixture
def tab(visit):
    return visit().ready()
