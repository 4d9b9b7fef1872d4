"""Chooses among the recorded turns that a request's last reply fits."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from replay_service.agents import profile_named
from replay_service.library.cues import Cue, Recording
from replay_service.library.replies import same_reply
from replay_service.library.task import prompts_in, similarity, system_text
from replay_service.matching.status import Comparison, compare
from replay_service.trajectory import Conversation, Message, fingerprint

SIMILAR = 0.7  # from here, two prompts count as one with a changed detail


class Fit(NamedTuple):
    recording: Recording
    cue: Cue


def narrowed(fits: list[Fit], *scores: Callable[[Fit], Any]) -> list[Fit]:
    """The fits that are best by the first score, among those by the second, and so on."""
    for score in scores:
        if len(fits) < 2:
            break
        scored = [score(fit) for fit in fits]
        best = max(scored)
        fits = [fit for fit, value in zip(fits, scored, strict=True) if value == best]
    return fits


class Evidence:
    """One request, and how well it agrees with a recorded one. All of it is worked out on demand."""

    def __init__(self, conversation: Conversation, attempt: int | None) -> None:
        self.conversation = conversation
        self.attempt = attempt
        has_prompts = any(message.role == "user" for message in conversation.tail)
        self.prompts = prompts_in(conversation.tail) if has_prompts else []

    @cached_property
    def opening_prompts(self) -> list[str]:
        return prompts_in(self.conversation.opening) if self.conversation.assistant_turns else self.prompts

    @cached_property
    def replies(self) -> list[Message]:
        return [message for message in self.conversation.messages() if message.role == "assistant"]

    def by_history(self, fits: list[Fit]) -> list[Fit]:
        return narrowed(fits, self.same_last_reply, self.same_task, self._shared_replies)

    def best(self, fits: list[Fit]) -> list[Fit]:
        """Of `by_history`'s fits, in the order of the files."""
        return narrowed(
            fits,
            lambda fit: self.conversation.assistant_turns in (fit.cue.assistant_turns, fit.cue.position),
            lambda fit: fit.recording.entry.attempt == self.attempt,
            lambda fit: fit.cue.prompts == self.prompts,
            lambda fit: fit.cue.opening == self.conversation.opening,  # to the letter, system prompt included
            lambda fit: score if (score := self.prompt_likeness(fit)) >= SIMILAR else 0,
            lambda fit: not fit.recording.entry.is_sub_agent,
            lambda fit: -abs(len(fit.cue.prompts) - len(self.prompts)) if fit.cue.tail_known else 0,
            lambda fit: not any(result.diverged for result in self.results(fit)),
            lambda fit: fit.cue.turn is not None,
        )

    def same_last_reply(self, fit: Fit) -> bool:
        sent, recorded = self.conversation.last_reply, fit.cue.last_reply
        return sent is None or recorded is None or same_reply(sent, recorded)

    def prompt_likeness(self, fit: Fit) -> float:
        return similarity("\n".join(self.prompts), "\n".join(fit.cue.prompts))

    def likeness(self, fit: Fit) -> tuple[float, bool, float]:
        """For weighing a recorded side call against a main turn."""
        same_tools = fit.cue.has_tools in (None, self.conversation.has_tools)
        systems = system_text(self.conversation.opening), system_text(fit.cue.opening)
        return self.prompt_likeness(fit), same_tools, similarity(*systems)

    def results(self, fit: Fit) -> Sequence[Comparison]:
        cue = fit.cue
        if cue.last_reply is None:
            return ()
        return compare(
            cue.last_reply.calls, cue.tail, self.conversation.tail, profile_named(fit.recording.trajectory.agent)
        )

    def same_task(self, fit: Fit) -> bool:
        return fit.cue.opening_prompts == self.opening_prompts

    def known_replies(self, fit: Fit) -> int:
        """How many of the request's assistant turns the recording has, anywhere."""
        after = fit.recording.main_after
        return sum(
            any(cue.last_reply and same_reply(reply, cue.last_reply) for cue in after.get(fingerprint(reply), ()))
            for reply in self.replies
        )

    def _shared_replies(self, fit: Fit) -> int:
        pairs = zip(reversed(self.replies), reversed(fit.recording.replies_before(fit.cue)), strict=False)
        return sum(1 for _ in takewhile(lambda pair: same_reply(*pair), pairs))
