"""What the page at `GET /` says about the service. The viewer adds the list of tasks."""

import time
from typing import Any

from replay_service.matching.explaining import Incident
from replay_service.pacing.script import Pace
from replay_service.server.metrics import OUTCOMES
from replay_service.server.service import Service
from replay_service.settings import Settings

_TIME = "%b %d %H:%M:%S UTC"


def status_of(service: Service, incidents: list[Incident]) -> dict[str, Any]:
    """Values for `status.html`."""
    metrics = service.metrics
    requests = metrics.counts("requests")
    outcomes = {name: sum(count for (_, outcome), count in requests.items() if outcome == name) for name in OUTCOMES}
    misses, divergences, drift = (
        {label: count for (label,), count in metrics.counts(name).items()}
        for name in ("misses", "divergences", "drift")
    )
    lost = {"the journal": "journal_dropped", "the recording": "record_failures"}
    problems = [f"Calls missing from {file}: {n}." for file, name in lost.items() if (n := metrics.counts(name)[()])]
    if skipped := int(metrics.total("skipped_files")):
        problems.append(f"Files that cannot be read, and are not served: {skipped}. The log names them.")
    return {
        "headline": _headline(service),
        "problems": problems,
        "tiles": [
            ("calls", sum(outcomes.values()), ""),
            ("misses", sum(misses.values()), "bad"),
            ("divergences", sum(divergences.values()), "warn"),
            ("drift", sum(drift.values()), "warn"),
            ("replies under way", int(metrics.total("active_streams")), ""),
            ("tokens served", metrics.counts("tokens")[()], ""),
        ],
        "incidents": [(time.strftime(_TIME, time.gmtime(i.time)), i) for i in incidents],
        "outcomes": outcomes,
        "misses": misses,
        "divergences": divergences,
        "drift": drift,
        "settings": _settings_in_words(service.settings),
    }


def _headline(service: Service) -> str:
    count = int(service.metrics.total("trajectories"))
    trajectories = f"{count:,} {'trajectory' if count == 1 else 'trajectories'}"
    return f"Serving {trajectories}" if service.live else f"Recording: {trajectories} so far"


def _settings_in_words(settings: Settings) -> str:
    """Those that change what a caller gets. Not the upstream's URL, which may hold a key."""
    pace = Pace.of(settings)
    words = [
        pace.recorded and "recorded timing",
        pace.first_token and f"first token after {pace.first_token * 1000:g} ms",
        pace.inter_token and f"{pace.inter_token * 1000:g} ms a token",
        pace.speed != 1 and f"speed {pace.speed:g}",
        pace.jitter and f"jitter {pace.jitter:g}",
        f"on miss: {settings.on_miss}",
        f"on divergence: {settings.on_divergence}",
        settings.strict and "strict",
        settings.on_repeat == "last" and "only the last of repeats",
        settings.validate_observations and "validating observations",
        *(f"fault {kind}: {rate:g}" for kind, rate in settings.fault_rates.items()),
    ]
    return " · ".join(word for word in words if isinstance(word, str))
