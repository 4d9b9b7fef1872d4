"""Reads single turns of a recording from the index, so that a page costs the same in a run of any length."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cached_property

from replay_service.identity import TOOL
from replay_service.library.cues import Cue, CueIndex, Kind
from replay_service.library.entries import Entry
from replay_service.recorder.redaction import redacted_reply
from replay_service.secrets import Secrets
from replay_service.server.viewer import blocks
from replay_service.server.viewer.blocks import Block
from replay_service.trajectory import OTHER_API, Turn


class RecordingReader:
    """Counts all of a recording's turns, side calls included. The entry must be indexed."""

    def __init__(self, index: CueIndex, entry: Entry) -> None:
        assert entry.cues is not None
        self.index, self.entry, self._numbers = index, entry, entry.cues
        last = index.cue(self._numbers[-1])
        self.end = last if last.kind & Kind.END else None
        self.length = last.turn_index + (self.end is None)

    def cue(self, turn_index: int) -> Cue:
        return self.index.of_turn(self.entry, turn_index)[0]

    def index_of_turn(self, number: int) -> int:
        """Where the main turn with this number is, or the side calls before it."""
        found = bisect_left(self._numbers, number, key=lambda cue: self.index.cue(cue).turn)
        return min(self.index.cue(self._numbers[min(found, len(self._numbers) - 1)]).turn_index, self.length - 1)

    def new_places(self, turn_index: int) -> range:
        """Of the messages between a turn's reply and the one before. After the last turn, those that followed."""
        cue = self.cue(turn_index) if turn_index < self.length else self.end
        if cue is None:
            return range(0)
        if turn_index:
            return range(self.cue(turn_index - 1).reply + 1, cue.reply)
        return range(cue.reply - len(self.index.request(cue).roles), cue.reply)

    def leading_results(self, turn_index: int) -> range:
        """The tool results with which `new_places` starts. They are shown under the calls that they answer."""
        places = self.new_places(turn_index)
        if not turn_index or self.cue(turn_index - 1).kind & Kind.SIDE:
            return places[:0]
        roles = self.index.roles[places.start : places.stop]
        return places[: len(roles) - len(roles.lstrip(bytes([TOOL])))]


class TurnView:
    """One turn: what was new in its request, its reply, and the results of its calls."""

    def __init__(self, reader: RecordingReader, turn_index: int, secrets: Secrets) -> None:
        self._reader, self.turn_index = reader, turn_index
        self._cue = reader.cue(turn_index)
        self.turn: Turn = redacted_reply(reader.index.turn(self._cue.reply), secrets)  # a stream has keys in pieces
        self._new = reader.new_places(turn_index)

    @property
    def heading(self) -> str:
        turn, number = self.turn, self._cue.turn
        if not turn.side:
            return f"Turn {number}"
        is_other_route = turn.wire is not None and turn.wire.api == OTHER_API
        what = "Call on another route" if is_other_route else "Call without a reply" if turn.unread else "Side call"
        return f"{what}, before turn {number}" if number < self._reader.entry.turns else what

    @property
    def remark(self) -> str:
        if not (self.turn.rewrites and self.turn_index):
            return ""
        kept = len(self._reader.index.request(self._cue).roles) - len(self._new)
        start = "This call has a history of its own" if self.turn.side else "The agent rewrote its history"
        return f"{start}. Messages kept: {kept:,}. New: {len(self._new):,}."

    def facts(self) -> Iterator[str]:
        turn, usage, timing = self.turn, self.turn.usage, self.turn.timing
        if turn.ask and turn.ask.model and turn.ask.model != self._reader.entry.model:
            yield turn.ask.model
        if turn.finish_reason not in ("stop", "tool_calls"):
            yield f"ended by {turn.finish_reason}"
        if usage:
            cache = {"cached": usage.cached_tokens, "written to cache": usage.cache_write_tokens}
            yield _tokens(usage.prompt_tokens, "in", cache)
            yield _tokens(usage.completion_tokens, "out", {"reasoning": usage.reasoning_tokens})
        if timing and timing.first_token is not None:
            yield f"first token {timing.first_token:.2f} s"
        if timing and timing.duration is not None:
            yield f"took {timing.duration:.2f} s"
        if timing and timing.started is not None:
            yield time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(timing.started))

    def __len__(self) -> int:
        return sum(len(items) for items, _ in self._sections)

    def block(self, position: int) -> Block:
        """Only the blocks that a page shows are read. Raises IndexError."""
        for items, read in self._sections:
            if 0 <= position < len(items):
                return read(items[position])
            position -= len(items)
        raise IndexError(position)

    @cached_property
    def _sections(self) -> list[tuple[range, Callable[[int], Block]]]:
        reader, turn, following = self._reader, self.turn, self.turn_index + 1
        tools, unread = turn.tools, turn.wire if turn.unread else None
        after = reader.new_places(following) if following == reader.length else reader.leading_results(following)
        sections: list[tuple[range, Callable[[int], Block]]] = []
        if tools is not None and (tools or self.turn_index):
            sections.append((range(1), lambda _: blocks.of_tools(tools)))
        sections.append((self._new[len(reader.leading_results(self.turn_index)) :], self._message))
        sections.append((range(len(turn.parts)), lambda number: blocks.of_part(turn.parts[number])))
        if unread:
            sections.append((range(1), lambda _: blocks.of_unread(unread)))
        return [*sections, (after, self._message)]

    def _message(self, place: int) -> Block:
        message = self._reader.index.message(place)
        return blocks.of_message(message, {call.id: call.name for call in self.turn.calls}, self._reader.entry.profile)


def _tokens(count: int, direction: str, shares: dict[str, int]) -> str:
    details = ", ".join(f"{share:,} {name}" for name, share in shares.items() if share)
    return f"{count:,} {direction}" + (f" ({details})" if details else "")
