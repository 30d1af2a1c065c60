"""Chromium and Firefox, which can reach nothing but loopback, and the little that the tests ask of them."""

import contextlib
import os
import shutil
import time
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.common import StaleElementReferenceException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.pointer_input import PointerInput

BROWSERS = ["chromium", "firefox"]
# For tests of the page's own logic, where the browser makes no difference.
in_one_browser = pytest.mark.parametrize("browser_name", BROWSERS[:1], indirect=True)
PATIENCE = 60  # seconds, after which a test fails rather than hangs
QUOTA = 4 << 20  # bytes of IndexedDB, which a test can fill in a moment
PHONE = {"width": 320, "height": 560}

# Where `make browser` installs geckodriver.
_GECKODRIVER = Path(__file__).parents[2] / ".venv" / "geckodriver" / "bin"
_CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--disable-extensions",
    # The browser's own pages and a spare process would only take time.
    "--disable-features=InitialWebUI,WebUIOmniboxPopup,WebUIOmniboxAimPopup,SpareRendererForSitePerProcess",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),  # Chromium will not start as root otherwise.
]
_FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,  # no DNS over HTTPS either
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    # The browser's own pages, processes and animations would only take time.
    "browser.newtab.preload": False,
    "browser.tabs.remote.separatePrivilegedContentProcess": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "extensions.webextensions.remote": False,
    "layout.frame_rate": 20,
    "network.process.enabled": False,
    "places.history.enabled": False,
    "ui.prefersReducedMotion": 1,
}
_SHOWN = "const shown = (selector) => [...document.querySelectorAll(selector)].filter((e) => e.checkVisibility());"


@contextlib.contextmanager
def browsing(name, downloads, **traits):
    """`is_phone` gives a narrow touch screen in the dark. `blocks_storage` is the user's setting against site data."""
    with {"chromium": _chromium, "firefox": _firefox}[name](str(downloads), **traits) as driver:
        yield Browser(driver, downloads)


def _program(*names):
    path = os.pathsep.join([*os.get_exec_path(), str(_GECKODRIVER)])
    if found := next(filter(None, (shutil.which(name, path=path) for name in names)), None):
        return found
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {names[0]}: see `make browser`")


def _chromium(downloads, is_phone=False, blocks_storage=False):
    options = webdriver.ChromeOptions()
    options.binary_location = _program("chromium")
    options.arguments.extend([*_CHROMIUM_FLAGS, "--window-size=1200,900", *["--force-dark-mode"] * is_phone])
    cookies = {"profile.default_content_setting_values.cookies": 2} if blocks_storage else {}
    options.add_experimental_option("prefs", {"download.default_directory": downloads, **cookies})
    if is_phone:
        options.add_experimental_option("mobileEmulation", {"deviceMetrics": {**PHONE, "pixelRatio": 2, "touch": True}})
    # With a driver named, Selenium never goes looking for one.
    return webdriver.Chrome(options, webdriver.ChromeService(_program("chromedriver")))


def _firefox(downloads, is_phone=False, blocks_storage=False):
    options = webdriver.FirefoxOptions()
    options.binary_location = _program("firefox", "firefox-esr")
    options.arguments.extend(["--headless", "--width=1200", "--height=900"])
    pointer = 1 if is_phone else 6  # coarse; or fine, and able to hover
    options.preferences.update(
        _FIREFOX_PREFERENCES
        | {
            "browser.download.folderList": 2,
            "browser.download.dir": downloads,
            "browser.download.alwaysOpenPanel": False,
            "dom.quotaManager.temporaryStorage.fixedLimit": 4 * QUOTA >> 10,  # which localStorage shares
            "network.cookie.cookieBehavior": 2 if blocks_storage else 0,
            "ui.primaryPointerCapabilities": pointer,
            "ui.allPointerCapabilities": pointer,
            "ui.systemUsesDarkTheme": int(is_phone),
            "dom.w3c_touch_events.enabled": int(is_phone),
        }
    )
    if is_phone:
        options.enable_bidi = True  # A window cannot be made so narrow, but a viewport can.
    driver = webdriver.Firefox(options, webdriver.FirefoxService(_program("geckodriver")))
    if is_phone:
        driver.browsing_context.set_viewport(driver.current_window_handle, PHONE)
    return driver


def eventually(read, expected=lambda value: value):
    """Waits for `read()` to equal a value or to satisfy a function, and returns what it gave."""
    deadline = time.monotonic() + PATIENCE
    while True:
        with contextlib.suppress(StaleElementReferenceException):
            value = read()
            if expected(value) if callable(expected) else value == expected:
                return value
            assert time.monotonic() < deadline, f"{value!r:.2000} never became {expected!r:.2000}"
        time.sleep(0.03)


class Browser:
    """Selectors match only what is on show."""

    def __init__(self, driver, downloads):
        self.driver, self.downloads = driver, downloads

    def run(self, script, *arguments):
        return self.driver.execute_script(_SHOWN + script, *arguments)

    def each(self, selector, expression="e"):
        return self.run(f"return shown(arguments[0]).map((e) => {expression})", selector)

    def texts(self, selector):
        return self.each(selector, "e.textContent")

    def find(self, selector):
        """The last visible element that matches, once there is one."""
        return eventually(lambda: self.each(selector))[-1]

    def sees(self, selector, expected):
        """Waits for the matches' texts to equal `expected` if it is a list, or for one to contain it."""
        wanted = expected if isinstance(expected, list) else lambda texts: any(expected in text for text in texts)
        eventually(lambda: self.texts(selector), wanted)

    def control(self, name):
        """The last enabled control whose label begins with `name`, in the open dialog if there is one."""
        script = """
            const label = (e) => e.ariaLabel ?? (e.labels?.[0] ?? e).textContent.trim();
            const scope = document.querySelector(":modal") ?? document;
            return shown("a, button, input, select, summary, textarea")
                .findLast((e) => scope.contains(e) && !e.disabled && label(e).startsWith(arguments[0]));
        """
        return eventually(lambda: self.run(script, name))

    def click(self, name):
        self.control(name).click()

    def double_click(self, name):
        ActionChains(self.driver, duration=0).double_click(self.control(name)).perform()

    def tap(self, name, times=1):
        self.tap_on(self.control(name), times)

    def tap_on(self, control, times=1, offset=0):
        """Taps the element's centre, or `offset` pixels to the right of it, whatever covers that place."""
        self.run("arguments[0].scrollIntoView({block: 'nearest'})", control)
        actions = ActionBuilder(self.driver, mouse=PointerInput("touch", "finger"), duration=0)
        actions.pointer_action.move_to(control, offset)
        for _ in range(times):
            actions.pointer_action.pointer_down().pointer_up()
        actions.perform()

    def fill(self, name, text):
        """Sets a field's text as if pasted, which is quicker than typing and takes any character."""
        script = """
            const [field, text] = arguments;
            field.focus();
            field.value = text;
            field.dispatchEvent(new Event("input", {bubbles: true}));
        """
        self.run(script, self.control(name), text)

    def value(self, name):
        return self.control(name).get_property("value")

    def press(self, keys, holding=None):
        actions = ActionChains(self.driver)
        (actions.key_down(holding).send_keys(keys).key_up(holding) if holding else actions.send_keys(keys)).perform()

    def tab_to(self, name, backwards=False):
        control = self.control(name)
        for _ in range(30):
            if self.driver.switch_to.active_element == control:
                return
            self.press(Keys.TAB, Keys.SHIFT if backwards else None)
        pytest.fail(f"Tab does not reach {name}")

    def download(self, name):
        """The text of the file that this control saves."""
        self.control(name).send_keys(Keys.ENTER)
        finished = (".md", ".json", ".txt")
        [file] = eventually(
            lambda: list(self.downloads.iterdir()),
            lambda files: len(files) == 1 and files[0].suffix in finished and files[0].stat().st_size,
        )
        text = file.read_text()
        file.unlink()
        return text

    def limit_storage(self, origin):
        """Limits IndexedDB to `QUOTA` in Chromium. Firefox gets its limit when it starts."""
        if self.driver.name != "firefox":
            self.driver.execute_cdp_cmd("Storage.overrideQuotaForOrigin", {"origin": origin, "quotaSize": QUOTA})
