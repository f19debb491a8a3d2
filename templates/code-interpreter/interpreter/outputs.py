"""From Jupyter's messages to the lines of the reply."""

import re
import time
from typing import Any

Message = dict[str, Any]
Event = dict[str, Any]

FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "application/vnd.aenv.columns+json": "data",
    "application/vnd.aenv.chart+json": "chart",
}
COLOUR = re.compile(r"\x1b\[[0-9;]*m")
QUOTED = re.compile(r"""(['"])((?:\\.|(?!\1)[^\\])*)\1""")


def translate(message: Message) -> Event | None:
    content = message["content"]
    match message["msg_type"]:
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
        case "stream":
            return stream(content["name"], content["text"])
        case "execute_result" | "display_data" | "update_display_data" as kind:
            return result(content["data"], is_main=kind == "execute_result")
        case "error":
            return failure(content["ename"], content["evalue"], COLOUR.sub("", "\n".join(content["traceback"])))
    return None


def stream(name: str, text: str) -> Event:
    return {"type": name, "text": text, "timestamp": time.time_ns()}


def failure(name: str, value: str, traceback: str) -> Event:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def result(data: dict[str, Any], is_main: bool) -> Event:
    event = {FORMATS[kind]: value for kind, value in data.items() if kind in FORMATS}
    # The SDKs' users expect a string without the quotes of its repr.
    if isinstance(event.get("text"), str) and (quoted := QUOTED.fullmatch(event["text"])):
        event["text"] = quoted[2]
    if extra := {kind: value for kind, value in data.items() if kind not in FORMATS}:
        event["extra"] = extra
    return {"type": "result", "is_main_result": is_main, **event}
