"""Two small applications for the tests to record and replay: `python framework_apps.py NAME TASK`.

Both put today's date in their prompts, and write their result to result.txt.
"""

import asyncio
import sys
from datetime import date
from pathlib import Path


def run_smolagents(task):
    from smolagents import CodeAgent, OpenAIModel, tool

    @tool
    def stock(item: str) -> int:
        """How many of an item are in stock.

        Args:
            item: Its name.
        """
        return len(item)

    agent = CodeAgent([stock], OpenAIModel("replay"), instructions=f"Today is {date.today()}.", max_steps=4)
    return agent.run(f"{task} The count is for {date.today():%d %B %Y}.")


def run_agents_sdk(task):
    from agents import Agent, GuardrailFunctionOutput, Runner, function_tool, input_guardrail

    @function_tool
    def stock(item: str) -> int:
        """How many of an item are in stock."""
        return len(item)

    checker = Agent("checker", instructions=f"Say SAFE or UNSAFE. Today is {date.today()}.", model="replay")

    @input_guardrail
    async def is_safe(context, agent, message):
        verdict = (await Runner.run(checker, message)).final_output
        return GuardrailFunctionOutput(verdict, tripwire_triggered=verdict != "SAFE")

    instructions = f"Count the stock. Today is {date.today()}."
    clerk = Agent("clerk", instructions=instructions, model="replay", tools=[stock], input_guardrails=[is_safe])
    return asyncio.run(Runner.run(clerk, task)).final_output


if __name__ == "__main__":
    application = {"smolagents": run_smolagents, "agents_sdk": run_agents_sdk}[sys.argv[1]]
    Path("result.txt").write_text(f"{date.today()}\n{application(sys.argv[2])}")
