"""What a server asks of its host, what it does about that, and what `aenv doctor` finds."""

import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from e2b import Sandbox

from harness import PATIENCE, catalog, host, isolation, needs_firecracker
from harness.guest import background, create, run
from harness.server import assert_refused, binary


def deep_doctor(server, firewall, *arguments):
    """Runs it on a host of its own, and checks that it leaves that host as it was."""
    state = "nft --stateless list ruleset 2>/dev/null; ip link; ls $AENV_HOME"
    script = f'ip link set lo up; {firewall}; before=$({state}); "$@"; echo $?; [ "$before" = "$({state})" ]'
    command = [binary(), "doctor", "--deep", *arguments]
    output = host("unshare", "--net", "sh", "-c", script, "sh", *command, env=os.environ | {"AENV_HOME": server.home})
    *report, code = output.splitlines()
    report = json.loads("".join(report))
    assert int(code) == (0 if report["ready"] else 1)
    return report, {check["name"]: check for check in report["checks"]}


def test_the_deep_doctor_takes_a_sandbox_through_its_life_behind_a_firewall(new_server):
    report, checks = deep_doctor(new_server, "iptables -P FORWARD DROP")
    assert report["ready"], report
    assert "the server will let" in checks["network"]["detail"]
    steps = ["server", "template", "start", "files", "egress", "pause", "resume", "fork"]
    assert [(check["name"], check["status"]) for check in report["checks"][-8:]] == [(step, "ok") for step in steps]


@pytest.mark.long
@pytest.mark.host_only
def test_the_deep_doctor_names_the_step_that_fails(new_server):
    report, checks = deep_doctor(new_server, "iptables -A FORWARD -j REJECT", "--prepare-host=false")
    assert (checks["egress"]["status"], "pause" in checks) == ("error", False)
    assert "iptables -I FORWARD -i aenv+ -j ACCEPT" in checks["network"]["detail"]
    assert re.search("WARN.*refuses forwarded traffic", report["log"])

    # This is its own stand-in for the internet, at a port that is not open.
    _, checks = deep_doctor(new_server, "true", "--reach=192.0.2.254:1")
    assert (checks["egress"]["status"], checks["internet"]["status"]) == ("ok", "error")
    assert "refuses port 1" in checks["internet"]["detail"]


def test_hypervisors_are_small_and_are_the_oom_killers_first_choice(server, sandbox):
    _, hypervisor = server.machine_of(sandbox.sandbox_id)
    assert int(re.search(r"FDSize:\s+(\d+)", Path(f"/proc/{hypervisor}/status").read_text())[1]) <= 2048
    assert int(Path(f"/proc/{hypervisor}/oom_score_adj").read_text()) == 1000
    assert int(Path(f"/proc/{server.process.pid}/oom_score_adj").read_text()) < 1000


@pytest.mark.host_only
def test_the_listener_and_the_tmpfs_have_room_for_a_burst(server):
    backlog = int(host("ss", "--no-header", "--listening", "--tcp", "--numeric", f"sport = {server.port}").split()[2])
    assert backlog == min(4096, int(Path("/proc/sys/net/core/somaxconn").read_text()))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert shutil.disk_usage(server.home / "run").total == memory


@pytest.mark.host_only
def test_a_kernel_that_was_set_up_under_a_strict_umask_is_found_and_mended(new_server):
    guest = new_server.home / "guest"
    original = guest.resolve()
    guest.unlink()
    guest.mkdir()
    for name in ("release", "modules.img", "boot-modules"):
        (guest / name).symlink_to(original / name)
    (guest / "vmlinux").write_bytes(b"\x7fELF")
    (guest / "vmlinux").chmod(0o640)

    def finding():
        doctor = subprocess.run([binary(), "doctor", "--home", new_server.home], capture_output=True, check=False)
        return next(check for check in json.loads(doctor.stdout)["checks"] if check["name"] == "guest kernel")

    assert "cannot read it" in finding()["detail"]
    host(binary(), "setup", "--home", new_server.home)
    assert finding()["status"] == "ok"


@pytest.mark.host_only
def test_wrong_host_settings_are_refused_and_a_reserve_is_kept(server, new_server):
    def serve(*arguments):
        return subprocess.run([*new_server.serve_command(), *arguments], capture_output=True, text=True, check=False)

    server.stop()
    before = isolation.footprint()
    assert_refused(serve("--deny-ranges=192.0.2.0/24,fd00::/8"), '"fd00::/8" is not an IPv4 address')
    assert_refused(serve("--sandbox-range=192.168.0.0/16"), "sandbox_range must cover")
    assert_refused(serve("--disk-reserve=120%"), "disk_reserve", "below 100")
    assert_refused(serve("--cpu-template=t2"), "portable, host, x86-64-v3 or a file")
    assert_refused(serve("--cpu-template=x86-64-v3", "--hypervisor=emulated"), "has no CPU templates")
    assert isolation.footprint() == before

    new_server.start().crash()
    assert_refused(serve("--sandbox-range=198.19.0.0/16"), "outside sandbox_range; run `aenv stop`")
    new_server.stop()

    with server.configured(AENV_DISK_RESERVE="200TiB", AENV_QUEUE_TIMEOUT="0"):
        assert "disk" in server.api("POST", "/v2/sandboxes", 429, json={"templateID": "base"}).json()["message"]


@pytest.mark.skipif(
    os.environ.get("AENV_TEST_LAB") != "1", reason="changes the kernel's settings, so it needs the lab and Firecracker"
)
def test_the_kernel_is_prepared_and_put_back(server, new_server):
    server.stop()
    Path("/sys/fs/cgroup/cgroup.subtree_control").write_text("+memory")
    with isolation.memory_cgroup(4 << 30) as pod:
        low = {Path("/proc/sys/vm/max_map_count"): 65530, pod.directory / "memory.oom.group": 1}
        # Only the host's first network namespace can change this one.
        tracking = Path("/proc/sys/net/netfilter/nf_conntrack_max")
        if tracking.stat().st_mode & 0o200:
            low[tracking] = 4096
        usual = {path: path.read_text() for path in low}
        for path, value in low.items():
            path.write_text(str(value))

        def values():
            return {path: int(path.read_text()) for path in low}

        host("modprobe", "--remove", "ublk_drv")
        try:
            new_server.start("--prepare-host=false", "--disk-transport=auto", within=pod)
            assert (values(), Path("/dev/ublk-control").exists()) == (low, False)
            for warning in ("sysctl -w vm.max_map_count=1048576", "memory.oom.group is 1"):
                assert warning in new_server.log.read_text()
            new_server.stop()

            new_server.start("--disk-transport=ublk", within=pod)
            mappings, oom_group, *tracked = values().values()
            assert (mappings, oom_group) == (1 << 20, 0)
            assert all(limit > 500_000 for limit in tracked)
            assert Path("/sys/module/ublk_drv/parameters/ublks_max").read_text() == "4096\n"
            new_server.stop()
            assert values() == low
        finally:
            host("modprobe", "ublk_drv")
            for path, value in usual.items():
                path.write_text(value)


@needs_firecracker
def test_a_guest_keeps_the_cpu_that_it_booted_with(server):
    def flags(sandbox):
        return set(run(sandbox, "grep -m1 ^flags /proc/cpuinfo").split())

    def recorded(sandbox):
        sandbox.pause()
        manifest = catalog.manifest(server, server.snapshot_of(sandbox.sandbox_id))
        return manifest["memory"]["host"]

    newer = {"adx", "rdseed"}
    sandbox = create()
    assert flags(sandbox) >= newer
    assert re.fullmatch(r"[\d.]+\S*\+cpu-\d+-\d+\.tsc-\d+", recorded(sandbox)["engine_version"])

    server.terminate()
    server.start("--cpu-template=x86-64-v3")
    assert flags(sandbox.connect()) >= newer
    assert set(recorded(sandbox)["cpu_features"]) >= newer
    server.api(
        "POST", f"/v2/sandboxes/{sandbox.sandbox_id}/connect", 201, json={"memory": False, "timeout": 10 * PATIENCE}
    )

    # The next server has no template, and must not record that this guest may use all that the host has.
    server.restart()
    shown = flags(sandbox)
    assert "avx2" in shown
    assert not shown & newer
    assert set(recorded(sandbox)["cpu_features"]) <= shown


@needs_firecracker
def test_a_programs_clock_does_not_run_while_its_machine_waits_in_the_pool(server, sandbox):
    def uptime(sandbox):
        return float(run(sandbox, "cat /proc/uptime").split()[0])

    background(sandbox, "sleep infinity").disconnect()
    began = time.monotonic()
    before = uptime(sandbox)
    snapshot = sandbox.create_snapshot().snapshot_id
    running_time = time.monotonic() - began
    try:
        for _ in range(2):
            create(snapshot).kill()
        server.settle()
        time.sleep(running_time + 10)

        began = time.monotonic()
        reply = server.api("POST", "/v2/sandboxes", 201, json={"templateID": snapshot, "timeout": 10 * PATIENCE})
        assert "launch" not in reply.headers["server-timing"], "it did not come from the pool"
        after = uptime(Sandbox.connect(reply.json()["sandboxID"], request_timeout=PATIENCE))
        running_time += time.monotonic() - began
        assert after - before <= running_time + 1
    finally:
        server.cli("snapshot", "delete", snapshot)


@pytest.mark.host_only
def test_a_pod_is_told_of_a_cluster_address_that_sandboxes_may_reach(new_server):
    def network_finding(*arguments):
        command = [binary(), "doctor", "--home", new_server.home, *arguments]
        in_pod = os.environ | {"KUBERNETES_SERVICE_HOST": "203.0.113.1"}
        report = json.loads(subprocess.run(command, env=in_pod, capture_output=True, check=False).stdout)
        return next(check["detail"] for check in report["checks"] if check["name"] == "network")

    assert "is at 203.0.113.1" in network_finding()
    assert "203.0.113.1" not in network_finding("--deny-ranges=203.0.113.0/24")
