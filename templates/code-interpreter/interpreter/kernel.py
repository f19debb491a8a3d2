"""IPython's kernel, adapted to being started before its sandbox. Usage: kernel.py CONNECTION_FILE [--preload]"""

import functools
import importlib.util
import json
import os
import random
import sys
from pathlib import Path
from typing import Any

import zmq

# Nothing here can use the debugger, which is slow to import.
sys.modules["debugpy"] = None  # type: ignore[assignment]

from ipykernel.ipkernel import IPythonKernel  # noqa: E402
from ipykernel.kernelapp import IPKernelApp  # noqa: E402
from IPython.core.formatters import JSONFormatter  # noqa: E402


class Application(IPKernelApp):
    def init_iopub(self, context: Any) -> None:
        # With a limit on the queue, a burst of output would be dropped.
        context.setsockopt(zmq.SNDHWM, 0)
        super().init_iopub(context)  # type: ignore[no-untyped-call]


class Kernel(IPythonKernel):
    sandbox_variables: dict[str, str] | None = None

    async def execute_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        self.adopt(parent["metadata"]["sandbox_variables"])
        variables = parent["metadata"]["variables"]
        before = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        try:
            await super().execute_request(stream, ident, parent)  # type: ignore[no-untyped-call]
        finally:
            for name, value in before.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value

    def adopt(self, variables: dict[str, str]) -> None:
        """Takes on a sandbox's variables. Only changes are applied, so that what the code itself has set stays."""
        # Every sandbox of a template inherits one state. After the first code, the state may be a seed that it chose.
        if self.sandbox_variables is None:
            random.seed()
            if numpy_random := sys.modules.get("numpy.random"):
                numpy_random.seed()
        os.environ.update(variables.items() - (self.sandbox_variables or {}).items())
        self.sandbox_variables = variables


def plain_json(value: object) -> object:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return None


def columns(frame: Any) -> dict[str, object]:
    table = json.loads(frame.to_json(orient="split", date_format="iso", double_precision=15, default_handler=str))
    return {str(name): [row[index] for row in table["data"]] for index, name in enumerate(table["columns"])}


@functools.cache
def charts() -> Any:
    """The module charts.py, which imports matplotlib. It stays out of `sys.modules`, where it could hide the user's."""
    specification: Any = importlib.util.spec_from_file_location("charts", Path(__file__).with_name("charts.py"))
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


class ChartFormatter(JSONFormatter):
    def lookup(self, value: object) -> Any:
        # `for_type` will not do, since matplotlib's inline backend takes figures out of every formatter's table.
        figures = sys.modules.get("matplotlib.figure")
        if figures and isinstance(value, figures.Figure):
            return charts().describe
        raise KeyError(type(value))


def add_formats(display: Any) -> None:
    for container in (dict, list):
        display.formatters["application/json"].for_type(container, plain_json)
    kind = "application/vnd.aenv.columns+json"
    display.formatters[kind] = JSONFormatter(parent=display, format_type=kind, print_method="_repr_columns_")
    for module in ("pandas", "pandas.core.frame"):
        display.formatters[kind].for_type_by_name(module, "DataFrame", columns)
    kind = "application/vnd.aenv.chart+json"
    display.formatters[kind] = ChartFormatter(parent=display, format_type=kind, print_method="_repr_chart_")


def main() -> None:
    # This directory's modules must not hide the user's.
    del sys.path[0]
    connection_file, *options = sys.argv[1:]
    application: Any = Application.instance(kernel_class=Kernel)
    application.initialize(["-f", connection_file, "--HistoryManager.enabled=False"])
    del sys.modules["debugpy"]
    add_formats(application.shell.display_formatter)
    if "--preload" in options:
        # In a template these imports are paid for once, and their memory is shared by all its sandboxes.
        for module in ("numpy.random", "pandas", "pandas.io.formats.html", "matplotlib.pyplot"):
            importlib.import_module(module)
        charts()
    application.start()


main()
