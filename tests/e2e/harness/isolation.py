"""Keeps the suite apart from the machine that it runs on."""

import ctypes
import json
import os
from pathlib import Path

from . import host

CLONE_NEWNS = 0x20000
# What a server may inherit. Any other variable of ours, E2B's or a proxy's could point a test elsewhere.
KEPT = ("AENV_HYPERVISOR", "AENV_FIRECRACKER", "AENV_KERNEL", "AENV_TEST_")


def objection():
    """Why the suite must not run here, if there is a reason."""
    for name in ("AENV_TEST_BINARY", "AENV_TEST_GUEST", "AENV_TEST_IMAGE"):
        if not os.path.exists(os.environ.get(name, "")):
            return f"{name} names no file"
    engine = os.environ.get("AENV_HYPERVISOR")
    if engine not in ("emulated", "firecracker", "qemu"):
        return "AENV_HYPERVISOR names no engine"
    if engine != "emulated" and Path("/sys/module/kvm_pvm").exists():
        return "this host's KVM is PVM, which cannot run the guest kernel"
    if os.geteuid() != 0:
        return "the suite needs root"
    if any(host("ip", family, "route", "show", "default") for family in ("-4", "-6")):
        return "this network namespace has a default route"
    if [link["ifname"] for link in json.loads(host("ip", "-json", "link")) if "UP" in link["flags"]] != ["lo"]:
        return "loopback must be the only link that is up"
    return None


def enter():
    """Drops foreign settings, and makes sure that mounts made from here on stay with this process tree."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or (name.startswith(("AENV_", "E2B_")) and not name.startswith(KEPT)):
            del os.environ[name]
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNS) != 0:
        raise OSError(ctypes.get_errno(), "cannot make a mount namespace")
    host("mount", "--make-rprivate", "/")


def footprint():
    """What a server could leave behind on the host, other than processes."""
    return {
        "mounts": sorted(line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines()),
        "links": sorted(link["ifname"] for link in json.loads(host("ip", "-json", "link"))),
        "routes": sorted(route["dst"] for route in json.loads(host("ip", "-4", "-json", "route"))),
        "rules": host("ip", "rule"),
        "firewall": host("nft", "--stateless", "list", "ruleset"),
    }
