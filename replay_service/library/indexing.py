"""Writes one trajectory to the spool, and adds a cue for each of its turns to the index."""

from collections.abc import Sequence
from itertools import groupby

from msgspec import Struct

from replay_service import jsontext
from replay_service.identity import ASSISTANT, SYSTEM, TOOL, Digests
from replay_service.library import stored
from replay_service.library.cues import Cue, CueIndex, Kind, Spans, tools_digest
from replay_service.library.entries import Entry
from replay_service.library.spool import Spool
from replay_service.secrets import REDACTED
from replay_service.trajectory import Kept, Message, Trajectory, Turn


class _Trail(Struct, frozen=True, gc=False):
    """A history, as places in the table of messages."""

    spans: Spans = ()
    digests: Digests = Digests()
    last_reply: int | None = None

    def places(self) -> list[int]:
        return [place for start, stop in self.spans for place in range(start, stop)]


class TrajectoryIndexer:
    def __init__(self, index: CueIndex, spool: Spool, entry: Entry, trajectory: Trajectory) -> None:
        self._index, self._spool, self._entry, self._trajectory = index, spool, entry, trajectory
        self._first_place = len(index.roles)
        self._messages: list[Message] = []  # from `_first_place` on
        self._replies: list[int] = []  # the place of each turn's
        self._served: set[int] = set()
        self.openings: dict[tuple[int, ...], list[Message]] = {}  # of the requests that start anew
        self.last_replies: list[Message] = []  # that the requests end on
        self.has_redactions = False

    def run(self) -> None:
        self._store()
        first = len(self._index)
        self._add_cues()
        self._entry.cues = range(first, len(self._index))

    def _store(self) -> None:
        items = stored.items_of(self._trajectory)
        lines = list(map(jsontext.dumps_struct, items))
        data = b"\n".join(lines)
        offset = self._spool.append(data)
        self._entry.place, self.has_redactions = (offset, len(data)), REDACTED.encode() in data
        offsets, sizes = [], []
        for item, size in zip(items, map(len, lines), strict=True):
            if isinstance(item, Turn):
                self._replies.append(self._first_place + len(self._messages))
                item, size = item.as_message(), -size
            if isinstance(item, Message):
                self._messages.append(item)
                offsets.append(offset)
                sizes.append(size)
            offset += abs(size) + 1
        self._served = set(self._replies)
        self._index.add_messages(self._messages, offsets, sizes)

    def _add_cues(self) -> None:
        index, turns = self._index, self._trajectory.turns
        history, asked = _Trail(), _Trail()  # after the last main turn, and before its reply
        results: list[int] = []  # the tool results that side calls have held since then
        tools: tuple[int | None, int] = None, 0
        start, number, position = self._first_place, 0, 0
        for turn_index, turn in enumerate([*turns, Turn((), inputs=self._trajectory.trailing)]):
            is_end = turn_index == len(turns)
            if is_end and not number:
                break
            reply = self._first_place + len(self._messages) if is_end else self._replies[turn_index]
            request, added = self._request(turn, history, start), range(start, reply)
            start = reply + 1
            own_tools = tools if turn.tools is None else (tools_digest(turn.tools), reply)
            context = index.context_of(own_tools[0], turn.ask, own_tools[1])
            results += [place for place in added if index.roles[place] == TOOL] if turn.side or turn.rewrites else ()
            if turn.rewrites or not request.digests.reply_count or (turn.side and not history.spans):
                self._note_opening(request)
            if turn.side:
                kind = Kind.SIDE | Kind.UNREAD if turn.unread else Kind.SIDE
                self._add(request, turn, turn_index, number, kind, context, reply, -1)
                continue
            kind = Kind.END if is_end else Kind.MAIN
            was_thrown_away = number > 0 and request.digests.replies == asked.digests.replies
            position = position + (not was_thrown_away) if number else request.digests.reply_count
            if number and request.digests.replies != history.digests.replies:
                # A compaction or a cut stream came before this turn. A run that has neither goes straight on.
                results = results or [place for place in added if index.roles[place] == TOOL]
                bridge = self._with_places(history, results)
                self._add(bridge, turn, turn_index, number, kind | Kind.BRIDGE, context, reply, -1)
            self._add(request, turn, turn_index, number, kind, context, reply, position)
            if not is_end:
                asked, history = request, self._extended(request, reply, reply + 1)
                tools, results, number = own_tools, [], number + 1

    def _request(self, turn: Turn, history: _Trail, start: int) -> _Trail:
        if not turn.rewrites and Kept not in map(type, turn.inputs):
            return self._extended(history, start, start + len(turn.inputs))
        earlier, places = history.places(), []
        for entry in turn.inputs:
            if isinstance(entry, Kept):
                places += earlier[entry.start : entry.stop]
            else:
                places.append(start)
                start += 1
        return self._with_places(_Trail() if turn.rewrites else history, places)

    def _extended(self, trail: _Trail, start: int, stop: int) -> _Trail:
        """With the messages from `start` to `stop`."""
        if start == stop:
            return trail
        spans, roles = trail.spans, self._index.roles[start:stop]
        spans = (*spans[:-1], (spans[-1][0], stop)) if spans and spans[-1][1] == start else (*spans, (start, stop))
        last_reply = start + roles.rfind(ASSISTANT) if ASSISTANT in roles else trail.last_reply
        return _Trail(spans, trail.digests.extended(roles, self._index.identities[start:stop]), last_reply)

    def _with_places(self, trail: _Trail, places: Sequence[int]) -> _Trail:
        for _, neighbours in groupby(enumerate(places), lambda pair: pair[1] - pair[0]):
            run = [place for _, place in neighbours]
            trail = self._extended(trail, run[0], run[-1] + 1)
        return trail

    def _note_opening(self, request: _Trail) -> None:
        opening = []
        for place in (place for start, stop in request.spans for place in range(start, stop)):
            if self._index.roles[place] == ASSISTANT:
                break
            if self._index.roles[place] != SYSTEM:
                opening.append(place)
        self.openings[tuple(opening)] = [self._messages[place - self._first_place] for place in opening]

    def _add(
        self,
        request: _Trail,
        turn: Turn,
        turn_index: int,
        number: int,
        kind: int,
        context: int,
        reply: int,
        position: int,
    ) -> None:
        index = self._index
        start, stop = request.spans[-1] if request.spans else (0, 0)
        answer = (
            0 if kind & Kind.END else hash(jsontext.dumps_struct(turn.wire)) if turn.unread else index.identities[reply]
        )
        last_identity = 0 if request.last_reply is None else index.identities[request.last_reply]
        place, digests = (len(index), self._entry.number, turn_index, number, kind, context, reply), request.digests
        spans = index.spans_number(request.spans[:-1]), start, stop
        hashes = digests.messages, digests.replies, digests.system, digests.tail
        cue = Cue(*place, *spans, *hashes, digests.reply_count, last_identity, answer)
        last_reply = None if request.last_reply is None else self._messages[request.last_reply - self._first_place]
        index.add_cue(cue, position, self._entry, last_reply, request.last_reply not in self._served)
        self.last_replies += [last_reply] if last_reply else []
        if turn.response_id and not kind & Kind.BRIDGE:
            index.add_response_id(turn.response_id, cue.number)
