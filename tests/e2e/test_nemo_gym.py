"""NeMo Gym, as published, with our provider."""

import pytest

from harness.agents import run_checks


@pytest.mark.long
@pytest.mark.host_only
def test_nemo_gym_loads_the_provider_and_drives_it(server, registry, tmp_path):
    run_checks("nemo_checks.py", server, tmp_path, REGISTRY=registry.image(""))
    assert server.json("list") == []
