"""One request as the matcher and the recorder see it."""

from collections.abc import Mapping

from msgspec import Struct

from replay_service.agents import ANY_AGENT, profile_of_request, session_of_request
from replay_service.agents.profile import Profile
from replay_service.catalog.keys import Keys
from replay_service.dialects.base import Request
from replay_service.identity import History, digest
from replay_service.memo import cached_property
from replay_service.trajectory import Attachment, Message


class Pin(Struct, frozen=True):
    """What the URL or the headers say about a request."""

    instance: str | None = None
    attempt: int | None = None
    run: str | None = None


class Query:
    def __init__(
        self, request: Request, pin: Pin, headers: Mapping[str, str], keys: Keys, history: History | None = None
    ) -> None:
        """`history` is the whole of one that the request only continues."""
        self.request, self.pin, self.headers, self.keys = request, pin, headers, keys
        self.names_unknown_reply = history is None and request.continues is not None
        self.history = history or request.history
        if self.names_unknown_reply:  # its id stands for the earlier history
            reference = Attachment("previous_response_id", request.continues or "")
            self.history = self.history.after([Message("user", attachments=(reference,))])
        self.replies = self.history.replies()
        self.steps = self.history.steps()

    def with_history(self, history: History) -> "Query":
        return Query(self.request, self.pin, self.headers, self.keys, history)

    @cached_property
    def caller(self) -> Profile:
        profile = profile_of_request(self.headers)
        return self.keys.agent(self.history) if profile is ANY_AGENT else profile

    @property
    def session(self) -> str | None:
        return session_of_request(self.headers)

    @cached_property
    def opening(self) -> list[Message]:
        return self.history.messages(self.history.opening())

    @cached_property
    def tail(self) -> list[Message]:
        return self.history.messages(self.history.tail())

    @cached_property
    def context(self) -> int:
        """A digest of all but the history."""
        return digest([self.request.api, self.request.model, self.request.tools, self.request.options])
