"""A test runs in both browsers by default. Streams that a random model cannot be made to write are scripted."""

import contextlib
import functools

import pytest

from forecheck import Engine
from page.stage import staging
from page.user import User
from support.browsers import BROWSERS, browsing
from support.models import edited_copy


@pytest.fixture(scope="module")
def shared_stage(tiny, sibling, tmp_path_factory):
    # So long a context that an answer which ignores its end token outlasts any test.
    model = edited_copy(tiny, tmp_path_factory.mktemp("long"), max_position_embeddings=200_000)
    with staging(Engine(model, sibling, threads=1)) as stage:
        yield stage


@pytest.fixture
def stage(shared_stage):
    """The server behind the page. The test fails on a script error, or on a breach of the content policy."""
    shared_stage.reset()
    yield shared_stage
    assert shared_stage.faults == []


@pytest.fixture(scope="module", params=BROWSERS)
def browser_name(request):
    return request.param


@pytest.fixture(scope="package")
def shared_browser(tmp_path_factory):
    """Starts each browser once, which takes seconds."""
    with contextlib.ExitStack() as browsers:
        yield functools.cache(lambda name: browsers.enter_context(browsing(name, tmp_path_factory.mktemp("downloads"))))


@pytest.fixture(scope="module")
def browser(browser_name, shared_browser, shared_stage):
    browser = shared_browser(browser_name)
    browser.limit_storage(shared_stage.server.url)
    return browser


@pytest.fixture
def visitor(browser, stage):
    """A user on a blank page of the server's origin, with nothing stored."""
    driver, blank = browser.driver, f"{stage.server.url}/blank"
    if driver.current_url != blank:  # Each test ends there.
        driver.get(blank)
    yield User(browser, stage)
    first, *others = driver.window_handles
    for tab in others:
        driver.switch_to.window(tab)
        driver.close()
    driver.switch_to.window(first)
    driver.get(blank)
    browser.run("""
        localStorage.clear();
        sessionStorage.clear();
        return new Promise((resolve) => (indexedDB.deleteDatabase("forecheck").onsuccess = () => resolve()));
    """)


@pytest.fixture
def user(visitor):
    visitor.open()
    return visitor


@pytest.fixture
def user_with(browser_name, stage, tmp_path):
    """Starts a browser with other traits."""
    with contextlib.ExitStack() as browsers:
        yield lambda **traits: User(browsers.enter_context(browsing(browser_name, tmp_path, **traits)), stage)
