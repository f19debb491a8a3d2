"""The container image, the Compose file and the Helm chart. No test here has a kubelet, so none runs a real pod."""

import base64
import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import httpx
import pytest

from harness import PATIENCE, free_port, host, wait_for
from harness.cluster import KEY, Postgres
from harness.containers import PODMAN, container
from harness.guest import ask_witness, create, start_witness
from harness.server import binary

pytestmark = [pytest.mark.host_only, pytest.mark.long]

CHECKOUT = Path(__file__).parents[2]
CHART = CHECKOUT / "deploy/chart"
# Punctuation must stay text on its way through the chart.
DATABASE = "postgres://aenv:a%22b:{c}#'@database/aenv"
VALUES = {"store": "s3://bucket/aenv", "secrets": {"AENV_DATABASE": DATABASE, "AENV_API_KEY": KEY}}


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        reason = f"{missing} not found; scripts/test --long installs them if micromamba is on PATH"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def test_the_image_runs_a_sandbox_that_outlasts_its_container():
    url = f"http://127.0.0.1:{free_port()}"

    def aenv(*arguments):
        return subprocess.run([binary(), *arguments, "--url", url, "--api-key", KEY], capture_output=True, check=False)

    with contextlib.ExitStack() as stack:
        data, home = (stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")) for _ in range(2))
        database = stack.enter_context(Postgres(data, "127.0.0.1")).url
        unprivileged = ("--user=65534", "--read-only", "--cap-drop=ALL")
        gateway = container(
            "aenv-test", "gateway", *unprivileged, database=database, api_key=KEY, listen=url.removeprefix("http://")
        )
        stack.enter_context(gateway)

        def node():
            pod = (
                "--privileged",
                f"--volume={home}:/var/lib/aenv",
                "--volume=/dev:/dev",
                "--env=KUBERNETES_SERVICE_HOST=",
            )
            listen = f"0.0.0.0:{free_port()}"
            return container(
                "aenv-test",
                "node",
                *pod,
                database=database,
                hypervisor="emulated",
                advertise="127.0.0.1",
                listen=listen,
            )

        with node() as first:
            wait_for(lambda: b'"ready"' in aenv("node", "list").stdout, "the node to join")
            pulled = aenv("pull", f"docker-archive:{os.environ['AENV_TEST_IMAGE']}", "--name=base", "--memory=256")
            assert pulled.returncode == 0, pulled.stderr
            sandbox = create(api_url=url, sandbox_url=url, api_key=KEY)
            secret = start_witness(sandbox)
            host(PODMAN, "stop", f"--time={PATIENCE}", first)
            assert host(PODMAN, "inspect", "--format={{.State.ExitCode}}", first) == "0\n"
        with node() as second:
            wait_for(lambda: b'"runningSandboxes": 1' in aenv("node", "list").stdout, "the sandbox to start again")
            assert ask_witness(sandbox) == (secret, 2)
            sandbox.kill()
            host(PODMAN, "stop", f"--time={PATIENCE}", second)


def test_the_compose_file_is_valid_and_asks_for_its_secrets():
    require("docker-compose")
    command = ["docker-compose", "--file", CHECKOUT / "deploy/compose.yaml", "config", "--format=json"]
    services = json.loads(host(*command, env=os.environ | {"AENV_API_KEY": KEY, "AENV_PASSWORD": "password"}))[
        "services"
    ]
    assert sorted(services) == ["database", "gateway", "node1", "node2", "store"]
    assert len({services[name]["environment"]["AENV_DATABASE"] for name in ("gateway", "node1", "node2")}) == 1
    assert "choose a" in subprocess.run(command, capture_output=True, text=True, check=False).stderr


@pytest.fixture
def kubernetes(tmp_path):
    """The variables that point Helm and kubectl at a real API server."""
    require("etcd", "kube-apiserver", "helm", "kubectl")
    etcd, peers, port = (free_port() for _ in range(3))
    host("openssl", "genrsa", "-out", tmp_path / "key")
    (tmp_path / "tokens").write_text("token,tester,tester,system:masters\n")
    clients = f"http://127.0.0.1:{etcd}"
    commands = [
        f"etcd --data-dir=etcd --listen-client-urls={clients} --advertise-client-urls={clients}"
        f" --listen-peer-urls=http://127.0.0.1:{peers}",
        f"kube-apiserver --etcd-servers={clients} --cert-dir=certificates --secure-port={port} --bind-address=127.0.0.1"
        " --advertise-address=192.0.2.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24"
        " --token-auth-file=tokens --service-account-key-file=key --service-account-signing-key-file=key"
        " --service-account-issuer=tester --allow-privileged",
    ]
    cluster = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    config = {"clusters": [{"name": "c", "cluster": cluster}], "users": [{"name": "u", "user": {"token": "token"}}]}
    config |= {"contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}], "current-context": "c"}
    (tmp_path / "config").write_text(json.dumps(config))

    def is_ready():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(
                f"{cluster['server']}/readyz", headers={"Authorization": "Bearer token"}, verify=False
            ).is_success
        return False

    with (tmp_path / "log").open("wb") as log:
        processes = [subprocess.Popen(command.split(), cwd=tmp_path, stdout=log, stderr=log) for command in commands]
    try:
        wait_for(is_ready, f"the API server, whose log is in {tmp_path}", 2 * PATIENCE)
        yield os.environ | {"KUBECONFIG": str(tmp_path / "config"), "HOME": str(tmp_path)}
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_the_chart_installs_and_upgrades(kubernetes):
    def helm(*arguments, **values):
        return host("helm", *arguments, CHART, "--values=-", input=json.dumps(VALUES | values), env=kubernetes)

    def objects():
        listed = host(
            "kubectl", "get", "deploy,ds,svc,pdb,secret", "-l", "app.kubernetes.io/name=aenv", "-o=json", env=kubernetes
        )
        return {f"{item['kind']} {item['metadata']['name']}": item for item in json.loads(listed)["items"]}

    helm("lint", "--strict")
    refusal = subprocess.run(
        ["helm", "install", "a", CHART], capture_output=True, text=True, env=kubernetes, check=False
    )
    assert "set " in refusal.stderr
    helm("install", "a")
    first = objects()
    kinds = ["Deployment a-gateway", "Service a-gateway", "PodDisruptionBudget a-gateway", "DaemonSet a-node-kvm"]
    assert set(first) == {*kinds, "Secret a", "Secret a-node-tls"}
    assert base64.b64decode(first["Secret a"]["data"]["AENV_DATABASE"]).decode() == DATABASE

    pools = {"pools": {"pvm": {"enabled": True}}}
    helm("upgrade", "a", nodes=pools, gateway={"tlsSecret": "ours"}, env={"AENV_LEASE": 60, "AENV_DOMAIN": "a.test"})
    second = objects()
    assert second["Secret a-node-tls"]["data"] == first["Secret a-node-tls"]["data"]
    known = host(binary(), "serve", "--help")
    for name, expected in [("DaemonSet a-node-pvm", "AENV_KERNEL"), ("Deployment a-gateway", "AENV_TLS_KEY")]:
        (only,) = second[name]["spec"]["template"]["spec"]["containers"]
        variables = {variable["name"] for variable in only["env"] if variable["name"].startswith("AENV_")}
        assert variables >= {expected, "AENV_DATABASE", "AENV_LEASE"}
        assert [variable for variable in variables if f"[env: {variable}" not in known] == []
