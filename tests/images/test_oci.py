"""Unpacking OCI images, both well-formed and hostile. Each test has its own cache entry."""

import gzip
import json
import os
import platform
import stat
import subprocess
import tarfile
from contextlib import nullcontext

import pytest

from agent_sandbox import Image, ImageError
from agent_sandbox._images.executables import list_programs
from agent_sandbox._images.oci import file_base, zstd_module
from agent_sandbox._images.origins import oci_origin
from agent_sandbox._images.rootfs import build_rootfs
from agent_sandbox._images.runtime import MOUNT_POINTS, runtime_folder

from .samples import Layout, digest, file, folder, hard_link, layer, member, symlink

MIB = 1024 * 1024


@pytest.fixture
def layout(tmp_path):
    return Layout(tmp_path / "layout")


@pytest.fixture
def unpacked(tmp_path, monkeypatch):
    """Unpacks into an empty cache each time."""

    def unpack(source):
        monkeypatch.setenv("AGENT_SANDBOX_HOME", str(tmp_path / os.urandom(4).hex()))
        return file_base(oci_origin(source)) / "tree"

    return unpack


@pytest.fixture
def outside(tmp_path):
    """A host folder that a hostile layer targets. The test fails if anything there changes."""
    path = tmp_path / "outside"
    path.mkdir()
    (path / "precious").write_text("precious")
    (path / "precious").chmod(0o600)

    def state():
        return [(p, p.lstat().st_ctime_ns, p.lstat().st_nlink) for p in (path, *path.rglob("*"))]

    before = state()
    yield path
    assert state() == before
    assert (path / "precious").read_text() == "precious"


def files_in(tree):
    paths = [path for path in tree.rglob("*") if not path.is_symlink() and path.is_file()]
    return {str(path.relative_to(tree)): path.read_text() for path in paths}


def test_a_whiteout_hides_only_what_lower_layers_hold(layout, unpacked):
    lower = layer(*(file(name, b"old") for name in ("a", "b", "c/d", "e/f", "e/g/h", "i", "j/k")))
    upper = layer(
        *(file(".wh.a"), file(".wh.c"), file(".wh.absent")),
        *(file("e/g/before", b"new"), file("e/.wh..wh..opq"), file("e/after", b"new")),
        *(file("i", b"new"), file(".wh.i"), file(".wh..wh.plnk/1")),
    )
    assert files_in(unpacked(layout.of(lower, upper))) == {
        **dict.fromkeys(("b", "j/k"), "old"),
        **dict.fromkeys(("e/g/before", "e/after", "i"), "new"),
    }


def test_a_later_layer_replaces_any_kind_with_any_other(layout, unpacked):
    lower = layer(
        *(file("a/b"), file("c", b"old"), hard_link("twin", "c"), symlink("d", "a")),
        *(folder("usr/bin"), symlink("bin", "/usr/bin"), file("e")),
    )
    upper = layer(
        file("a"), file("c", b"new"), folder("d"), file("d/f"), file("bin/g"), folder("e")
    )
    tree = unpacked(layout.of(lower, b"", layer(), upper))
    assert files_in(tree) == {"a": "", "c": "new", "twin": "old", "d/f": "", "usr/bin/g": ""}


def test_set_uid_bits_owners_and_devices_are_left_out_and_times_kept(layout, unpacked):
    members = (
        *(file("su", mode=0o6711, uid=7, mtime=1234), file("secret", mode=0), folder("d", mode=0)),
        *(member("null", tarfile.CHRTYPE), member("disk", tarfile.BLKTYPE)),
        *(member("pipe", tarfile.FIFOTYPE), hard_link("null-too", "null"), file("d/e")),
    )
    tree = unpacked(layout.of(layer(*members)))
    assert sorted(os.listdir(tree)) == ["d", "secret", "su"]
    status = (tree / "su").stat()
    assert (stat.S_IMODE(status.st_mode), status.st_uid) == (0o755, os.geteuid())
    assert (status.st_mtime, (tree / "secret").stat().st_mode & 0o777) == (1234, 0o644)


@pytest.mark.parametrize(
    "members",
    [
        lambda out: [file(f"{out}/precious", b"x")],
        lambda out: [symlink("a", out), file("a/precious", b"x")],
        lambda out: [symlink("a", "../" * 30 + str(out)), file("a/precious", b"x")],
        lambda out: [symlink("a", "/"), symlink("b", f"a/../../../..{out}"), file("b/new", b"x")],
        lambda out: [symlink("a", out / "precious"), file("a", b"x")],
        lambda out: [symlink("a", out / "precious"), hard_link("b", "a"), file("b", b"x")],
        lambda out: [symlink("a", out), folder("a"), file("a/new", b"x")],
        lambda out: [folder("a"), file("a/b"), symlink("a", out), file("a/new", b"x")],
        lambda out: [symlink("a", out), file("a/.wh.precious"), file("b", b"x")],
        lambda out: [symlink("a", out), file("a/.wh..wh..opq"), file(".wh.a"), file("b", b"x")],
        lambda out: [symlink(".", out), symlink("/", out), file("precious", b"x")],
    ],
)
@pytest.mark.parametrize("apart", [False, True], ids=["one-layer", "a-layer-each"])
def test_links_lead_only_within_the_tree(layout, unpacked, outside, members, apart):
    layers = map(layer, members(outside)) if apart else [layer(*members(outside))]
    assert list(files_in(unpacked(layout.of(*layers))).values()) == ["x"]


@pytest.mark.parametrize(
    ("members", "complaint"),
    [
        (lambda out: [file("../" * 30 + f"{out}/precious")], "climbs out"),
        (lambda out: [hard_link("a", "../" * 30 + f"{out}/precious")], "climbs out"),
        (lambda out: [hard_link("a", out / "precious")], "No such file"),
        (lambda out: [symlink("a", out), hard_link("b", "a/precious")], "No such file"),
        (lambda out: [file(".wh...")], "whiteout"),
        (lambda out: [symlink("a", "a"), file("a/b")], "a loop"),
        (lambda out: [file("a/" * 2000 + "b")], "too deep"),
        (lambda out: [file(("a" * 250 + "/") * 20 + "b")], "too long"),
        (lambda out: [file("a"), file("a/b")], "'a/b' cannot be read"),
        (lambda out: [file("a", pax_headers={"comment": "x" * 2 * MIB})], "header is too long"),
    ],
)
def test_a_layer_that_cannot_be_honest_is_refused(layout, unpacked, outside, members, complaint):
    with pytest.raises(ImageError, match=complaint):
        unpacked(layout.of(layer(*members(outside))))


@pytest.mark.parametrize(
    "members",
    [
        [file("zeros", bytes(2 * MIB))],
        [file(f"empty-{number}") for number in range(300)],
        [file("holes", pax_headers={"GNU.sparse.map": "0,0", "GNU.sparse.size": str(2 * MIB)})],
    ],
    ids=["compressed", "many", "sparse"],
)
def test_an_image_past_the_size_bound_is_refused(layout, unpacked, monkeypatch, members):
    monkeypatch.setenv("AGENT_SANDBOX_IMAGE_GB", str(1 / 1024))
    with pytest.raises(ImageError, match="raise AGENT_SANDBOX_IMAGE_GB"):
        unpacked(layout.of(layer(*members)))


@pytest.mark.parametrize("part", ["manifest", "config", "layer"])
def test_an_altered_part_is_refused(layout, unpacked, part):
    manifest = layout.image(layer(file("a")))
    layout.tag(manifest)
    config = json.loads(layout.blob(manifest).read_text())["config"]
    path = layout.blob({"manifest": manifest, "config": config, "layer": layout.layers[0]}[part])
    path.write_bytes(path.read_bytes() + b" ")
    with pytest.raises(ImageError, match="does not match that digest"):
        unpacked(layout.path)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"rootfs": {"diff_ids": [digest(b"another")]}}, "does not match that digest"),
        ({"rootfs": {"diff_ids": []}}, "others than its configuration lists"),
        ({"rootfs": 3}, "not that of an OCI or Docker image"),
        ({"architecture": "s390x"}, "no variant for linux/"),
        ({"each_layer": {"digest": "sha256:../../oci-layout"}}, "not a SHA-256 digest"),
        ({"each_layer": {"digest": digest(b"absent")}}, "there is no 'blobs/"),
    ],
)
def test_a_manifest_that_is_wrong_is_refused(layout, unpacked, changes, complaint):
    with pytest.raises(ImageError, match=complaint):
        unpacked(layout.of(layer(file("a")), **changes))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(None, "no such file"), (b"text", "cannot be read"), (layer(file("a")), "docker save")],
    ids=["absent", "text", "plain-tar"],
)
def test_a_file_that_is_no_image_is_named(tmp_path, content, complaint):
    if content:
        (tmp_path / "image.tar").write_bytes(content)
    with pytest.raises(ImageError, match=f"from {tmp_path}/image.tar: .*{complaint}"):
        build_rootfs(Image.from_oci(tmp_path / "image.tar"))


def test_one_image_is_chosen_by_its_name_and_by_this_hosts_architecture(layout, unpacked):
    other = layout.image(layer(file("other")), architecture="s390x")
    layout.tag(layout.variants(other, layout.image(layer(file("first")))), "one")
    layout.tag(layout.image(layer(file("second"))), "two")
    assert os.listdir(unpacked(f"oci:{layout.path}:one")) == ["first"]
    assert os.listdir(unpacked(f"oci:{layout.path}:two")) == ["second"]
    with pytest.raises(ImageError, match=r"2 images, named \['one', 'two'\]"):
        unpacked(layout.path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transport", "options"),
    [
        ("oci-archive", []),
        ("docker-archive", ["--additional-tag=example:1"]),
        ("oci-archive", ["--dest-compress", "--dest-compress-format=zstd"]),
    ],
)
def test_what_skopeo_writes_is_read_also_gzipped(layout, unpacked, tmp_path, transport, options):
    twice = layer(file("a", b"1"))
    layout.of(twice, layer(file(".wh.a"), file("b", b"2")), twice)
    archive = tmp_path / "image.tar"
    packed = tmp_path / "image.tar.gz"
    copy = ["skopeo", "copy", "-q", *options, f"oci:{layout.path}", f"{transport}:{archive}"]
    subprocess.run(copy, check=True)
    packed.write_bytes(gzip.compress(archive.read_bytes()))
    for source in (archive, f"{transport}:{archive}", str(packed)):
        assert files_in(unpacked(source)) == {"a": "1", "b": "2"}


def test_a_zstd_layer_needs_no_program_and_is_checked(layout, unpacked, monkeypatch):
    monkeypatch.setenv("PATH", "")
    zstd = zstd_module()
    assert files_in(unpacked(layout.of(layer(file("a", b"1")), pack=zstd.compress))) == {"a": "1"}
    layout.index.clear()
    with pytest.raises(ImageError, match="a layer cannot be read"):
        unpacked(layout.of(layer(file("b")), pack=lambda data: zstd.compress(data)[:4] + data))


@pytest.mark.slow
@pytest.mark.parametrize(
    "places",
    [
        (".sandbox", *MOUNT_POINTS),
        ("etc/passwd", "etc/hosts", "etc/gitconfig", "sbin/sandbox-init", "bin/bash", "opt/note"),
    ],
    ids=["our-folders", "our-files"],
)
def test_our_own_reads_and_writes_follow_no_link_to_the_host(layout, outside, places):
    links = [symlink(place, outside / "precious" if "/" in place else outside) for place in places]
    path = layout.of(layer(*links, symlink("var", "/")))
    tree = build_rootfs(Image.from_oci(path, files={"/opt/note": b"n"})).tree
    for ours in runtime_folder().glob("recipes/etc/*"):
        assert (tree / "etc" / ours.name).read_bytes() == ours.read_bytes()
    assert not any((tree / name).is_symlink() for name in (".sandbox", *MOUNT_POINTS))


@pytest.mark.slow
def test_our_writes_through_a_linked_folder_stay_in_the_tree(layout, outside):
    links = [symlink(name, outside) for name in ("etc", "sbin", "bin", "usr", "var", "opt")]
    image = Image.from_oci(layout.of(layer(*links)), files={"/opt/precious": b"n"})
    # Once all is written, the build sees if it lies under the guest's own /tmp.
    hidden = outside.parts[1] in MOUNT_POINTS
    with pytest.raises(ImageError, match="would hide it") if hidden else nullcontext():
        build_rootfs(image)


@pytest.mark.slow
def test_wheels_are_chosen_for_a_python_that_is_never_run(layout, index, add_wheel):
    add_wheel(index, f"cp310-cp310-musllinux_1_1_{platform.machine()}", "for_musl = True")
    python = layer(
        file("usr/bin/python3.10", b"\x7fELF /lib/ld-musl.so.1", mode=0o755),
        symlink("usr/bin/python3", "python3.10"),
        folder("usr/lib/python3.10/asyncio"),
    )
    tree = build_rootfs(Image.from_oci(layout.of(python), packages=[index.name])).tree
    assert (tree / f".sandbox/packages/{index.name}.py").read_text() == "for_musl = True"
    assert (tree / f".sandbox/bin/{index.name}").read_text().startswith("#!/usr/bin/python3\n")


@pytest.mark.slow
def test_a_python_that_cannot_serve_and_a_hidden_folder_are_told_of(layout, tmp_path, caplog):
    script = f"#!/bin/sh\ntouch {tmp_path}/ran".encode()
    path = layout.of(layer(file("bin/python3", script, mode=0o755), file("workspace/code")))
    build_rootfs(Image.from_oci(path, files={"/opt/new": os.urandom(8)}))
    assert "is not a whole CPython 3.9 or later" in caplog.text
    assert "own /workspace hides" in caplog.text
    assert not (tmp_path / "ran").exists()


def test_a_packages_own_bin_is_no_folder_of_commands(tmp_path):
    for place in (".sandbox/bin", ".sandbox/packages/a/bin", "lib/site-packages/a/bin"):
        (tmp_path / place).mkdir(parents=True)
    assert json.loads(list_programs(tmp_path))["folders"] == ["/.sandbox/bin"]


def test_a_program_that_the_image_lacks_is_named(layout):
    with pytest.raises(ImageError, match="has no program 'node' on its PATH"):
        build_rootfs(Image.from_oci(layout.of(), programs=["node"]))
