import subprocess
import sys

import agent_sandbox


def test_the_export_list_is_everything_public():
    public = {name for name in dir(agent_sandbox) if not name.startswith("_")} - {"integrations"}
    assert public == set(agent_sandbox.__all__)


def test_importing_and_constructing_start_nothing(tmp_path):
    code = """
import sys, threading, agent_sandbox
sandbox = agent_sandbox.Sandbox()
heavy = {"langchain_core", "llama_index", "agents", "tiktoken", "httpx", "rich"} & set(sys.modules)
print(threading.active_count(), heavy)
"""
    environment = {"AGENT_SANDBOX_HOME": str(tmp_path / "cache")}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output == "1 set()\n"
    assert not (tmp_path / "cache").exists()
