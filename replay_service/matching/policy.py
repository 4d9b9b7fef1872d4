"""What to do about an outcome, as the settings say. It is a pure function."""

from typing import Literal

from replay_service.matching.outcome import Outcome
from replay_service.settings import Settings

# Serve the recorded turn, an empty one, one that ends a run which had timed out, an error, or the upstream's reply.
Action = Literal["continue", "stop", "end", "error", "forward"]


def action_for(outcome: Outcome, settings: Settings, replays_errors: bool = False) -> Action:
    asks_again = outcome.is_error and not replays_errors
    if is_live(outcome, settings) or (settings.forwards and (outcome.left_recording or asks_again)):
        return "forward"  # once a run is live, its turns are in no recording. And an error may be over by now
    if outcome.miss == "side_call" and settings.live_from is not None:
        return "forward"  # the live turns may have called for it
    if outcome.miss == "exhausted" and settings.on_end == "stop" and outcome.recording and outcome.recording.cut_short:
        return "end"
    if outcome.miss:  # an empty stop is no answer on another route
        return "error" if (outcome.miss, settings.on_miss) == ("unknown_route", "stop") else settings.on_miss
    if outcome.divergence == "tool_status" and settings.validate_observations:
        return "stop"
    if outcome.divergence and settings.on_divergence != "continue":
        return settings.on_divergence
    if settings.strict and outcome.differences:
        return "forward" if settings.on_miss == "forward" else "error"
    return "continue"


def is_live(outcome: Outcome, settings: Settings) -> bool:
    return settings.live_from is not None and outcome.turn >= settings.live_from


def as_counted(outcome: Outcome, action: Action, settings: Settings) -> Outcome:
    """Leaving the recording is no miss or divergence where the user asked for just that."""
    if action == "end" or (is_live(outcome, settings) and (outcome.left_recording or outcome.miss)):
        return Outcome(key=outcome.key, turn=outcome.turn, recording=outcome.recording)
    return outcome


def name_of(outcome: Outcome, action: Action) -> str:
    """As in X-Replay-Outcome."""
    if action == "error" and not (outcome.miss or outcome.divergence):
        return "refused"
    return {"forward": "forwarded", "end": "ended"}.get(action, outcome.name)
