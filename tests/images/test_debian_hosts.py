"""Where the packages of a Debian image come from, on Debian and on other hosts."""

import hashlib
import io
import subprocess
import tarfile

import pytest

from agent_sandbox import Image, ImageError, InvalidArgumentError, Policy, Sandbox
from agent_sandbox._images.bootstrap import debian_base
from agent_sandbox._images.origins import Debian
from agent_sandbox._provision import debian

from .samples import TOOLCHAIN, Layout, file, layer

NEVER_BUILT = Debian(("never-built",))
VARIABLE = "AGENT_SANDBOX_DEBIAN_IMAGE"


def test_another_host_takes_its_apt_from_debians_image(monkeypatch):
    monkeypatch.setattr(debian, "codename", lambda: None)
    with pytest.raises(ImageError, match=rf"debian:13-slim, but .*DOWNLOADS=0 forbids.*{VARIABLE}"):
        debian_base(NEVER_BUILT)


def test_an_image_that_cannot_serve_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("AGENT_SANDBOX_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv(VARIABLE, str(Layout(tmp_path / "empty").of()))
    with pytest.raises(ImageError, match="empty, but it has no apt-get"):
        debian_base(NEVER_BUILT)
    monkeypatch.setenv(VARIABLE, "Not A Name")
    with pytest.raises(InvalidArgumentError, match=f"{VARIABLE}: 'Not A Name' is neither"):
        debian_base(NEVER_BUILT)


@pytest.mark.slow
def test_an_unsigned_mirror_is_refused_though_the_hosts_apt_allows_it(monkeypatch, tmp_path):
    (tmp_path / "Packages").touch()
    index = f"{hashlib.sha256().hexdigest()} 0 Packages"
    (tmp_path / "Release").write_text(f"Date: Sat, 01 Jan 2022 00:00:00 UTC\nSHA256:\n {index}\n")
    (tmp_path / "apt.conf").write_text('Acquire::AllowInsecureRepositories "true";\n')
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    monkeypatch.setattr(debian, "host_sources", lambda: f"deb copy:{tmp_path} ./\n")
    with pytest.raises(ImageError, match="is not signed"):
        debian_base(NEVER_BUILT)


def stand_in_for_debians_image(folder):
    """A Debian with apt and its keys, which knows this host's mirror and how to reach it."""

    def without_the_compiler(member):
        is_unneeded = member.name.endswith(("/gcc", "/git-core", "/include", "/perl"))
        return None if member.isdir() and is_unneeded else member

    system = io.BytesIO()
    with tarfile.open(fileobj=system, mode="w") as archive:
        archive.add(debian_base(TOOLCHAIN._origin) / "tree", ".", filter=without_the_compiler)
    settings = layer(
        file("etc/apt/sources.list", debian.host_sources().encode()),
        file("etc/apt/apt.conf", subprocess.check_output(["apt-config", "dump", "Acquire::http"])),
    )
    return Layout(folder).of(system.getvalue(), settings)


@pytest.mark.slow
def test_a_host_without_apt_or_dpkg_builds_debian(monkeypatch, tmp_path):
    monkeypatch.setenv(VARIABLE, str(stand_in_for_debians_image(tmp_path / "debian")))
    monkeypatch.setattr(debian, "codename", lambda: None)
    image = Image.debian(["cron"])  # Its script adds a group, and gives it files.
    with Sandbox(Policy(memory_mb=256), image=image, backend="gvisor") as sandbox:
        result = sandbox.exec(
            "dpkg --audit; getent group crontab | cut -d: -f1; ls /etc/apt/*.list"
        )
        assert result.stdout == "crontab\n"
        assert sandbox.exec("dpkg-query -Wf '${Status}' cron").stdout == "install ok installed"
        assert not sandbox.exec("command -v make").ok  # Nothing comes from the image with apt.
