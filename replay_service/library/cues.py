"""A trajectory made ready for matching: for each turn, the request that cues it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from msgspec import Struct

from replay_service.library.replies import delegated_prompts
from replay_service.library.task import prompts_in
from replay_service.trajectory import Conversation, Message, Trajectory, Turn, fingerprint


class Entry(Struct, gc=False):
    """What stays in memory of each trajectory. A sub-agent's run has the name and attempt of its parent's."""

    number: int
    name: str
    id: str  # the same on every replica
    attempt: int
    turns: int  # main turns
    session: str | None
    parent_session: str | None
    is_sub_agent: bool = False


@dataclass(eq=False)
class Cue:
    index: int  # into the trajectory's turns
    turn: Turn | None  # None past the end
    number: int  # main turns before it
    opening: Sequence[Message]
    assistant_turns: int
    last_reply: Message | None
    tail: Sequence[Message]
    has_tools: bool | None
    tail_known: bool = True  # the recording has the user messages of this request
    position: int = 0  # replies before it that the agent kept: the count, were there no compaction

    @cached_property
    def prompts(self) -> list[str]:
        return prompts_in(self.tail)

    @cached_property
    def opening_prompts(self) -> list[str]:
        return prompts_in(self.opening)


@dataclass(eq=False)
class Recording:
    entry: Entry
    trajectory: Trajectory
    main: list[Cue] = field(default_factory=list)  # ends with the cue past the last turn
    kept_replies: list[Message] = field(default_factory=list)
    main_after: dict[Hashable, list[Cue]] = field(default_factory=dict)  # by the last reply's fingerprint
    side_after: dict[Hashable, list[Cue]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for cue in _cues(self.trajectory):
            is_side = cue.turn is not None and cue.turn.side
            (self.side_after if is_side else self.main_after).setdefault(fingerprint(cue.last_reply), []).append(cue)
            if not is_side:
                self.main.append(cue)
        self.main[0].position = self.main[0].assistant_turns
        for cue, following in pairwise(self.main):
            assert cue.turn is not None
            self._follow(cue, cue.turn.as_message(), following)

    def _follow(self, cue: Cue, reply: Message, following: Cue) -> None:
        thrown_away = (following.assistant_turns, following.last_reply) == (cue.assistant_turns, cue.last_reply)
        following.position = cue.position + (not thrown_away)
        if not thrown_away:
            self.kept_replies.append(reply)
        key = fingerprint(reply)
        if fingerprint(following.last_reply) != key:
            # A compaction or a cut stream came between the two. A run that has neither goes straight on.
            added = following.turn.inputs if following.turn else ()
            tail = [*added, *(message for side in self.side_after.get(key, ()) for message in side.tail)]
            bridge = Cue(
                following.index,
                following.turn,
                following.number,
                cue.opening,
                cue.assistant_turns + 1,
                reply,
                [message for message in tail if isinstance(message, Message) and message.role == "tool"],
                following.has_tools,
                tail_known=False,
                position=following.position,
            )
            self.main_after.setdefault(key, []).append(bridge)

    def replies_before(self, cue: Cue) -> list[Message]:
        return self.kept_replies[: cue.position - self.main[0].position]

    @cached_property
    def calls_tools(self) -> bool:
        return any(turn.calls or turn.tools for turn in self.trajectory.turns)

    @cached_property
    def delegated_prompts(self) -> set[str]:
        return {prompt for turn in self.trajectory.turns for prompt in delegated_prompts(turn)}


def _cues(trajectory: Trajectory) -> list[Cue]:
    cues: list[Cue] = []
    previous: Cue | None = None
    history: list[Message] = []
    known = trajectory.key is None
    ending = Turn((), inputs=trajectory.trailing)
    for index, turn in enumerate([*trajectory.turns, ending]):
        request = turn.request(history)
        added = request[len(history) :]
        if previous is None or turn.rewrites or any(message.role == "assistant" for message in added):
            whole = Conversation.of(request)
            ends = whole.opening, whole.assistant_turns, whole.last_reply, whole.tail
        else:  # the usual case, without a pass over the whole history
            ends = previous.opening, previous.assistant_turns + 1, history[-1], added
        has_tools = bool(turn.tools) if turn.tools is not None else previous.has_tools if previous else None
        number = previous.number + 1 if previous else 0
        cue = Cue(index, None if turn is ending else turn, number, *ends, has_tools, known and turn is not ending)
        cues.append(cue)
        if not turn.side:
            previous, history = cue, [*request, turn.as_message()]
    return cues
