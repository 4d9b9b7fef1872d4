"""A turn holds its reply twice: as `parts`, and as the provider's `wire`. A check shows if either was edited."""

from typing import Any

import msgspec
from msgspec.structs import replace

from replay_service import jsontext
from replay_service.files.records import LogFile
from replay_service.trajectory import Turn, Wire

_SHORTEST_INHERITED = 200  # characters


class Sealer:
    """For the turns of one trajectory, in order. A long field of the envelope is stored only when it changes."""

    def __init__(self) -> None:
        self._envelope: dict[str, Any] = {}

    def sealed(self, turn: Turn) -> Turn:
        """The turn as a file holds it. Call `passed` once it is written."""
        if turn.wire is None or turn.unread:
            return turn
        envelope = turn.wire.envelope
        same = [name for name, value in envelope.items() if self._envelope.get(name) == value]
        inherited = tuple(name for name in same if len(str(envelope[name])) >= _SHORTEST_INHERITED)
        own = {name: value for name, value in envelope.items() if name not in inherited}
        wire = replace(turn.wire, envelope=own, inherited=inherited)
        return replace(turn, wire=replace(wire, check=f"{_parts_check(turn)}-{_wire_check(wire)}"))

    def passed(self, turn: Turn) -> None:
        if turn.wire and not turn.unread:
            self._envelope |= turn.wire.envelope

    def unsealed(self, turn: Turn, number: int, file: LogFile) -> Turn:
        wire = turn.wire
        if wire is None or turn.unread:
            return turn
        self.passed(turn)
        parts_check, _, wire_check = (wire.check or "").partition("-")
        if wire.check and parts_check != _parts_check(turn):
            file.warn(f"turn {number} was edited, so its `parts` are served and the provider's `wire` is not")
            return replace(turn, wire=None, rebuilt=True)
        if wire_check != _wire_check(wire):
            raise file.error(f"the `wire` of turn {number} was edited: change its `parts` instead, or delete `wire`")
        if missing := [name for name in wire.inherited if name not in self._envelope]:
            raise file.error(f"turn {number} takes {missing[0]!r} from an earlier turn's `wire`, which is gone")
        envelope = wire.envelope | {name: self._envelope[name] for name in wire.inherited}
        return replace(turn, wire=replace(wire, envelope=envelope, inherited=(), check=None))


def _parts_check(turn: Turn) -> str:
    return jsontext.short_hash(msgspec.to_builtins([turn.parts, turn.finish_reason, turn.usage]))[:8]


def _wire_check(wire: Wire) -> str:
    return jsontext.short_hash(msgspec.to_builtins(replace(wire, check=None)))[:8]
