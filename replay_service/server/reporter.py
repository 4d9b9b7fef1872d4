"""Counts, logs and explains each miss, divergence and drift."""

import asyncio
import logging
import time

from replay_service.matching.outcome import Outcome, Pin
from replay_service.secrets import Secrets
from replay_service.server.incidents import Incidents, NearestExcerpt, RecentIncident
from replay_service.server.metrics import Metrics
from replay_service.settings import DivergencePolicy

log = logging.getLogger(__name__)

_DRIFT_CAUSES = {
    "system": "the system prompt differs from the recording",
    "tools": "the tools or the output format differ from the recording",
    "model": "the model or the seed differs from the recording",
    "task": "the task's text differs from the recording",
    "output": "a tool's output differs from the recording",
    "choice": "several recorded replies fit: pin an attempt, or serve with --on-repeat next",
}


class Reporter:
    def __init__(self, metrics: Metrics, incidents: Incidents) -> None:
        self._metrics, self._incidents = metrics, incidents
        self._drift_told: set[tuple[int | None, str]] = set()  # by recording

    async def report(self, outcome: Outcome, pin: Pin, action: DivergencePolicy, secrets: Secrets) -> str:
        """Returns the message for an error. It quotes the first difference, as the log never does."""
        pin = Pin(run=pin.run and secrets.only_keys.removed(pin.run))
        recording = outcome.recording.number if outcome.recording else None
        untold = [kind for kind in outcome.drift if (recording, kind) not in self._drift_told]
        for kind in outcome.drift:
            self._metrics.count("drift", kind)
        for kind in untold:
            self._drift_told.add((recording, kind))
            self._log("drift", kind, _DRIFT_CAUSES[kind], outcome, pin, action)
        if reason := outcome.miss or outcome.divergence:
            event, reasons, cause = "miss" if outcome.miss else "divergence", str(reason), outcome.cause
            self._metrics.count("misses" if outcome.miss else "divergences", reason)
            self._log(event, reason, cause, outcome, pin, action)
        elif untold or action != "continue":
            event, reasons, cause = "drift", ",".join(outcome.drift), _DRIFT_CAUSES[outcome.drift[0]]
        else:
            return ""
        difference, nearest = await asyncio.to_thread(_explain, outcome, secrets)
        self._incidents.add(
            RecentIncident(
                time=time.time(),
                outcome=event,
                reason=reasons,
                turn=outcome.turn,
                instance=outcome.key,
                run=pin.run or "",
                cause=cause,
                difference=difference,
                nearest=nearest,
            )
        )
        return f"replay {event} ({reasons}) for {outcome.key!r} at turn {outcome.turn}: {cause}\n{difference}".strip()

    @staticmethod
    def _log(event: str, reason: str, cause: str, outcome: Outcome, pin: Pin, action: DivergencePolicy) -> None:
        fields = {"reason": reason, "instance": outcome.key, "turn": outcome.turn, "run": pin.run}
        log.warning(event, extra={"fields": {**fields, "action": action, "cause": cause}})


def _explain(outcome: Outcome, secrets: Secrets) -> tuple[str, NearestExcerpt | None]:
    """The first difference in words, and for the viewer."""
    if (nearest := outcome.nearest()) is None:
        return "", None
    nearest = nearest.without(secrets)
    return nearest.in_words(secrets.only_keys), NearestExcerpt.of(nearest)
