"""A Compose project on this machine, and the request that starts it."""

import asyncio
import json
import re
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..client import Client
from ..errors import Unavailable
from . import program

# How many seconds the sending of a project's files waits for a server that is out of reach.
PATIENCE = 120
RETRY_DELAY = 2


def literal(text: str) -> str:
    """Text that stays as it is when it is put in a Compose file, whose values are interpolated."""
    return text.replace("$", "$$")


def to_yaml(document: Mapping[str, Any]) -> str:
    """JSON is YAML, except that YAML refuses or changes some bare characters, and cannot escape one as a pair."""
    text = json.dumps(document, ensure_ascii=False)
    return re.sub("[^ -~]", lambda found: f"\\U{ord(found[0]):08x}", text)


@dataclass(frozen=True)
class Project:
    # Where relative paths start.
    directory: Path
    # Each is the path of a Compose file, or the text of one. Later ones are merged over earlier ones.
    files: Sequence[Path | str]
    # What is interpolated, over this process's own variables.
    variables: Mapping[str, str] = field(default_factory=dict)
    # The size of the whole sandbox. By default it follows from the services' limits.
    cpus: int | None = None
    memory_mib: int | None = None
    # Whether the first start in this process runs every step of the builds again.
    rebuilds: bool = False

    async def read(self) -> dict[str, Any]:
        """Checks the files, and gives them as one document, with absolute paths and with every scalar as text."""
        return await self._run("config", {})

    async def prepare(self, client: Client) -> dict[str, Any]:
        """Sends the server whatever files it lacks, and gives the request for `/sandboxes-compose`."""
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                request = await self._run("prepare", program.login(client))
            except Unavailable:
                if time.monotonic() >= deadline:
                    raise
                await asyncio.sleep(RETRY_DELAY)
            else:
                return request | {"cpuCount": self.cpus, "memoryMB": self.memory_mib}

    async def _run(self, command: str, login: Mapping[str, str]) -> dict[str, Any]:
        arguments = ["compose", command, f"--project-directory={self.directory}"]
        with tempfile.TemporaryDirectory(prefix="aenv-") as scratch:
            # As variables of the process, a task's PATH or HTTPS_PROXY would steer the program itself. As arguments,
            # its secrets could be read by any user of this machine.
            variables = Path(scratch, "variables.json")
            variables.write_text(json.dumps(dict(self.variables)), encoding="utf-8")
            arguments.append(f"--env-json={variables}")
            for number, file in enumerate(self.files):
                if isinstance(file, Path):
                    path = file.absolute()
                else:
                    path = Path(scratch, f"generated-{number}.yaml")
                    path.write_text(file, encoding="utf-8")
                arguments.append(f"--file={path}")
            return dict(json.loads(await program.run(arguments, login)))
