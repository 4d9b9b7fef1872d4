"""smolagents. It never sends a reply back as it came, and tools' results come as user messages."""

from replay_service.agents.profile import Profile

PROFILE = Profile(
    name="smolagents",
    opening_marks=("You are an expert assistant who can solve any task using (?:code blobs|tool calls)",),
    output_starts=("Observation:", "Call id: ", "Error:"),
)
