"""Finds where a session lost a reply to a damaged line. What follows must not be served in its place."""

from collections.abc import Callable

from msgspec.structs import replace

from replay_service.trajectory import Message, Trajectory, Turn


def up_to_lost_reply(run: Trajectory, warn: Callable[[str], None]) -> Trajectory:
    """The sign is a tool's result that answers no call."""
    calls: set[str | None] = set()
    for number, turn in enumerate([*run.turns, Turn((), inputs=run.trailing)]):
        added = [] if turn.rewrites else [entry for entry in turn.inputs if isinstance(entry, Message)]
        calls |= {call.id for message in added for call in message.calls}
        if any(message.role == "tool" and message.call_id not in calls for message in added):
            # A reply that results follow at once, but that has no calls, has lost them.
            kept = number - 1 if number and added[0].role == "tool" and not run.turns[number - 1].calls else number
            warn(f"a tool's result answers no call, so the run ends after {kept} of its replies")
            return replace(run, turns=run.turns[:kept], trailing=())
        calls |= {call.id for call in turn.calls}
    return run
