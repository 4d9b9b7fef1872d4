"""What the catalog holds: recordings, their calls, and what each call's request had beside its history."""

from typing import Any, Literal

from msgspec import Struct

from replay_service.agents import profile_named
from replay_service.agents.profile import Profile

# A side call is for a title or a summary, or it failed. A route call is no model call. The end follows the last reply.
CallKind = Literal["main", "side", "route", "end"]


class Recording(Struct, kw_only=True, gc=False):
    number: int = 0  # in this catalog
    id: str  # the same on every replica
    own_names: tuple[str, ...]  # by which it can be pinned: its instance id first, if it has one
    own_attempt: int | None  # as its file says
    turns: int  # main turns
    length: int  # all turns
    session: str | None
    parent_session: str | None
    scope: str | None
    agent: str
    model: str | None
    reward: float | None
    source: str | None
    has_prompts: bool
    calls_tools: bool
    has_statuses: bool  # beside its results' text, where no digest covers them
    cut_short: bool
    is_marked: bool  # its prompt holds its id
    heading: str | None  # the rest of that line, where the id is only its first word
    examples: int  # replies in its first request, which the agent brought along
    opening: int  # the key of its task's text
    first_request: int | None  # tells an application's agents apart, where the proxy recorded them
    task_set: str | None = None  # as in `Trajectory`
    has_sure_id: bool = True  # False: other tasks may have its id too

    # These depend on the other recordings.
    names: tuple[str, ...] = ()  # a sub-agent's run has its parent's first
    kept_attempt: int | None = None  # the number that it was once given, and keeps
    attempt: int = -1  # -1: it has no main turn, and belongs to every attempt
    is_sub_agent: bool = False  # it belongs to the attempt of another recording
    shares_id: bool = False  # with another task. Its first name is then the id and a hash, and its second the id
    family: int = 0  # equal for the recordings of one session of an agent, and on every replica
    is_served: bool = False  # --task and --exclude-task leave it in

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def instance_id(self) -> str | None:
        return self.names[self.shares_id] if self.has_id else None

    @property
    def profile(self) -> Profile:
        return profile_named(self.agent)

    @property
    def is_attempt(self) -> bool:
        return self.turns > 0 and not self.is_sub_agent

    @property
    def has_id(self) -> bool:
        return not (self.names or self.own_names)[0].startswith("sha1:")

    @property
    def is_unowned(self) -> bool:
        """It has only errors or other routes' calls, and names no task. Any task may ask for it."""
        return not self.turns and not self.has_id


class Source(Struct, array_like=True, gc=False):
    """A file as it was when it was read."""

    stamp: str  # its size and times
    is_unread: bool = False
    reader: str = ""  # empty if it is no log
    setting: int = 0  # a digest of what other files said about it
    folder: str | None = None  # if anything in there changes, it is read again


class RecordedCall(Struct, frozen=True, gc=False):
    """A recorded request, and where its reply is. The fields are the columns of the table."""

    number: int  # in the order of loading
    recording: int
    index: int  # among all of the recording's turns
    turn: int  # main turns before it
    kind: CallKind
    is_error: int
    # The agent rewrote its history before this turn, and this is the request that it would otherwise have sent.
    is_unsent: int
    position: int  # the replies that the run had kept by then. -1 unless it is a main call that was sent, or the end
    count: int  # the replies in its history
    thread: int  # its history is the first `size` messages of this
    size: int
    reply: int  # the turn's place among the items. The messages that were new in its request come just before
    new_messages: int
    # Digests
    answer: int
    context: int
    request: int  # of all its messages
    fields: int
    replies: int
    # Keys for look-up
    outline: int
    last_reply: int
    opening: int
    task: int
    response_id: int | None


class Context(Struct, frozen=True, omit_defaults=True, gc=False):
    lacks: frozenset[str]  # as `Profile.log_lacks`
    api: str | None = None
    model: str | None = None
    tools: int | None = None  # the digest under which they are stored. None where the log has none
    options: dict[str, Any] = {}
    stream: bool = False
    shape: str | None = None  # as `Ask.shape`
