"""Who may do what: keys, tokens, registries, and what a hypervisor can reach."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from harness import PATIENCE
from harness.guest import create, run
from harness.leaks import unless_gone
from harness.server import assert_refused

CRATES = Path(__file__).parents[2] / "crates"
# The console's files hold no data, and an upload's URL carries a ticket in place of the key.
KEYLESS = {
    "/health": 204,
    "/ready": 204,
    "/console": 308,
    "/console/": 200,
    "/console/{file}": 404,
    "/uploads/{hash}": 403,
}


def found(pattern, files):
    return sorted({match for file in CRATES.glob(files) for match in re.findall(pattern, file.read_text())})


@pytest.mark.host_only
def test_every_route_refuses_no_key_a_wrong_key_and_another_sandboxes_token(server, sandbox):
    """The routes are read from the OpenAPI document and the source, so that a new one cannot be left out."""
    other = server.api("POST", "/v2/sandboxes", 201, json={}).json()["envdAccessToken"]
    routes = [
        *found(r'(?:Get|Post|Put|Delete|Any) "(/[^"]*)"', "gateway/src/api/routes.rs"),
        *server.api("GET", "/openapi.json").json()["paths"],
        "/running",
        "/sandboxes/{id}/arrive",
        "/no/such/route",
    ]
    assert set(KEYLESS) < set(routes)
    for route in routes:
        path = re.sub(r"{.*?}", "base", route.replace("{id}", sandbox.sandbox_id))
        for method in ("GET", "POST", "PUT", "DELETE"):
            for headers in ({}, {"X-API-Key": "e2b_" + "0" * 40}, {"X-API-Key": other, "X-Access-Token": other}):
                # An upload's URL is signed, but asking for one takes a key.
                is_keyless = route in KEYLESS and (method == "PUT" or route != "/uploads/{hash}")
                expected = (KEYLESS[route], 405) if is_keyless else (401,)
                # A volume's files take the volume's token, which only the methods that they have ask for.
                if route.startswith("/volumecontent/"):
                    expected = (401, 405)
                assert server.request(method, path, headers=headers).status_code in expected, (method, route)

    paths = found(r'pub const \w+: &str = "(/[^"]+)"', "api/src/**/*.rs")
    assert len(paths) > 20
    for path in set(paths) - {"/health"}:
        for method in ("GET", "POST"):
            for token in (None, "0" * 64, other, server.key):
                reply = server.agent(sandbox.sandbox_id, token, method, path, {"aenv-control": "1"}, json={})
                assert reply.status_code == 401, (method, path)
    assert run(sandbox, "echo unharmed") == "unharmed"


@pytest.mark.host_only
def test_keys_rotate_without_a_restart_and_are_kept_only_as_digests(new_server):
    server = new_server.start()
    first, made = server.key, server.json("key", "create", "--name", "trainer")
    new = {"AENV_API_KEY": made["key"]}
    assert [(key["id"], key["name"]) for key in server.json("key", "list", env=new)][1:] == [(made["id"], "trainer")]
    server.cli("key", "revoke", "server", env=new)
    assert_refused(server.cli("key", "revoke", made["id"], env=new, check=False), "last key")
    assert_refused(server.cli("key", "revoke", "absent", env=new, check=False), "absent", "key list")
    for _ in range(2):
        assert_refused(server.cli("ls", check=False), "revoked")
        assert server.json("ls", env=new) == []
        server.restart()

    files = [Path(top, name) for top, _, names in os.walk(server.directory) for name in names]
    files = [path for path in files if path.is_file() and path.parent.name != "cache"]
    holders = {first: [], made["key"]: []}
    for path in files:
        # The server is still filling its pools and clearing away what its last run left.
        with unless_gone():
            content = path.read_bytes()
            for key, names in holders.items():
                if key.encode() in content:
                    names.append(path.name)
    assert holders == {first: ["api-key"], made["key"]: []}
    (server.home / "secrets/api-key").unlink()
    server.restart()
    assert server.json("ls") == server.json("ls", env=new) == []


@pytest.mark.host_only
def test_clients_reach_only_allowed_registries_and_none_of_the_servers_files(server, registry):
    archive = os.environ["AENV_TEST_IMAGE"]
    with server.configured(AENV_ALLOW_REGISTRIES=f"{registry.address}/e2e/static"):
        local = [archive, f"docker-archive:{archive}", f"file://{archive}", f"oci:{registry.layout.directory}:debian"]
        for image, cause in [
            (registry.image("debian"), "allow_registries"),
            *((name, "not an image name") for name in local),
        ]:
            assert cause in server.api("POST", "/templates/pull", json={"image": image}).text.splitlines()[-1]
            assert cause in server.api("POST", "/sandboxes-cold", 400, json={"image": image}).text
            assert cause in server.api("POST", "/templates/base/push", 400, json={"image": image}).text
        denied = registry.image("debian")
        assert "allow_registries" in server.api("POST", "/v2/sandboxes", 400, json={"templateID": denied}).text
        drive = {"image": registry.image("static"), "attachedDrives": [{"driveID": "a", "source": {"image": denied}}]}
        assert "allow_registries" in server.api("POST", "/sandboxes-cold", 400, json=drive).text
        (server.directory / "Dockerfile").write_text(f"FROM {denied}\n")
        assert_refused(server.cli("build", server.directory / "Dockerfile", "--name", "no", check=False), "allow_reg")
        for name in ("..%2Fsecrets%2Fapi-key", "%2Fetc%2Fpasswd"):
            server.api("GET", f"/templates/base/files/{name}", 400)
        server.cli("start", "-d", "--cold", registry.image("static"), "--memory", "256")


def test_each_hypervisor_is_alone_and_has_no_privileges(server, sandbox):
    (root, pid), (_, neighbour) = (server.machine_of(each.sandbox_id) for each in (sandbox, create()))

    def status(pid, thread=None):
        lines = Path(f"/proc/{pid}/task/{thread or pid}/status").read_text().splitlines()
        return {name: value.split() for name, value in (line.split(":", 1) for line in lines)}

    (user,) = set(status(pid)["Uid"] + status(pid)["Gid"])
    assert user not in ("0", status(neighbour)["Uid"][0])
    has_filter = (
        os.environ["AENV_HYPERVISOR"] != "firecracker" or b"GLIBC_" not in Path(f"/proc/{pid}/exe").read_bytes()
    )
    threads = []
    for number in os.listdir(f"/proc/{pid}/task"):
        # QEMU ends the threads that read its disks once they are idle.
        with unless_gone():
            threads.append(status(pid, number))
    assert len(threads) > 1
    for thread in threads:
        assert {thread[f"Cap{kind}"][0] for kind in ("Inh", "Prm", "Eff", "Bnd", "Amb")} == {"0" * 16}
        assert (thread["NoNewPrivs"], thread["Groups"], thread["NStgid"][-1]) == (["1"], [], "1")
        assert thread["Seccomp"] == ["2"] or not has_filter
    for kind in ("mnt", "net", "pid", "ipc", "uts"):
        assert len({os.readlink(f"/proc/{each}/ns/{kind}") for each in (pid, neighbour, "self")}) == 3

    # The one drive is the disk for volumes, which every machine has.
    own = {"console", "devices", "disk", "drive0", "memory", "modules", "socket", "staged"}
    system = {"dev", "etc", "lib", "lib64", "usr"}
    assert set(os.listdir(f"/proc/{pid}/root")) - {"changes", "firecracker", "incoming"} == own | system
    assert os.listdir(f"/proc/{pid}/root/etc") == ["ld.so.cache"]
    assert Path(f"/proc/{pid}/environ").read_bytes() == b""
    as_it = ["nsenter", f"--target={pid}", "--mount", "--root", "--wd", f"--setuid={user}", f"--setgid={user}"]
    for change in (
        "/usr/bin/touch /new",
        "/usr/bin/touch /usr/new",
        "/usr/bin/rm -f /socket",
        "/usr/bin/rm -f /devices",
    ):
        result = subprocess.run(
            [*as_it, *change.split()], capture_output=True, text=True, timeout=PATIENCE, check=False
        )
        assert re.search("Permission denied|Read-only", result.stderr), result
    assert root.stat().st_uid == 0
