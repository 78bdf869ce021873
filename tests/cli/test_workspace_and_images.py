"""`run --workspace`, and the choice of an image."""

import pytest

from agent_sandbox import Image, InvalidArgumentError
from agent_sandbox._cli.options import image_from


@pytest.mark.slow
def test_the_folder_changes_only_with_apply_and_only_after_a_success(cli, tmp_path):
    def run(code, *options):
        return cli("run", "--workspace", "project", "--language", "bash", "-c", code, *options)

    (tmp_path / "project").mkdir()
    file = tmp_path / "project/a"
    file.write_text("old\n")
    shown = run("cat a; echo new > a")
    assert (
        shown.stdout == b"old\n" and b"modified 'a'" in shown.stderr and b"--apply" in shown.stderr
    )
    failed = run("echo new > a; false", "--apply", "--patch", "a.patch")
    assert b"not applied" in failed.stderr and b"+new" in (tmp_path / "a.patch").read_bytes()
    assert file.read_text() == "old\n"
    assert run("echo new > a", "--apply").returncode == 0
    assert file.read_text() == "new\n"
    assert b"need --workspace" in cli("run", "-c", "1", "--apply").stderr


@pytest.mark.parametrize(
    ("name", "apt", "image"),
    [
        (None, None, Image([*Image().packages, "rich"])),
        ("minimal", None, Image(["rich"])),
        ("data-science", None, Image.data_science(["rich"])),
        ("coding", ["gdb"], Image.coding(["gdb"], ["rich"])),
        (None, ["gdb"], Image.debian(["gdb"], ["rich"])),
        ("python:3.13", None, Image.from_oci("python:3.13", packages=["rich"])),
    ],
)
def test_each_kind_of_image_can_be_named(name, apt, image):
    assert image_from(["rich"], False, name, apt) == image


@pytest.mark.parametrize("arguments", [(True, "coding", None), (False, "default", ["gdb"])])
def test_options_that_name_no_image_are_refused(arguments):
    with pytest.raises(InvalidArgumentError, match="--image"):
        image_from(None, *arguments)


def test_a_version_takes_the_place_of_the_default():
    assert Image.coding(["jq=1.6-2"], ["uv<1"]).packages == ("uv<1",)
    assert Image.coding(["jq=1.6-2"])._apt.count("jq") == 1
