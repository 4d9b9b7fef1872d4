"""A trajectory in the spool: a line for each message and each turn, so that any of them can be read alone."""

from msgspec.structs import replace

from replay_service import jsontext
from replay_service.trajectory import Kept, Message, Trajectory, Turn


def items_of(trajectory: Trajectory) -> list[Trajectory | Message | Kept | Turn]:
    """The trajectory's own fields, then each turn after its inputs, then what trails."""
    items: list[Trajectory | Message | Kept | Turn] = [replace(trajectory, turns=(), trailing=())]
    for turn in trajectory.turns:
        items += turn.inputs
        items.append(replace(turn, inputs=()))
    return [*items, *trajectory.trailing]


def trajectory_in(data: bytes) -> Trajectory:
    header, *lines = data.split(b"\n")
    turns, inputs = [], list[Message | Kept]()
    for line in lines:
        if line.startswith(b'{"parts":'):
            turns.append(replace(jsontext.loads_as(line, Turn), inputs=tuple(inputs)))
            inputs.clear()
        elif line.startswith(b'{"type":"kept"'):
            inputs.append(jsontext.loads_as(line, Kept))
        else:
            inputs.append(jsontext.loads_as(line, Message))
    return replace(jsontext.loads_as(header, Trajectory), turns=tuple(turns), trailing=tuple(inputs))
