"""The examples run as written."""

import sys
from pathlib import Path

import pytest

from harness import host


@pytest.mark.host_only
def test_the_rollout_loop_grades_each_child(server):
    assert host(sys.executable, Path(__file__).parents[2] / "examples/rollout.py") == "rewards: [1, 0, 0, 1]\n"
    assert server.json("list") == []
