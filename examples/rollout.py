"""A rollout loop: prepare a task once, fork it into a group, let a policy act in each child, and grade them.

Run it with E2B_API_URL, E2B_SANDBOX_URL and E2B_API_KEY set, as scripts/quickstart prints them.
"""

from concurrent.futures import ThreadPoolExecutor

from e2b import CommandExitException, Sandbox

BROKEN = "add() { echo $(($1 - $2)); }\n"
GRADER = '. ./add.sh && [ "$(add 2 3)" = 5 ] && [ "$(add 2 2)" = 4 ]'
# A model would write these.
ATTEMPTS = [
    "sed -i 's/ - / + /' add.sh",
    "sed -i 's/ - / * /' add.sh",
    "rm add.sh",
    "echo 'add() { expr $1 + $2; }' >add.sh",
]


def episode(child: Sandbox, action: str) -> int:
    """Only the grader's verdict is a reward. Any other failure is raised, so that it never counts as a zero."""
    with child:
        child.commands.run(action)
        try:
            child.commands.run(GRADER)
        except CommandExitException:
            return 0
        return 1


def main() -> None:
    with Sandbox.create(allow_internet_access=False) as prepared:
        prepared.files.write("add.sh", BROKEN)
        group: list[Sandbox] = []
        for child in prepared.fork(count=len(ATTEMPTS)):
            if isinstance(child, Exception):
                raise child
            group.append(child)
    with ThreadPoolExecutor() as threads:
        print("rewards:", list(threads.map(episode, group, ATTEMPTS)))


if __name__ == "__main__":
    main()
