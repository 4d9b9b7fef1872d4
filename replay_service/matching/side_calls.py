"""Tells a request for a title or a summary from the agent's next step, where no such call was recorded."""

import re
from functools import cache

from replay_service.agents import ANY_AGENT, declares_side_call
from replay_service.agents.profile import Profile
from replay_service.catalog.store import Catalog
from replay_service.identity import USER
from replay_service.matching.comparing import Comparison
from replay_service.matching.query import Query
from replay_service.trajectory import Message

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


def is_worded_as_one(query: Query) -> bool:
    """By a request's own header or words, with no recording to compare."""
    prompts = _prompts_from_a_person(query, query.caller)
    if (is_declared := declares_side_call(query.headers)) or not prompts:
        return is_declared
    request, transcript = _patterns(query.caller)
    texts = [text.lower() for text in query.caller.prompts_in(prompts)]
    if query.replies:
        return any(request.search(text[:_HEAD]) for text in texts[-1:])
    heads = (text[:_HEAD] for text in (query.history.system_text().lower(), *texts))
    return not query.request.tools and (any(map(request.search, heads)) or any(map(transcript.search, texts)))


def stands_in_for(comparison: Comparison, catalog: Catalog) -> bool:
    """Whether the request is a side call, where the recorded one is not. Only words that the recording lacks count."""
    query, recording, recorded = comparison.query, comparison.recording, comparison.recorded
    kinds = {difference.kind for difference in comparison.differences}
    if declares_side_call(query.headers):
        return not kinds.isdisjoint(("history", "task")) or "rewrites" in comparison.lacks
    may_differ = (
        not query.replies
        or not recording.has_prompts
        or comparison.call.kind == "end"
        or kinds - {"output", "tool_status"}
    )
    if not may_differ or USER not in query.history.roles.rpartition(b"a")[2]:
        return False
    profile, is_opening = recording.profile if query.caller is ANY_AGENT else query.caller, not query.replies
    if not (prompts := _prompts_from_a_person(query, profile)):
        return False
    ours, theirs = query.keys.prompts(query.tail), query.keys.prompts(recorded.messages(recorded.tail(), USER))
    if is_opening and ours != theirs and any(map(catalog.was_delegated, ANY_AGENT.prompts_in(prompts))):
        return True
    if is_opening and not recording.has_prompts:
        if is_worded_as_one(query):
            return True
        theirs = ours[-1:]  # the last message is taken for the task
    request, transcript = _patterns(profile)
    text, known = "\n".join(ours).lower(), "\n".join(theirs).lower()
    added = text.replace(known, "", 1).strip()
    if any(pattern.search(added) and not pattern.search(known) for pattern in (request, transcript)):
        return True
    tools_are_gone = is_opening and recording.calls_tools and not query.request.tools
    if is_opening and not query.request.tools:
        now, then = (history.system_text()[:_HEAD].lower() for history in (query.history, recorded))
        if (hint := _HINT if tools_are_gone else request).search(now) and not hint.search(then):
            return True
    wraps_the_recorded = known in text and (len(ours) > len(theirs) or tools_are_gone)
    return wraps_the_recorded and _HINT.search(added[:_HEAD]) is not None


def _prompts_from_a_person(query: Query, profile: Profile) -> list[Message]:
    """The user messages after the last reply, unless they are a tool's output, which may say anything."""
    prompts = query.history.messages(query.history.tail(), USER)
    return [] if prompts and query.replies and profile.is_output_by_its_start(prompts[-1]) else prompts
