"""`aenv-docker`, a stand-in for the four `docker` commands that mini-swe-agent runs."""

import argparse
import asyncio
import contextlib
import os
import re
import signal
import sys
from typing import NoReturn

from . import containers
from .client import Client
from .command import Stream
from .errors import AenvError, CannotStart, RequestError, SandboxLost
from .sandbox import LONGEST_TIMEOUT, OFFLINE

# Docker's codes for a failure of its own, and for a command that cannot be run.
FAILURE = 125
CANNOT_RUN = 126
# mini-swe-agent kills a call after 30 s by default and blames the command, so an outage must be reported before that.
EXEC_WAIT = 15
SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
MEBIBYTES = {"m": 1, "g": 1024}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RequestError(f"{message}; see `{self.prog} --help`")


def variable(text: str) -> dict[str, str]:
    """As in Docker, a name alone passes this process's own variable on, if it has one."""
    name, equals, value = text.partition("=")
    if equals:
        return {name: value}
    return {name: os.environ[name]} if name in os.environ else {}


def memory(text: str) -> int:
    found = re.fullmatch(r"(\d+)([mg])b?", text.lower())
    if not found:
        raise argparse.ArgumentTypeError("write a size like 512m or 4g")
    return int(found[1]) * MEBIBYTES[found[2]]


def sleep_seconds(command: list[str]) -> float:
    if command == ["sleep", "infinity"]:
        return LONGEST_TIMEOUT
    found = re.fullmatch(r"sleep (\d+(?:\.\d+)?)([smhd]?)", " ".join(command))
    if not found:
        raise RequestError("the command must be like `sleep 2h`, which says how long the sandbox lives")
    return float(found[1]) * SECONDS[found[2]]


def parser() -> Parser:
    top = Parser(prog="aenv-docker", description=__doc__)
    verbs = top.add_subparsers(dest="verb", required=True)

    run = verbs.add_parser("run", help="start a sandbox, and print its ID", allow_abbrev=False)
    run.add_argument("-d", "--detach", action="store_true", required=True)
    run.add_argument("--rm", action="store_true", help="a sandbox is always removed when it ends")
    run.add_argument("--name", help="becomes its metadata `name`")
    run.add_argument("--network", choices=["none", "bridge"], default="bridge")
    run.add_argument("--cpus", type=int)
    run.add_argument("-m", "--memory", type=memory)

    execute = verbs.add_parser("exec", help="run a command in a sandbox", allow_abbrev=False)
    for verb, target in ((run, "image"), (execute, "id")):
        verb.add_argument("-w", "--workdir")
        verb.add_argument("-e", "--env", type=variable, action="append", default=[])
        verb.add_argument(target)
        verb.add_argument("command", nargs=argparse.REMAINDER)

    verbs.add_parser("stop", help="delete a sandbox").add_argument("id")
    remove = verbs.add_parser("rm", help="delete a sandbox")
    remove.add_argument("-f", "--force", action="store_true", required=True)
    remove.add_argument("id")
    return top


def variables(arguments: argparse.Namespace) -> dict[str, str]:
    return {name: value for pair in arguments.env for name, value in pair.items()}


async def run(arguments: argparse.Namespace) -> int:
    labels = {"name": arguments.name, "workdir": arguments.workdir}
    async with Client() as client:
        sandbox = await containers.create(
            client,
            arguments.image,
            env=variables(arguments),
            metadata={name: value for name, value in labels.items() if value},
            timeout=sleep_seconds(arguments.command),
            cpus=arguments.cpus,
            memory_mib=arguments.memory,
            network=OFFLINE if arguments.network == "none" else None,
        )
        try:
            if arguments.workdir:
                await containers.make_workdir(sandbox, arguments.workdir)
        except BaseException:
            await sandbox.delete()
            raise
    print(sandbox.id)
    return 0


def write(stream: Stream, data: bytes) -> None:
    file = sys.stdout.buffer if stream == "stdout" else sys.stderr.buffer
    file.write(data)
    file.flush()


async def execute(arguments: argparse.Namespace) -> int:
    async with Client(wait=EXEC_WAIT) as client:
        sandbox = await client.connect(arguments.id)
        cwd = arguments.workdir or (await sandbox.info())["metadata"].get("workdir")
        try:
            result = await containers.run(
                sandbox, arguments.command, cwd=cwd, env=variables(arguments), on_output=write, max_output=0
            )
        except CannotStart as error:
            report(error)
            return CANNOT_RUN
    return result.exit_code


async def delete(arguments: argparse.Namespace) -> int:
    async with Client() as client:
        with contextlib.suppress(SandboxLost):
            await (await client.connect(arguments.id)).delete()
    print(arguments.id)
    return 0


def report(error: AenvError) -> None:
    print(f"aenv-docker: {error}", file=sys.stderr, flush=True)


def main() -> int:
    verb = None
    try:
        arguments = parser().parse_args()
        verb = arguments.verb
        return asyncio.run({"run": run, "exec": execute, "stop": delete, "rm": delete}[verb](arguments))
    except AenvError as error:
        report(error)
        if verb == "exec":
            # A command can exit with any code, but only this can give the caller a negative one.
            signal.signal(signal.SIGUSR1, signal.SIG_DFL)
            signal.raise_signal(signal.SIGUSR1)
        return FAILURE
