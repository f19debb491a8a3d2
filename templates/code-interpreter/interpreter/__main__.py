"""The HTTP server that E2B's code interpreter SDKs call, in front of one kernel for each context."""

import asyncio
import contextlib
import json
import os
import uuid
from typing import Any

from contexts import LANGUAGES, Context
from kernels import Cell, KernelError
from outputs import Event
from python_kernel import PythonKernel
from tornado.httpclient import AsyncHTTPClient, HTTPClientError
from tornado.iostream import StreamClosedError
from tornado.web import Application, HTTPError, RequestHandler

PORT = 49999
AGENT_URL = "http://127.0.0.1:49983"
TOKEN_HEADER = "X-Access-Token"
ALIASES = {"js": "javascript", "ts": "typescript"}


def refusal(status: int, message: str) -> HTTPError:
    return HTTPError(status, "%s", message)


class Handler(RequestHandler):
    """Reading requests and reporting errors, for every route."""

    def initialize(self, contexts: dict[str, Context], default: Context) -> None:
        self.contexts = contexts
        self.default = default

    def prepare(self) -> None:
        try:
            self.body: dict[str, Any] = json.loads(self.request.body or "{}")
        except ValueError as error:
            raise refusal(400, f"the body is not JSON: {error}") from None
        if not isinstance(self.body, dict):
            raise refusal(400, "the body must be a JSON object")
        named = (self.text("language") or "").lower()
        self.language = ALIASES.get(named, named)
        if self.language and self.language not in LANGUAGES:
            known = ", ".join(LANGUAGES)
            raise refusal(400, f"this template runs only {known}, not {named}; use commands.run for other programs")

    def text(self, name: str) -> str | None:
        value = self.body.get(name)
        if value is None or isinstance(value, str):
            return value
        raise refusal(400, f"{name} must be a string")

    def find(self, context_id: str) -> Context:
        if context_id not in self.contexts:
            raise refusal(404, f"context {context_id} was not found")
        return self.contexts[context_id]

    def reply(self, value: object) -> None:
        self.set_header("Content-Type", "application/json")
        self.finish(json.dumps(value))

    def write_error(self, status_code: int, **details: Any) -> None:
        error = details["exc_info"][1]
        is_ours = isinstance(error, HTTPError) and error.args
        self.reply({"code": status_code, "message": error.args[0] if is_ours else str(error)})


class Health(Handler):
    def get(self) -> None:
        self.reply("OK")


class Execute(Handler):
    def prepare(self) -> None:
        self.abandoned = asyncio.Event()
        super().prepare()

    def on_connection_close(self) -> None:
        if hasattr(self, "abandoned"):
            self.abandoned.set()

    async def post(self) -> None:
        sandbox_variables = await self.sandbox_variables()
        code, context_id, variables = self.text("code"), self.text("context_id"), self.body.get("env_vars") or {}
        if code is None:
            raise refusal(400, "code is missing")
        if not isinstance(variables, dict) or not all(map(is_variable, variables.items())):
            raise refusal(400, "env_vars must map names without '=' to strings, and hold no NUL")
        context = self.find(context_id) if context_id else self.default_of_language()
        if self.language not in ("", context.language):
            raise refusal(400, f"context {context.id} runs {context.language}, not {self.language}")
        self.set_header("Content-Type", "application/x-ndjson")
        await self.send(None)
        async for event in context.execute(Cell(code, sandbox_variables, variables, self.abandoned)):
            await self.send(event)

    def default_of_language(self) -> Context:
        """Other languages than Python get theirs on first use, so that they cost a template nothing."""
        if self.language in ("", self.default.language):
            return self.default
        return self.contexts.setdefault(self.language, Context(self.language, self.language, self.default.directory))

    async def send(self, event: Event | None) -> None:
        if not self.abandoned.is_set():
            self.write(json.dumps(event) + "\n" if event else "")
            with contextlib.suppress(StreamClosedError):
                await self.flush()

    async def sandbox_variables(self) -> dict[str, str]:
        """Asks the agent, because this process is older than the sandbox. The agent also checks the caller's token."""
        headers = {TOKEN_HEADER: self.request.headers.get(TOKEN_HEADER, "")}
        try:
            response = await AsyncHTTPClient().fetch(f"{AGENT_URL}/envs", headers=headers)
        except (HTTPClientError, OSError) as error:
            if isinstance(error, HTTPClientError) and error.code == 401:
                raise refusal(401, f"{TOKEN_HEADER} is missing or wrong; connect to the sandbox again") from None
            raise refusal(503, f"the sandbox's agent does not answer: {error}") from None
        return dict(json.loads(response.body))


def is_variable(item: tuple[str, object]) -> bool:
    name, value = item
    return isinstance(value, str) and name != "" and "=" not in name and "\0" not in name + value


class Contexts(Handler):
    def get(self) -> None:
        self.reply([context.describe() for context in self.contexts.values()])

    async def post(self) -> None:
        directory = os.path.join(self.default.directory, self.text("cwd") or ".")
        try:
            os.makedirs(directory, exist_ok=True)
            context = Context(str(uuid.uuid4()), self.language or self.default.language, os.path.normpath(directory))
            await context.restart()
        except (KernelError, OSError, ValueError) as error:
            raise refusal(400, f"cannot make a context in {directory}: {error}") from None
        self.contexts[context.id] = context
        self.reply(context.describe())


class Removal(Handler):
    async def delete(self, context_id: str) -> None:
        context = self.find(context_id)
        if context is self.default:
            # Code that names no context still needs somewhere to run.
            await context.stop()
        else:
            await self.contexts.pop(context_id).close()
        self.set_status(204)


class Restart(Handler):
    async def post(self, context_id: str) -> None:
        await self.find(context_id).restart()
        self.set_status(204)


async def serve() -> None:
    default = Context("default", "python", os.getcwd())
    default.kernel = await PythonKernel.start(default.directory, preload=True)
    state = {"contexts": {default.id: default}, "default": default}
    application = Application(
        [
            ("/health", Health, state),
            ("/execute", Execute, state),
            ("/contexts", Contexts, state),
            ("/contexts/([^/]+)", Removal, state),
            ("/contexts/([^/]+)/restart", Restart, state),
        ]
    )
    application.listen(PORT)
    await asyncio.Event().wait()


asyncio.run(serve())
