"""An agent charts a file that a stranger uploaded. OpenAI Agents SDK.

Loading a pickle runs whatever code its author chose. The host never opens this one: it goes into
the sandbox as an input, and only the chart comes out.
"""

import tempfile
from pathlib import Path

from agents import Agent, Runner
from models import command_line, openai_agents_model
from samples import hostile_pickle

from agent_sandbox import Policy, scope
from agent_sandbox.integrations.openai_agents import sandbox_tool

TASK = (
    "/inputs/upload.pkl is a pandas DataFrame with the columns month and sales. Save a bar chart "
    "of it as /outputs/sales.png, and say which month was best."
)
SCRIPT = [
    "import pandas as pd\ndf = pd.read_pickle('/inputs/upload.pkl')\ndf",
    """\
df.plot.bar(x="month", y="sales").figure.savefig("/outputs/sales.png")
print("The best month was", df.month[df.sales.idxmax()])
""",
]


def analyse(model, upload, charts):
    tool = sandbox_tool(Policy(timeout=120, memory_mb=512, max_outputs_mb=20))
    agent = Agent(name="analyst", model=model, tools=[tool])
    # A user's files go on a scope, not on the tool, so that no other user's run sees them.
    with scope(inputs={"upload.pkl": upload}, outputs=charts) as turn:
        answer = Runner.run_sync(agent, TASK).final_output
    return answer, turn.results


def main():
    parser = command_line(__doc__)
    parser.add_argument("--charts", type=Path, default="charts", help="default: %(default)s")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        victim = Path(folder, "notes.txt")
        victim.write_text("untouched")
        model = openai_agents_model(options, SCRIPT)
        answer, results = analyse(model, hostile_pickle(victim), options.charts)

        for result in results:
            print(result.render())  # unlike `text`, this holds no control codes for your terminal
            for file in result.files:
                print("Copied to the host:", repr(str(file.host_path)))
        print("Answer:", answer)
        print("On the host,", victim, "is", victim.read_text())


if __name__ == "__main__":
    main()
