"""Hosts that cannot make a Debian image say so before they fetch anything."""

import getpass
import os

import pytest

from agent_sandbox import Image, ImageError
from agent_sandbox._images import bootstrap
from agent_sandbox._images.rootfs import build_rootfs
from agent_sandbox._provision import debian

NEVER_BUILT = Image.debian(["never-built"])


def test_a_host_that_is_not_debian_is_pointed_to_oci(monkeypatch):
    monkeypatch.setattr(debian, "codename", lambda: None)
    with pytest.raises(ImageError, match=r"not Debian.*Image\.from_oci"):
        build_rootfs(NEVER_BUILT)


def test_a_missing_mmdebstrap_is_named(monkeypatch):
    monkeypatch.setattr(debian, "codename", lambda: "trixie")
    monkeypatch.setattr(bootstrap, "system_tool", lambda name: None)
    with pytest.raises(ImageError, match="apt-get install mmdebstrap"):
        build_rootfs(NEVER_BUILT)


def test_a_user_without_subordinate_ids_is_told_how_to_get_them(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "no-such-user")
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    with pytest.raises(ImageError, match="for no-such-user in /etc/subuid"):
        bootstrap._check_subordinate_ids()
