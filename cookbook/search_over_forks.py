"""An agent tunes a model, with each trial in a fork of one loaded sandbox. OpenAI Agents SDK.

The data is loaded once. Every trial starts from that moment, side by side with others, and what it
does to its variables, files or memory ends with its fork.
"""

import asyncio

from agents import Agent, Runner, function_tool
from models import command_line, openai_agents_model

from agent_sandbox import Policy, Sandbox

TRIALS_AT_ONCE = 2
LOAD = """
import numpy as np
random = np.random.default_rng(0)
x = random.uniform(-3, 3, 4000)
y = x**3 - 2 * x + random.normal(0, 0.5, x.size)
"""
# It overwrites `x`, as notebook code does. In one shared interpreter the second trial would fail.
TRIAL = """
x = np.vander(x, {degree} + 1)
weights, *_ = np.linalg.lstsq(x[:30], y[:30])
float(np.mean((x[30:] @ weights - y[30:]) ** 2))
"""
TASK = "Find the polynomial degree, from 1 to 15, that has the lowest validation error."
SCRIPT = [("try_degrees", {"degrees": [1, 3, 12]})]


async def search(model):
    """The agent's answer, and the error of each degree that it tried."""
    errors = {}
    slots = asyncio.Semaphore(TRIALS_AT_ONCE)

    async def trial(degree):
        async with slots, await loaded.afork() as fork:
            result = await fork.arun_code(TRIAL.format(degree=degree))
        if not result.ok:
            return f"degree {degree} failed: {result.render(200)}"
        errors[degree] = float(result.value)
        return f"degree {degree}: error {errors[degree]:.3f}"

    @function_tool
    async def try_degrees(degrees: list[int]) -> str:
        """Fit a polynomial of each degree, and return their validation errors."""
        return "\n".join(await asyncio.gather(*map(trial, degrees)))

    async with Sandbox(Policy(memory_mb=512)) as loaded:
        result = await loaded.arun_code(LOAD)
        if not result.ok:
            raise RuntimeError(f"Cannot load the data: {result.render()}")
        outcome = await Runner.run(Agent(name="tuner", model=model, tools=[try_degrees]), TASK)
    return outcome.final_output, errors


def main():
    options = command_line(__doc__).parse_args()
    answer, errors = asyncio.run(search(openai_agents_model(options, SCRIPT)))
    print(answer)
    print(f"Best of {len(errors)} trials: degree {min(errors, key=errors.get, default=None)}")


if __name__ == "__main__":
    main()
