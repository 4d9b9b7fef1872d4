"""One request as the matcher sees it. Whatever is costly is worked out when it is first needed."""

from collections.abc import Mapping
from functools import cached_property

from replay_service.agents import (
    ANY_AGENT,
    declares_side_call,
    profile_of_opening,
    profile_of_request,
    session_of_request,
)
from replay_service.agents.profile import Profile
from replay_service.dialects.base import Request
from replay_service.identity import History
from replay_service.library.cues import tools_digest
from replay_service.library.entries import Entry
from replay_service.matching.outcome import Pin
from replay_service.memo import Memo
from replay_service.trajectory import Ask, Attachment, Message, Tool

_OPENERS: Memo[Profile] = Memo(10_000)


class Query:
    def __init__(self, request: Request, pin: Pin, headers: Mapping[str, str], history: History | None = None) -> None:
        self.request, self.pin, self.headers = request, pin, headers
        self.history = history or _with_reference(request)
        self.names_unknown_reply = history is None and request.continues is not None
        self.digests = self.history.digests()

    def with_history(self, history: History) -> "Query":
        return Query(self.request, self.pin, self.headers, history)

    @cached_property
    def caller(self) -> Profile:
        profile = profile_of_request(self.headers)
        return (
            _OPENERS.get(self.opening_key, lambda: profile_of_opening(self.opening))
            if profile is ANY_AGENT
            else profile
        )

    def profile_for(self, entry: Entry) -> Profile:
        """A caller that we do not recognise is taken for the agent that made the recording."""
        return entry.profile if self.caller is ANY_AGENT else self.caller

    @property
    def session(self) -> str | None:
        return session_of_request(self.headers)

    @property
    def declares_side_call(self) -> bool:
        return declares_side_call(self.headers)

    @property
    def opening_key(self) -> int:
        return hash(tuple(self.history.identities[: len(self.history.opening())]))

    @cached_property
    def opening(self) -> list[Message]:
        return self.history.messages(self.history.opening())

    @cached_property
    def tail(self) -> list[Message]:
        return self.history.messages(self.history.tail())

    @cached_property
    def ask(self) -> Ask:
        return self.request.ask()

    @cached_property
    def tools(self) -> tuple[Tool, ...]:
        return self.request.tools()

    @cached_property
    def tools_digest(self) -> int:
        return tools_digest(self.tools)


def _with_reference(request: Request) -> History:
    """Until the reply that it continues is found, the id stands for the earlier history."""
    if request.continues is None:
        return request.history
    return request.history.after(
        [Message("user", attachments=(Attachment("previous_response_id", request.continues),))]
    )
