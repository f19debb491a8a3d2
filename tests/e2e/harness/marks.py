"""A sandbox's state as a set of marks, each kept both on its disk and in its memory. Marking twice does no harm."""

SCRIPT = """
for mark; do echo $mark >/var/tmp/$mark.mark; echo $mark >/dev/shm/$mark.mark; done
shopt -s nullglob
for place in /var/tmp /dev/shm; do for file in $place/*.mark; do read -r mark <$file; echo -n "$mark "; done; echo; done
"""


def command(sandbox_id, *marks):
    """The arguments for `aenv` that add marks, and print all."""
    return "exec", sandbox_id, "bash", "-c", SCRIPT, "mark", *map(str, marks)


def parse(output):
    disk, memory = ({int(mark) for mark in line.split()} for line in output.split("\n")[:2])
    assert disk == memory
    return frozenset(disk)


def add(server, sandbox_id, *marks):
    return parse(server.cli(*command(sandbox_id, *marks)).stdout)
