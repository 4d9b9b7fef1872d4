"""Counts, logs and explains each miss, divergence and drift."""

import asyncio
import logging
import time
from collections.abc import Sequence

from replay_service.matching.explaining import MOST_SHOWN, Excerpt, Incident, in_words, worth_showing
from replay_service.matching.outcome import Difference, Outcome
from replay_service.matching.policy import Action
from replay_service.memo import Memo
from replay_service.secrets import Secrets
from replay_service.server.incidents import Incidents
from replay_service.server.metrics import Metrics

log = logging.getLogger(__name__)

_REMEMBERED_DIFFERENCES = 25_000
_DRIFT_CAUSES = {
    "system": "the system prompt differs from the recording",
    "tools": "the tools differ from the recording",
    "model": "the model or the seed differs from the recording",
    "task": "the task's text differs from the recording",
    "output": "a tool's output differs from the recording",
    "options": "a field of the request differs from the recording",
    "fields": "a field of a message differs from the recording",
    "choice": "several recorded replies fit: pin an attempt, or serve with --on-repeat next",
}


class Reporter:
    def __init__(self, metrics: Metrics, incidents: Incidents) -> None:
        self._metrics, self._incidents = metrics, incidents
        self._told: Memo[bool] = Memo(_REMEMBERED_DIFFERENCES)

    async def report(self, outcome: Outcome, run: str | None, action: Action, secrets: Secrets, is_large: bool) -> str:
        """Returns the message for an error. It quotes the differences, as the log never does."""
        recording, drift = outcome.recording and outcome.recording.number, outcome.drift
        for kind in drift:
            self._metrics.count("drift", kind)
            if self._is_new(recording, kind):
                _log("drift", kind, _DRIFT_CAUSES[kind], outcome, run, action)
        # A run sends its earlier differences again with every call. Each is shown once, at its own turn.
        shown = [
            each
            for each in outcome.differences
            if self._is_new(recording, each.kind, each.where, each.step is not None and each.turn)
        ]
        if reason := outcome.miss or outcome.divergence:
            event, reasons, cause = "miss" if outcome.miss else "divergence", str(reason), outcome.cause
            self._metrics.count("misses" if outcome.miss else "divergences", reason)
            _log(event, reason, cause, outcome, run, action)
        elif shown or action != "continue":
            kinds = drift if action != "continue" else [kind for kind in drift if any(d.kind == kind for d in shown)]
            event, reasons, cause = "drift", ",".join(kinds), _DRIFT_CAUSES[kinds[0]]
        else:
            return ""
        is_grave = event != "drift" or action != "continue"
        incident = Incident(time.time(), event, reasons, outcome.turn, outcome.key, run or "", cause, "")
        arguments = incident, outcome, outcome.differences if is_grave else shown, secrets, is_grave
        await asyncio.to_thread(_explain, *arguments) if is_grave or is_large else _explain(*arguments)
        self._incidents.add(incident)
        headline = f"replay {event} ({reasons}) for {outcome.key!r} at turn {outcome.turn}: {cause}"
        return f"{headline}\n{incident.difference}".strip()

    def _is_new(self, *what: object) -> bool:
        if is_new := not self._told.find(key := hash(what)):
            self._told.get(key, lambda: True)
        return is_new


def _log(event: str, reason: str, cause: str, outcome: Outcome, run: str | None, action: Action) -> None:
    fields = {"reason": reason, "instance": outcome.key, "turn": outcome.turn, "run": run}
    log.warning(event, extra={"fields": {**fields, "action": action, "cause": cause}})


def _explain(
    incident: Incident, outcome: Outcome, differences: Sequence[Difference], secrets: Secrets, advises: bool
) -> None:
    differences = worth_showing(differences)
    if nearest := outcome.explain(differences[:MOST_SHOWN]):
        agent = nearest.recording.profile if advises else None
        incident.recording, incident.more = nearest.recording.id, max(0, len(differences) - MOST_SHOWN)
        incident.differences = [Excerpt.of(texts, secrets, agent) for texts in nearest.texts[:MOST_SHOWN]]
        incident.difference = in_words(nearest, incident.differences, incident.more, secrets)
