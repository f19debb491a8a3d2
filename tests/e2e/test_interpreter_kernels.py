"""The code interpreter's kernels and charts, run on this host. test_code_interpreter.py tries them in a guest."""

import asyncio
import contextlib
import importlib
import json
import os
from pathlib import Path

import pytest
from e2b_code_interpreter import Execution
from e2b_code_interpreter.models import parse_output

from harness import PATIENCE

pytestmark = pytest.mark.host_only

SOURCE = Path(__file__).parents[2] / "templates/code-interpreter/interpreter"
NODE_MODULES = Path(__file__).parent / "typescript/node_modules"


class Notebook:
    """A context, whose replies are read by the SDK's own parser."""

    def __init__(self, language, directory):
        self.loop = asyncio.new_event_loop()
        self.context = importlib.import_module("contexts").Context("any", language, str(directory))
        self.sandbox_variables = {}

    def run(self, code, leave_at=None, **variables):
        """The client leaves once it has seen the output `leave_at`."""
        cell = importlib.import_module("kernels").Cell(code, dict(self.sandbox_variables), variables, asyncio.Event())
        execution = Execution()

        async def read():
            async for event in self.context.execute(cell):
                parse_output(execution, json.dumps(event, allow_nan=False))
                if leave_at and leave_at in "".join(execution.logs.stdout):
                    cell.abandoned.set()

        self.loop.run_until_complete(asyncio.wait_for(read(), PATIENCE))
        execution.stdout, execution.stderr = "".join(execution.logs.stdout), "".join(execution.logs.stderr)
        return execution

    def succeed(self, code, **variables):
        execution = self.run(code, **variables)
        assert (execution.error, execution.stderr) == (None, "")
        return execution

    def close(self):
        self.loop.run_until_complete(self.context.close())
        self.loop.close()


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SOURCE)
        patch.setenv("PATH", str(NODE_MODULES / ".bin"), prepend=os.pathsep)
        patch.setenv("NODE_PATH", str(NODE_MODULES))
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        yield lambda language, directory: contextlib.closing(Notebook(language, directory))


@pytest.fixture
def bash(notebook, tmp_path):
    with notebook("bash", tmp_path) as opened:
        yield opened


@pytest.fixture
def node(notebook, tmp_path):
    with notebook("javascript", tmp_path) as opened:
        yield opened


@pytest.fixture(scope="module")
def python(notebook, tmp_path_factory):
    with notebook("python", tmp_path_factory.mktemp("python")) as opened:
        opened.run("import datetime, numpy, matplotlib.pyplot as plt")
        yield opened


def test_bash_keeps_variables_functions_and_its_directory(bash, tmp_path):
    first = bash.succeed("declare -A m=([k]=v); twice() { echo $(($1 * 2)); }\nmkdir 'a b' && cd 'a b'; PS1='(venv) '")
    second = bash.succeed("twice 21; pwd; cat <<END\n\t${m[k]} é!x\nEND")
    assert second.stdout == f"42\n{tmp_path}/a b\n\tv é!x\n"
    assert (first.execution_count, second.execution_count) == (1, 2)


@pytest.mark.parametrize(
    ("code", "status", "complaint"),
    [
        ("echo no >&2; (exit 3)", "3", "no\n"),
        ("if then", "2", "syntax error"),
        ("echo 'unclosed", "2", "unexpected EOF"),
        (": ${missing:?}", "1", "missing"),
        ("read -r line", "1", ""),
        ("return 4; echo unreached", "4", ""),
        ("set -e; f() { (exit 5); echo unreached; }; f; echo unreached", "5", ""),
        ("set -euo pipefail; x=$(exit 6); echo unreached", "6", ""),
        ("set -ex; trap : INT; (exit 7); echo unreached", "7", "+ exit 7"),
        ("set -e; false && echo unreached", "1", ""),
    ],
)
def test_a_failure_ends_a_cell_of_bash_and_not_the_shell(bash, code, status, complaint):
    bash.succeed("kept=yes")
    failed = bash.run(code)
    assert (failed.error.name, failed.error.value, failed.stdout) == ("ExitStatus", status, "")
    assert complaint in failed.stderr
    assert bash.succeed("false; echo $kept").stdout == "yes\n"


def test_a_shell_that_exits_is_replaced(bash):
    ended = bash.run("lost=yes; echo last words; exit 3")
    assert (ended.stdout, ended.error.name) == ("last words\n", "KernelError")
    assert "exited with 3" in ended.error.value
    assert bash.succeed("echo ${lost-no}").stdout == "no\n"


def test_a_cell_of_bash_may_delete_the_kernels_own_files(bash):
    bash.succeed('kept=yes; rm "$BASH_SOURCE" "${BASH_SOURCE%/*}/reports"; rmdir "${BASH_SOURCE%/*}"')
    assert bash.succeed("echo $kept").stdout == "yes\n"


def test_bash_refuses_a_name_that_it_would_run(bash, tmp_path):
    assert "'touch ran; a'" in bash.run("true", **{"touch ran; a": "b"}).error.value
    assert not (tmp_path / "ran").exists()


def test_a_program_in_the_background_is_not_held_up_between_cells(bash, tmp_path):
    bash.succeed("(until [ -e go ]; do sleep 0.05; done; head -c 1000000 /dev/zero; touch done) &")
    (tmp_path / "go").touch()

    async def finished():
        while not (tmp_path / "done").exists():
            await asyncio.sleep(0.05)

    bash.loop.run_until_complete(asyncio.wait_for(finished(), PATIENCE))
    assert bash.succeed("echo next").stdout == "next\n"


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("bash", "printenv OF_SANDBOX; printenv OF_RUN || echo unset"),
        ("javascript", "console.log(process.env.OF_SANDBOX); console.log(process.env.OF_RUN ?? 'unset')"),
    ],
)
def test_variables_last_for_a_sandbox_or_for_one_cell(notebook, tmp_path, language, code):
    text = "'\"$(exit)\n\t\\é!"
    with notebook(language, tmp_path) as opened:
        opened.sandbox_variables["OF_SANDBOX"] = text
        assert opened.succeed(code, OF_SANDBOX="other", OF_RUN=text).stdout == f"other\n{text}\n"
        assert opened.succeed(code).stdout == f"{text}\nunset\n"


@pytest.mark.parametrize(
    ("language", "code"),
    [("bash", "yes € | head -n 500000"), ("javascript", "void process.stdout.write('€\\n'.repeat(500000))")],
)
def test_long_output_arrives_whole(notebook, tmp_path, language, code):
    with notebook(language, tmp_path) as opened:
        assert opened.succeed(code).stdout == "€\n" * 500_000


@pytest.mark.parametrize("wait", ["sh -c 'echo begun; exec sleep 1000'", "echo begun; while :; do :; done"])
def test_bash_is_interrupted_when_its_client_leaves(bash, wait):
    interrupted = bash.run(f"kept=yes; f() {{ {wait}; }}; f; echo unreached", leave_at="begun", PASSING="yes")
    assert interrupted.stdout == "begun\n"
    assert bash.succeed("echo $kept ${PASSING-no}").stdout == "yes no\n"


@pytest.mark.parametrize("wait", ["begin(); for (;;);", "await new Promise(() => setTimeout(begin))"])
def test_javascript_is_interrupted_when_its_client_leaves(node, wait):
    assert node.run(f"let kept = 1; const begin = () => console.log('begun'); {wait}", leave_at="begun").error
    assert node.succeed("kept").text == "1"


def test_javascript_keeps_declarations_and_awaits(node):
    assert node.succeed("const x = await Promise.resolve(20); function twice(n) { return 2 * n }").results == []
    assert node.succeed("const x = 21; twice(x) // a comment").text == "42"
    late = node.succeed("new Promise((done) => setTimeout(() => done({ a: [x] }), 10))")
    assert (late.text, late.results[0].json) == ("{ a: [ 21 ] }", {"a": [21]})
    for code, text in [("'a'", "a"), ("null", "null"), ("-0", "-0"), ("2n", "2n"), ("[NaN]", "[ NaN ]")]:
        assert [(result.text, result.json) for result in node.succeed(code).results] == [(text, None)]
    assert node.succeed("require('fs').readFileSync(0, 'utf8').length").text == "0"


def test_javascript_outlives_its_errors(node):
    error = node.run("const kept = 1\nnull.a").error
    assert (error.name, error.value) == ("TypeError", "Cannot read properties of null (reading 'a')")
    assert error.traceback.splitlines()[1:] == ["    at cell-1:2:6"]
    assert node.run("if (").error.name == "SyntaxError"
    assert node.run("await 0; throw 'text'").error.value == "text"
    assert "unhandled" in node.run("void Promise.reject(new Error('unhandled'))").stderr
    assert node.succeed("kept").text == "1"


def test_javascript_imports_from_its_directory(node, tmp_path):
    package = tmp_path / "node_modules/mine"
    package.mkdir(parents=True)
    (package / "package.json").write_text('{"type": "module", "exports": "./index.js"}')
    (package / "index.js").write_text("export default 1; export const two = 2")
    (tmp_path / "old.cjs").write_text("module.exports = 3")
    (tmp_path / "four.json").write_text("4")
    node.run("import four from './four.json' with { type: 'json' }")
    node.succeed(
        "import one, {\n two as second } from 'mine'; import * as all from 'mine'; export const s = 'import a'"
    )
    code = "[one, second, all.two, (await import('mine')).two, require('./old.cjs'), four, s]"
    assert node.succeed(code).results[0].json == [1, 2, 2, 2, 3, 4, "import a"]


def test_typescript_loses_its_types_and_keeps_its_state(notebook, tmp_path):
    declarations = """
        import { join, type ParsedPath } from 'node:path'
        import type { Absent } from 'absent'
        interface Point { x: number }
        enum Side { Left, Right }
        export const point: Point = { x: await Promise.resolve<number>(21) }
    """
    with notebook("typescript", tmp_path) as typescript:
        assert typescript.succeed("const nothing: number = 0").results == []
        typescript.succeed(declarations)
        assert typescript.succeed("join(Side[1], `${point.x * 2}` as string)").text == "Right/42"
        error = typescript.run("\nconst a: = 1").error
        assert (error.name, error.value) == ("SyntaxError", "line 2: Type expected.")


def chart_of(python, code):
    (result,) = python.succeed(f"{code}\nplt.show()").results
    assert result.png
    return result.chart


def fields(chart, *names):
    return [tuple(getattr(element, name) for name in names) for element in chart.elements]


def test_a_line_chart(python):
    code = """
plt.plot([1, 2], [10, numpy.nan], label="loss"); plt.plot([3], [100]); plt.axhline(5); plt.yscale("log")
plt.title("Run"); plt.xlabel("Time (s)"); plt.ylabel("f(x)"); plt.xticks([1, 3], ["start", "end"])
"""
    chart = chart_of(python, code)
    assert (chart.type, chart.title, chart.x_scale, chart.y_scale) == ("line", "Run", "linear", "log")
    assert (chart.x_label, chart.x_unit, chart.y_label, chart.y_unit) == ("Time (s)", "s", "f(x)", None)
    assert (chart.x_ticks, chart.x_tick_labels) == ([1, 3], ["start", "end"])
    assert fields(chart, "label", "points") == [("loss", [(1, 10), (2, None)]), ("Line 1", [(3, 100)])]


def test_a_scatter_chart_of_dates_and_categories(python):
    chart = chart_of(python, "plt.scatter([datetime.date(2026, 1, day) for day in (2, 9)], ['low', 'high'])")
    assert (chart.type, chart.title, chart.x_scale, chart.y_scale) == ("scatter", None, "datetime", "categorical")
    points = [("2026-01-02T00:00:00+00:00", "low"), ("2026-01-09T00:00:00+00:00", "high")]
    assert fields(chart, "label", "points") == [("Group 0", points)]
    dots = chart_of(python, "plt.errorbar([1], [2], yerr=1, capsize=3, fmt='o')")
    assert (dots.type, fields(dots, "points")) == ("scatter", [([(1, 2)],)])


def test_bar_charts(python):
    code = "plt.bar([-0.2, 0.8], [1, -2], 0.4, label='A'); plt.bar([0.2, 1.2], [3, 4], 0.4); plt.xticks([0, 1], 'xy')"
    grouped = chart_of(python, code)
    expected = [("x", "A", 1), ("y", "A", -2), ("x", "Group 1", 3), ("y", "Group 1", 4)]
    assert (grouped.type, fields(grouped, "label", "group", "value")) == ("bar", expected)
    lying = chart_of(python, "plt.barh(['a', 'b'], [5, 6]); plt.xlabel('Mass [kg]')")
    assert (lying.x_label, lying.y_unit, fields(lying, "label", "value")) == (None, "kg", [("a", 5), ("b", 6)])
    histogram = chart_of(python, "plt.hist([0, 1, 1, 30], bins=[0, 15, 30])")
    assert fields(histogram, "label", "value") == [("7.5", 3), ("22.5", 1)]


def test_a_pie_chart(python):
    chart = chart_of(python, "plt.pie([1, 3], labels=['a', 'b'], shadow=True)")
    assert (chart.type, fields(chart, "label", "angle", "radius")) == ("pie", [("a", 90, 1), ("b", 270, 1)])


@pytest.mark.parametrize(
    "options", ["", "notch=True, showmeans=True", "patch_artist=True, showcaps=False", "orientation='horizontal'"]
)
def test_a_box_plot(python, options):
    chart = chart_of(python, f"plt.boxplot([[1, 2, 3, 4, 50], [7, 7, 7]], tick_labels=['a', 'b'], {options})")
    assert chart.type == "box_and_whisker"
    names = ("label", "min", "first_quartile", "median", "third_quartile", "max", "outliers")
    assert fields(chart, *names) == [("a", 1, 2, 3, 4, 4, [50]), ("b", 7, 7, 7, 7, 7, [])]


def test_subplots_are_a_superchart(python):
    code = """
figure, (square, image, crowded, empty) = plt.subplots(1, 4); figure.suptitle("All")
square.plot([0, 1, 1, 0, 0], [0, 0, 1, 1, 0]); square.set_title("No box")
figure.colorbar(image.imshow([[1, 2]]))
crowded.plot(range(100_001))
"""
    chart = chart_of(python, code)
    assert (chart.type, chart.title) == ("superchart", "All")
    assert fields(chart, "type", "title") == [("line", "No box"), ("unknown", None), ("unknown", None)]
