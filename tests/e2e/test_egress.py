"""Egress policy through the SDK. Every address here belongs to a stand-in of this suite."""

import pytest
from e2b import ALL_TRAFFIC, Sandbox

from harness import outside, wait_for
from harness.guest import background, create, run, succeeds
from harness.server import assert_refused
from test_api import assert_error

OTHER_ADDRESS = outside.RESOLVER


def reached(sandbox, *hosts):
    """Those of `hosts` whose web server answers. A denial is a refusal, so nothing has to time out."""
    return run(sandbox, f"for host in {' '.join(hosts)}; do curl -fs -o /dev/null $host && echo $host; done; :").split()


def reach(sandbox):
    return reached(sandbox, outside.PUBLIC_NAME, OTHER_ADDRESS)


def test_no_internet_covers_names_and_can_be_lifted(server):
    sandbox = create(allow_internet_access=False)
    assert server.info(sandbox.sandbox_id)["allowInternetAccess"] is False
    assert reach(sandbox) == []
    assert not succeeds(sandbox, f"getent hosts {outside.PUBLIC_NAME}")
    sandbox.update_network({})
    assert reach(sandbox) == [outside.PUBLIC_NAME, OTHER_ADDRESS]


def test_a_policy_is_kept_wherever_the_sandbox_goes(server):
    sandbox = create()
    unrestricted = sandbox.create_snapshot().snapshot_id
    sandbox.update_network({"allow_out": ["*.example.test"], "deny_out": [ALL_TRAFFIC]})
    assert sandbox.get_info().network == {"allow_out": ["*.example.test"], "deny_out": [ALL_TRAFFIC]}
    assert reach(sandbox) == [outside.PUBLIC_NAME]
    sandbox.pause()
    assert reach(sandbox.connect()) == [outside.PUBLIC_NAME]
    [child] = sandbox.fork()
    assert reach(child) == [outside.PUBLIC_NAME]
    server.api("POST", f"/sandboxes/{sandbox.sandbox_id}/rollback", 200, json={"snapshotID": unrestricted})
    assert reach(sandbox) == [outside.PUBLIC_NAME]
    server.restart()
    assert reach(sandbox) == [outside.PUBLIC_NAME]
    child.update_network({"deny_out": [outside.PUBLIC_ADDRESS]})
    assert (reach(child), reach(sandbox)) == ([OTHER_ADDRESS], [outside.PUBLIC_NAME])
    Sandbox.delete_snapshot(unrestricted)


def test_a_restored_program_never_runs_outside_its_policy(server, sandbox):
    """It sends without a break, so it would get a datagram out in the first moment of a restore."""
    with outside.datagram_counter() as count:
        loop = f"while :; do echo >/dev/udp/{OTHER_ADDRESS}/{outside.COUNTED_PORT}; done 2>/dev/null"
        background(sandbox, loop).disconnect()
        wait_for(count, "a datagram")
        sandbox.pause()
        snapshot = sandbox.create_snapshot().snapshot_id
        sandbox.update_network({"allow_internet_access": False})
        count()
        # The second start takes a machine from the pool.
        for _ in range(2):
            restored = create(snapshot, allow_internet_access=False)
            assert succeeds(restored, "true")
            restored.kill()
            server.settle()
        assert succeeds(sandbox.connect(), "true")
        assert count() == 0
        sandbox.update_network({})
        wait_for(count, "a datagram")
    Sandbox.delete_snapshot(snapshot)


@pytest.mark.host_only
def test_the_operators_endpoints_need_no_internet(server):
    private, closed = outside.PRIVATE_ADDRESSES[:2]
    with outside.web_server() as port, outside.web_server() as other_port:
        own, named = f"{outside.HOST_ADDRESS}:{port}", outside.PUBLIC_NAME
        hosts = [private, own, named, closed, f"{outside.HOST_ADDRESS}:{other_port}", OTHER_ADDRESS]
        sandbox = create(allow_internet_access=False, network={"allow_out": [private, closed]})
        assert reached(sandbox, *hosts) == []
        server.terminate()
        try:
            server.start("--allow-endpoints", f"{private},{own},{named}:80")
            assert reached(sandbox, *hosts) == [private, own, named]
        finally:
            server.restart()
        assert reached(sandbox, *hosts) == []


@pytest.mark.host_only
def test_a_policy_that_cannot_be_enforced_is_refused(server):
    sandbox = create(network={"deny_out": [OTHER_ADDRESS]})
    for network, pattern in [
        ({"allowOut": ["example.test"]}, "0.0.0.0/0"),
        ({"denyOut": ["example.test"]}, "denyOut"),
        ({"allowOut": ["203.0.113.0/33"]}, "203.0.113.0/33"),
        ({"dnsServers": ["example.test"]}, "dnsServers"),
        ({"rules": {"a.test": [{"transform": {"headers": {"A": "${e2b.identity.tokens.a}"}}}]}}, "identity token"),
        ({"egressProxy": {"address": "proxy.example.test:1080"}}, "egressProxy.*does not resolve"),
    ]:
        assert_error(server.api("POST", "/v2/sandboxes", json={"network": network}), 400, pattern)
        assert_error(server.api("PUT", f"/sandboxes/{sandbox.sandbox_id}/network", json=network), 400, pattern)
    assert len(server.api("GET", "/v2/sandboxes", 200).json()) == 1
    assert server.info(sandbox.sandbox_id)["network"] == {"denyOut": [OTHER_ADDRESS]}
    assert reach(sandbox) == [outside.PUBLIC_NAME]


@pytest.mark.host_only
def test_an_endpoint_can_be_for_builds_or_for_the_sandboxes_that_name_it(server, tmp_path):
    mirror, model, other = outside.PRIVATE_ADDRESSES
    hosts = [mirror, model, other, outside.PUBLIC_NAME]
    (tmp_path / "Dockerfile").write_text(f"FROM template://base\nRUN curl -fsS {mirror} && ! curl -fsS {model}\n")
    build = ("build", tmp_path, "--name", "mirrored")
    assert_refused(server.cli(*build, check=False), rf"refused a connection to {mirror}:80 \(tcp\).*build_endpoints")

    named = f"model={model}:80,model={outside.PUBLIC_NAME}:80,other={other}"
    with server.configured(AENV_BUILD_ENDPOINTS=f"{mirror}:80", AENV_NAMED_ENDPOINTS=named):
        server.cli(*build)
        server.cli("template", "delete", "mirrored")
        assert reached(create(), *hosts) == [outside.PUBLIC_NAME]
        assert_refused(server.cli("start", "-d", "--endpoint", "modle", check=False), "no endpoint.*model, other")
        assert_refused(server.cli("start", "-d", "--allow-out", model, check=False), "add --no-internet")

        sandbox = Sandbox.connect(server.start_sandbox("--no-internet", "--endpoint", "model", "--allow-out", mirror))
        assert reached(sandbox, *hosts) == [model, outside.PUBLIC_NAME]
        sandbox.pause()
        assert reached(sandbox.connect(), *hosts) == [model, outside.PUBLIC_NAME]

        # The last line is sent on a connection that was made while the endpoint was open.
        sandbox.update_network({"allow_out": ["endpoint:other"]})
        assert reached(sandbox, *hosts) == [other, outside.PUBLIC_NAME]
        request = (
            f"exec 3<>/dev/tcp/{other}/80; touch open; read -r; printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3; :"
        )
        held = background(sandbox, request, stdin=True)
        wait_for(lambda: succeeds(sandbox, "test -e open"), "the connection")
        sandbox.update_network({})
        sandbox.commands.send_stdin(held.pid, "\n")
        assert held.wait().stdout == ""
        assert reached(sandbox, *hosts) == [outside.PUBLIC_NAME]
