"""The application: an agent with one tool."""

from pydantic_ai import Agent

FORECASTS = {"Oslo": "4 degrees and rain"}


def forecast(city: str) -> str:
    """Today's weather in a city."""
    return FORECASTS.get(city, "unknown")


def answer(question: str) -> str:
    agent = Agent("openai:gpt-4.1-mini", instructions="You give brief advice on the weather.", tools=[forecast])
    return agent.run_sync(question).output
