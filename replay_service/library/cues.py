"""The index of turns. A *cue* is a recorded request, as digests, with the place of its reply on disk."""

import struct
from array import array
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from replay_service import jsontext
from replay_service.identity import ROLE_LETTERS, Digests, History, Mask, identity, unmasked
from replay_service.library.entries import Entry
from replay_service.library.spool import Spool
from replay_service.library.tables import SortedTable
from replay_service.library.task import fingerprint
from replay_service.trajectory import Ask, Message, Tool, Turn

Spans = tuple[tuple[int, int], ...]  # ranges in the table of messages

_REMEMBERED_GROUPS = 512
_LARGE_GROUP = 8


class Kind:
    """Bits of `Cue.kind`. An enum's operators would cost a microsecond each."""

    MAIN = 0
    SIDE = 1  # a title, a summary, an error or another route
    UNREAD = 2  # an error or another route
    BRIDGE = 4  # no recorded request: the turn before, its reply and its results, where the agent sent another history
    END = 8  # what followed the last reply. It has no turn


class Cue(Struct, frozen=True, order=True, gc=False):
    number: int  # in this process
    recording: int
    turn_index: int  # among all of the trajectory's turns
    turn: int  # main turns before it
    kind: int
    context: int
    reply: int  # the reply's place in the table of messages
    earlier_spans: int  # its request is these spans, and then `start` to `stop`
    start: int
    stop: int
    messages: int  # this and the next four are its `Digests`
    replies: int
    system: int
    tail: int
    reply_count: int
    last_reply: int  # the identity of the request's
    answer: int  # a hash of the reply


_CUE = struct.Struct("=10i4qi2q")


class Context(NamedTuple):
    """What a request held beside its history."""

    tools: int | None  # a hash; None where the log has none
    ask: Ask | None
    tools_at: int  # the reply whose turn holds them


def tools_digest(tools: Sequence[Tool]) -> int:
    return hash(jsontext.canonical(tools))


class CueIndex:
    def __init__(self, spool: Spool, mask: Mask) -> None:
        self._spool = spool
        self._mask = mask
        # The table of messages. Those that are a turn's reply have a negative size.
        self.roles, self.identities = bytearray(), array("q")
        self._offsets, self._sizes = array("q"), array("i")
        self._cues = bytearray()
        self._positions = array("i")  # of a main cue: the replies before it that the agent kept
        self._spans: dict[Spans, int] = {}
        self._span_list: list[Spans] = []
        self._context_numbers: dict[tuple[int | None, bytes], int] = {}
        self.contexts: list[Context] = []
        self._table = SortedTable()
        self._large_group = lru_cache(_REMEMBERED_GROUPS)(lambda key, size: list(map(self.cue, self._table.get(key))))

    def __len__(self) -> int:
        return len(self._positions)

    # Looking up

    def with_request(self, digests: Digests) -> list[Cue]:
        """Those with these very messages and this system prompt."""
        return self._group(hash((digests.messages, digests.system)))

    def after_replies(self, task: str, replies: int) -> list[Cue]:
        """Those whose request has exactly the replies of this digest."""
        return self._group(hash((task, "replies", replies)))

    def after_reply(self, task: str, reply: Message) -> list[Cue]:
        """Those whose request's last reply is this one, whatever its call ids."""
        return self._group(hash((task, identity(reply, unmasked)))) or self._group(
            hash((task, identity(reply, self._mask)))
        )

    def after_fingerprint(self, task: str, reply: Message) -> Sequence[int]:
        """The numbers of logs' cues whose last reply has this one's call ids, or its text."""
        return self._table.get(hash((task, fingerprint(reply))))

    def with_response_id(self, response_id: str) -> list[Cue]:
        return self._group(hash(("response", response_id)))

    def at_position(self, entry: Entry, position: int) -> list[Cue]:
        """The recording's main cues after this many replies, or its end if it is shorter."""
        assert entry.cues is not None
        positions = self._positions[entry.cues.start : entry.cues.stop]
        if position not in positions:
            return [self.cue(entry.cues[-1])] if position > positions[-1] else []
        first = positions.index(position)
        return [self.cue(entry.cues[n]) for n in range(first, len(positions)) if positions[n] == position]

    def follows_compaction(self, cue: Cue) -> bool:
        """Whether the recorded request has fewer replies than the run had had by then."""
        return self._positions[cue.number] not in (-1, cue.reply_count)

    def first_of(self, entry: Entry) -> Cue:
        """That of its first main turn, if it has one."""
        assert entry.cues is not None
        main = (cue for cue in map(self.cue, entry.cues) if cue.kind == Kind.MAIN)
        return next(main, self.cue(entry.cues.start))

    def last_of(self, entry: Entry) -> Cue:
        """That of its last main turn."""
        return next(cue for cue in map(self.cue, reversed(entry.cues or ())) if cue.kind == Kind.MAIN)

    def of_turn(self, entry: Entry, turn_index: int) -> list[Cue]:
        """The cue of the request that was sent for this turn."""
        numbers = entry.cues or range(0)
        after = bisect_right(numbers, turn_index, key=lambda number: self.cue(number).turn_index)
        cues = list(map(self.cue, numbers[max(after - 1, 0) : after]))
        return [cue for cue in cues if cue.turn_index == turn_index and not cue.kind & Kind.END]

    def cue(self, number: int) -> Cue:
        return Cue(*_CUE.unpack_from(self._cues, number * _CUE.size))

    def _group(self, key: int) -> list[Cue]:
        numbers = self._table.get(key)
        return self._large_group(key, len(numbers)) if len(numbers) > _LARGE_GROUP else list(map(self.cue, numbers))

    # Reading

    def request(self, cue: Cue, with_reply: bool = False) -> History:
        spans = [*self._span_list[cue.earlier_spans], (cue.start, cue.stop)]
        if with_reply:
            spans.append((cue.reply, cue.reply + 1))
        roles, identities = bytearray(), array("q")
        for start, stop in spans:
            roles += self.roles[start:stop]
            identities += self.identities[start:stop]

        def message(position: int) -> Message:
            for start, stop in spans:
                if position < stop - start:
                    return self.message(start + position)
                position -= stop - start
            raise IndexError(position)

        return History(bytes(roles), identities.tolist(), message)

    def message(self, place: int) -> Message:
        if self._sizes[place] < 0:
            return self.turn(place).as_message()
        return jsontext.loads_as(self._spool.read(self._offsets[place], self._sizes[place]), Message)

    def turn(self, place: int) -> Turn:
        """The turn whose reply has this place, without its inputs."""
        return jsontext.loads_as(self._spool.read(self._offsets[place], -self._sizes[place]), Turn)

    def turn_bytes(self, place: int) -> int:
        return -self._sizes[place]

    def tools(self, context: Context) -> tuple[Tool, ...]:
        return self.turn(context.tools_at).tools or ()

    # Adding

    def add_messages(self, messages: Sequence[Message], offsets: Iterable[int], sizes: Iterable[int]) -> None:
        self.roles.extend([ROLE_LETTERS[message.role] for message in messages])
        self.identities.extend(map(identity, messages))
        self._offsets.extend(offsets)
        self._sizes.extend(sizes)

    def context_of(self, tools: int | None, ask: Ask | None, tools_at: int) -> int:
        key = tools, b"" if ask is None else jsontext.dumps_struct(ask)
        if key not in self._context_numbers:
            self._context_numbers[key] = len(self.contexts)
            self.contexts.append(Context(tools, ask, tools_at))
        return self._context_numbers[key]

    def spans_number(self, spans: Spans) -> int:
        if spans not in self._spans:
            self._spans[spans] = len(self._span_list)
            self._span_list.append(spans)
        return self._spans[spans]

    def add_cue(self, cue: Cue, position: int, entry: Entry, last_reply: Message | None, is_copy: bool) -> None:
        """`is_copy`: the agent wrote `last_reply` itself, so it can hold a date where a served reply cannot change."""
        self._cues += _CUE.pack(*astuple(cue))
        self._positions.append(position)
        task = entry.own_name
        keys: list[Hashable] = [(task, "replies", cue.replies)]
        if entry.has_prompts and not cue.kind & (Kind.BRIDGE | Kind.END):
            keys.append((cue.messages, cue.system))
        if last_reply is not None:
            key = identity(last_reply, unmasked)
            keys.append((task, key))
            if is_copy and (masked := identity(last_reply, self._mask)) != key:
                keys.append((task, masked))
            if not entry.by_proxy:
                keys.append((task, fingerprint(last_reply)))
        self._table.add(map(hash, keys), cue.number)

    def add_response_id(self, response_id: str, number: int) -> None:
        self._table.add([hash(("response", response_id))], number)

    def sort(self) -> None:
        self._table.sort()
