"""The command that a reply has the agent run, as a person would quote it."""

from replay_service.agents.profile import Profile
from replay_service.trajectory import ToolCall

_ENDING_CHARACTERS = 400


def command_of(call: ToolCall | None, reply_text: str, profile: Profile) -> str:
    """A tool call's arguments. An agent with no tools finds its command in the text, mostly near the end."""
    if call:
        return call.arguments
    if command := profile.command_in and profile.command_in(reply_text):
        return command
    return reply_text if len(reply_text) <= _ENDING_CHARACTERS else f"…{reply_text[1 - _ENDING_CHARACTERS :]}"
