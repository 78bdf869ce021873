"""An agent mends a bug in MarkupSafe's C extension, and you get its work back. OpenAI Agents.

It has a whole Debian system with root, and may install only the packages that the policy names.
Your folder changes only at the end, once the application has seen the tests pass.
"""

import sys
from pathlib import Path

from agents import Agent, Runner
from models import command_line, openai_agents_model
from samples import markupsafe_with_a_bug

from agent_sandbox import Image, Policy, Sandbox
from agent_sandbox.integrations.openai_agents import sandbox_tools

POLICY = Policy(
    timeout=900, allow_root=True, allow_install=["pytest", "setuptools", "wheel", "apt:tree"]
)
BUILD_AND_TEST = ". ~/venv/bin/activate && uv pip install -q --reinstall -e . && pytest -q"
TASK = f"The tests fail. Mend the code, and commit it. I will check with `{BUILD_AND_TEST}`."
SOURCE = "src/markupsafe/_speedups.c"
SCRIPT = [
    ("run_command", {"command": "uv venv ~/venv && uv pip install -p ~/venv pytest"}),
    ("run_command", {"command": "sudo apt-get update && sudo apt-get install -y tree && tree src"}),
    ("run_command", {"command": BUILD_AND_TEST}),
    ("search", {"pattern": "'8'", "glob": "*.c"}),
    ("edit_file", {"path": SOURCE, "old_text": "'8'", "new_text": "'9'"}),
    ("run_command", {"command": "git commit -am 'Escape an apostrophe as &#39;'"}),
]


def main():
    parser = command_line(__doc__)
    parser.add_argument("--project", type=Path, default="markupsafe", help="made if it is missing")
    options = parser.parse_args()
    if not options.project.exists():
        markupsafe_with_a_bug(options.project)

    with Sandbox(POLICY, image=Image.coding(), workspace=options.project) as sandbox:
        model = openai_agents_model(options, SCRIPT)
        agent = Agent("engineer", model=model, tools=sandbox_tools(sandbox=sandbox))
        for item in Runner.run_sync(agent, TASK, max_turns=40).new_items:
            if item.type == "tool_call_output_item":
                print(item.output, end="\n\n")

        tests = sandbox.exec(BUILD_AND_TEST)  # the agent's word is not enough
        if not tests.ok:
            sys.exit(f"The tests still fail:\n{tests.render()}")
        changes = sandbox.changes()
        changes.bundle("commits.bundle")

    held_back = changes.apply()
    for change in changes.files:
        print("Held back:" if change.path in held_back else "Applied:", change.path)
    print("The agent's commits are in commits.bundle, for `git fetch`.")


if __name__ == "__main__":
    main()
