"""How a request differs from a recorded one. What a log does not hold is never a difference."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from itertools import zip_longest
from typing import Literal, NamedTuple

from replay_service import jsontext
from replay_service.agents import ANY_AGENT, NO_AGENT
from replay_service.agents.profile import Profile
from replay_service.identity import ASSISTANT, SYSTEM, TOOL, USER, History, arguments_of, identity
from replay_service.library.cues import Cue, Kind
from replay_service.library.index import Library
from replay_service.library.replies import has_cut_start_before_it, is_sent_back_as, is_start_of
from replay_service.matching import status
from replay_service.matching.query import Query
from replay_service.memo import Memo
from replay_service.trajectory import Message, Tool

_REMEMBERED_VERDICTS = 25_000
_PLACEHOLDER_MODEL = "replay"

Aspect = Literal["reply", "prompt", "length", "system", "tools", "model", "task", "output"]
DIVERGING: dict[Aspect, str] = {
    "reply": "an assistant turn in the request is not the recorded one",
    "prompt": "a user message differs from the recording, or was not recorded",
    "length": "the history has other turns than the recorded request",
}


class Difference(NamedTuple):
    aspect: Aspect
    where: str
    recorded: str
    sent: str


class Verdicts:
    """Which aspects of two parts differ. A run sends the same early steps again and again."""

    def __init__(self) -> None:
        self._known: Memo[tuple[Aspect, ...]] = Memo(_REMEMBERED_VERDICTS)

    def of(self, key: Hashable, find: Callable[[], Iterator[Difference]]) -> tuple[Aspect, ...]:
        return self._known.get(hash(key), lambda: tuple({difference.aspect: None for difference in find()}))


class Differences:
    def __init__(self, query: Query, cue: Cue, library: Library, verdicts: Verdicts) -> None:
        self.query, self.cue, self.entry = query, cue, library.all[cue.recording]
        self._library, self._verdicts, self._context = library, verdicts, library.cues.contexts[cue.context]
        self._exact = self.entry.by_proxy
        self.shifted = query.digests.reply_count != cue.reply_count

    @cached_property
    def recorded(self) -> History:
        return self._library.cues.request(self.cue)

    def in_history(self, most_outputs: int = 1) -> list[Aspect]:
        """From the end backwards. It stops looking for changed outputs once it has found `most_outputs`."""
        found: list[Aspect] = []
        sent = self.query.history
        if self._exact and self.cue.kind & Kind.BRIDGE:
            found.append("length")
        digests, cue = self.query.digests, self.cue
        if digests.messages == cue.messages or (digests.replies == cue.replies and not self.entry.has_prompts):
            return found
        for number, ours, theirs in reversed(self._aligned_steps()):
            now, then = sent.identities[ours.start : ours.stop], self.recorded.identities[theirs.start : theirs.stop]
            has_only_results = number and now[0] == then[0] and USER not in sent.roles[ours.start : ours.stop]
            if now == then or (has_only_results and len(now) == len(then) and found.count("output") >= most_outputs):
                continue
            key = *now, None, *then, self._rules, number <= self.entry.examples, self._is_last(ours)
            found += self._verdicts.of(key, lambda: self._in_step(number, ours, theirs))  # noqa: B023
        if len(self._steps[0]) != len(self._steps[1]):
            found += ["reply"] if self._has_foreign_reply() else ["length"] if self._exact else []
        return found

    def in_context(self) -> list[Aspect]:
        """The system prompt, the tools and the model."""
        found: list[Aspect] = []
        query, context = self.query, self._context
        if query.digests.system != self.cue.system and (self.cue.system or self._exact):
            found += self._verdicts.of((query.digests.system, self.cue.system, self._rules), self._in_system)
        if context.tools is not None and context.tools != query.tools_digest:
            found += self._verdicts.of((query.tools_digest, context.tools, self._rules), self._in_tools)
        return found + [difference.aspect for difference in self._in_options()]

    @cached_property
    def results(self) -> Sequence[status.Comparison]:
        """The tools' statuses after the last reply, then and now."""
        query, recorded = self.query, self.recorded
        reply = query.history.last_reply()
        recorded_reply = reply if query.digests.replies == self.cue.replies else recorded.last_reply()
        return status.compare(
            recorded_reply, recorded.messages(recorded.tail()), reply, query.tail, self.entry.profile, query.caller
        )

    def all(self) -> Iterator[Difference]:
        """In the order of the request, with their texts."""
        if self.cue.system or self._exact:
            yield from self._in_system()
        if self._context.tools is not None:
            yield from self._in_tools()
        yield from self._in_options()
        sent, recorded = self.query.history.identities, self.recorded.identities
        for number, ours, theirs in self._aligned_steps():
            if sent[ours.start : ours.stop] != recorded[theirs.start : theirs.stop]:
                yield from self._in_step(number, ours, theirs)
        if (now := self.query.digests.reply_count) != (then := self.cue.reply_count):
            yield Difference("length", "the number of assistant turns", str(then), str(now))

    # The history

    @cached_property
    def _steps(self) -> tuple[list[range], list[range]]:
        ours, theirs = self.query.history.steps(), self.recorded.steps()
        if len(ours) == len(theirs):
            return ours, theirs
        return _without_cut_replies(self.query.history, ours), _without_cut_replies(self.recorded, theirs)

    def _aligned_steps(self) -> list[tuple[int, range, range]]:
        """A step is a reply and what follows it; step 0 is the opening. Of unequal histories, only the ends align."""
        ours, theirs = self._steps
        if len(ours) == len(theirs):
            return list(zip(range(len(ours)), ours, theirs, strict=True))
        return [(len(theirs) - 1, ours[-1], theirs[-1])] if len(ours) > 1 and len(theirs) > 1 else []

    def _in_step(self, number: int, ours: range, theirs: range) -> Iterator[Difference]:
        now, then = self.query.history.messages(ours), self.recorded.messages(theirs)
        reply, recorded_reply = (now[0], then[0]) if number else (None, None)
        place = f"after assistant turn {number}" if number else "before the first assistant turn"
        if reply and recorded_reply and not self._is_same_reply(reply, recorded_reply):
            yield Difference("reply", f"assistant turn {number}", self._shown(recorded_reply, True), self._shown(reply))
        if not self.entry.has_prompts or self.cue.kind & Kind.END:
            return
        holds_output = not self._lacks("output") and (self._is_last(ours) or not self._lacks("old output"))
        for call, before, after in status.paired(recorded_reply, then, reply, now) if holds_output else ():
            # A log may hold no result for a call.
            if (before or self._exact) and (texts := self._differing([before], [after])):
                yield Difference("output", f"the result of {call.name if call else 'a tool'} {place}", *texts)
        prompts_now, prompts_then = ([m for m in messages if m.role == "user"] for messages in (now, then))
        if self.cue.kind & Kind.BRIDGE and self._is_last(ours):
            prompts_then = self._prompts_of_own_request() if prompts_now else []
        if texts := self._differing(prompts_then, prompts_now):
            aspect = self._aspect_of_prompts(number, prompts_then, prompts_now, recorded_reply)
            if aspect != "output" or holds_output:
                yield Difference(aspect, f"the user message {place}", *texts)

    def _aspect_of_prompts(self, step: int, then: list[Message], now: list[Message], reply: Message | None) -> Aspect:
        if step <= self.entry.examples:
            return "task"
        profile, prompts = self.query.profile_for(self.entry), self._library.texts.prompts
        if now and (then or (reply and not reply.calls)) and all(map(profile.carries_output, [*then[:1], now[0]])):
            return "output"
        # What any agent might have injected is no new instruction, but it is a change.
        return "task" if prompts(then, self.entry.profile) == prompts(now, profile) else "prompt"

    def _prompts_of_own_request(self) -> list[Message]:
        """A bridge is followed in the index by the cue of the request that was really sent."""
        request = self._library.cues.request(self._library.cues.cue(self.cue.number + 1))
        return request.messages(request.tail(), USER)

    def _is_last(self, ours: range) -> bool:
        return ours.stop == len(self.query.history.roles)

    def _is_same_reply(self, sent: Message, recorded: Message) -> bool:
        mask = self._library.texts.mask
        if identity(sent) == identity(recorded) or (not self._exact and is_sent_back_as(sent, recorded)):
            return True
        return identity(sent, mask) == identity(recorded, mask) or has_cut_start_before_it(sent, recorded)

    def _has_foreign_reply(self) -> bool:
        """For histories that do not align: whether the request has a reply that the recording has nowhere."""
        sent, cues, task = self.query.history, self._library.cues, self.entry.own_name
        known = set(self.recorded.identities)
        others = [n for n, role in enumerate(sent.roles) if role == ASSISTANT and sent.identities[n] not in known]
        replies = sent.messages(others)
        return any(not cues.after_reply(task, reply) and not cues.after_fingerprint(task, reply) for reply in replies)

    # The context

    def _in_system(self) -> Iterator[Difference]:
        then, now = (h.messages(range(len(h.roles)), SYSTEM) for h in (self.recorded, self.query.history))
        if self._lacks("system"):
            whole = self._joined(now)
            then = [message for message in then if self._joined([message], True) not in whole]
            now = now if then else []
        if texts := self._differing(then, now):
            yield Difference("system", "the system prompt", *texts)

    def _in_tools(self) -> Iterator[Difference]:
        if self._lacks("tools"):
            return
        then, now = (sorted(tools, key=_name) for tools in (self._library.cues.tools(self._context), self.query.tools))
        if list(map(_name, then)) != list(map(_name, now)):
            yield Difference("tools", "the tools", *(", ".join(map(_name, tools)) for tools in (then, now)))
            return
        for before, after in zip_longest(then, now):
            for field in ("description", "parameters"):
                if self._exact or before.get(field) is not None:
                    old, new = ([Message("system", _as_text(tool.get(field)))] for tool in (before, after))
                    if texts := self._differing(old, new):
                        yield Difference("tools", f"the {field} of the tool {_name(before)}", *texts)

    def _in_options(self) -> Iterator[Difference]:
        recorded, model = self._context.ask, self.query.request.model
        if recorded is None:
            # A log often has the provider's longer name for the model, or the agent's with a prefix.
            logged = (self.entry.model or "").rpartition("/")[2]
            asked = (model or "").rpartition("/")[2]
            if asked != _PLACEHOLDER_MODEL and logged not in asked and asked not in logged and not self.cue.kind:
                yield Difference("model", "the model", str(self.entry.model), str(model))
            return
        ask = self.query.ask
        if ask.model != recorded.model:
            yield Difference("model", "the model", str(recorded.model), str(ask.model))
        if ask.seed != recorded.seed and ask.api == recorded.api:
            yield Difference("model", "the seed", str(recorded.seed), str(ask.seed))
        if ask.shape != recorded.shape and ask.api == recorded.api:
            where = "the hash of the output format and the tools' settings"
            yield Difference("tools", where, str(recorded.shape), str(ask.shape))

    # Text

    @cached_property
    def _profiles(self) -> tuple[Profile, Profile]:
        """Whose patterns apply to the recording's text and to the request's. With no agent known, none do."""
        known = [profile for profile in (self.entry.profile, self.query.caller) if profile is not ANY_AGENT]
        return (known[0], known[-1]) if known else (NO_AGENT, NO_AGENT)

    @cached_property
    def _rules(self) -> Hashable:
        """All that a verdict depends on, beside the texts."""
        return (
            self._profiles,
            self.entry.profile,
            self.entry.lacks,
            self._exact,
            self.entry.has_prompts,
            self.cue.kind and self.cue.number,
        )

    def _lacks(self, what: str) -> bool:
        return not self._exact and what in self.entry.lacks

    def _differing(self, then: Sequence[Message | None], now: Sequence[Message | None]) -> tuple[str, str] | None:
        recorded, sent = list(filter(None, then)), list(filter(None, now))
        with_attachments = self._exact or any(message.attachments for message in recorded)
        if [(m.text, m.attachments) for m in recorded] == [(m.text, m.attachments) for m in sent]:
            return None
        if self._joined(recorded, True, with_attachments) == self._joined(sent, False, with_attachments):
            return None
        before, after = [self._shown(m, True) for m in recorded], [self._shown(m) for m in sent]
        return "\n".join(filter(None, before)), "\n".join(filter(None, after))

    def _joined(self, messages: Sequence[Message], recorded: bool = False, with_attachments: bool = False) -> str:
        """A log does not tell where one message ended, nor what white space joined them."""
        texts = [text for message in messages if (text := self._shown(message, recorded, with_attachments))]
        return "\n".join(texts) if self._exact else "".join("".join(texts).split())

    def _shown(self, message: Message, recorded: bool = False, with_attachments: bool = True) -> str:
        profile = self._profiles[not recorded]
        lines = [profile.without_volatile(profile.own_text(message.text)).strip()]
        lines += [f"{call.name}({arguments_of(call)})" for call in message.calls]
        lines += [f"[{attached.kind} {attached.content}]" for attached in message.attachments if with_attachments]
        return self._library.texts.mask("\n".join(filter(None, lines))).strip()


def _without_cut_replies(history: History, steps: list[range]) -> list[range]:
    """Some agents keep the start of a reply whose stream broke, before the whole one."""

    def is_cut(step: range) -> bool:
        if step is steps[0] or step is steps[-1] or TOOL in history.roles[step.start : step.stop]:
            return False
        is_followed_up = ANY_AGENT.prompts_in(history.messages(step, USER))
        return not is_followed_up and is_start_of(history.message(step.start), history.message(step.stop))

    return [step for step in steps if not is_cut(step)]


def _name(tool: Tool) -> str:
    return str(tool.get("name"))


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else jsontext.canonical(value).decode()
