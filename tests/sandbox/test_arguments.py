import pytest
from pydantic import ValidationError

from agent_sandbox import Image, InvalidArgumentError, Policy, Sandbox


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Sandbox({"timeout": 1}), "policy must be Policy"),
        (lambda: Sandbox(image="python:3"), "image must be Image"),
        (lambda: Sandbox(backend="docker"), "Choose from 'auto', 'firecracker', 'gvisor'"),
        (lambda: Sandbox(inputs="data.csv"), "must be a list"),
        (lambda: Sandbox(inputs={"../a": b""}), "cannot be the name"),
        (lambda: Sandbox(inputs={"/a": b""}), "cannot be the name"),
        (lambda: Sandbox(inputs={"a": b"", "a/b": b""}), "inside the input 'a'"),
        (lambda: Sandbox(inputs=["/bin", "/usr/bin"]), "both named 'bin'"),
        (lambda: Sandbox(inputs=["/dev/null"]), "neither a regular file"),
        (lambda: Sandbox(outputs=__file__), "must be a folder"),
        (lambda: Sandbox(env={"A": 1}), "must be a string"),
        (lambda: Sandbox(env={"A=B": ""}), "cannot be the name"),
        (lambda: Sandbox(gate=True), "gate must be a function"),
        (lambda: Sandbox().run_code(b"1"), "code must be str"),
        (lambda: Sandbox().run_code("1", timeout=0), "positive number"),
        (lambda: Sandbox().run_code("1", timeout=float("nan")), "positive number"),
        (lambda: Sandbox().run_code("1", on_output=[]), "on_output must be a function"),
        (lambda: Sandbox().exec([]), "command must be"),
        (lambda: Sandbox().exec(["sleep", 1]), "command must be"),
        (lambda: Sandbox().exec("a\0"), "no NUL"),
        (lambda: Sandbox().exec("cat", stdin=1), "stdin must be str or bytes"),
        (lambda: Sandbox().files.write("a", None), "data must be str or bytes"),
        (lambda: Sandbox().files.read(""), "must be a path"),
        (lambda: Sandbox().forward(70000), "from 1 to 65535"),
        (lambda: Image("pandas"), "must be a list"),
        (lambda: Image(["--index-url=x"]), "Write it like"),
        (lambda: Image(["git+https://example.com/x"]), "Write it like"),
        (lambda: Image(preload=["a b"]), "Write it like"),
        (lambda: Image(files={"/tmp/a": b""}), "read-only root"),
    ],
)
def test_a_bad_argument_is_named_and_starts_nothing(make, cause, running_guests):
    before = running_guests()
    with pytest.raises(InvalidArgumentError, match=cause):
        make()
    assert set(running_guests()) <= set(before)


def test_a_missing_input_is_named_at_once():
    with pytest.raises(FileNotFoundError, match=r"/no/such\.csv does not exist"):
        Sandbox(inputs=["/no/such.csv"])


def test_a_misspelt_backend_variable_is_named(monkeypatch):
    monkeypatch.setenv("AGENT_SANDBOX_BACKEND", "gvizor")
    with pytest.raises(InvalidArgumentError, match="AGENT_SANDBOX_BACKEND is 'gvizor'"):
        Sandbox().run_code("1")


@pytest.mark.parametrize(
    "fields",
    [
        {"timeot": 1},
        {"timeout": -1},
        {"cpus": True},
        {"memory_mb": 64},
        {"allow_root": True, "max_processes": 256},
    ],
)
def test_a_bad_policy_names_its_field(fields):
    with pytest.raises(ValidationError, match=next(iter(fields))):
        Policy(**fields)


def test_unset_is_a_value_of_its_own():
    assert Policy().timeout == Policy(timeout=60).timeout
    assert Policy() != Policy(timeout=60)
    for policy in (Policy(), Policy(timeout=60, max_lifetime=None)):
        assert Policy.model_validate_json(policy.model_dump_json()) == policy
        assert hash(Policy(**policy.model_dump())) == hash(policy)
