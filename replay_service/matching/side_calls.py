"""Tells a request for a title or a summary from the agent's next step, where no such call was recorded."""

import re
from functools import cache

from replay_service.agents.profile import Profile

# Words that give a side call away in a message that should not be there at all.
_HINT = re.compile(r"\b(?:title|summary|summari[sz]\w+|compaction|hand[- ]?off)\b")
# A phrase that gives it away even where a task could stand. Profiles add their own.
_REQUEST = r"\b(?:summari[sz]e|summary of|title for) (?:the|this|our) (?:\w+ )?(?:conversation|session|chat|transcript)"
_HEAD = 600  # characters of a message in which such words count


@cache
def _patterns(profile: Profile) -> tuple[re.Pattern[str], re.Pattern[str]]:
    return re.compile("|".join([_REQUEST, *profile.side_call_phrases])), re.compile(
        "|".join(profile.transcript_marks) or "(?!)"
    )


def is_worded_as_side_call(
    profile: Profile, system: str, prompts: list[str], is_opening: bool, has_tools: bool
) -> bool:
    """By a request's own words. `prompts` are its user messages after the last reply."""
    request, transcript = _patterns(profile)
    if not is_opening:
        return bool(prompts and request.search(prompts[-1][:_HEAD].lower()))
    if has_tools:
        return False
    texts = [text.lower() for text in (system, *prompts)]
    return any(request.search(text[:_HEAD]) for text in texts) or any(map(transcript.search, texts[1:]))


def has_side_call_words(
    profile: Profile, sent: tuple[str, list[str]], recorded: tuple[str, list[str]], tools_are_gone: bool
) -> bool:
    """By the words that a request has and the recorded main call lacks. Each is a system prompt and user messages."""
    (system, prompts), (recorded_system, recorded_prompts) = sent, recorded
    request, transcript = _patterns(profile)
    text, known = "\n".join(prompts).lower(), "\n".join(recorded_prompts).lower()
    added = text.replace(known, "", 1).strip()
    if any(pattern.search(added) and not pattern.search(known) for pattern in (request, transcript)):
        return True
    hint = _HINT if tools_are_gone else request
    if hint.search(system[:_HEAD].lower()) and not hint.search(recorded_system[:_HEAD].lower()):
        return True
    wraps_the_recorded = known in text and (len(prompts) > len(recorded_prompts) or tools_are_gone)
    return wraps_the_recorded and _HINT.search(added[:_HEAD]) is not None
