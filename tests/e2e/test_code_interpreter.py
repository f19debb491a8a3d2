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


def test_other_languages_and_strangers_are_refused(shared_server, interpreter):
    with pytest.raises(SandboxException, match="only Python, not r"):
        interpreter.run_code("1", language="r")
    with pytest.raises(SandboxException, match="only Python, not java"):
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
