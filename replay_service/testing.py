"""Replays recordings in a test, and fails it on a miss."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import httpx

from replay_service.process.environment import pointing_at
from replay_service.process.service import ServiceProcess, running_service
from replay_service.settings import OPTIONS, as_arguments

__all__ = ["Replay", "replaying"]

_MOST_LISTED = 10


class Replay:
    """A running service. `replaying` makes it."""

    def __init__(self, service: ServiceProcess, api_key: str, checked: Mapping[str, str]) -> None:
        self._service, self._checked = service, checked
        self.url = service.url  # for Anthropic's SDK
        self.base_url = f"{service.url}/v1"  # for OpenAI's
        self.api_key = api_key

    @property
    def environment(self) -> dict[str, str]:
        """The variables that point an agent here."""
        return pointing_at(self.url, self.api_key)

    @property
    def calls(self) -> int:
        return int(self._service.metric("replay_requests_total"))

    @property
    def misses(self) -> int:
        return int(self._service.metric("replay_misses_total"))

    @property
    def divergences(self) -> int:
        return int(self._service.metric("replay_divergences_total"))

    @property
    def drifts(self) -> int:
        return int(self._service.metric("replay_drift_total"))

    def check(self) -> None:
        """Raise AssertionError now for what would raise it at the end."""
        __tracebackhide__ = True
        try:
            counts = {plural: getattr(self, plural) for plural in self._checked.values()}
        except httpx.HTTPError:
            log = self._service.log()[-2000:] if self._service.log_path.exists() else ""
            raise AssertionError(f"the replay service is no longer running\n{log}".strip()) from None
        if found := [f"{plural}: {count}" for plural, count in counts.items() if count]:
            incidents = list(self._incidents())[:_MOST_LISTED]
            raise AssertionError("\n  ".join([f"the run left its recording ({', '.join(found)})", *incidents]))

    def _incidents(self) -> Iterator[str]:
        """The oldest first: later ones often follow from it."""
        response = httpx.get(f"{self.url}/incidents", headers={b"x-api-key": self.api_key.encode()}, trust_env=False)
        for incident in reversed(response.raise_for_status().json()):
            if incident["outcome"] in self._checked:
                headline = "{outcome} ({reason}) for {instance!r} at turn {turn}: {cause}".format_map(incident)
                yield "\n    ".join([headline, *filter(None, incident["difference"].split("\n"))])


@contextmanager
def replaying(
    *paths: str | os.PathLike[str],
    fail_on_miss: bool = True,
    fail_on_divergence: bool = False,
    api_key: str | None = None,
    **options: object,
) -> Iterator[Replay]:
    """Serve `paths`, or the demo, on a free port. Leaving the block raises AssertionError if a call missed.

    `options` are those of `serve`: `inter_token_time=5`, `validate_observations=True`, `task=["django*"]`.
    """
    __tracebackhide__ = True
    options["api_key"] = api_key
    keys = {declared.variable: options.pop(name, None) for name, declared in OPTIONS.items() if declared.option.secret}
    arguments = ["serve", *as_arguments({"shutdown_grace": 0, **options, "log_format": "json"}), "--", *paths]
    strict = bool(options.get("strict"))
    checks = [
        ("miss", "misses", fail_on_miss),
        ("divergence", "divergences", fail_on_divergence or strict),
        ("drift", "drifts", strict),
    ]
    with running_service(arguments, {name: str(key) for name, key in keys.items() if key}, guarded=True) as service:
        replay = Replay(service, api_key or "replay", {event: plural for event, plural, wanted in checks if wanted})
        try:
            yield replay
        except Exception as error:
            try:
                replay.check()
            except AssertionError as cause:  # likely what made the agent fail
                error.add_note(str(cause))
            raise
        replay.check()
