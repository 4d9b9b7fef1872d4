"""The values for the pages of one recording: some of its turns, one turn, and one long text."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from replay_service.catalog.records import Recording
from replay_service.catalog.store import Catalog
from replay_service.matching.explaining import Incident
from replay_service.secrets import Secrets
from replay_service.viewer import blocks
from replay_service.viewer.blocks import Block
from replay_service.viewer.marking import marked
from replay_service.viewer.paging import Pager
from replay_service.viewer.tasks import TaskList
from replay_service.viewer.turns import RecordingReader, TurnView

# These bound the work for a page, whatever the recording holds.
_TURNS_ON_A_PAGE = 20
_BLOCKS_OF_A_TURN, _BLOCKS_ON_A_PAGE = 16, 100
_CHARACTERS_OF_A_BLOCK, _CHARACTERS_ON_A_PAGE = 3000, 100_000
_RELATIVES_ON_EACH_SIDE = 16
_PREVIEW_CHARACTERS = 160
_OPEN_UP_TO = {"user": 24, "assistant": 60, "call": 8, "error": 24}  # lines. Other blocks start folded
_LINE_CHARACTERS = 110


class NotLoaded(Exception):
    """An address names something that is not there."""


class ShownBlock(NamedTuple):
    position: int
    block: Block  # with the start of its text
    length: int  # of the whole text
    preview: str
    is_open: bool


class ShownTurn(NamedTuple):
    view: TurnView
    blocks: list[ShownBlock]


class RecordingPages:
    def __init__(self, catalog: Catalog, entry: Recording, tasks: TaskList, secrets: Secrets) -> None:
        self._reader, self._entry = RecordingReader(catalog, entry), entry
        self._tasks, self._secrets = tasks, secrets

    def turns(self, start: int, turn: int | None, incident: Incident | None) -> dict[str, Any]:
        """From `start`, or from the main turn with a number."""
        reader, differences = self._reader, incident.differences if incident else []
        if turn is not None:
            start = reader.index_of_turn(turn)
        pager = Pager(wanted=start, size=_TURNS_ON_A_PAGE, total=reader.length, label=lambda n: reader.calls[n].turn)
        views = (self._view(turn_index) for turn_index in pager.shown)
        return self._heading() | {
            "turns": [self._shown(view, _ends_of(range(len(view)))) for view in views],
            "paging": pager,
            "incident": incident,
            "differences": [(difference, marked(difference)) for difference in differences],
            "differing_turns": {difference.turn for difference in differences},
        }

    def turn(self, turn_index: int, start: int) -> dict[str, Any]:
        view = self._view(turn_index)
        pager = Pager(wanted=start, size=_BLOCKS_ON_A_PAGE, total=len(view))
        return self._heading() | {"turn": self._shown(view, pager.shown), "paging": pager}

    def text(self, turn_index: int, position: int | None, start: int) -> dict[str, Any]:
        """That of one block, or with no position all fields of the turn."""
        view = self._view(turn_index)
        if position is not None and not 0 <= position < len(view):
            raise NotLoaded("The turn has no such text.")
        block = blocks.of_whole_turn(view.turn) if position is None else view.block(position)
        text = self._secrets.removed(block.text)
        pager = Pager(wanted=start, size=_CHARACTERS_ON_A_PAGE, total=len(text))
        block = block._replace(text=text[pager.start : pager.stop], note=self._short_note(block))
        return self._heading() | {"view": view, "position": position, "block": block, "paging": pager}

    def _view(self, turn_index: int) -> TurnView:
        if not 0 <= turn_index < self._reader.length:
            raise NotLoaded("The recording has no such turn.")
        return TurnView(self._reader, turn_index, self._secrets)

    def _shown(self, view: TurnView, positions: Iterable[int]) -> ShownTurn:
        return ShownTurn(view, [self._cut(view.block(position), position) for position in positions])

    def _cut(self, block: Block, position: int) -> ShownBlock:
        whole = self._secrets.removed(block.text)
        text = whole[:_CHARACTERS_OF_A_BLOCK]
        lines = text.count("\n") + 1 + len(text) // _LINE_CHARACTERS
        has_failed = block.status is not None and not block.status.ok
        return ShownBlock(
            position=position,
            block=block._replace(text=text, note=self._short_note(block)),
            length=len(whole),
            preview=" ".join(text[: 2 * _PREVIEW_CHARACTERS].split())[:_PREVIEW_CHARACTERS],
            is_open=lines <= _OPEN_UP_TO.get("error" if has_failed else block.kind, 0),
        )

    def _short_note(self, block: Block) -> str:
        note = self._secrets.removed(block.note)
        return note[:_PREVIEW_CHARACTERS] + "…" * (len(note) > _PREVIEW_CHARACTERS)

    def _heading(self) -> dict[str, Any]:
        entry, of_task = self._entry, self._tasks.recordings_of(self._entry.name)
        attempts = [other for other in of_task if other.is_attempt]
        parent = next((other for other in attempts if other.attempt == entry.attempt), None)
        # An attempt's sub-agents, and whatever belongs to no attempt that is loaded.
        numbers = {other.attempt for other in attempts} - {entry.attempt}
        others = [other for other in of_task if not other.is_attempt and other.attempt not in numbers]
        return {
            "entry": entry,
            "title": self._tasks.title_of(entry),
            "side_calls": self._reader.length - entry.turns,
            "parent": parent,
            "attempt_count": len(attempts),
            "attempts": _around(attempts, parent),
            "other_count": len(others),
            "others": [(other, self._tasks.title_of(other)) for other in _around(others, entry)],
        }


def _ends_of(positions: range) -> Sequence[int]:
    """Of a turn with very many blocks, the first and the last."""
    half = _BLOCKS_OF_A_TURN // 2
    return positions if len(positions) <= _BLOCKS_OF_A_TURN else [*positions[:half], *positions[-half:]]


def _around(entries: list[Recording], current: Recording | None) -> list[Recording]:
    """The neighbours of `current`, through which all others can be reached."""
    place = next((n for n, entry in enumerate(entries) if current and entry.number == current.number), 0)
    start = max(0, place - _RELATIVES_ON_EACH_SIDE)
    return entries[start : start + 2 * _RELATIVES_ON_EACH_SIDE + 1]
