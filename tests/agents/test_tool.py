import io
import os
import subprocess
import sys
import threading

import PIL.Image
import pytest

from agent_sandbox import (
    Allow,
    BackendUnavailableError,
    Deny,
    Display,
    Image,
    InvalidArgumentError,
    Policy,
    Result,
    Secret,
    count_tokens,
)
from agent_sandbox._agents.replies import Presenter


def picture(kind="png", size=(4, 3), noise=False):
    pixels = (os.urandom if noise else bytes)(size[0] * size[1])
    data = io.BytesIO()
    PIL.Image.frombytes("L", size, pixels).save(data, kind)
    return Display(mime=f"image/{kind}", data=data.getvalue())


def shown(*displays):
    return Presenter(2000, None, True).present(Result(displays=list(displays)))


def test_a_matplotlib_plot_is_shown(make_tool):
    tool = make_tool(image=Image(), policy=Policy(memory_mb=512))
    reply = tool.reply({"code": "import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()"})
    assert [image.mime for image in reply.images] == ["image/png"]


def test_only_the_first_few_images_are_shown_and_the_model_is_told():
    reply = shown(picture("jpeg"), *[picture()] * 5)
    assert [image.mime for image in reply.images] == ["image/jpeg", *["image/png"] * 3]
    assert "2 of 6 images cannot be shown" in reply.text


@pytest.mark.parametrize(
    "make",
    [
        lambda: picture(size=(1600, 1600), noise=True),
        lambda: picture(size=(9000, 1)),
        lambda: picture("jpeg", size=(1, 9000)),
        lambda: Display(mime="image/png", data=picture().data[:-20]),
        lambda: Display(mime="image/png", data=picture().data.replace(b"IDATx", b"IDATy")),
        lambda: Display(mime="image/png", data=picture("jpeg").data),
        lambda: Display(mime="image/jpeg", data=b"\xff\xd8\xff\xd9"),
        lambda: Display(mime="image/svg+xml", data=b"<svg/>"),
    ],
)
def test_an_image_that_a_provider_would_refuse_is_left_out(make):
    reply = shown(make())
    assert not reply.images and "cannot be shown" in reply.text


def test_the_reply_holds_its_budget(make_tool):
    reply = make_tool(max_tokens=100).reply({"code": "print(*range(50_000))"})
    assert 50 < count_tokens(reply.text) <= 100


async def test_a_token_counter_runs_on_neither_the_core_nor_the_applications_loop(make_tool):
    threads = set()
    tool = make_tool(model=lambda text: threads.add(threading.current_thread().name) or len(text))
    await tool.acall("1")
    assert threads and not threads & {"agent-sandbox", threading.current_thread().name}


def test_the_gate_sees_what_will_really_run_on_the_callers_thread(make_tool, pool):
    def gate(request):
        seen.append((request.code, request.language, threading.current_thread()))
        return Deny()

    seen = []
    reply = make_tool(gate=gate).reply({"code": "~~~\n```sh\r\nls\r\n```\n~~~"})
    assert seen == [("ls\n", "bash", threading.current_thread())]
    assert reply.failed and reply.result.status == "denied"


def test_a_gate_may_be_async_and_one_that_raises_denies(make_tool):
    async def gate(request):
        return {"1": Allow()}[request.code]

    assert [make_tool(gate=gate)(code).status for code in "12"] == ["ok", "denied"]


def test_a_model_cannot_choose_anything_but_code_and_language(make_tool):
    tool = make_tool(policy=Policy(memory_mb=256, timeout=0.2))
    reply = tool.reply({"code": "sleep 5", "language": "sh", "timeout": 99})
    assert reply.result.status == "timeout" and "were ignored" in reply.text
    reply = tool.reply({"code": "1", "language": "r"})
    assert reply.failed and '"python" | "bash"' in reply.text


def test_a_fault_of_the_host_is_raised_and_takes_no_capacity(make_tool, pool):
    with pytest.raises(BackendUnavailableError):
        make_tool(policy=Policy(min_isolation="microvm"))("1")
    assert pool.stats().live == 0


def test_the_description_tells_the_image_and_the_policy(make_tool):
    policy = Policy(timeout=7, memory_mb=300, visible_inputs=["*.csv"])
    image = Image(["scipy"], programs=["node"])
    text = make_tool(policy=policy, image=image, inputs={"a.csv": b"", "key": b""}).description
    for fact in ("javascript", "scipy", "a.csv", "7 s", "300 MiB", "no network", "are kept"):
        assert fact in text
    assert "key" not in text
    assert "afresh" in make_tool(per="call").description


def test_the_description_tells_what_can_be_reached(make_tool):
    policy = Policy(
        network=["GET api.example.com/v1/"],
        secrets={"KEY": Secret("hunter2", ["api.example.com"], "X-Api-Key")},
        allow_install=["scipy"],
        allow_programs=["git"],
    )
    text = make_tool(policy=policy).description
    for fact in ("GET api.example.com/v1/", "KEY (X-Api-Key", "only for scipy", "programs are git"):
        assert fact in text
    assert "hunter2" not in text


@pytest.mark.parametrize(
    ("packages", "network", "told"),
    [
        ([], ["api.example.com"], True),
        (["requests-cache-x"], ["api.example.com"], True),
        (["requests>=2"], ["api.example.com"], False),
        ([], [], False),
    ],
)
def test_the_description_names_an_http_client_if_none_is_listed(packages, network, told, make_tool):
    text = make_tool(policy=Policy(network=network), image=Image(packages)).description
    assert ("use urllib" in text) == told


def test_what_a_small_model_really_got_wrong_earns_a_hint(make_tool):
    tool = make_tool()
    for code, language, advice in [
        ("sum(range(1, 101))", "bash", "run it as python"),
        ("import os", "bash", "run it as python"),
        ('x = 1\necho "Best month: ${best_month}"', "python", "is a shell command"),
        ("import requests", "python", "use urllib.request"),
        ("pd.read_pickle('upload.pkl')", "python", "Import the module"),
    ]:
        assert advice in tool.reply({"code": code, "language": language}).text
    for code in ("cat = (1 2)", "print(1 2)"):
        assert "Hint" not in tool.reply({"code": code}).text


def test_the_description_fits_the_strictest_frameworks_limit(make_tool):
    names = [f"name-{number}" for number in range(500)]
    image = Image(names, programs=["node", "Rscript", *names])
    secrets = {f"K{number}": Secret("x", names) for number in range(50)}
    policy = Policy(network=names, allow_install=names, allow_programs=names, secrets=secrets)
    tool = make_tool(policy=policy, image=image, inputs=dict.fromkeys(names, b""))
    assert len(tool.description) <= 1024


@pytest.mark.parametrize(
    "options", [{"per": "user"}, {"name": "a b"}, {"max_tokens": 1}, {"model": 4}, {"pool": 1}]
)
def test_a_mistake_is_named_at_once(options, make_tool):
    with pytest.raises(InvalidArgumentError, match=next(iter(options))):
        make_tool(**options)


def test_importing_and_making_a_tool_start_and_build_nothing(tmp_path):
    program = """
import sys, threading, agent_sandbox
assert not {"agents", "langchain_core", "llama_index", "tiktoken"} & sys.modules.keys()
from agent_sandbox.integrations.langchain import sandbox_tool
with agent_sandbox.scope():
    sandbox_tool()
assert threading.active_count() == 1
"""
    env = os.environ | {"AGENT_SANDBOX_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=env, check=True)
    assert not list(tmp_path.iterdir())
