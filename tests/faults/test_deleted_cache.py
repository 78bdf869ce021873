"""The cache is deleted while a pool has warm guests and live ones."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.only_on("gvisor")]

# The entries are put back as new files, which saves building them again.
START = """
import shutil, subprocess
from agent_sandbox._agents.runs import APPLICATION
from agent_sandbox._agents.tool import CodeTool
from agent_sandbox._agents.scope import current_entry
home = os.environ["AGENT_SANDBOX_HOME"]
USE = "import colorsys; colorsys.ONE_THIRD * 126"

def delete(*kinds):
    for kind in kinds:
        subprocess.run(["cp", "-a", f"{home}/{kind}", f"{home}/copy"], check=True)
        subprocess.run(["rm", "-rf", f"{home}/{kind}"], check=True)
        if kind == "run":
            shutil.rmtree(f"{home}/copy")
        else:
            os.rename(f"{home}/copy", f"{home}/{kind}")
"""


@pytest.mark.parametrize("kinds", [("images",), ("images", "snapshots", "run")], ids="+".join)
def test_no_guest_runs_without_its_files(own_cache, run_owner, kinds):
    code = f"""{START}
with Pool(warm=1) as pool:
    live = pool.acquire(**small)
    pool.prewarm(**small)
    delete(*{kinds})
    result = live.run_code(USE)
    assert result.text == "42.0" and "deleted from the host's cache" in result.render(), result
    assert pool.acquire(**small).run_code(USE).text == "42.0"
"""
    run_owner(code, own_cache(copied=["images", "snapshots"]))


def test_a_tool_gets_its_inputs_again_and_a_sandbox_says_that_they_are_gone(own_cache, run_owner):
    code = f"""{START}
def call(code):
    parsed = tool.parse({{"code": code}}, APPLICATION, current_entry())
    return parsed.finish(parsed.decide()).text

inputs = {{"a": b"kept"}}
with Pool(warm=1) as pool, scope(), Sandbox(**small, inputs=inputs) as sandbox:
    tool = CodeTool(**small, inputs=inputs, pool=pool)
    call("1")
    pool.prewarm(**small)
    delete("images", "run")
    reply = call("open('/inputs/a').read()")
    assert "kept" in reply and "deleted from the host's cache" in reply, reply
    try:
        sandbox.run_code("1")
    except FileError as error:
        print(error)
"""
    assert "its inputs was deleted" in run_owner(code, own_cache(copied=["images"])).stdout
