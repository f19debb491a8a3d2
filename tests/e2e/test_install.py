"""The package and the tarball, each on a host that has systemd and no checkout: a container."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import PATIENCE, host, images, is_listening, wait_for
from harness.containers import PODMAN, container
from harness.server import binary

pytestmark = [pytest.mark.host_only, pytest.mark.long]

ROUTES = {
    "package": ("dpkg -i /packages/*.deb", "dpkg -r aenv"),
    "tarball": ("tar xf /packages/*.tar.gz && aenv-*/scripts/install.sh", "aenv-*/scripts/install.sh --uninstall"),
}


@pytest.fixture(scope="module")
def packages(workspace):
    script = Path(__file__).parents[2] / "scripts/package"
    host(script, workspace / "packages", env=os.environ | {"AENV_BINARY": binary()})
    host("sha256sum", "--check", "SHA256SUMS", cwd=workspace / "packages")
    return workspace / "packages"


@pytest.fixture(scope="module")
def mirror(registry):
    """Has the test image as Docker Hub's `ubuntu:22.04`."""
    images.skopeo_copy(f"oci:{registry.layout.directory}:debian", f"docker://{registry.address}/library/ubuntu:22.04")
    return registry.address


def shell(name, script, stdin=""):
    return host(PODMAN, "exec", "--interactive", name, "bash", "-ec", script, input=stdin).strip()


def quick_start(name):
    shell(name, "cat /var/lib/aenv/secrets/api-key | aenv auth")
    shell(name, "aenv pull ubuntu:22.04 --name ubuntu")
    assert shell(name, "aenv start ubuntu", stdin="echo $((6 * 7))\n") == "42"


def boot(name):
    command = [PODMAN, "exec", name, "systemctl", "is-system-running", "--wait"]
    wait_for(lambda: subprocess.run(command, capture_output=True, check=False).stdout == b"running\n", "systemd")


@pytest.fixture
def machine(packages, mirror):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home:
        Path(home, "guest").symlink_to("/usr/share/aenv/guest")
        Path(home, "config.toml").write_text(f'registry_mirror = "{mirror}"\nhypervisor = "emulated"\n')
        volumes = [f"--volume={packages}:/packages:ro", f"--volume={home}:/var/lib/aenv"]
        with container("aenv-test-host", None, "--privileged", "--systemd=always", *volumes) as name:
            boot(name)
            try:
                yield name
            finally:
                print(shell(name, "journalctl --no-pager -n 100"))
                host(PODMAN, "stop", f"--time={PATIENCE}", name)


@pytest.mark.timeout(10 * PATIENCE)
@pytest.mark.parametrize("route", ROUTES)
def test_a_sandbox_outlasts_an_upgrade_a_crash_a_reboot_and_a_removal(machine, route):
    install, remove = ROUTES[route]
    shell(machine, install)
    quick_start(machine)
    sandbox = shell(machine, "aenv start ubuntu -d --timeout 1h -o table")
    shell(machine, f"aenv exec {sandbox} sh -c 'echo remembered >/dev/shm/mark'")

    def check(state):
        assert f'"state": "{state}"' in shell(machine, f"aenv inspect {sandbox}")
        assert shell(machine, f"aenv exec {sandbox} cat /dev/shm/mark") == "remembered"

    def server():
        return shell(machine, "systemctl show --value -p MainPID -p SubState aenv").split()

    first = server()
    shell(machine, install)
    second = server()
    assert second != first
    check("running")
    shell(machine, "systemctl kill --kill-who=main --signal=KILL aenv")
    wait_for(lambda: (now := server()) != second and "running" in now, "systemd to start it again")
    check("running")

    host(PODMAN, "stop", f"--time={PATIENCE}", machine)
    host(PODMAN, "start", machine)
    boot(machine)
    check("paused")

    shell(machine, remove)
    assert shell(machine, "set +e; type -p aenv; pgrep 'aenv|qemu|^exe$'; grep /var/lib/aenv/ /proc/mounts; true") == ""
    shell(machine, install)
    check("paused")


def test_the_packages_completion_asks_the_command(packages, tmp_path):
    [package] = packages.glob("*.deb")
    host("dpkg-deb", "--extract", package, tmp_path)
    script = (tmp_path / "usr/share/bash-completion/completions/aenv").read_text()
    assert script.strip() == host(binary(), "completion", "bash").strip()


def test_the_client_installs_alone(machine):
    shell(machine, "tar xf /packages/*.tar.gz && aenv-*/scripts/install.sh --cli && aenv-*/scripts/install.sh --cli")
    assert shell(machine, "aenv --version; systemctl list-unit-files --no-legend 'aenv*' || true").split()[0::2] == [
        "aenv"
    ]


def test_one_command_runs_the_server_in_a_container(mirror):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home:
        options = ["--privileged", "--volume=/dev:/dev", f"--volume={home}:/var/lib/aenv"]
        with container("aenv-test", None, *options, hypervisor="emulated", registry_mirror=mirror) as name:
            wait_for(lambda: is_listening(8000), "the server")
            quick_start(name)
            host(PODMAN, "stop", f"--time={PATIENCE}", name)
            host(PODMAN, "start", name)
            wait_for(lambda: is_listening(8000), "the next server")
            assert '"state": "paused"' in shell(name, "aenv list")
            host(PODMAN, "stop", f"--time={PATIENCE}", name)
