import errno
import filecmp
import os
import random

import pytest

from agent_sandbox import SandboxError

NAMES = ["a b.txt", 'it\'s "q"', "café", "销量.csv", "-rf", "new\nline", "deep/er/file"]


@pytest.mark.parametrize("name", NAMES)
def test_any_name_round_trips(shared, name):
    shared.files.write(name, bytes(range(256)))
    assert shared.files.read(f"/workspace/{name}") == bytes(range(256))
    assert name.split("/")[0] in shared.files.list()
    assert shared.run_code(f"len(open({name!r}, 'rb').read())").value == "256"


@pytest.mark.contract
def test_files_are_written_listed_and_removed(sandbox):
    sandbox.files.write("empty", b"")
    sandbox.files.write("folder/text", "é")
    assert sandbox.files.read("empty") == b""
    assert [(e, e.size, e.is_dir) for e in sandbox.files.list()] == [
        ("empty", 0, False),
        ("folder", 0, True),
    ]
    assert sandbox.files.list("folder")[0].size == 2
    assert sandbox.exec("echo more >>folder/text && touch folder/new").ok
    sandbox.files.remove("folder")
    sandbox.files.remove("empty")
    assert sandbox.files.list() == []


@pytest.mark.slow
def test_a_100_mb_file_round_trips(sandbox, tmp_path):
    (tmp_path / "in").write_bytes(random.Random(0).randbytes(1_000_003) * 100)
    sandbox.files.upload(tmp_path / "in", "big")
    sandbox.files.download("big", tmp_path / "new/out")
    assert filecmp.cmp(tmp_path / "in", tmp_path / "new/out", shallow=False)


@pytest.mark.parametrize(
    ("operation", "kind"),
    [
        (lambda files: files.read("missing"), FileNotFoundError),
        (lambda files: files.list("missing"), FileNotFoundError),
        (lambda files: files.remove("missing"), FileNotFoundError),
        (lambda files: files.upload("/no/such/file", "a"), FileNotFoundError),
        (lambda files: files.read("/tmp"), IsADirectoryError),
        (lambda files: files.write("/tmp", "a"), IsADirectoryError),
        (lambda files: files.list("/etc/passwd"), NotADirectoryError),
        (lambda files: files.write("/etc/passwd", bytes(3_000_000)), PermissionError),
        (lambda files: files.read("/dev/zero"), OSError),
    ],
)
def test_a_failure_is_the_fitting_built_in(shared, operation, kind):
    with pytest.raises(kind) as caught:
        operation(shared.files)
    assert isinstance(caught.value, SandboxError)
    assert not shared.run_code("1").state_lost


@pytest.mark.contract
def test_the_guest_programs_folder_is_closed_to_the_code_where_it_is_another_user(shared, lacks):
    if "mounts" in lacks:
        assert shared.exec("stat -c %U /run/sandbox").stdout == "agent\n"
    else:
        with pytest.raises(PermissionError):
            shared.files.write("/run/sandbox/planted", "a")


def test_a_pipe_or_a_vast_sparse_file_is_refused_at_once(shared):
    shared.exec("mkfifo /tmp/pipe; truncate -s 100G /tmp/sparse")
    with pytest.raises(OSError, match="not a regular file"):
        shared.files.read("/tmp/pipe")
    with pytest.raises(OSError, match="over the limit"):
        shared.files.read("/tmp/sparse")


def test_a_write_that_fails_leaves_the_old_file(make_sandbox):
    sandbox = make_sandbox(disk_mb=2)
    sandbox.files.write("file", "old")
    with pytest.raises(OSError, match="disk_mb") as caught:
        sandbox.files.write("file", bytes(5_000_000))
    assert caught.value.errno == errno.ENOSPC
    assert (sandbox.files.read("file"), sandbox.files.list()) == (b"old", ["file"])


@pytest.mark.contract
def test_a_folder_goes_up_and_comes_down(shared, tmp_path):
    (tmp_path / "up/empty").mkdir(parents=True)
    (tmp_path / "up/run.sh").write_text("#!/bin/sh\necho ran")
    (tmp_path / "up/run.sh").chmod(0o755)
    (tmp_path / "secret").write_text("secret")
    (tmp_path / "up/link").symlink_to(tmp_path / "secret")
    shared.files.upload(tmp_path / "up", "project")
    assert shared.exec("project/run.sh; ln -s /etc/passwd project/trap").stdout == "ran\n"

    (tmp_path / "down").mkdir()
    (tmp_path / "down/run.sh").write_text("mine")
    shared.files.download("project", tmp_path / "down")
    assert sorted(os.listdir(tmp_path / "down")) == ["empty", "run-1.sh", "run.sh"]
    assert (tmp_path / "down/run.sh").read_text() == "mine"
    assert not os.access(tmp_path / "down/run-1.sh", os.X_OK)


@pytest.mark.contract
def test_inputs_are_a_read_only_copy_with_the_same_bytes(make_sandbox, tmp_path):
    contents = {
        "latin.csv": "é;1\n".encode("latin-1"),
        "wide.csv": "é,1\n".encode("utf-16"),
        "bom.csv": b"\xef\xbb\xbfa,b\r\n1,2\r\n",
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
        (tmp_path / name).chmod(0o600)
    sandbox = make_sandbox(inputs=[tmp_path / name for name in contents])
    assert not sandbox.exec("echo x >/inputs/bom.csv || rm /inputs/bom.csv || touch /inputs/x").ok
    (tmp_path / "bom.csv").write_text("changed on the host")
    assert {
        name: sandbox.files.read(f"/inputs/{name}") for name in sandbox.files.list("/inputs")
    } == contents


def test_an_input_folder_follows_no_link_out(make_sandbox, tmp_path):
    (data := tmp_path / "data/sub").mkdir(parents=True)
    (tmp_path / "secret").write_text("secret")
    (data / "real").write_text("real")
    (data / "inside").symlink_to("real")
    (data / "outside").symlink_to(tmp_path / "secret")
    (data / "up").symlink_to(tmp_path)
    (data / "broken").symlink_to("nowhere")
    os.mkfifo(data / "pipe")
    sandbox = make_sandbox(inputs={"d": tmp_path / "data", "x/y.txt": b"bytes"})
    listing = sandbox.exec("cd /inputs; grep -r '' . | sort; ls d/sub").stdout.split()
    assert listing == [
        "./d/sub/inside:real",
        "./d/sub/real:real",
        "./x/y.txt:bytes",
        "inside",
        "real",
    ]


@pytest.mark.contract
def test_many_small_inputs_and_a_large_one_fit(make_sandbox):
    inputs = {f"many/{n}": b"x" for n in range(500)} | {"large": b"y" * 20_000_000}
    assert (
        make_sandbox(inputs=inputs).exec("ls /inputs/many | wc -l; wc -c </inputs/large").stdout
        == "500\n20000000\n"
    )


def test_a_policy_chooses_which_inputs_are_visible(make_sandbox):
    sandbox = make_sandbox(inputs={"a.csv": b"", "key.pem": b""}, visible_inputs=["*.csv"])
    assert sandbox.files.list("/inputs") == ["a.csv"]


@pytest.mark.contract
def test_each_result_lists_the_outputs_that_it_changed(make_sandbox, tmp_path):
    sandbox = make_sandbox(outputs=tmp_path / "out")
    first = sandbox.exec(
        "cd /outputs; mkdir d; echo 1 >d/a; echo 22 >b; chmod +x b; ln -s /etc/passwd c"
    )
    assert [(f.path, f.size, f.host_path) for f in first.files] == [
        ("/outputs/b", 3, tmp_path / "out/b"),
        ("/outputs/d/a", 2, tmp_path / "out/d/a"),
    ]
    assert not os.access(tmp_path / "out/b", os.X_OK)
    assert sandbox.run_code("1").files == []
    (changed,) = sandbox.run_code("print(33, file=open('/outputs/b', 'w'))").files
    assert (changed.host_path, changed.host_path.read_text()) == (tmp_path / "out/b", "33\n")


def test_outputs_are_listed_without_a_host_folder(shared):
    (file,) = shared.exec("echo a >/outputs/listed").files
    assert (file.path, file.host_path) == ("/outputs/listed", None)


def test_outputs_never_replace_or_follow_what_is_the_hosts(make_sandbox, tmp_path):
    (out := tmp_path / "out").mkdir()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (out / "report.txt").write_text("the host's")
    (out / "folder").symlink_to(elsewhere)
    (out / "link").symlink_to(elsewhere / "target")
    sandbox = make_sandbox(outputs=out)
    result = sandbox.exec("cd /outputs; mkdir folder; echo x | tee report.txt folder/a link")
    assert [str(f.host_path.relative_to(out)) for f in result.files] == [
        "folder-1/a",
        "link-1",
        "report-1.txt",
    ]
    assert ((out / "report.txt").read_text(), list(elsewhere.iterdir())) == ("the host's", [])

    (out / "report-1.txt").write_text("edited by a person")
    assert sandbox.exec("echo y >/outputs/report.txt").files[0].host_path == out / "report-2.txt"


def test_outputs_past_their_limit_are_not_copied_and_the_model_is_told(make_sandbox, tmp_path):
    sandbox = make_sandbox(outputs=tmp_path, max_outputs_mb=1)
    assert sandbox.exec("head -c 600K /dev/zero >/outputs/a").files[0].host_path
    result = sandbox.exec("mv /outputs/a /outputs/b")
    assert result.files[0].host_path is None
    assert "max_outputs_mb" in result.render()
    assert os.listdir(tmp_path) == ["a"]


def test_outputs_whose_names_are_not_utf8_stay_apart(make_sandbox, tmp_path):
    result = make_sandbox(outputs=tmp_path).exec(r"cd /outputs; echo 1 >$'\xe8'; echo 2 >$'\xe9'")
    assert [file.host_path.read_text() for file in result.files] == ["1\n", "2\n"]


def test_an_output_that_lies_too_deep_is_not_copied(make_sandbox, tmp_path):
    deep = "/outputs" + "/d" * 100
    result = make_sandbox(outputs=tmp_path).exec(f"mkdir -p {deep}; touch {deep}/file")
    assert "more than 64 folders deep" in result.notes[0]
    assert os.listdir(tmp_path) == []
