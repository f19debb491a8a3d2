"""The web console in headless Chromium. Screenshots go to the directory that AENV_TEST_SCREENSHOTS names."""

import contextlib
import ctypes
import os
import shutil
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

from . import PATIENCE, host
from .relay import Relay

CLONE_NEWNET = 0x40000000
HOUR = 3600
# Users' text, which would make an element or run a script if it were taken as markup.
MARKUP = "<img src=x onerror=alert(1)>"

# A canvas keeps no text, so each one remembers what has been written on it.
REMEMBER_CANVAS_TEXT = """{
  const { fillText, clearRect } = CanvasRenderingContext2D.prototype
  CanvasRenderingContext2D.prototype.clearRect = function (...rest) {
    this.canvas.texts = []
    clearRect.call(this, ...rest)
  }
  CanvasRenderingContext2D.prototype.fillText = function (text, ...rest) {
    this.canvas.texts?.push(text)
    fillText.call(this, text, ...rest)
  }
}"""


@contextlib.contextmanager
def another_network():
    """What this thread starts or opens meanwhile is in a new network namespace."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as own:
        assert libc.unshare(CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            host("ip", "link", "set", "lo", "up")
            yield
        finally:
            assert libc.setns(own.fileno(), CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())


@contextlib.contextmanager
def chromium(server):
    """A browser, with the server's `url` as it sees it.

    Chromium drops the requests that are connecting whenever its host gains or loses an address, as a node does with
    each sandbox. So it runs in a namespace of its own, from which a relay leads to the server.
    """
    # Only the long tests install it.
    from playwright.sync_api import sync_playwright

    with contextlib.ExitStack() as stack:
        with another_network():
            relay = Relay(server.port, limit=0, cuts=0, address=server.address)
            playwright = stack.enter_context(sync_playwright())
        stack.enter_context(relay)
        program = shutil.which("chromium") or shutil.which("chromium-browser")
        yield SimpleNamespace(new_page=playwright.chromium.launch(executable_path=program).new_page, url=relay.url)


@contextlib.contextmanager
def signed_in(browser, server):
    """The console's first page. It must ask no other server for anything, report no error, and run no user's text."""
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    problems = []

    def check_request(request):
        if not request.url.startswith((f"{browser.url}/", "blob:")) or request.url.endswith("/console/x"):
            problems.append(request.url)

    def answer(dialog):
        if dialog.type != "confirm":
            problems.append(dialog.message)
        dialog.accept()

    page.set_default_timeout(PATIENCE * 1000)
    page.add_init_script(REMEMBER_CANVAS_TEXT)
    page.on("request", check_request)
    page.on("dialog", answer)
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
    page.goto(f"{browser.url}/console")
    sign_in(page, server.key)
    page.get_by_role("heading", name="Overview").wait_for()
    try:
        yield page
    finally:
        page.close()
    assert problems == []


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def go(page, section):
    page.get_by_role("navigation").get_by_role("link", name=section).click()


def open_sandbox(page, sandbox_id):
    page.evaluate("id => { location.hash = `#sandboxes/${id}` }", sandbox_id)
    page.get_by_role("heading", name=sandbox_id).wait_for()


def see(place, text):
    found = place.get_by_text(text).first
    found.wait_for()
    return found


def press(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def row_of(page, text):
    return page.get_by_role("row").filter(has_text=text)


def tile(page, title):
    return page.get_by_role("region", name=title, exact=True)


def plot(page, title):
    return page.get_by_role("group", name=f"Plot: {title}", exact=True)


def axis_labels(page, title):
    return plot(page, title).locator("canvas").evaluate("canvas => canvas.texts ?? []")


def open_terminal(page):
    """Returns the rows that are on its screen."""
    press(page, "Terminal")
    see(tile(page, "Terminal"), "Connected")
    screen = page.locator(".xterm-rows")
    see(screen, "$")
    return screen


def seconds_left(server, sandbox_id):
    return (datetime.fromisoformat(server.info(sandbox_id)["endAt"]) - datetime.now(UTC)).total_seconds()


def screenshot(page, name):
    if directory := os.environ.get("AENV_TEST_SCREENSHOTS"):
        page.screenshot(path=Path(directory, f"{name}.png"))
