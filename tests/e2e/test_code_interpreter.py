"""The default templates, made by their documented command, and E2B's code interpreter SDK on one of them."""

import base64
import os
import subprocess
import threading
from pathlib import Path

import pytest
from e2b import SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox

from harness import PATIENCE, guest
from harness.server import binary

pytestmark = [pytest.mark.host_only, pytest.mark.long]


def make_template(server, name, *options):
    command = [binary(), "template", "default", name, *options]
    images = Path(os.environ["AENV_TEST_IMAGE"]).with_name("images")
    subprocess.run(command, env=server.environment(AENV_IMAGES=images), timeout=10 * PATIENCE, check=True)


def create(**options):
    return Sandbox.create(timeout=10 * PATIENCE, request_timeout=3 * PATIENCE, **options)


@pytest.fixture(scope="module")
def template(shared_server):
    make_template(shared_server, "code-interpreter-v1", "--cpu", "1")
    yield
    shared_server.kill_sandboxes()
    shared_server.cli("template", "delete", "code-interpreter-v1")


@pytest.fixture(scope="module")
def interpreter(template):
    return create(envs={"OF_SANDBOX": "one"})


def test_state_is_kept_and_errors_are_reported(interpreter):
    first = interpreter.run_code("x = 20")
    failed = interpreter.run_code("x += 1; 1 / 0")
    assert (failed.error.name, failed.error.value) == ("ZeroDivisionError", "division by zero")
    assert "1 / 0" in failed.error.traceback
    assert "\x1b" not in failed.error.traceback
    last = interpreter.run_code("x * 2", language="python")
    assert (last.text, last.error, last.execution_count) == ("42", None, first.execution_count + 2)


def test_output_arrives_while_the_code_runs(interpreter):
    code = """
import os, sys, time
print("é", flush=True)
while not os.path.exists("/tmp/heard"): time.sleep(0.05)
print("done", file=sys.stderr)
"""
    logs = interpreter.run_code(code, on_stdout=lambda _: interpreter.files.write("/tmp/heard", "")).logs
    assert ("".join(logs.stdout), "".join(logs.stderr)) == ("é\n", "done\n")


def test_results_are_rich(interpreter):
    code = """
import matplotlib.pyplot as plt, pandas
display(pandas.DataFrame({"a": [1, None]}), {object()}, [object()])
plt.figure(figsize=(1, 1)).add_artist(plt.Line2D([0, 1], [0, 1]))
plt.gca().set_axis_off()
plt.show()
{"b": [2]}
"""
    execution = interpreter.run_code(code)
    assert (execution.error, execution.logs.stderr) == (None, [])
    table, *opaque, figure, main = execution.results
    assert ("<table" in table.html, table.data) == (True, {"a": [1, None]})
    assert [result.formats() for result in opaque] == [["text"], ["text"]]
    assert base64.b64decode(figure.png).startswith(b"\x89PNG")
    assert (main.json, main.is_main_result, figure.is_main_result) == ({"b": [2]}, True, False)


def test_variables_last_for_a_sandbox_or_for_one_run(interpreter):
    code = "import os; os.getenv('OF_SANDBOX') + os.getenv('OF_RUN', '-')"
    assert interpreter.run_code(code, envs={"OF_SANDBOX": "two", "OF_RUN": "'\n"}).text == "two'\\n"
    assert interpreter.run_code(code).text == "one-"


def test_code_is_interrupted_when_its_client_leaves(interpreter):
    interpreter.run_code("import time; kept = 1")
    with pytest.raises(TimeoutException):
        interpreter.run_code("time.sleep(1e6)", timeout=1)
    assert interpreter.run_code("kept", timeout=PATIENCE).text == "1"


def test_a_context_has_its_own_kernel(interpreter):
    interpreter.run_code("only_here = 1")
    context = interpreter.create_code_context(cwd="/tmp/a b")
    assert [listed.cwd for listed in interpreter.list_code_contexts()] == ["/home/user", "/tmp/a b"]
    assert interpreter.run_code("import os; os.getcwd()", context=context).text == "/tmp/a b"
    assert interpreter.run_code("only_here", context=context).error.name == "NameError"
    assert "exited with 3" in interpreter.run_code("os._exit(3)", context=context).error.value
    interpreter.remove_code_context(context)
    with pytest.raises(SandboxException, match="was not found"):
        interpreter.run_code("1", context=context)


def test_figures_have_charts(interpreter):
    code = """
import matplotlib.pyplot as plt, pandas
figure, plots = plt.subplots(1, 5)
frame = pandas.DataFrame({"a": [1, 3]}, index=pandas.date_range("2026-01-01", periods=2))
frame.plot(ax=plots[0])
plots[1].scatter(frame.index, ["x", "y"])
frame.set_axis(["x", "y"]).plot.barh(ax=plots[2])
plots[3].pie([1, 3], labels=["x", "y"])
frame.plot.box(ax=plots[4])
plt.show()
"""
    (result,) = interpreter.run_code(code).results
    line, scatter, bar, pie, box = result.chart.elements
    first, second = "2026-01-01T00:00:00+00:00", "2026-01-02T00:00:00+00:00"
    assert (line.type, line.elements[0].label, line.elements[0].points) == ("line", "a", [(first, 1), (second, 3)])
    assert (scatter.type, scatter.elements[0].points) == ("scatter", [(first, "x"), (second, "y")])
    assert [(each.label, each.group, each.value) for each in bar.elements] == [("x", "a", 1), ("y", "a", 3)]
    assert [(each.label, each.angle) for each in pie.elements] == [("x", 90), ("y", 270)]
    assert [(each.label, each.min, each.median, each.max) for each in box.elements] == [("a", 1, 2, 3)]


def test_other_languages_start_on_first_use_and_keep_their_state(template):
    sandbox = create(envs={"OF_SANDBOX": "one"})
    assert not guest.succeeds(sandbox, "pgrep -f 'kernel[.](bash|cjs)'")
    sandbox.run_code("x=$OF_SANDBOX; cd /tmp", language="bash")
    failed = sandbox.run_code("set -e; echo $x $PWD; false; echo unreached", language="bash")
    assert ("".join(failed.logs.stdout), failed.error.value) == ("one /tmp\n", "1")

    assert sandbox.run_code("import os from 'node:os'; const x = await 21", language="js").error is None
    with pytest.raises(TimeoutException):
        sandbox.run_code("for (;;);", language="js", timeout=1)
    code = "const x = 42; [x, os.userInfo().username, process.env.OF_SANDBOX]"
    assert sandbox.run_code(code, language="javascript").results[0].json == [42, "user", "one"]

    context = sandbox.create_code_context(language="ts", cwd="/tmp", request_timeout=PATIENCE)
    assert sandbox.run_code("const twice = (n: number) => 2 * n", context=context).results == []
    assert sandbox.run_code("twice(21) as number", context=context).text == "42"
    assert [listed.language for listed in sandbox.list_code_contexts()] == [
        "python",
        "bash",
        "javascript",
        "typescript",
    ]
    sandbox.restart_code_context("bash")
    assert sandbox.run_code("echo ${x-unset}", language="bash").logs.stdout == ["unset\n"]


def test_unknown_languages_and_strangers_are_refused(shared_server, interpreter):
    with pytest.raises(SandboxException, match=r"only python, .*bash, not r;"):
        interpreter.run_code("1", language="r")
    with pytest.raises(SandboxException, match="not java;"):
        interpreter.create_code_context(language="java")
    port = {"E2b-Sandbox-Port": "49999"}
    reply = shared_server.agent(interpreter.sandbox_id, "wrong", "POST", "/execute", port, json={"code": "1"})
    assert reply.status_code == 401


def test_sandboxes_draw_different_random_numbers(template):
    code = "import numpy, random; [random.random(), numpy.random.rand()]"
    first, second = (create().run_code(code).results[0].json for _ in range(2))
    assert len({*first, *second}) == 4


def test_a_restart_ends_code_that_ignores_interrupts(interpreter):
    restart = threading.Thread(target=interpreter.restart_code_context, args=["default"])
    code = "import signal, time; signal.signal(2, signal.SIG_IGN); print(end='.', flush=True); time.sleep(1e6)"
    assert interpreter.run_code(code, on_stdout=lambda _: restart.start()).error.name == "KernelError"
    restart.join()
    assert interpreter.run_code("signal").error.name == "NameError"


@pytest.mark.timeout(15 * PATIENCE)
def test_base_has_what_the_sdks_expect(new_server):
    make_template(new_server.start(), "base")
    script = """
        echo 'int main() { return 7; }' | c++ -x c++ -o /tmp/seven - && /tmp/seven; echo $?
        node -p '6 * 7'; sudo id -un; id -un
        python -m pip --version >/dev/null && npm --version >/dev/null && command -v curl git make pgrep ss | wc -l
    """
    output = new_server.cli("exec", new_server.start_sandbox("base"), "bash", "-c", script).stdout
    assert output.split() == ["7", "42", "root", "user", "5"]


@pytest.mark.timeout(15 * PATIENCE)
def test_docker_runs_containers_on_a_bridge(shared_server):
    make_template(shared_server, "docker", "--cpu", "1")
    with guest.create("docker") as sandbox:
        sandbox.files.write("/tmp/image/busybox", Path("/bin/busybox").read_bytes())
        guest.run(sandbox, "cd /tmp/image && chmod +x busybox && echo hello >page && tar -c . | docker import - tiny")
        guest.run(sandbox, "docker run -d --memory 64m -p 8080:80 tiny /busybox httpd -f -h /")
        fetch = "curl -fsS --retry 20 --retry-all-errors --retry-delay 1 localhost:8080/page"
        assert guest.run(sandbox, fetch) == "hello"
        assert guest.run(sandbox, "docker run --rm tiny /busybox wget -qO- http://172.17.0.2/page") == "hello"
        assert guest.run(sandbox, "docker info --format '{{.Driver}}'").startswith("overlay")
        published = {"E2b-Sandbox-Port": "8080"}
        assert shared_server.agent(sandbox.sandbox_id, None, "GET", "/page", published).text == "hello\n"
