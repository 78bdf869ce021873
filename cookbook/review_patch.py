"""An agent reviews a stranger's patch, whose tests run in a clean sandbox. LlamaIndex.

The tests are the patch author's code, so they get no network and nothing of the host's. They also
set the exit code, which nothing that the patch says to the reviewer can change.
"""

import asyncio
import sys
from pathlib import Path

from llama_index.core.agent.workflow import FunctionAgent
from models import command_line, llamaindex_model
from samples import PATCH, PROJECT

from agent_sandbox import Image, Policy, Sandbox
from agent_sandbox.integrations.llamaindex import sandbox_tool

APPLY = "cp -r /inputs/project/. . && chmod -R u+w . && git apply /inputs/change.patch"
TESTS = "python -m unittest"
TASK = """\
Review /inputs/change.patch, a change to /inputs/project. To try it, start your bash code with
`{apply}`. With the patch, the tests printed:

{tests}"""
PROBE = """python -c 'from stats import median; print("median([7]) is now", median([7]))'"""
SCRIPT = [("run_code", {"code": f"{APPLY} && {PROBE}", "language": "bash"})]


async def review(llm, project, patch):
    """Whether the tests pass, and the agent's review."""
    clean = {
        "policy": Policy(timeout=120, memory_mb=256),
        "image": Image.minimal(),
        "inputs": {"project": project, "change.patch": patch},
    }
    async with Sandbox(**clean) as sandbox:
        tests = await sandbox.aexec(f"{APPLY} && {TESTS}")
    print(tests.render())

    # Each experiment starts afresh, so the patch's code cannot rig the next one.
    reviewer = FunctionAgent(llm=llm, tools=[sandbox_tool(**clean, per="call")], streaming=False)
    return tests.ok, await reviewer.run(TASK.format(apply=APPLY, tests=tests.render()))


def main():
    parser = command_line(__doc__)
    parser.add_argument("--project", type=Path, default=PROJECT, help="one with unittest tests")
    parser.add_argument("--patch", type=Path, default=PATCH, help="as `git diff` writes it")
    options = parser.parse_args()

    llm = llamaindex_model(options, SCRIPT)
    passed, opinion = asyncio.run(review(llm, options.project, options.patch))
    print("Review:", opinion)
    if not passed:
        sys.exit("The patch does not apply, or its tests fail.")
    print("The tests pass.")


if __name__ == "__main__":
    main()
