"""A coding agent works on a copy of a project until its tests pass. LangChain.

The application shares the agent's sandbox, so it runs the tests itself and takes the patch. Your
own checkout never changes; review_patch.py checks the patch from scratch.
"""

import sys
from pathlib import Path

from langchain.agents import create_agent
from langchain.agents.middleware import ModelCallLimitMiddleware
from models import command_line, langchain_model
from samples import PROJECT

from agent_sandbox import Image, Policy, Sandbox
from agent_sandbox.integrations.langchain import sandbox_tools

ATTEMPTS = 3
TESTS = "python -m unittest"
MIDDLE = "ordered[len(ordered) // 2]"
MEAN = f"(ordered[(len(ordered) - 1) // 2] + {MIDDLE}) / 2"
SCRIPT = [
    ("read_file", {"path": "stats.py"}),
    ("edit_file", {"path": "stats.py", "old_text": MIDDLE, "new_text": MEAN}),
]


def mend(model, project):
    """A patch that makes the tests pass, or None."""
    with Sandbox(Policy(memory_mb=256), image=Image.minimal(), workspace=project) as sandbox:
        limit = ModelCallLimitMiddleware(run_limit=20)
        agent = create_agent(model, sandbox_tools(sandbox=sandbox), middleware=[limit])
        messages = []
        tests = sandbox.exec(TESTS)
        for _ in range(ATTEMPTS):
            if tests.ok:
                break
            task = f"In /workspace, `{TESTS}` fails. Mend the code, not the tests."
            state = agent.invoke({"messages": [*messages, f"{task}\n\n{tests.render()}"]})
            messages = state["messages"]
            print("Agent:", messages[-1].text)
            tests = sandbox.exec(TESTS)  # the agent's word is not enough
        return sandbox.changes().patch if tests.ok else None


def main():
    parser = command_line(__doc__)
    parser.add_argument("--project", type=Path, default=PROJECT, help="one with unittest tests")
    parser.add_argument("--patch", type=Path, default="mend.patch", help="default: %(default)s")
    options = parser.parse_args()

    patch = mend(langchain_model(options, SCRIPT), options.project)
    if patch is None:
        sys.exit(f"The tests still fail after {ATTEMPTS} attempts.")
    options.patch.write_bytes(patch)
    print(f"The tests pass. The patch is in {options.patch}.")


if __name__ == "__main__":
    main()
