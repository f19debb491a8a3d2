"""A guest is what an image expects. Podman is the oracle, and the manual lists every difference that may remain."""

import gzip
import json
import os
import re
from pathlib import Path

import pytest

from harness import containers, guest, host, images, wait_for
from test_compose import SIZE, fetch, start_over_the_api
from test_dockerfile import write

pytestmark = pytest.mark.host_only
PROBE = (Path(__file__).parent / "probe.py").read_text()
MANUAL = (Path(__file__).parents[2] / "docs/reference/docker.md").read_text()
# Podman's own defaults are above what some hosts let it have.
LIMITS = ["--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"]

# By the row of the manual that explains them, the observations that may differ.
EVERYWHERE = {
    "Variables": "variable (AENV_LOGIN_PATH|E2B_SANDBOX|E2B_SANDBOX_ID|E2B_TEMPLATE_ID|LOGNAME|SHELL|USER)",
    "Login shells": "file /etc/profile.d/000-aenv-path.sh",
    "Seccomp": "process Seccomp",
    "Limits and kernel settings": "limit RLIMIT_(MEMLOCK|SIGPENDING)|setting (vm/mmap_min_addr|fs/nr_open)",
    "The kernel's files": "mount /(proc|sys)/.*",
    "Podman's defaults": "|".join(
        [
            "(file|mount) /(.dockerenv|run/.containerenv|run/secrets)",
            "variable (container|TERM)",
            "mount /dev",
            "name localhost",
            "process CapBnd",
        ]
    ),
}
IN_A_SANDBOX = {
    "Privileges": "mount /sys",
    "Filesystems": "mount (/|/dev/shm)",
    "`/etc/hosts` and its like": "mount /etc/(hostname|hosts|resolv.conf)",
}


def test_what_images_expect_of_their_host_works(server, sandbox):
    mapping = "import mmap; mmap.mmap(-1, 2 << 30, mmap.MAP_PRIVATE)[0] = 1"
    script = f"python3 -Sc '{mapping}' && ulimit -u 16384 && : <>/dev/fuse <>/dev/net/tun && echo $SHELL"
    assert guest.run(sandbox, script) == "/bin/bash"
    assert guest.succeeds(sandbox, "grep '^tun ' /proc/modules && ! ls /lib/modules && grep ext4 /etc/mtab")

    listen = 'IO::Socket::INET->new(LocalAddr => "$ENV{HOSTNAME}:8123", Listen => 1)'
    reply = '<$c>; print $c "HTTP/1.0 200 OK\\r\\nContent-Length: 0\\r\\n\\r\\n"'
    guest.background(sandbox, f"perl -MIO::Socket -e '$s = {listen}; while ($c = $s->accept) {{ {reply} }}'")
    wait_for(lambda: fetch(server, sandbox, 8123).status_code == 200, "the server on the host's name")

    # It finds the modules from the command after the one that has installed it.
    guest.run(sandbox, "touch /sbin/modprobe", user="root")
    assert guest.succeeds(sandbox, "test -s /lib/modules/$(uname -r)/modules.dep", user="root")


def podman(*arguments):
    """Podman leaves firewall rules and mounts behind, so it gets namespaces of its own."""
    return host("unshare", "--net", "--mount", containers.PODMAN, *arguments, input="")


@pytest.fixture(scope="module")
def podman_image():
    containers.require("podman")
    return podman("pull", "--quiet", f"docker-archive:{os.environ['AENV_TEST_IMAGE']}").strip()


def under_podman(image, script):
    # Docker opens the low ports to every user, and podman does not.
    options = ["--rm", "--interactive", "--user=root", *LIMITS, "--sysctl=net.ipv4.ip_unprivileged_port_start=0"]
    return json.loads(podman("run", *options, image, "python3", "-Bc", script))


def is_more(key, ours, theirs):
    """Whether a difference can take nothing from a task: a further device or ability, or a higher limit."""
    if re.match("device|root can|nobody can", key):
        return not theirs
    if re.match("limit|setting (fs|kernel|net/core|vm/max_map_count|vm/overcommit)", key):
        # No limit is -1.
        return all(int(our) % 2**64 >= int(their) % 2**64 for our, their in zip(ours, theirs, strict=True))
    return False


def unexplained(ours, theirs, allowed):
    for row in allowed:
        assert f"| {row} |" in MANUAL
    differing = {key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)}
    offers = {key for key in differing if is_more(key, ours.get(key), theirs.get(key))}
    left = {key for key in differing - offers if not any(re.fullmatch(keys, key) for keys in allowed.values())}
    return {key: {"ours": ours.get(key), "podman": theirs.get(key)} for key in sorted(left)}


@pytest.mark.long
def test_a_sandbox_and_a_service_differ_from_a_container_only_as_documented(server, registry, podman_image):
    theirs = under_podman(podman_image, PROBE)
    service = {"image": registry.image("debian"), "command": "sleep 1d"}
    project = start_over_the_api(server, {"main": service}, 201)["sandboxID"]
    found = []
    for sandbox_id, allowed in [(server.start_sandbox("base"), IN_A_SANDBOX), (project, {})]:
        ours = server.json("exec", "--user", "root", sandbox_id, "python3", "-Bc", PROBE)
        found.append(unexplained(ours, theirs, EVERYWHERE | allowed))
    assert found == [{}, {}], json.dumps(found, indent=1)


DOCKERFILE = r"""
    ARG IMAGE
    FROM $IMAGE AS maker
    USER root
    RUN chmod -R a+rX /usr/lib && mkdir -p /made/deep && cd /made && echo 1 >file && ln file hard \
        && ln -s ../gone soft && mkfifo pipe && install -o 7 -g 8 -m 4750 /bin/true deep/program \
        && echo changed >>/etc/hosts && install -d -o 7 -g 8 -m 700 private && touch private/file \
        && python3 -c 'import os; os.setxattr("file", "user.note", b"a\nb")'
    RUN --mount=type=secret,id=token --mount=type=tmpfs,target=/scratch --mount=type=bind,source=tree,target=/bound \
        wc -c </run/secrets/token >/made/length && cp -r /bound /made/bound && touch /scratch/dropped

    FROM scratch
    ADD linked.tar.gz /
    COPY --from=maker / /
    ENV WHERE=/srv/app NAME="two words"
    WORKDIR $WHERE
    COPY tree .
    COPY tree/a renamed
    COPY --chown=7:8 --chmod=640 tree/* owned/
    COPY --chown=user tree/deep /home/user/new/deeper/
    ADD linked.tar.gz unpacked/
    COPY ["tree/a", "${NAME}/"]
    COPY --from=maker /made/deep/program /made/file ./
    COPY --from=maker /made/private /srv/private
    COPY --from=maker /made/private /srv/spelt-as-a-directory/
    USER user
    RUN touch /tmp/by-user && id >/tmp/identity && umask >/tmp/umask && pwd >/tmp/directory
"""
# The path, kind, mode, owner and link of everything, with the contents and attributes of what the steps have written.
LISTING = r"""
import json, os
seen = {}
for directory, directories, files in os.walk("/"):
    if directory == "/":
        directories[:] = [name for name in directories if name not in ("dev", "proc", "sys")]
    for path in (os.path.join(directory, name) for name in directories + files):
        found = os.lstat(path)
        entry = [oct(found.st_mode), found.st_uid, found.st_gid, os.path.islink(path) and os.readlink(path)]
        if os.path.isfile(path) and not os.path.islink(path) and path.startswith(("/made", "/srv", "/tmp", "/home")):
            entry += [found.st_nlink, open(path, "rb").read(100).hex(), os.listxattr(path)]
        seen["file " + path] = entry
print(json.dumps(seen))
"""


@pytest.mark.long
def test_a_dockerfile_builds_the_same_tree_as_under_podman(server, registry, podman_image, tmp_path):
    linked = gzip.compress(images.pack({"usr": None, "usr/lib": None, "usr/lib/added": b"", "lib": "usr/lib"}))
    files = {"Dockerfile": DOCKERFILE, "tree/a": "1", "tree/deep/b": "2", "linked.tar.gz": linked, "token": "secret"}
    path = write(tmp_path, files)
    secret = f"--secret=id=token,src={tmp_path / 'token'}"
    options = ["--quiet", "--network=none", *LIMITS, secret, f"--build-arg=IMAGE={podman_image}"]
    built = podman("build", *options, tmp_path).split()[-1]
    theirs = under_podman(built, LISTING)
    podman("rmi", built)

    server.cli("build", path, "--name", "compared", secret, f"--build-arg=IMAGE={registry.image('debian')}", *SIZE)
    ours = server.json("run", "--user", "root", "compared", "python3", "-Bc", LISTING)
    assert len(theirs) > 5000
    found = unexplained(ours, theirs, EVERYWHERE)
    assert found == {}, json.dumps(found, indent=1)
    server.cli("template", "delete", "compared")
