"""What a name leads to: the search list for images, overlaybd referrers, and hints for templates that are not found."""

import hashlib
import json
import urllib.request

import pytest
from e2b import Sandbox, SandboxException, Template

from harness import PATIENCE, images
from harness.server import assert_refused
from harness.teams import team

pytestmark = pytest.mark.host_only

SIZE = ("--cpu", "1", "--memory", "128")
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
OVERLAYBD = "application/vnd.containerd.overlaybd.native.v1+json"


@pytest.fixture
def searching(new_server, registry):
    """A server that seeks short names in an empty path of the registry, and then in the one with the test images."""
    places = f"{registry.address}/empty,{registry.address}/e2e"
    return new_server.start("--pool-size", "0", "--search-registries", places)


def build(server, directory, base, **options):
    (directory / "Dockerfile").write_text(f"FROM {base}\n")
    return server.cli("build", directory, "--name", "built", *SIZE, **options)


def test_a_template_that_is_not_found_gets_a_hint(searching, registry, tmp_path):
    server = searching
    server.cli("pull", "static", "--name", "project", *SIZE)
    server.cli("pull", "static", "--name", "tagged:v1", *SIZE)
    near = r"did you mean the template 'project'\?"
    tags = "'tagged' has no tag 'default', but has v1; name one, as in 'tagged:v1'"
    tried = [f"{registry.address}/{path}/projetc:latest: not found" for path in ("empty", "e2e")]

    for command in (("start", "-d"), ("template", "inspect"), ("template", "delete"), ("template", "publish")):
        assert_refused(server.cli(*command, "projetc", check=False), near)
    assert_refused(server.cli("run", "projetc", "/cat", check=False), *tried, near)
    assert_refused(build(server, tmp_path, "template://projetc", check=False), near)
    assert_refused(build(server, tmp_path, "projetc", check=False), *tried, near, "template://NAME")
    assert_refused(server.cli("start", "-d", "tagged", check=False), tags)
    assert_refused(server.cli("run", "tagged", "/cat", check=False), tags)
    assert_refused(build(server, tmp_path, "template://tagged", check=False), tags)
    assert_refused(server.cli("template", "delete", "tagged:v2", check=False), "no tag 'v2', but has v1")

    def refusal(name):
        body = server.api("POST", "/sandboxes", 404, json={"templateID": name}).json()
        assert "does not exist" in body.pop("message")
        return body

    assert refusal("projetc") == refusal("tagged") == refusal("unlike-any")
    sdk = {"api_url": server.url, "api_key": server.key}
    with pytest.raises(SandboxException, match=near) as raised:
        Sandbox.create("projetc", **sdk)
    assert (type(raised.value), raised.value.status_code) == (SandboxException, 404)
    assert not Template.exists("projetc", **sdk)

    with team(server) as stranger:
        for arguments in (("start", "-d", "projetc"), ("run", "projetc", "/cat"), ("start", "-d", "tagged")):
            refused = stranger.cli(*arguments, check=False)
            assert_refused(refused, "not found")
            assert "project" not in refused.stderr
            assert "v1" not in refused.stderr


@pytest.mark.long
def test_a_short_name_is_sought_wherever_an_image_is_named(searching, registry, tmp_path):
    server = searching
    registry.layout.add("sought", {"marker": b"sought"}, {}, "static")
    registry.push("sought")

    assert server.cli("run", *SIZE, "sought", "/cat", "/marker").stdout == "sought"
    cold = {"image": "sought", "memoryMB": 128, "attachedDrives": [{"driveID": "d", "source": {"image": "sought"}}]}
    started = server.api("POST", "/sandboxes-cold", 201, json={**cold, "timeout": 10 * PATIENCE}).json()
    assert started["templateID"].startswith(f"{registry.image('sought')}@sha256:")
    assert server.cli("exec", started["sandboxID"], "/cat", "/mnt/d/marker").stdout == "sought"

    build(server, tmp_path, "sought")
    (tmp_path / "list").write_text("sought:latest\n")
    server.cli("pull", "--from-file", tmp_path / "list", *SIZE)
    for template in ("built", "sought:latest"):
        assert server.cli("exec", server.start_sandbox(template), "/cat", "/marker").stdout == "sought"
    server.cli("volume", "create", "files", "--image", "sought")
    mounted = server.start_sandbox("built", "--volume", "/data=files")
    assert server.cli("exec", mounted, "/cat", "/data/marker").stdout == "sought"

    (tmp_path / "compose.yaml").write_text("services: {app: {image: nowhere}}")
    refused = server.cli("compose", "build", "--name", "stack", "-f", tmp_path / "compose.yaml", check=False)
    assert_refused(refused, f"{registry.address}/empty/nowhere", registry.image("nowhere"))


def manifest_request(registry, reference, **options):
    url = f"http://{registry.address}/v2/e2e/streamed/manifests/{reference}"
    with urllib.request.urlopen(urllib.request.Request(url, **options), timeout=PATIENCE) as reply:
        return reply.read()


def describe(content):
    return {"mediaType": MANIFEST, "digest": f"sha256:{hashlib.sha256(content).hexdigest()}", "size": len(content)}


def attach(registry, tag, edit=lambda _: None):
    """Makes a tag of `streamed` the referrer of its `latest`, as clients do where there is no referrers API."""
    subject = describe(manifest_request(registry, "latest", headers={"Accept": MANIFEST}))
    manifest = json.loads(manifest_request(registry, tag, headers={"Accept": MANIFEST}))
    edit(manifest)
    content = json.dumps({**manifest, "mediaType": MANIFEST, "artifactType": OVERLAYBD, "subject": subject}).encode()
    entry = {**describe(content), "artifactType": OVERLAYBD}
    manifest_request(registry, entry["digest"], method="PUT", data=content, headers={"Content-Type": MANIFEST})
    index = json.dumps({"schemaVersion": 2, "mediaType": INDEX, "manifests": [entry]}).encode()
    list_tag = subject["digest"].replace(":", "-")
    manifest_request(registry, list_tag, method="PUT", data=index, headers={"Content-Type": INDEX})


@pytest.mark.long
def test_an_overlaybd_referrer_takes_the_place_of_a_conversion(new_server, registry):
    # A real referrer has the same files as its subject. These differ, to show which disk a sandbox has.
    own_layer = registry.layout.add("subject", {"marker": b"own"}, {"Env": ["FROM=subject"]}, "static")
    registry.push("subject", "streamed")
    registry.layout.add("other", {"marker": b"referrer"}, {}, "static")
    registry.push("other")
    options = ("--pool-size", "0", "--tag-check-interval", "0")

    with images.Front(registry.address) as front:
        server = new_server.start(*options, "--overlaybd-referrers", f"{front.address}/e2e/")
        server.cli("pull", registry.image("other"), *SIZE)
        server.cli("push", "other", registry.image("streamed:overlaybd"))
        attach(registry, "overlaybd")

        def read(path):
            return server.cli("run", *SIZE, front.image("streamed"), "/cat", path).stdout

        assert read("/marker") == "referrer"
        assert "FROM=subject" in read("/proc/self/environ")
        assert front.count("GET", own_layer) == 0

        def claim_to_be_overlaybd(manifest):
            for layer in manifest["layers"]:
                layer["annotations"] = {"containerd.io/snapshot/overlaybd/blob-digest": layer["digest"]}

        attach(registry, "latest", claim_to_be_overlaybd)
        assert read("/marker") == "own"

        attach(registry, "overlaybd")
        assert read("/marker") == "referrer"
        server.terminate()
        server.start(*options)
        front.set(lambda _: None)
        assert (read("/marker"), front.count("GET", "/referrers/")) == ("own", 0)
