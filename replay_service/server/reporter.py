"""Counts, logs and explains each miss, divergence and drift."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from replay_service.matching.explaining import MOST_SHOWN, Excerpt, Incident, in_words, worth_showing
from replay_service.matching.outcome import Difference, Outcome
from replay_service.matching.policy import Action
from replay_service.memo import Memo
from replay_service.secrets import Secrets
from replay_service.server.incidents import KEPT, Incidents
from replay_service.server.metrics import Metrics

log = logging.getLogger(__name__)

_REMEMBERED_RECORDINGS = 5000
_MOST_TOLD = 2000  # differences of one recording. A client can make up any number
_WAIT_SECONDS = 0.5
_DRIFT_CAUSES = {
    "system": "the system prompt differs from the recording",
    "tools": "the tools differ from the recording",
    "model": "the model or the seed differs from the recording",
    "task": "the task's text differs from the recording",
    "output": "a tool's output differs from the recording",
    "options": "a field of the request differs from the recording",
    "fields": "a field of a message differs from the recording",
    "choice": "several recorded replies fit: pin an attempt, or serve without --on-repeat last",
}


class Reporter:
    def __init__(self, metrics: Metrics, incidents: Incidents) -> None:
        self._metrics, self._incidents = metrics, incidents
        self._told: Memo[set[object]] = Memo(_REMEMBERED_RECORDINGS)
        self._waiting: deque[Callable[[], Incident]] = deque(maxlen=KEPT)

    async def report(self, outcome: Outcome, run: str | None, action: Action, secrets: Secrets, is_large: bool) -> str:
        """Returns the message for an error. It quotes the differences, as the log never does."""
        drift, told = outcome.drift, self._told.get(outcome.recording and outcome.recording.number, set)
        for kind in drift:
            self._metrics.count("drift", kind)
            if kind not in told:
                _log("drift", kind, _DRIFT_CAUSES[kind], outcome, run, action)
        # A run sends its earlier differences again with every call. Each is shown once, at its own turn.
        places = [each if each.step is not None else each.where for each in outcome.differences]
        shown = [each for each, place in zip(outcome.differences, places, strict=True) if place not in told]
        told.update(drift, places if len(told) < _MOST_TOLD else ())
        if reason := outcome.miss or outcome.divergence:
            event, reasons, cause = "miss" if outcome.miss else "divergence", str(reason), outcome.cause
            self._metrics.count("misses" if outcome.miss else "divergences", reason)
            _log(event, reason, cause, outcome, run, action)
        elif shown or action != "continue":
            kinds = drift if action != "continue" else [kind for kind in drift if any(d.kind == kind for d in shown)]
            event, reasons, cause = "drift", ",".join(kinds), _DRIFT_CAUSES[kinds[0]]
        else:
            return ""
        incident = Incident(time.time(), event, reasons, outcome.turn, outcome.key, run or "", cause, "")
        if event == "drift" and action == "continue" and not is_large:
            self._put_off(partial(_explain, incident, outcome, shown, secrets, False))
            return ""
        differences = shown if action == "continue" and event == "drift" else outcome.differences
        self._incidents.add(await asyncio.to_thread(_explain, incident, outcome, differences, secrets, not is_large))
        headline = f"replay {event} ({reasons}) for {outcome.key!r} at turn {outcome.turn}: {cause}"
        return f"{headline}\n{incident.difference}".strip()

    def catch_up(self) -> None:
        """Explain the drift that is waiting."""
        while self._waiting:
            self._incidents.add(self._waiting.popleft()())

    def _put_off(self, explain: Callable[[], Incident]) -> None:
        """In a large replay, most drift is pushed out by newer drift before anyone looks. So it waits a moment."""
        if not self._waiting:
            asyncio.get_running_loop().call_later(_WAIT_SECONDS, self.catch_up)
        self._waiting.append(explain)


def _log(event: str, reason: str, cause: str, outcome: Outcome, run: str | None, action: Action) -> None:
    fields = {"reason": reason, "instance": outcome.key, "turn": outcome.turn, "run": run}
    log.warning(event, extra={"fields": {**fields, "action": action, "cause": cause}})


def _explain(
    incident: Incident, outcome: Outcome, differences: Sequence[Difference], secrets: Secrets, advises: bool
) -> Incident:
    differences = worth_showing(differences)
    if nearest := outcome.explain(differences[:MOST_SHOWN]):
        agent = nearest.recording.profile if advises else None
        incident.recording, incident.more = nearest.recording.id, max(0, len(differences) - MOST_SHOWN)
        incident.differences = [Excerpt.of(texts, secrets, agent) for texts in nearest.texts[:MOST_SHOWN]]
        incident.difference = in_words(nearest, incident.differences, incident.more, secrets)
    return incident
