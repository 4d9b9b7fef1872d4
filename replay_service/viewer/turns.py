"""Reads single turns of a recording from the catalog, so that a page costs the same in a run of any length."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile

from replay_service.catalog.records import Recording
from replay_service.catalog.store import Catalog
from replay_service.identity import TOOL
from replay_service.recorder.redaction import redacted_reply
from replay_service.secrets import Secrets
from replay_service.trajectory import OTHER_API, Message, Turn
from replay_service.viewer import blocks
from replay_service.viewer.blocks import Block


class RecordingReader:
    """Counts all of a recording's turns, side calls included."""

    def __init__(self, catalog: Catalog, entry: Recording) -> None:
        self.catalog, self.entry, self.length = catalog, entry, entry.length
        self.calls = catalog.calls_of(entry)  # one for each turn, and then the end

    def index_of_turn(self, number: int) -> int:
        """Where the main turn with this number is, or the side calls before it."""
        return min(bisect_left(self.calls, number, key=lambda call: call.turn), self.length - 1)

    def new_places(self, turn_index: int) -> tuple[list[int], list[int]]:
        """Of the messages that were new in a turn's request: the results of the turn before, and the others."""
        if turn_index >= len(self.calls):
            return [], []
        call = self.calls[turn_index]
        history, places, _ = self.catalog.history(call)
        new = [
            (place, role)
            for place, role in zip(places, history.roles, strict=True)
            if place >= call.reply - call.new_messages
        ]
        follows_main_turn = turn_index > 0 and self.calls[turn_index - 1].kind == "main"
        results = [place for place, _ in takewhile(lambda each: follows_main_turn and each[1] == TOOL, new)]
        return results, [place for place, _ in new[len(results) :]]


class TurnView:
    """One turn: what was new in its request, its reply, and the results of its calls."""

    def __init__(self, reader: RecordingReader, turn_index: int, secrets: Secrets) -> None:
        self._reader, self.turn_index = reader, turn_index
        self._call = reader.calls[turn_index]
        self.turn: Turn = redacted_reply(reader.catalog.reply(self._call), secrets)  # a stream has keys in pieces
        self.number = self._call.turn
        self._earlier_results, self._new = reader.new_places(turn_index)

    @property
    def heading(self) -> str:
        turn, number = self.turn, self.number
        if not turn.side:
            return f"Turn {number}"
        is_other_route = turn.wire is not None and turn.wire.api == OTHER_API
        what = "Call on another route" if is_other_route else "Call without a reply" if turn.unread else "Side call"
        return f"{what}, before turn {number}" if number < self._reader.entry.turns else what

    @property
    def remark(self) -> str:
        if not (self.turn.rewrites and self.turn_index):
            return ""
        new = len(self._earlier_results) + len(self._new)
        start = "This call has a history of its own" if self.turn.side else "The agent rewrote its history"
        return f"{start}. Messages kept: {self._call.size - new:,}. New: {new:,}."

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
    def _sections(self) -> list[tuple[Sequence[int], Callable[[int], Block]]]:
        reader, turn, following = self._reader, self.turn, self.turn_index + 1
        tools, unread = turn.tools, turn.wire if turn.unread else None
        results, others = reader.new_places(following)
        after = [*results, *others] if following == reader.length else results
        sections: list[tuple[Sequence[int], Callable[[int], Block]]] = []
        if tools is not None and (tools or self.turn_index):
            sections.append((range(1), lambda _: blocks.of_tools(tools)))
        sections.append((self._new, self._message))
        sections.append((range(len(turn.parts)), lambda number: blocks.of_part(turn.parts[number])))
        if unread:
            sections.append((range(1), lambda _: blocks.of_unread(unread)))
        return [*sections, (after, self._message)]

    def _message(self, place: int) -> Block:
        message = self._reader.catalog.item(place)
        assert isinstance(message, Message)
        return blocks.of_message(message, {call.id: call.name for call in self.turn.calls}, self._reader.entry.profile)


def _tokens(count: int, direction: str, shares: dict[str, int]) -> str:
    details = ", ".join(f"{share:,} {name}" for name, share in shares.items() if share)
    return f"{count:,} {direction}" + (f" ({details})" if details else "")
