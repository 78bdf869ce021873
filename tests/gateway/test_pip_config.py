"""The host's pip settings, as the real pip reports them."""

import os
import subprocess

import pytest

from agent_sandbox import ImageError
from agent_sandbox._provision.pip_config import pip_settings


@pytest.fixture
def pip_conf(tmp_path, monkeypatch):
    """The path of the file that outranks all of the host's."""
    for variable in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(variable)
    path = tmp_path / "a.conf"
    monkeypatch.setenv("PIP_CONFIG_FILE", str(path))
    return path


def test_settings_have_pips_precedence(pip_conf, tmp_path, monkeypatch):
    system = tmp_path / "system/pip/pip.conf"
    system.parent.mkdir(parents=True)
    system.write_text("[global]\nindex-url = file:///system\ncert = /system\nproxy = system\n")
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "system"))
    pip_conf.write_text(
        "[global]\nindex_url = file:///chosen\ncert =\nproxy = global\nretries = 1\ntimeout = 1\n"
        "[install]\nproxy = install\nretries =\ntimeout = 2\n"
        "trusted-host =\n  a.test:8080\n\n  b.test\n"
        "[download]\nindex-url = file:///download\n"
    )
    monkeypatch.setenv("PIP_TIMEOUT", "3")
    monkeypatch.setenv("PIP_PROXY", "")
    settings = pip_settings()
    assert [
        settings.get(name) for name in ("index-url", "cert", "proxy", "retries", "timeout")
    ] == [
        "file:///chosen",
        None,
        "install",
        "1",
        "3",
    ]
    assert settings["trusted-host"].split() == ["a.test:8080", "b.test"]


def test_no_setting_hides_the_others_or_logs_a_password(pip_conf, tmp_path):
    url = "file://me:p%40ss@/caf\xe9/" + "[long]" * 50
    log = tmp_path / "pip.log"
    pip_conf.write_text(
        f"[global]\nindex-url = {url}\nquiet = 3\nuser = true\nisolated = true\nlog = {log}\n"
    )
    assert pip_settings()["index-url"] == url
    assert not log.exists()


def test_pip_runs_again_only_after_a_change(pip_conf, monkeypatch):
    assert "pre" not in pip_settings()
    with monkeypatch.context() as patch:
        patch.delattr(subprocess, "check_output")
        assert "pre" not in pip_settings()
    pip_conf.write_text("[global]\npre = yes\n")
    assert pip_settings()["pre"] == "yes"
    monkeypatch.setenv("PIP_PRE", "no")
    assert pip_settings()["pre"] == "no"


def test_a_file_that_pip_cannot_read_is_an_error_that_does_not_quote_it(pip_conf):
    pip_conf.write_text("index-url = file://me:hunter2@/\n")
    with pytest.raises(ImageError, match="pip config debug") as raised:
        pip_settings()
    assert "hunter2" not in str(raised.value)
