"""Shares the tests among several runs of pytest: each file is run by whichever of them comes to it first."""

import itertools

# These go first, so that no run starts one when the others are about to finish. The rest follow by name.
LONGEST = [
    "test_cluster.py",
    "test_failover.py",
    "test_volumes.py",
    "test_bench.py",
    "test_snapshots.py",
    "test_recovery.py",
    "test_chaos.py",
    "test_density.py",
    "test_faults.py",
    "test_stuck.py",
    "test_builds.py",
    "test_secrets.py",
    "test_teams.py",
    "test_store.py",
    "test_inspect.py",
    "test_episodes.py",
    "test_streams.py",
    "test_model.py",
    "test_code_interpreter.py",
]


def longest_first(items):
    """Keeps the order of the tests within each file."""
    ranks = {name: rank for rank, name in enumerate(LONGEST)}
    return sorted(items, key=lambda item: (ranks.get(item.path.name, len(ranks)), item.path))


def claimed(items, directory):
    """Yields the tests of each file that no other run has claimed in `directory`, and claims it only when asked."""
    for path, tests in itertools.groupby(items, lambda item: item.path):
        try:
            (directory / path.name).mkdir()
        except FileExistsError:
            continue
        yield from tests


def run(session, directory):
    tests = claimed(longest_first(session.items), directory)
    # A test has to know the next one, which decides what fixtures are torn down after it.
    for item, following in itertools.pairwise(itertools.chain(tests, [None])):
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        if session.shouldfail or session.shouldstop:
            raise session.Failed(session.shouldfail or session.shouldstop)
