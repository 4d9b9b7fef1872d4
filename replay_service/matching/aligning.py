"""Step 2: align two histories. A *step* is a reply and what follows it, and step 0 is the opening."""

from collections.abc import Callable
from itertools import takewhile

from msgspec import Struct

from replay_service.agents import ANY_AGENT
from replay_service.agents.profile import Profile
from replay_service.catalog.keys import Keys
from replay_service.identity import TOOL, USER, History
from replay_service.trajectory import Message


class Alignment(Struct, frozen=True):
    pairs: list[tuple[range | None, range | None]]  # a step of the request, and one of the recording
    is_compacted: bool = False  # the request's opening is a summary of the recorded steps that are in no pair
    cut_replies: int = 0  # that the request kept, and that are in no pair


def align(
    sent: History,
    steps: list[range],
    recorded: History,
    keys: Keys,
    reply: Callable[[], Message | None],
    agent: Profile,
) -> Alignment:
    """`steps` are those of `sent`. `reply` gives the one that the recorded request got."""
    ours, theirs = steps, steps if sent.roles == recorded.roles else recorded.steps()
    if len(ours) != len(theirs):
        ours = _without_cut_replies(sent, ours, reply, agent)
        theirs = _without_cut_replies(recorded, theirs, reply, agent)
    cut_replies = len(steps) - len(ours)
    if 1 < len(ours) < len(theirs) and _has_new_summary(sent, recorded, keys):
        return Alignment(
            [(ours[0], theirs[0]), *zip(ours[1:], theirs[1 - len(ours) :], strict=True)], True, cut_replies
        )
    if len(ours) == len(theirs):
        return Alignment(list(zip(ours, theirs, strict=True)), False, cut_replies)
    # The ends are paired as far as their replies agree, and the rest from the start. What is left over lies between.
    ends = zip(ours[:0:-1], theirs[:0:-1], strict=False)
    end = list(takewhile(lambda pair: sent.identities[pair[0].start] == recorded.identities[pair[1].start], ends))
    start = min(len(ours), len(theirs)) - len(end)
    pairs: list[tuple[range | None, range | None]] = list(zip(ours[:start], theirs[:start], strict=True))
    pairs += [(step, None) for step in ours[start : len(ours) - len(end)]]
    pairs += [(None, step) for step in theirs[start : len(theirs) - len(end)]]
    return Alignment([*pairs, *reversed(end)], False, cut_replies)


def is_bare(history: History, step: range) -> bool:
    """Whether nothing follows its reply, but for what an agent injects."""
    if TOOL in history.roles[step.start : step.stop]:
        return False
    return all(m.text and not m.attachments and not ANY_AGENT.prompts_in([m]) for m in history.messages(step, USER))


def may_be_compacted(history: History) -> bool:
    """Whether it opens with what may be a summary, or with no user message at all."""
    prompts = history.messages(history.opening(), USER)
    return not ANY_AGENT.prompts_in(prompts) or any(map(_may_be_summary, prompts))


def is_start_of(cut: Message, whole: Message) -> bool:
    ids = [call.id for call in cut.calls]
    return whole.text.strip().startswith(cut.text.strip()) and ids == [call.id for call in whole.calls[: len(ids)]]


def _without_cut_replies(
    history: History, steps: list[range], last: Callable[[], Message | None], agent: Profile
) -> list[range]:
    """Some agents keep the start of a reply whose stream broke, and ask again: once for each break."""
    kept, whole = list[range](), last
    for step in reversed(steps[1:]):
        if is_bare(history, step) and (reply := whole()) and is_start_of(cut := history.message(step.start), reply):
            # A reply that is whole or empty shows no break, unless the agent says so, or it holds cut reasoning.
            is_part = (cut.text, len(cut.calls)) != (reply.text, len(reply.calls)) and (cut.text or cut.calls)
            has_reasoning = any(name.startswith("reasoning") for name in cut.fields)
            is_empty_part = not cut.text and (has_reasoning or agent.keeps_empty_replies)
            if is_part or is_empty_part or USER in history.roles[step.start : step.stop]:
                continue
        kept.append(step)
        whole = lambda start=step.start: history.message(start)  # type: ignore[misc]  # noqa: E731
    return [steps[0], *reversed(kept)]


def _has_new_summary(sent: History, recorded: History, keys: Keys) -> bool:
    """A task can speak of a summary too, so the mere word counts only where the recorded opening lacks it."""
    known = {keys.gist(recorded, position).text for position in recorded.with_role(USER)}
    new = sent.messages((position for position in sent.opening() if keys.gist(sent, position).text not in known), USER)
    is_new_word = not any(map(_may_be_summary, recorded.messages(recorded.opening(), USER)))
    return any(map(_may_be_summary if is_new_word else ANY_AGENT.tells_of_compaction, new))


def _may_be_summary(prompt: Message) -> bool:
    return "summar" in prompt.text.lower() or ANY_AGENT.tells_of_compaction(prompt)
