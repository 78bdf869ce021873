"""An agent changes a Node project, builds it and serves it, and you preview it. LlamaIndex.

The sandbox has no network. npm gets esbuild through the host, and your browser reaches the
agent's server through a forwarded port.
"""

import asyncio
from pathlib import Path

from llama_index.core.agent.workflow import FunctionAgent
from models import command_line, llamaindex_model
from samples import SITE

from agent_sandbox import Image, Policy, Sandbox
from agent_sandbox.integrations.llamaindex import sandbox_tools

POLICY = Policy(timeout=600, allow_install=["npm:esbuild"])
PORT = 8000
TASK = f"Make the page say Welcome. Build it, and leave `npm run preview` serving on port {PORT}."
SCRIPT = [
    ("edit_file", {"path": "main.ts", "old_text": "Hello", "new_text": "Welcome"}),
    ("run_command", {"command": "npm install && npm run build"}),
    ("run_command", {"command": "npm run preview", "background": True}),
    ("run_command", {"command": f"until curl -s localhost:{PORT} >/dev/null; do sleep 1; done"}),
    ("job_output", {"job": 1}),
]


async def work(model, sandbox):
    agent = FunctionAgent(llm=model, tools=sandbox_tools(sandbox=sandbox))
    return await agent.run(user_msg=TASK)


def main():
    parser = command_line(__doc__)
    parser.add_argument("--project", type=Path, default=SITE, help="one with those npm scripts")
    options = parser.parse_args()

    with Sandbox(POLICY, image=Image.coding(), workspace=options.project) as sandbox:
        print("Agent:", asyncio.run(work(llamaindex_model(options, SCRIPT), sandbox)))
        print("Changed:", *(change.path for change in sandbox.changes().files))
        # The page is the agent's work, so trust it no more than a stranger's site.
        input(f"Preview it at http://127.0.0.1:{sandbox.forward(PORT)}/ and then press Enter. ")


if __name__ == "__main__":
    main()
