"""A person approves each piece of code before it runs. LangChain.

The gate's `Ask` pauses the graph while the sandbox keeps its state. A yes is good for exactly the
code that was shown. Any other answer is a refusal, which the model reads.
"""

from pathlib import Path

from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from models import command_line, langchain_model

from agent_sandbox import Ask, Image, Policy, scope
from agent_sandbox.integrations.langchain import sandbox_tool

TASK = "Add up the numbers from 1 to 100, and write the total to /outputs/total.txt."
SCRIPT = [
    "total = sum(range(1, 101))\ntotal",
    "with open('/outputs/total.txt', 'w') as report:\n    report.write(str(total))",
]


def ask_a_person(call):
    print(f"The agent wants to run this {call['language']} code:")
    for line in call["code"].split("\n"):
        # Raw control codes could make a terminal show other code than will run.
        print("   ", "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))
    try:
        answer = input("Run it? [y, or say why not] ").strip()
    except EOFError:
        answer = "Nobody answered."
    if answer.lower() in ("y", "yes"):
        return {"type": "approve"}
    return {"type": "reject", "message": answer}


def main():
    parser = command_line(__doc__)
    parser.add_argument("--reports", type=Path, default="reports", help="default: %(default)s")
    options = parser.parse_args()

    tool = sandbox_tool(Policy(memory_mb=256), image=Image.minimal(), gate=lambda request: Ask())
    model = langchain_model(options, SCRIPT)
    agent = create_agent(model, tools=[tool], checkpointer=InMemorySaver())
    config = {"configurable": {"thread_id": "report"}}

    with scope(outputs=options.reports):
        state = agent.invoke({"messages": [TASK]}, config)
        while pauses := state.get("__interrupt__"):
            answers = {pause.id: ask_a_person(pause.value["args"]) for pause in pauses}
            state = agent.invoke(Command(resume=answers), config)
    print("Answer:", state["messages"][-1].text)


if __name__ == "__main__":
    main()
