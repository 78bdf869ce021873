"""A coding agent works on a copy of a project until its tests pass. LangChain.

The application shares the agent's sandbox, so it lays out the project, runs the tests itself and
takes the patch. Your own checkout never changes; review_patch.py checks the patch from scratch.
"""

import sys
from pathlib import Path

from langchain.agents import create_agent
from langchain.agents.middleware import ModelCallLimitMiddleware
from models import command_line, langchain_model
from samples import PROJECT

from agent_sandbox import Image, Policy, scope
from agent_sandbox.integrations.langchain import sandbox_tool

ATTEMPTS = 3
SET_UP = "cp -r /inputs/project/. . && chmod -R u+w . && git init -q && git add -A"
TESTS = "python -B -m unittest"
DIFF = "git add -N . && git diff -- . ':!*.pyc'"
SCRIPT = [
    ("run_code", {"code": "cat stats.py", "language": "bash"}),
    """\
from pathlib import Path
source = Path("stats.py").read_text()
mended = "(ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2"
Path("stats.py").write_text(source.replace("ordered[len(ordered) // 2]", mended))
print("The median of an even count is now the mean of the middle two.")
""",
]


def mend(model, project):
    """A patch that makes the tests pass, or None."""
    tool = sandbox_tool(Policy(memory_mb=256), image=Image.minimal(), per="scope")
    agent = create_agent(model, tools=[tool], middleware=[ModelCallLimitMiddleware(run_limit=20)])

    with scope(inputs={"project": project}) as work:

        def bash(command):
            tool.invoke({"code": f"(cd /workspace && {command})", "language": "bash"})
            return work.results[-1]

        copied = bash(SET_UP)
        if not copied.ok:
            raise RuntimeError(f"Cannot lay out the project: {copied.render()}")
        messages = []
        tests = bash(TESTS)
        for _ in range(ATTEMPTS):
            if tests.ok:
                break
            task = f"In /workspace, `{TESTS}` fails. Mend the code, not the tests."
            state = agent.invoke({"messages": [*messages, f"{task}\n\n{tests.render()}"]})
            messages = state["messages"]
            print("Agent:", messages[-1].text)
            tests = bash(TESTS)  # the agent's word is not enough
        return bash(DIFF).stdout if tests.ok else None


def main():
    parser = command_line(__doc__)
    parser.add_argument("--project", type=Path, default=PROJECT, help="one with unittest tests")
    parser.add_argument("--patch", type=Path, default="mend.patch", help="default: %(default)s")
    options = parser.parse_args()

    patch = mend(langchain_model(options, SCRIPT), options.project)
    if patch is None:
        sys.exit(f"The tests still fail after {ATTEMPTS} attempts.")
    options.patch.write_text(patch)
    print(f"The tests pass. The patch is in {options.patch}.")


if __name__ == "__main__":
    main()
