"""Replays recordings in a test, and fails it on a miss. With a mode, it also records them."""

import dataclasses
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import httpx

from replay_service.dialects import DIALECTS
from replay_service.errors import UserError
from replay_service.process.environment import overrides, pointing_at
from replay_service.process.service import ServiceProcess, running_service
from replay_service.recorder.takes import OPEN_TAKES, RecordMode, Take
from replay_service.settings import OPTIONS, Settings, as_arguments, options_of

__all__ = ["Replay", "replaying"]

_MOST_LISTED = 10
_UPSTREAM_OPTIONS = ("upstream", "upstream_api_key", "upstream_proxy")
_RECORDING_GRACE_SECONDS = 3  # for the closing events of a stream that the agent has stopped reading
_KEY_ADVICE = "`service.api_key` is a placeholder: let the agent keep its real key, or give upstream_api_key="


class Replay:
    """A running service. `replaying` makes it."""

    def __init__(
        self, service: ServiceProcess, api_key: str | None, checked: Mapping[str, str], take: Take | None = None
    ) -> None:
        self._service, self._checked, self._take = service, checked, take
        self.path = take.path if take else None  # the test's own recording
        self.is_recording = bool(take and take.records)
        self._needs_real_keys = bool(take and take.records and not api_key and not take.settings.upstream_api_key)
        self.url = service.url  # for Anthropic's SDK
        self.base_url = f"{service.url}/v1"  # for OpenAI's
        self.api_key = api_key or "replay"

    @property
    def environment(self) -> dict[str, str]:
        """The variables that point an agent here and at no real provider. While recording, it keeps its real keys."""
        if not self._needs_real_keys:
            return overrides(self.url, self.api_key)
        variables = pointing_at(self.url, self.api_key)
        for vendor in [dialect.vendor for dialect in DIALECTS]:
            names = *vendor.key_variables, *vendor.overriding_variables
            if real := {name: os.environ[name] for name in names if os.environ.get(name)}:
                variables = {name: value for name, value in variables.items() if name not in names} | real
        return variables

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
            if self.is_recording:
                self._check_recording()
        except httpx.HTTPError:
            log = self._service.log()[-2000:]
            raise AssertionError(f"the replay service is no longer running\n{log}".strip()) from None
        if found := [f"{plural}: {count}" for plural, count in counts.items() if count]:
            incidents = list(self._incidents())[:_MOST_LISTED]
            if self._take:
                incidents.append(f"If the change is meant, record {self._take.path} again: --replay-record all")
            raise AssertionError("\n  ".join([f"the run left its recording ({', '.join(found)})", *incidents]))

    def _check_recording(self) -> None:
        __tracebackhide__ = True
        lost, errors = (int(self._service.metric(f"replay_{n}_total")) for n in ("record_failures", "upstream_errors"))
        only_errors = errors and errors >= self._service.metric("replay_requests_total", outcome="forwarded")
        if lost or only_errors:
            causes = dict.fromkeys(self._service.logged("cause", "a call was relayed but not recorded"))
            advice = [_KEY_ADVICE] if any(" 401" in cause for cause in causes) else []
            headline = f"calls that were not recorded: {lost}" if lost else "the upstream answered only with errors"
            raise AssertionError("\n  ".join([headline, *causes, *advice]))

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
    record: RecordMode | None = None,
    **options: object,
) -> Iterator[Replay]:
    """Serve `paths`, or the demo, on a free port. Leaving the block raises AssertionError if a call missed.

    `options` are those of `serve`: `inter_token_time=5`, `validate_observations=True`, `task=["django*"]`.

    `record` says when the one path is recorded from `upstream=URL`: `once` if it is missing, `new` for the calls that
    miss, `all` afresh, `none` never. The file is written only if the block ends without an error.
    """
    __tracebackhide__ = True
    options = {name: value for name, value in {**options, "api_key": api_key}.items() if value is not None}
    take = None
    if record is not None:
        options = {"strict": True, "on_repeat": "next", **options}
        take = _take_for(paths, record, options)
    if take and take.records:
        with _recording(take, options, fail_on_divergence) as replay:
            yield replay
        return
    if take:
        options = {name: value for name, value in options.items() if name not in (*_UPSTREAM_OPTIONS, "keep_timing")}
    strict = bool(options.get("strict"))
    checks = [
        ("miss", "misses", fail_on_miss),
        ("divergence", "divergences", fail_on_divergence or strict),
        ("drift", "drifts", strict),
    ]
    checked = {event: plural for event, plural, wanted in checks if wanted}
    with _checked_service("serve", paths, options, checked, take) as replay:
        yield replay


def _take_for(paths: Sequence[str | os.PathLike[str]], mode: str, options: Mapping[str, object]) -> Take:
    if len(paths) != 1:
        raise UserError("record= needs one path. Only the `replay` fixture can name the file after the test")
    forwarding = {name for name in ("on_miss", "on_divergence") if options.get(name) == "forward"}
    if clashing := forwarding | (options.keys() & {"live_from", "output"}):
        raise UserError(f"{min(clashing)}= does not go with record=, which decides what reaches the upstream")
    settings = Settings.of(**options)
    keep_timing = settings.keep_timing or settings.timing == "recorded"
    return Take(Path(paths[0]), mode, dataclasses.replace(settings, keep_timing=keep_timing))


@contextmanager
def _recording(take: Take, options: Mapping[str, object], fail_on_divergence: bool) -> Iterator[Replay]:
    __tracebackhide__ = True
    command, paths = ("serve", [take.path]) if take.replays else ("record", [])
    with tempfile.TemporaryDirectory(prefix="replay-service-") as folder:
        draft = Path(folder, "draft.jsonl")
        options = {
            "shutdown_grace": _RECORDING_GRACE_SECONDS,
            **options,
            **({"on_divergence": "forward"} if fail_on_divergence else {}),
            "on_miss": "forward",
            "workers": 1,
            "output": draft,
        }
        taken = {declared.name for declared in options_of(command)} - {"readable"}
        OPEN_TAKES.add(take)
        try:
            with _checked_service(command, paths, {n: options[n] for n in options if n in taken}, {}, take) as replay:
                yield replay
        finally:
            OPEN_TAKES.discard(take)
        if not take.is_spoiled:
            take.save(draft)


@contextmanager
def _checked_service(
    command: str,
    paths: Sequence[str | os.PathLike[str]],
    options: Mapping[str, object],
    checked: Mapping[str, str],
    take: Take | None,
) -> Iterator[Replay]:
    __tracebackhide__ = True
    secret = {name: declared.variable for name, declared in OPTIONS.items() if declared.option.secret}
    keys = {variable: str(options[name]) for name, variable in secret.items() if options.get(name)}
    shown = {"shutdown_grace": 0, **{n: value for n, value in options.items() if n not in secret}, "log_format": "json"}
    with running_service([command, *as_arguments(shown), "--", *paths], keys, guarded=True) as service:
        replay = Replay(service, keys.get(secret["api_key"]), checked, take)
        try:
            yield replay
        except Exception as error:
            try:
                replay.check()
            except AssertionError as cause:  # likely what made the agent fail
                error.add_note(str(cause))
            raise
        replay.check()
