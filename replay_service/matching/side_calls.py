"""Tells a request for a title or a summary from the agent's next step."""

import re

from replay_service.agents import ANY_AGENT
from replay_service.library.cues import Cue
from replay_service.library.task import system_text
from replay_service.trajectory import Conversation


class _Wording:
    """A pattern for any case of letters. Few texts hold one of its `stems`, and looking for those is far quicker."""

    def __init__(self, pattern: str, *stems: str) -> None:
        self._pattern = re.compile(pattern)
        self._stems = stems

    def search(self, text: str) -> bool:
        text = text.lower()
        return any(stem in text for stem in self._stems) and self._pattern.search(text) is not None


# Words that give a side call away in text that should not be there at all.
_HINT = _Wording(r"\b(?:title|summary|summari[sz]\w+|compaction|hand[- ]?off)\b", "title", "summar", "compact", "hand")
# Phrases that give it away even where a task or a tool's output could stand.
_REQUEST = _Wording(
    r"\b(?:summari[sz]e|summary of|title for) (?:the|this|our) (?:\w+ )?(?:conversation|session|chat|transcript)"
    + "".join(f"|{phrase}" for phrase in ANY_AGENT.side_call_phrases),
    *("title", "summar", "hand off", "checkpoint"),
)
_TRANSCRIPT = _Wording("|".join(ANY_AGENT.transcript_marks), "]:")
_HEAD = 600


def asks_for_side_call(conversation: Conversation, prompts: list[str]) -> bool:
    """By its own words alone, for where no recording says what to expect. `prompts` are those of its tail."""
    if conversation.declared_side:
        return True
    if conversation.assistant_turns:
        return bool(prompts and _REQUEST.search(prompts[-1][:_HEAD]))
    if conversation.has_tools:
        return False
    texts = [system_text(conversation.opening), *prompts]
    return any(_REQUEST.search(text[:_HEAD]) for text in texts) or any(map(_TRANSCRIPT.search, prompts))


def is_side_call(conversation: Conversation, prompts: list[str], cue: Cue, recording_calls_tools: bool) -> bool:
    """Whether the request, whose user messages are `prompts`, is something other than the one that cues `cue`."""
    if conversation.declared_side:
        return True
    if not prompts:
        return False
    text, recorded = "\n".join(prompts), "\n".join(cue.prompts)
    added = text.replace(recorded, "", 1).strip() if recorded in text else None
    tools_gone = recording_calls_tools and not conversation.has_tools
    if conversation.assistant_turns:
        after_results = any(message.role == "tool" for message in conversation.tail)
        if added and (after_results or recorded) and len(prompts) > len(cue.prompts):
            return _HINT.search(added[:_HEAD]) or _REQUEST.search(added)
        return text != recorded and asks_for_side_call(conversation, prompts) and not _REQUEST.search(recorded)
    system, recorded_system = system_text(conversation.opening)[:_HEAD], system_text(cue.opening)[:_HEAD]
    pattern = _HINT if tools_gone else _REQUEST
    if not conversation.has_tools and pattern.search(system) and not pattern.search(recorded_system):
        return True
    if recorded and added:  # the task, wrapped in something else
        return (tools_gone and cue.has_tools) or pattern.search(added) or _TRANSCRIPT.search(added)
    if tools_gone and not recorded and any(_HINT.search(prompt[:_HEAD]) for prompt in prompts[:-1]):
        return True
    expected = _REQUEST.search(recorded) or _TRANSCRIPT.search(recorded) or _REQUEST.search(recorded_system)
    return text != recorded and not expected and asks_for_side_call(conversation, prompts)
