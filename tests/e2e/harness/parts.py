"""Shares the tests among several runs of pytest: each file is run by whichever of them comes to it first."""

import itertools


def claimed(items, directory):
    """Yields the tests of each file that no other run has claimed in `directory`, and claims it only when asked."""
    for path, tests in itertools.groupby(items, lambda item: item.path):
        try:
            (directory / path.name).mkdir()
        except FileExistsError:
            continue
        yield from tests


def run(session, directory):
    # A test has to know the next one, which decides what fixtures are torn down after it.
    for item, following in itertools.pairwise(itertools.chain(claimed(session.items, directory), [None])):
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        if session.shouldfail or session.shouldstop:
            raise session.Failed(session.shouldfail or session.shouldstop)
