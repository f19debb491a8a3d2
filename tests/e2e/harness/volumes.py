"""Volumes: making them, and keeping a set of marks in one. Marking twice does no harm.

A mark is a file that its sandbox leaves unsynced, so only a save that has the guest flush its cache keeps it.
"""

PATH = "/volume"
SCRIPT = f"""
for mark; do echo $mark >{PATH}/$mark.mark || exit; done
shopt -s nullglob
for file in {PATH}/*.mark; do read -r mark <$file; echo -n "$mark "; done
"""


def flag(name, read_only=False):
    """The arguments for `aenv start` that mount a volume where its marks are looked for."""
    return "--volume", f"{PATH}={name}{':ro' if read_only else ''}"


def command(sandbox_id, *marks):
    """The arguments for `aenv` that add marks, and print all."""
    return "exec", sandbox_id, "bash", "-c", SCRIPT, "mark", *map(str, marks)


def parse(output):
    return frozenset(int(mark) for mark in output.split())


def add(server, sandbox_id, *marks):
    """Adds marks through a sandbox, and returns all that it sees."""
    return parse(server.cli(*command(sandbox_id, *marks)).stdout)


def content(server, volume, method, resource, path, expect=None, params=None, **options):
    """A call on a volume's files. `volume` is what `aenv volume create` or `inspect` printed."""
    headers = {"Authorization": f"Bearer {volume['token']}", **options.pop("headers", {})}
    route = f"/volumecontent/{volume['volumeID']}/{resource}"
    response = server.request(method, route, params={"path": path, **(params or {})}, headers=headers, **options)
    assert expect in (None, response.status_code), f"{method} {path}: {response.status_code} {response.text}"
    return response


def read(server, name):
    """The marks that the content routes show: a running writer's, or else those that were last saved."""
    volume = server.json("volume", "inspect", name)
    files = [entry["path"] for entry in content(server, volume, "GET", "dir", "/", 200).json()]
    return parse(" ".join(content(server, volume, "GET", "file", path, 200).text for path in files))


def delete_all(server):
    """The sandboxes that have them must be gone."""
    for volume in server.api("GET", "/volumes", 200).json():
        server.api("DELETE", f"/volumes/{volume['volumeID']}", 204)
