"""A supervisor whose two sub-agents have different policies. OpenAI Agents SDK.

The researcher reaches the network and sees no private file. The accountant sees the payroll and
has no network. So no code ever holds both. What the supervisor tells the researcher can still
leave, so allow only hosts that you would trust with it.
"""

from agents import Agent, Runner
from models import command_line, openai_agents_model
from samples import web_server

from agent_sandbox import Image, Policy, scope
from agent_sandbox.integrations.openai_agents import sandbox_tool

FILES = {"public/currency.txt": b"EUR\n", "private/payroll.csv": b"ann,5000\nbob,4000\n"}
TASK = "What is the total of the payroll in dollars? The researcher can find the exchange rate."
# Both sub-agents try everything, to show what each one can reach.
SURVEY = """\
import glob, urllib.request
print("files:", sorted(glob.glob("/inputs/*/*")))
try:
    print("rate:", urllib.request.urlopen("http://{rates}/").read().decode())
except OSError:
    print("rate: out of reach")
"""
TOTAL = """\
euros = sum(int(line.split(",")[1]) for line in open("/inputs/private/payroll.csv"))
print(f"The payroll is {euros * 1.25:,.0f} dollars.")
"""
SCRIPT = [
    ("researcher", {"input": "Find the exchange rate."}),
    ("accountant", {"input": "Total the payroll, at 1.25 dollars to the euro."}),
]


def specialist(name, job, policy, model):
    tool = sandbox_tool(policy, image=Image.minimal(), inputs=FILES)
    return Agent(name=name, instructions=job, model=model, tools=[tool]).as_tool(name, job)


def main():
    options = command_line(__doc__).parse_args()
    with web_server("1.25 dollars to the euro") as rates:
        survey = SURVEY.format(rates=rates.address)
        researcher = specialist(
            "researcher",
            f"Looks up the exchange rate at http://{rates.address}/.",
            Policy(network=[rates.address], visible_inputs=["public/*"]),
            openai_agents_model(options, [survey]),
        )
        accountant = specialist(
            "accountant",
            "Does sums on /inputs/private/payroll.csv, whose columns are a name and euros.",
            Policy(network=[], visible_inputs=["private/*"]),
            openai_agents_model(options, [survey, TOTAL]),
        )
        model = openai_agents_model(options, SCRIPT)
        supervisor = Agent(name="supervisor", model=model, tools=[researcher, accountant])

        # A scope's policy bounds every agent beneath it, and theirs can only narrow it.
        with scope(policy=Policy(memory_mb=256, network=[rates.address])) as run:
            answer = Runner.run_sync(supervisor, TASK).final_output

    for result in run.results:
        print(f"[{' > '.join(result.scope)}]", result.render())
    print("Answer:", answer)


if __name__ == "__main__":
    main()
