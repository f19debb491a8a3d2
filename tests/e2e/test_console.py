"""The web console's pages, in headless Chromium."""

import os
import re
from pathlib import Path

import pytest

from harness import MIB, PATIENCE, catalog, wait_for
from harness.console import (
    HOUR,
    MARKUP,
    axis_labels,
    chromium,
    go,
    open_sandbox,
    plot,
    press,
    row_of,
    screenshot,
    seconds_left,
    see,
    sign_in,
    signed_in,
    tile,
)
from harness.guest import create, run, succeeds
from harness.teams import team

pytestmark = [pytest.mark.host_only, pytest.mark.long]

# Each entry of the tree with its parent, as the text of their lines.
EDGES = """tree => [...tree.querySelectorAll('li li > div')].map(line =>
  [line, line.parentNode.parentNode.previousSibling].map(each => each.textContent))"""

BROKEN_WORDS = """() => {
  const broken = []
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT)
  while (texts.nextNode()) {
    for (const word of texts.currentNode.data.matchAll(/[A-Za-z0-9]{2,24}/g)) {
      const range = new Range()
      range.setStart(texts.currentNode, word.index)
      range.setEnd(texts.currentNode, word.index + word[0].length)
      if (new Set([...range.getClientRects()].map(box => box.top)).size > 1) broken.push(word[0])
    }
  }
  return broken
}"""


@pytest.fixture(scope="module")
def browser(shared_server):
    with chromium(shared_server) as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    with signed_in(browser, server) as page:
        yield page


def crash(server, sandbox_id):
    os.kill(server.machine_of(sandbox_id)[1], 9)
    wait_for(lambda: server.state(sandbox_id) is None, "the sandbox to fail")


def fork(server, sandbox_id):
    reply = server.api("POST", f"/sandboxes/{sandbox_id}/fork", 201, json={"timeout": 3 * HOUR})
    return reply.json()[0]["sandbox"]["sandboxID"]


def start_build(server, name, command):
    build = server.api("POST", "/v3/templates", 202, json={"name": name}).json()["buildID"]
    plan = {"fromTemplate": "base", "steps": [{"type": "RUN", "args": [command]}]}
    server.api("POST", f"/v2/templates/{name}/builds/{build}", 202, json=plan)
    return build


def test_a_resume_a_fork_and_a_restore_keep_the_sandboxes_time(page, server):
    def has_kept_its_time(sandbox_id):
        return 3 * HOUR - 4 * PATIENCE < seconds_left(server, sandbox_id) < 3 * HOUR

    parent = create(timeout=3 * HOUR).sandbox_id
    go(page, "Sandboxes")
    row = row_of(page, parent)
    see(row, re.compile(r"2 h 5\d min"))
    press(row, "Pause")
    see(row, "paused")
    # The time is the server's to remember, since another page may resume the sandbox.
    page.reload()
    sign_in(page, server.key)
    press(row, "Resume")
    see(row, "running")
    assert has_kept_its_time(parent)

    press(row, "Fork")
    child = see(page, "Forked as").get_by_role("link").inner_text()
    assert has_kept_its_time(child)

    crash(server, child)
    page.get_by_label("State").select_option("Ended")
    press(row_of(page, child), "Restore")
    wait_for(lambda: server.state(child) == "running", "the restore")
    assert has_kept_its_time(child)

    open_sandbox(page, parent)
    see(page, re.compile(r"Is deleted in 2 h \d+ min, at "))
    page.get_by_label("Move the deadline to").fill("1.5")
    page.get_by_label("Unit").select_option("days")
    press(page, "Move")
    see(page, "Is deleted in 1 d 11 h")
    assert 36 * HOUR - PATIENCE < seconds_left(server, parent) < 36 * HOUR
    press(page, "Delete")
    see(page, "It ended: it was deleted")


def test_a_sandbox_whose_deadline_was_not_recorded_resumes_with_an_hour(page, server, sandbox):
    sandbox.pause()
    forget = "UPDATE sandboxes SET options = json_remove(options, '$.annotations') WHERE id = ?"
    catalog.query(server, forget, sandbox.sandbox_id)
    open_sandbox(page, sandbox.sandbox_id)
    see(page, "1 h after it is resumed")
    press(page, "Resume")
    see(page, "Is deleted in")
    assert HOUR - PATIENCE < seconds_left(server, sandbox.sandbox_id) < HOUR


def test_the_lineage_follows_ids_when_names_move_and_after_a_rollback(page, server):
    def snapshot(sandbox_id, name):
        return server.api("POST", f"/sandboxes/{sandbox_id}/snapshots", 201, json={"name": name}).json()["snapshotID"]

    def wait_for_edges(*wanted):
        def has_all():
            edges = page.locator(".tree").evaluate(EDGES)
            return all(any(one in child and other in parent for child, parent in edges) for one, other in wanted)

        wait_for(has_all, f"the tree to have {wanted}")

    go(page, "Lineage")
    see(page, "There are no sandboxes")
    root = create().sandbox_id
    first = snapshot(root, "s:v1")
    snapshot(root, "s:v2")
    try:
        of_first, of_second = create("s:v1").sandbox_id, create("s:v2").sandbox_id
        wait_for_edges((root, "base"), ("s:v1", root), ("s:v2", root), (of_first, "s:v1"), (of_second, "s:v2"))

        snapshot(of_second, "s:v1")
        server.api("POST", f"/sandboxes/{root}/rollback", 200, json={"snapshotID": first})
        server.api("POST", f"/sandboxes/{of_first}/pause", 204)
        server.api("POST", f"/sandboxes/{of_first}/connect", 201, json={"timeout": HOUR})
        child = fork(server, of_first)
        server.api("DELETE", f"/sandboxes/{of_second}", 204)
        wait_for_edges(
            (f"{root}runningrolled back to {first}", "base"),
            (first, root),
            (of_first, first),
            (child, of_first),
            ("s:v1", of_second),
            (f"{of_second}deleted", "s:v2"),
        )
        screenshot(page, "lineage")
    finally:
        server.api("DELETE", "/snapshots/s", 204)


def test_a_first_build_that_fails_is_listed_and_its_log_has_colours(page, server):
    build = start_build(server, "broken", rf"printf '\033[31m%s\033[0m plain\n' red$((1 + 1)) '{MARKUP}'; exit 7")
    try:
        go(page, "Templates")
        see(row_of(page, build), "error")
        screenshot(page, "templates")
        page.get_by_role("link", name=build).click()
        log = page.get_by_role("log")
        red = see(log, re.compile("^red2$"))
        assert red.evaluate("span => span.style.getPropertyValue('--colour')") == "rgb(187, 0, 0)"
        colour = "each => getComputedStyle(each).color"
        assert red.evaluate(colour) != red.locator("..").evaluate(colour)
        assert f"{MARKUP} plain" in log.inner_text()
        assert "\x1b" not in log.inner_text()
        screenshot(page, "build")
    finally:
        server.cli("template", "delete", "broken")


def test_a_builds_log_grows_while_it_runs(page, server):
    build = start_build(server, "watched", "echo early$((1 + 1)); sleep 20; echo late$((1 + 2))")
    try:
        go(page, "Templates")
        page.get_by_role("link", name=build).click()
        see(page, "early2")
        see(page, re.compile("^building$"))
        see(page, "late3")
        see(page, re.compile("^ready$"))
        assert page.get_by_role("log").inner_text().count("early2") == 1
    finally:
        server.cli("template", "delete", "watched")


def test_a_fork_links_to_its_parent_and_a_dead_sandbox_has_its_cause_its_record_and_restore(page, server, sandbox):
    child = fork(server, sandbox.sandbox_id)
    server.cli("exec", child, "echo", "last words")
    wait_for(lambda: "last words" in server.api("GET", f"/sandboxes/{child}/record").text, "the record")
    open_sandbox(page, child)
    assert see(page, "Forked from").locator("..").inner_text() == f"Forked from\n{sandbox.sandbox_id}"
    page.get_by_role("link", name=sandbox.sandbox_id).click()
    page.get_by_role("heading", name=sandbox.sandbox_id).wait_for()

    crash(server, child)
    open_sandbox(page, child)
    see(page, re.compile("It ended: .*hypervisor"))
    see(row_of(page, "echo 'last words'"), "exit 0")
    screenshot(page, "dead")
    page.get_by_role("tab", name="Log").click()
    see(page.get_by_role("log"), "it was forked from")
    press(page, "Restore")
    page.get_by_role("button", name="Terminal").wait_for()
    assert server.state(child) == "running"

    open_sandbox(page, "nosuchsandbox")
    see(page, "There is no such sandbox")


def test_the_list_stays_current_under_a_selection_and_still_under_the_pointer(page, server):
    oldest, middle, newest = (create().sandbox_id for _ in range(3))
    go(page, "Sandboxes")
    row_of(page, middle).get_by_role("link").evaluate("link => getSelection().selectAllChildren(link)")
    for sandbox_id in (oldest, middle):
        server.api("POST", f"/sandboxes/{sandbox_id}/pause", 204)
        see(row_of(page, sandbox_id), "paused")
    assert page.evaluate("getSelection().toString()") == middle
    page.evaluate("getSelection().empty()")

    def order():
        return page.locator("tbody a").all_inner_texts()

    # A resume makes a sandbox the newest, a fork adds a newer one, and a delete removes one.
    delete = row_of(page, oldest).get_by_role("button", name="Delete")
    place = delete.bounding_box()
    press(row_of(page, oldest), "Resume")
    see(row_of(page, oldest), "running")
    child = fork(server, newest)
    server.api("DELETE", f"/sandboxes/{newest}", 204)
    see(row_of(page, newest), "deleted")
    assert order() == [newest, middle, oldest, child]
    assert delete.bounding_box() == pytest.approx(place, abs=1)

    page.mouse.move(0, 0)
    wait_for(lambda: order() == [child, oldest, middle], "the list to be sorted again")


def test_nodes_have_the_figures_of_aenv_top_and_plots_from_before_the_page_was_opened(page, server, sandbox):
    def agrees_with_top():
        top = server.json("top")
        text = tile(page, "Memory pressure").inner_text()
        pressure, *sizes = re.search(r"(\w+)\s+([\d.]+ .iB) of ([\d.]+ .iB) left", text).groups()
        room, limit = (float(size[:-4]) * {"MiB": MIB, "GiB": 1024 * MIB}[size[-3:]] for size in sizes)
        # The host's other work moves the room all the time. Its reserve, which once set the two apart, is far more.
        is_near = abs(room - top["roomBytes"]) < top["reserveBytes"] / 4
        return is_near and pressure == top["pressure"] and abs(limit - top["limitBytes"]) < 6 * MIB

    wait_for(lambda: len(server.api("GET", "/node-history").json()["samples"]) > 3, "some history")
    opened_at = page.evaluate("Date.now()")
    go(page, "Nodes")
    see(page, "emulated")
    see(tile(page, "Overcommit"), f"{server.json('top')['overcommit']:.2f}x")
    wait_for(agrees_with_top, "the figures to agree")

    wait_for(lambda: any(label.endswith(" GiB") for label in axis_labels(page, "Memory")), "an axis of sizes")
    assert any(re.fullmatch(r"\d\d:\d\d", label) for label in axis_labels(page, "Memory"))
    plot(page, "Memory").locator(".u-over").hover(position={"x": 1, "y": 20})

    def points_at_the_past():
        pointed = plot(page, "Memory").locator(".u-value").first.inner_text()
        return page.evaluate("time => Date.parse(`${new Date().toDateString()} ${time}`)", pointed) < opened_at - 20_000

    wait_for(points_at_the_past, "the plot's first sample")
    screenshot(page, "nodes")


def test_the_overview_counts_sandboxes_starts_and_ends(page, server):
    def value(title):
        return int(tile(page, title).locator(".value").inner_text())

    starts, failures = value("Starts"), value("Failed")
    running, paused, failed = (create() for _ in range(3))
    paused.pause()
    crash(server, failed.sandbox_id)
    see(tile(page, "Running"), "1 paused")
    wait_for(
        lambda: (value("Running"), value("Starts"), value("Failed")) == (1, starts + 3, failures + 1), "the counts"
    )
    see(tile(page, "Median start"), re.compile(r"95% within [\d.]+ m?s"))
    see(plot(page, "Start latency"), re.compile(r"\d m?s"))
    screenshot(page, "overview")

    running.kill()
    page.get_by_role("link", name="hypervisor ended").click()
    see(row_of(page, failed.sandbox_id), "hypervisor ended")
    assert row_of(page, running.sandbox_id).count() == 0
    screenshot(page, "ended")
    press(page, "Cause: hypervisor ended ✕")
    see(row_of(page, running.sandbox_id), "it was deleted")


def test_commands_files_and_metadata_are_shown_as_text(page, server):
    sandbox = create(metadata={MARKUP: MARKUP})
    sandbox.files.write(f"a b#?%/{MARKUP}.html", f"{MARKUP}\nünï")
    sandbox.files.write("binary", bytes(range(256)))
    assert not succeeds(sandbox, f"echo '{MARKUP}'; false")
    with pytest.raises(Exception, match="code 3"):
        run(sandbox, "exit 3")
    go(page, "Sandboxes")
    see(page, f"{MARKUP}={MARKUP}")
    page.get_by_role("link", name=sandbox.sandbox_id).click()
    see(row_of(page, f"echo '{MARKUP}'"), "exit 0")
    assert row_of(page, "exit 3").locator(".badge").inner_text() == "exit 3"
    screenshot(page, "commands")
    page.get_by_role("tab", name="Log").click()
    see(page.get_by_role("log"), MARKUP)
    screenshot(page, "log")
    page.get_by_role("tab", name="Usage").click()
    see(plot(page, "Memory"), re.compile(r"\d+ MiB"))
    screenshot(page, "usage")

    page.get_by_role("tab", name="Files").click()
    see(page, "binary")
    screenshot(page, "files")
    press(page, "a b#?%/")
    press(page, f"{MARKUP}.html")
    assert see(page, "ünï").inner_text() == f"{MARKUP}\nünï"
    press(page, "user")
    press(page, "binary")
    see(page, "This is not a text file")
    with page.expect_download() as download:
        press(page, "Download")
    assert Path(download.value.path()).read_bytes() == bytes(range(256))
    assert page.locator("main img").count() == 0


def test_an_administrator_sees_every_team_and_a_reader_only_its_own(page, server, sandbox):
    server.cli("template", "publish", "base")
    try:
        with team(server, "--max-sandboxes", "4") as member:
            member.api("POST", "/volumes", 201, json={"name": "results"})
            mounts = [{"name": "results", "path": "/results"}]
            theirs = member.create("default/base", volumeMounts=mounts, metadata={"job": MARKUP}).json()["sandboxID"]
            page.get_by_label("Team").wait_for()
            go(page, "Teams")
            see(row_of(page, member.team), "1 of 4")
            page.get_by_label("Split by").fill("job")
            page.keyboard.press("Enter")
            see(row_of(page, member.team), MARKUP)
            screenshot(page, "teams")

            go(page, "Sandboxes")
            see(page, sandbox.sandbox_id)
            press(row_of(page, theirs), "Pause")
            see(row_of(page, theirs), "paused")
            screenshot(page, "sandboxes")
            page.get_by_label("Team").select_option(member.team)
            go(page, "Volumes")
            see(row_of(page, "results"), theirs)
            screenshot(page, "volumes")

            press(page, "Sign out")
            sign_in(page, member.another("read-only").key)
            go(page, "Sandboxes")
            see(page, theirs)
            assert page.locator("tbody tr").count() == 1
            assert page.locator("main button").count() == 0
            open_sandbox(page, sandbox.sandbox_id)
            see(page, "There is no such sandbox")
    finally:
        server.cli("template", "unpublish", "base")


@pytest.mark.parametrize("width", [390, 700])
def test_narrow_pages_break_no_word_and_do_not_scroll_sideways(page, width):
    sandbox = create(metadata={"job": "swe-bench-verified", "instance": "django__django-11099", "long": "x" * 300})
    run(sandbox, "echo hello")
    page.set_viewport_size({"width": width, "height": 800})
    for address, text in [
        ("overview", "ample"),
        ("sandboxes", sandbox.sandbox_id),
        (f"sandboxes/{sandbox.sandbox_id}", "echo hello"),
        ("lineage", sandbox.sandbox_id),
        ("templates", "1 CPU"),
        ("teams", "CPU hours"),
        ("nodes", "emulated"),
    ]:
        page.evaluate("address => { location.hash = address }", address)
        page.wait_for_function(
            "section => document.querySelector('[aria-current]').hash == `#${section}`", arg=address.split("/")[0]
        )
        see(page.get_by_role("main"), text)
        screenshot(page, f"{width}-{address[:10].replace('/', '-one')}")
        assert page.evaluate(BROKEN_WORDS) == [], address
        assert page.evaluate("document.documentElement.scrollWidth") <= width, address


def test_a_search_ignores_spaces_and_finds_ids_templates_and_metadata(page):
    wanted = create(metadata={"job": "swe", "note": "a=b & 100%, ü"}).sandbox_id
    other = create(metadata={"job": "other"}).sandbox_id
    go(page, "Sandboxes")
    for search, found in [
        (" job = swe", [wanted]),
        ("job=", []),
        ("job=swe, note = a=b & 100%, ü ", [wanted]),
        (f" {other[:8].upper()} ", [other]),
        ("base", [other, wanted]),
    ]:
        page.get_by_label("Search").fill(search)
        wait_for(lambda found=found: page.locator("tbody a").all_inner_texts() == found, f"the matches of {search!r}")


def test_a_revoked_key_and_signing_out_leave_only_the_sign_in(page, server, sandbox):
    def is_signed_out():
        page.get_by_label("API key").wait_for()
        return sandbox.sandbox_id not in page.content() and page.get_by_label("API key").input_value() == ""

    go(page, "Sandboxes")
    see(page, sandbox.sandbox_id)
    press(page, "Sign out")
    assert is_signed_out()
    for key, complaint in ("wrong", "wrong or revoked"), ("“quoted”", "only ASCII"):
        sign_in(page, key)
        see(page, complaint)

    made = server.json("key", "create")
    sign_in(page, f" {made['key']} ")
    see(page, sandbox.sandbox_id)
    server.api("DELETE", f"/keys/{made['id']}", 204)
    see(page, "wrong or revoked")
    assert is_signed_out()
    screenshot(page, "sign-in")
    sign_in(page, server.key)
    see(page, sandbox.sandbox_id)


def test_the_page_says_that_it_is_out_of_date_while_the_server_is_away(page, server):
    server.terminate()
    warning = see(page, "This page is out of date")
    server.start()
    warning.wait_for(state="hidden")


def test_a_page_whose_scripts_did_not_load_says_so_and_offers_no_dead_form(page):
    page.route("**/widgets.js", lambda route: route.abort())
    page.reload()
    see(page, "If this stays, reload the page")
    assert not page.get_by_label("API key").is_visible()


def test_without_its_libraries_the_page_says_so_and_does_the_rest(page, server, sandbox):
    page.route(re.compile(r"/console/(xterm|uplot|anser|licenses)"), lambda route: route.fulfill(status=404))
    page.reload()
    see(page, "Install npm and build aenv again")
    sign_in(page, server.key)
    see(plot(page, "Memory"), "built without npm")
    open_sandbox(page, sandbox.sandbox_id)
    press(page, "Terminal")
    see(page.get_by_role("alert"), "built without npm")
    page.get_by_role("tab", name="Log").click()
    see(page.get_by_role("log"), "it started")


def test_ten_thousand_sandboxes_come_a_page_at_a_time(page, server, sandbox):
    sandbox.pause()
    columns = [name for _, name, *_ in catalog.query(server, "PRAGMA table_info(sandboxes)")]
    numbers = "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 10000)"
    copy = f"SELECT printf('copy%016d', n), {', '.join(columns[1:])} FROM numbers, sandboxes WHERE state = 'paused'"
    catalog.query(server, f"{numbers} INSERT INTO sandboxes {copy}")
    try:
        see(tile(page, "Running"), "10,001 paused")
        go(page, "Sandboxes")
        press(page, "Next")
        see(page, "Previous")
        assert page.get_by_role("row").count() == 51
        page.get_by_label("Search").fill("copy0000000000000777")
        see(page, "copy0000000000000777")
        go(page, "Lineage")
        see(page, "9,950 more")
        assert page.locator("main *").count() < 1000
    finally:
        catalog.query(server, "DELETE FROM sandboxes WHERE id LIKE 'copy%'")
