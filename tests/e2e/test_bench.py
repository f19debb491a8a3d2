"""Each benchmark runs to its end, at its smallest size. What it measures decides nothing here."""

import json
import os
import re
import subprocess

import pytest

from harness import PATIENCE, images, s3
from harness.server import binary

pytestmark = [pytest.mark.host_only, pytest.mark.timeout(10 * PATIENCE)]

# The quickest that has a server, guests and a baseline, so it stands for the others in every run.
QUICK = "start"
SLOW = [
    "resume --generations=2 --at-once=2",
    "pause --changed=33 --freed=16 --written=16",
    "fork",
    "images --images=2",
    "dataset --images=10",
    "checkpoint --sandboxes=2",
    "work --touched=16 --files=10",
    "density --sandboxes=2",
    "idle",
    "burst",
    "convert",
    "catalog --templates=2000",
    "cluster --nodes=11 --starts=16",
]
COUNTED = ["start", "resume", "pause", "images", "work"]


def assert_reports(name, *arguments):
    report = json.loads(subprocess.check_output([binary(), "bench", name, "--json", "--samples=1", *arguments]))
    assert report["benchmark"] == name
    values = [it["ratio"] for it in report["comparisons"]] + [it["value"] for it in report["bounds"]]
    assert values
    # What is not a number comes out as null.
    assert None not in values, report
    return report


def on_base_image(server):
    return ["--home", server.home, "--image", os.environ["AENV_TEST_IMAGE"]]


@pytest.mark.parametrize("command", [QUICK, *(pytest.param(it, marks=pytest.mark.long) for it in SLOW)])
def test_a_benchmark_of_the_server_reports(new_server, command):
    report = assert_reports(*command.split(), *on_base_image(new_server))
    assert report["host"]["guests"]["engine"]
    if report["benchmark"] in COUNTED:
        assert any(it["fuseRoundTrips"] > 0 for it in report["counts"]), report
        assert any(it["bytesCopied"] > 0 and it["hostCpuMs"] > 0 for it in report["counts"]), report


@pytest.mark.long
def test_the_benchmark_of_a_cold_start_reports(new_server):
    assert_reports("cold", "--minio", s3.program(), *on_base_image(new_server))


@pytest.mark.long
def test_the_benchmark_of_a_saved_project_reports_podman_too(new_server):
    report = assert_reports("compose", "--images", images.BUILT, *on_base_image(new_server))
    assert report["notRun"] == []


@pytest.mark.long
@pytest.mark.parametrize("name", ["layers", "disk"])
def test_a_benchmark_of_storage_reports(name):
    assert_reports(name, "--size=16")


@pytest.mark.long
def test_all_writes_one_report(new_server):
    command = [binary(), "bench", "all", "start", "cold", "--markdown", "--samples=1", "--minio=/no/minio"]
    report = subprocess.check_output([*command, *on_base_image(new_server)], text=True)
    assert re.search(r"^\| Disk transport \| (FUSE|ublk) \|$", report, re.MULTILINE), report
    assert "| cold | not run: MinIO is not installed" in report
    assert "| request to first result, pools off |" in report


@pytest.mark.long
def test_all_goes_on_after_a_benchmark_fails(new_server):
    command = [binary(), "bench", "all", "start", "layers", "--json", "--samples=1", "--image=/no/image.tar"]
    result = subprocess.run([*command, "--home", new_server.home], stdout=subprocess.PIPE, check=False)
    assert result.returncode == 1
    start, layers = json.loads(result.stdout)["benchmarks"]
    assert start["status"] == "failed"
    assert "there is no image" in start["reason"]
    assert layers["status"] == "ran"
    assert layers["report"]["comparisons"]


def test_help_shows_only_the_settings_that_a_benchmark_honours():
    def help_of(name):
        # A hidden flag is still accepted.
        return subprocess.check_output([binary(), "bench", name, "--listen=127.0.0.1:1", "--help"], text=True)

    start = help_of("start")
    assert "--hypervisor" in start
    assert "--listen" not in start
    assert "--memory-limit" not in start
    assert "--memory-limit <SIZE>" in help_of("density")
