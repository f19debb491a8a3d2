"""The web console, in headless Chromium. Screenshots go to the directory that AENV_TEST_SCREENSHOTS names."""

import os
import re
import shutil
from pathlib import Path

import pytest

from harness import PATIENCE, catalog
from harness.guest import create, run

pytestmark = [pytest.mark.host_only, pytest.mark.long]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium") or shutil.which("chromium-browser"))


@pytest.fixture
def page(browser, server):
    """The console, past its login. It must ask no other server for anything, and report no error."""
    page, strangers, errors = browser.new_page(viewport={"width": 1280, "height": 800}), [], []
    page.set_default_timeout(PATIENCE * 1000)
    page.on("request", lambda request: request.url.startswith(server.url) or strangers.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(f"{server.url}/console")
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    see(page, "wrong or revoked")
    page.get_by_label("API key").fill(server.key)
    page.keyboard.press("Enter")
    page.get_by_label("Search").wait_for()
    yield page
    page.close()
    assert (strangers, errors) == ([], [])


def see(place, text):
    place.get_by_text(text).first.wait_for()


def press(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def screenshot(page, name):
    if directory := os.environ.get("AENV_TEST_SCREENSHOTS"):
        page.screenshot(path=Path(directory, f"{name}.png"))


def test_a_sandbox_is_paused_resumed_forked_and_deleted(page, server):
    markup = "<img src=x onerror=alert(1)>"
    sandbox = create(metadata={"task": markup})
    row = page.get_by_role("row").filter(has_text=sandbox.sandbox_id)
    see(row, f"task={markup}")
    press(row, "Pause")
    see(row, "paused")
    assert server.state(sandbox.sandbox_id) == "paused"
    press(row, "Resume")
    see(row, "running")
    press(row, "Fork")
    page.get_by_role("row").nth(2).wait_for()
    see(row, re.compile(r"\d+ MiB of 512 MiB"))
    screenshot(page, "sandboxes")
    (child,) = (entry["sandboxID"] for entry in server.json("ls") if entry.get("parentID") == sandbox.sandbox_id)

    server.cli("snapshot", "create", child, "--name", "checkpoint")
    grandchild = server.start_sandbox("checkpoint")
    page.get_by_role("link", name="Snapshots and forks").click()
    see(page, grandchild)
    order = (
        rf"template base\s+{sandbox.sandbox_id} running\s+fork {child} running\s+snapshot checkpoint\S*\s+{grandchild}"
    )
    assert re.search(order, page.locator(".tree").inner_text())
    screenshot(page, "tree")
    server.cli("template", "delete", "checkpoint")

    page.get_by_role("link", name="Sandboxes").click()
    press(row, "Delete")
    row.wait_for(state="detached")
    os.kill(server.machine_of(child)[1], 9)
    page.get_by_label("State").select_option("Ended")
    see(row, "deleted")
    row = page.get_by_role("row").filter(has_text=child)
    see(row, "hypervisor")
    screenshot(page, "ended")
    press(row, "Restore")
    row.wait_for(state="detached")
    assert server.state(child) == "running"


def test_the_terminal_runs_a_shell(page, sandbox):
    page.get_by_role("link", name=sandbox.sandbox_id).click()
    press(page, "Terminal")
    screen = page.get_by_label("Terminal")
    see(screen, "$")
    page.keyboard.type("ls --color /; echo $((6 * 7))x")
    page.keyboard.press("Backspace")
    page.keyboard.type(" | tee typed; echo asleep$?; sleep 1000\n")
    see(screen, "asleep0")
    page.keyboard.press("Control+c")
    page.keyboard.type("echo code$?\n")
    see(screen, "code130")
    screenshot(page, "terminal")
    page.keyboard.type("exit 3\n")
    see(page, "ended with exit status 3")
    assert run(sandbox, "cat typed") == "42"


def test_a_builds_log_grows_while_it_runs(page, server):
    made = server.api("POST", "/v3/templates", 202, json={"name": "watched"}).json()
    steps = [{"type": "RUN", "args": ["echo early$((1 + 1)); sleep 10; echo late$((1 + 2))"]}]
    server.api(
        "POST", f"/v2/templates/watched/builds/{made['buildID']}", 202, json={"fromTemplate": "base", "steps": steps}
    )
    page.get_by_role("link", name="Templates").click()
    see(page, made["buildID"])
    screenshot(page, "templates")
    page.get_by_role("link", name=made["buildID"]).click()
    see(page, "early2")
    assert page.get_by_role("heading").inner_text() == "watched: building"
    see(page, "late3")
    see(page.get_by_role("heading"), "ready")
    screenshot(page, "build")
    server.cli("template", "delete", "watched")


def test_nodes_have_plots(page, sandbox):
    page.get_by_role("link", name="Nodes").click()
    for text in ("emulated", re.compile(r"Memory in use: .* of "), re.compile(r"Overcommit: 0\.\d\d times"), "Cache: "):
        see(page, text)
    page.wait_for_timeout(6000)
    assert page.evaluate("document.querySelector('canvas').getContext('2d').getImageData(638, 179, 1, 1).data[3]") > 0
    screenshot(page, "nodes")


def test_ten_thousand_sandboxes_come_a_page_at_a_time(page, server, sandbox):
    sandbox.pause()
    columns = [name for _, name, *_ in catalog.query(server, "PRAGMA table_info(sandboxes)")]
    numbers = "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 10000)"
    copy = f"SELECT printf('copy%016d', n), {', '.join(columns[1:])} FROM numbers, sandboxes WHERE state = 'paused'"
    catalog.query(server, f"{numbers} INSERT INTO sandboxes {copy}")
    try:
        press(page, "Next")
        see(page, "Previous")
        assert page.get_by_role("row").count() == 51
        screenshot(page, "many")
        page.get_by_label("Search").fill("copy0000000000000777")
        see(page, "copy0000000000000777")
        page.get_by_role("link", name="Snapshots and forks").click()
        see(page, "9950 more")
        assert page.locator("main *").count() < 1000
    finally:
        catalog.query(server, "DELETE FROM sandboxes WHERE id LIKE 'copy%'")
