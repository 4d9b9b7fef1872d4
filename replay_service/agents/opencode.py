"""opencode. Its logs are not read: record it."""

from replay_service.agents.profile import Profile


def _unquoted(text: str) -> str:
    """`opencode run` wraps its task in quotes."""
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] == '"' else text


PROFILE = Profile(
    name="opencode",
    user_agents=("opencode/",),
    injected_tags=("system-reminder",),
    unwrappers=(_unquoted,),
    volatile_text=(
        r"<env>\n  Working directory: .*(?:\n  Workspace root folder: .*)?",
        r"  Today's date: \w{3} \w{3} \d\d \d{4}\n</env>",
        r"The current year is \d{4}",
    ),
    compaction_marks=("What did we do so far\\?",),
    keeps_empty_replies=True,
    side_call_phrases=("title generator",),
    transcript_marks=(r"\[assistant(?: tool calls?)?\]:",),
)
