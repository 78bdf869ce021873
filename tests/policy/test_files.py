import pytest

from agent_sandbox import InvalidArgumentError, Policy, Secret

# As users of version 1 wrote it. Every later release must read this, so never edit it.
VERSION_1 = """\
version = 1
timeout = 20  # seconds, naïvely
memory_mb = 512
network = [
    "api.example.com",
    "GET files.example.com/v1/",
]
allow_install = ["requests"]

[secrets.API_KEY]
env = "THE_KEY"
hosts = ["api.example.com"]
header = "X-Api-Key"
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("THE_KEY", "hunter2")

    def load(content):
        path = tmp_path / "policy.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Policy.from_file(path)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_loads_however_it_was_saved(load, encoding, line_end):
    assert load(VERSION_1.replace("\n", line_end).encode(encoding)) == Policy(
        timeout=20,
        memory_mb=512,
        network=["api.example.com", "GET files.example.com/v1/"],
        allow_install=["requests"],
        secrets={"API_KEY": Secret("hunter2", ["api.example.com"], "X-Api-Key")},
    )


def test_an_empty_file_sets_nothing(load):
    assert load("") == Policy()


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("timeout", "timout", "line 2: timout: there is no such key. Did you mean `timeout`"),
        ("512", '"512"', "line 3: memory_mb: Input should be a valid integer"),
        ("512", "512 MB", "line 3: memory_mb: not valid TOML"),
        ("GET files", "https://files", "line 6: network: 'https://files"),
        ('"api.example.com",', '"api.example.com"', "line 6: network: not valid TOML"),
        ('["requests"]', '"requests"', "line 8: allow_install: Input should be a list"),
        (
            "\n\n",
            "\nallow_programs = []\nallow_root = true\n",
            "line 9: allow_programs: allow_programs cannot hold",
        ),
        ("\n\n", "\ntimeout = 5\n", "line 9: timeout: not valid TOML"),
        ("THE_KEY", "NO_KEY", "line 11: secrets.API_KEY.env: the host has no"),
        ('env = "THE_KEY"', "value = hunter2", "line 11: value: not valid TOML"),
        ('env = "THE_KEY"', 'value = "hunter2 "', "line 10: secrets.API_KEY: A Secret's value"),
        ('hosts = ["api', 'hosts = ["*api', "line 12: secrets.API_KEY.hosts: "),
        ("X-Api-Key", "X Api Key", "line 13: secrets.API_KEY.header: A Secret's header"),
        ("X-Api-Key", "Host", "line 13: secrets.API_KEY.header: The header Host"),
        ("header", "cpus", "line 13: secrets.API_KEY.cpus: there is no such key"),
        ("version = 1", "version = 2", "line 1: version: this release reads version 1"),
        ("version = 1", 'version = "1"', "line 1: version: must be a number, without quotes"),
        ("= 512", "=\xa0512", "line 3: memory_mb: not valid TOML (it has a no-break space,"),
        ('"THE_KEY"', "\u201chunter2\u201d", "line 11: env: not valid TOML (it has a left double"),
        ("version = 1", "[policy]", "line 1: policy: there is no such key"),
    ],
)
def test_a_mistake_is_named_by_its_key_and_line(load, right, wrong, message, line_end):
    with pytest.raises(InvalidArgumentError) as raised:
        load(VERSION_1.replace(right, wrong, 1).replace("\n", line_end))
    assert f"policy.toml, {message}" in str(raised.value)
    assert "hunter2" not in str(raised.value)


def test_a_file_that_cannot_be_read_says_why(load, tmp_path):
    with pytest.raises(InvalidArgumentError, match="line 2: not UTF-8"):
        load(VERSION_1.encode("latin-1"))
    with pytest.raises(FileNotFoundError, match="policy file"):
        Policy.from_file(tmp_path / "missing.toml")
