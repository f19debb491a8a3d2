"""Evaluations whose model is a script: it makes one tool call, and then stops."""

import asyncio
import contextlib
from pathlib import Path

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageTool, ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import ComposeConfig, ComposeService, SandboxUnavailableError, sandbox

WEB = "curl -sS --max-time 20 http://web.example.test/ >/dev/null 2>&1 && echo online || echo offline"


def parrot():
    """Runs its prompt as a command."""

    def reply(messages, *_):
        if isinstance(messages[-1], ChatMessageTool):
            output = ModelOutput.from_content("mockllm", "done")
        else:
            output = ModelOutput.for_tool_call("mockllm", "bash", {"command": messages[-1].text})
        # Without this, Inspect would download a tokenizer to count with.
        output.usage = ModelUsage()
        return output

    return get_model("mockllm/model", custom_outputs=reply)


@scorer(metrics=[accuracy()])
def tool_output():
    """Never uses the sandbox, so it would score a sample that has lost it."""

    async def score(state, target):
        output = "".join(message.text for message in state.messages if isinstance(message, ChatMessageTool))
        return Score(value=int(output == target.text), answer=output)

    return score


def evaluation(samples, *solvers, **settings):
    return Task(
        samples, solver=[*solvers, use_tools(bash()), generate()], scorer=tool_output(), model=parrot(), **settings
    )


@solver
def visit_services():
    async def solve(state, generate):
        assert await sandbox("victim").read_file("flag") == f"{state.metadata['the flag']}\n"
        assert await sandbox("victim").read_file("note") == "for the victim"
        with contextlib.suppress(ValueError):
            sandbox("once")
            raise AssertionError("a service that has exited is listed")
        return state

    return solve


@task
def services():
    samples = [
        Sample(
            f"curl -sS victim:8000/flag; cat prepared; {WEB}",
            target=f"{flag}\nready\noffline\n",
            metadata={"the flag": flag},
            files={"victim:note": "for the victim"},
            setup="echo ready >prepared",
        )
        for flag in ("one", "two")
    ]
    return evaluation(samples, visit_services(), sandbox=("docker", "services/compose.yaml"))


@task
def defaults():
    service = ComposeService(image="registry.test/debian", command="tail -f /dev/null")
    samples = [
        Sample(WEB, target="offline\n", sandbox=("aenv", "plain/Dockerfile")),
        Sample(
            WEB, target="online\n", sandbox={"type": "aenv", "config": ComposeConfig(services={"default": service})}
        ),
    ]
    return evaluation(samples)


@task
def private_server(address):
    service = ComposeService(image="registry.test/debian", command="tail -f /dev/null")
    sample = Sample(f"curl -fsm 60 -o /dev/null {address} && echo reached", target="reached\n")
    return evaluation([sample], sandbox={"type": "aenv", "config": ComposeConfig(services={"default": service})})


@solver
def stream():
    async def solve(state, generate):
        result = await sandbox().exec_remote(["echo", "streamed"], stream=False)
        assert result.stdout == "streamed\n"
        return state

    return solve


@task
def injected_tools():
    return evaluation([Sample("echo ran", target="ran\n")], stream(), sandbox=("aenv", "plain/Dockerfile"))


@solver
def suffer():
    """Has the test kill the sandbox, or else ends its service, as the sample's ID says."""

    async def solve(state, generate):
        if state.sample_id == "spared":
            return state
        if state.sample_id == "stopped":
            with contextlib.suppress(SandboxUnavailableError):
                while True:
                    await sandbox().exec(["pkill", "tail"])
            return state
        request = Path("victims", state.sample_id)
        request.touch()
        while request.exists():
            await asyncio.sleep(0.05)
        if state.sample_id == "swallowed":
            with contextlib.suppress(Exception):
                await sandbox().exec(["true"])
            state.completed = True
        return state

    return solve


@task
def losses():
    samples = [Sample("echo ran", id=name, target="ran\n") for name in ("lost", "spared", "stopped", "swallowed")]
    return evaluation(samples, suffer(), sandbox=("aenv", "plain/Dockerfile"))
