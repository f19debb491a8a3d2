"""The web console's terminal, in headless Chromium."""

import re

import pytest

from harness import wait_for
from harness.console import (
    HOUR,
    MARKUP,
    chromium,
    go,
    open_sandbox,
    open_terminal,
    press,
    screenshot,
    seconds_left,
    see,
    sign_in,
    signed_in,
)
from harness.guest import create, run

pytestmark = [pytest.mark.host_only, pytest.mark.long]


@pytest.fixture(scope="module")
def browser(shared_server):
    with chromium(shared_server) as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    with signed_in(browser, server) as page:
        yield page


def shells(sandbox):
    return [process for process in sandbox.commands.list() if (process.tag or "").startswith("console-")]


def line(text):
    return re.compile(rf"^{text}\s*$")


def test_it_has_scroll_back_colours_and_the_size_of_its_window(page, sandbox):
    def size(mark):
        page.keyboard.type(f"echo {mark} $(stty size)\n")
        return [int(number) for number in see(screen, line(rf"{mark}\s\d+\s\d+")).inner_text().split()[1:]]

    open_sandbox(page, sandbox.sandbox_id)
    screen = open_terminal(page)
    page.keyboard.type("seq 1 200\n")
    see(screen, line("200"))
    assert screen.get_by_text(line("1")).count() == 0
    for _ in range(12):
        page.keyboard.press("Shift+PageUp")
    see(screen, line("1"))

    page.keyboard.type(rf"clear; ls --color /; printf '\e[38;2;255;170;0m%s\e[0m\n' 'orange' '{MARKUP}'" + "\n")
    assert see(screen, line("orange")).evaluate("span => getComputedStyle(span).color") == "rgb(255, 170, 0)"
    see(screen, line(re.escape(MARKUP)))
    screenshot(page, "terminal")

    rows, columns = size("wide")
    assert rows == screen.locator("> div").count()
    assert columns > 140
    with page.expect_response(re.compile("/Update$")):
        page.set_viewport_size({"width": 700, "height": 800})
    assert 60 < size("narrow")[1] < 90

    page.keyboard.type("exit 3\n")
    see(page, "ended with exit status 3")


def test_it_takes_control_and_alt_keys_an_input_method_and_a_long_paste(page, sandbox):
    open_sandbox(page, sandbox.sandbox_id)
    screen = open_terminal(page)
    page.keyboard.type("sh -c 'echo asleep$?; exec sleep 1000'\n")
    see(screen, "asleep0")
    page.keyboard.press("Control+c")
    see(screen, "^C")
    page.keyboard.type("echo code$? last")
    page.keyboard.press("Alt+b")
    page.keyboard.type("first\n")
    see(screen, line(r"code130\sfirstlast"))

    page.keyboard.type("echo >composed ")
    browser = page.context.new_cdp_session(page)
    browser.send("Input.imeSetComposition", {"text": "にほん", "selectionStart": 3, "selectionEnd": 3})
    browser.send("Input.insertText", {"text": "日本"})
    see(screen, "本")
    page.keyboard.type("\nstty -echo; echo ready$?; cat >pasted; echo done$?\n")
    see(screen, "ready0")
    text = "".join(f"línea {number}\n" for number in range(5000))
    paste = """text => {
      const clipboardData = new DataTransfer()
      clipboardData.setData('text/plain', text)
      document.activeElement.dispatchEvent(new ClipboardEvent('paste', { clipboardData }))
    }"""
    page.evaluate(paste, text)
    page.keyboard.press("Control+d")
    see(screen, "done0")
    assert (run(sandbox, "cat composed"), sandbox.files.read("pasted")) == ("日本", text)


def test_the_same_shell_goes_on_after_a_pause_and_after_a_restart_of_the_server(page, server):
    # Traffic would wake this one, so the terminal must send it none.
    sandbox = create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    open_sandbox(page, sandbox.sandbox_id)
    screen = open_terminal(page)
    page.keyboard.type("kept=4; echo before$kept\n")
    see(screen, "before4")
    press(page, "Pause")
    see(page, "The sandbox is paused")
    screen.click(force=True)
    page.keyboard.type("echo during$((++kept))\n")
    for _ in range(3):
        page.wait_for_event("response", lambda response: response.url.endswith("/summary"))
    assert server.state(sandbox.sandbox_id) == "paused"
    press(page, "Resume")
    see(screen, "during5")

    server.terminate()
    see(page, "Reconnecting")
    screen.click(force=True)
    page.keyboard.type("echo after$((++kept))\n")
    server.start()
    see(screen, "after6")
    assert re.findall(r"(?:before|during|after)\d", screen.inner_text()) == ["before4", "during5", "after6"]


def test_a_pause_that_is_still_listed_as_running_is_not_undone_by_the_terminal(page, server):
    sandbox = create(timeout=3 * HOUR, lifecycle={"on_timeout": "pause", "auto_resume": True})
    open_sandbox(page, sandbox.sandbox_id)
    screen = open_terminal(page)
    # A slow pause has cut the stream long before the summary changes.
    running = server.api("GET", f"/sandboxes/{sandbox.sandbox_id}/summary", 200).json()
    page.route("**/summary", lambda route: route.fulfill(json=running))
    sandbox.pause()
    for _ in range(2):
        reply = page.wait_for_event("response", lambda response: response.url.endswith(("/refreshes", "/Connect")))
        assert (reply.status, server.state(sandbox.sandbox_id)) == (409, "paused")

    page.unroute("**/summary")
    press(page, "Resume")
    screen.click(force=True)
    page.keyboard.type("echo back$?\n")
    see(screen, "back0")
    assert seconds_left(server, sandbox.sandbox_id) > 2 * HOUR


def test_a_rollback_or_an_end_is_told_and_another_shell_can_be_opened(page, server, sandbox):
    open_sandbox(page, sandbox.sandbox_id)
    press(page, "Snapshot")
    snapshot = see(page, "Saved as snapshot").locator("code").inner_text()
    open_terminal(page)
    server.api("POST", f"/sandboxes/{sandbox.sandbox_id}/rollback", 200, json={"snapshotID": snapshot})
    server.api("DELETE", f"/snapshots/{snapshot}", 204)
    see(page, "The shell is gone")
    open_terminal(page)
    sandbox.kill()
    see(page, "The sandbox has ended")


def test_no_shell_is_left_running(page, server, sandbox):
    def leave_while_paused():
        press(page, "Pause")
        see(page, "The sandbox is paused")
        go(page, "Sandboxes")
        press(page, "Resume")
        see(page.locator("tbody"), "running")

    def sign_out():
        press(page, "Sign out")
        sign_in(page, server.key)

    def reload():
        page.reload()
        sign_in(page, server.key)

    def close_the_tab():
        # `page.close` would end the browser's whole profile, and its requests with it.
        page.context.new_cdp_session(page).send("Page.close")

    ways = [
        lambda: press(page, "Close"),
        lambda: go(page, "Nodes"),
        leave_while_paused,
        sign_out,
        reload,
        close_the_tab,
    ]
    for number, leave in enumerate(ways):
        open_sandbox(page, sandbox.sandbox_id)
        open_terminal(page)
        assert len(shells(sandbox)) == 1
        leave()
        wait_for(lambda: not shells(sandbox), f"way {number} to end the shell")


def test_an_open_terminal_holds_the_deadline_off_and_never_brings_it_forward(page, server):
    sandbox = create(timeout=3 * HOUR)
    open_sandbox(page, sandbox.sandbox_id)
    open_terminal(page)
    assert seconds_left(server, sandbox.sandbox_id) > 2 * HOUR
    for _ in range(2):
        sandbox.set_timeout(60)
        wait_for(lambda: seconds_left(server, sandbox.sandbox_id) > 200, "the deadline to move")

    press(page, "Close")
    sandbox.set_timeout(10)
    see(page, "It ended: it reached its timeout")
