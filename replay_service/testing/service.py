"""One test's service: how it is set up, and what fails the test."""

import dataclasses
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from starlette.types import ASGIApp, Receive, Scope, Send

from replay_service import jsontext
from replay_service.dialects import DIALECTS
from replay_service.errors import UserError
from replay_service.matching.explaining import Incident
from replay_service.matching.ledger import Ledger
from replay_service.pacing.scheduler import LoopClock
from replay_service.process.environment import overrides, pointing_at
from replay_service.recorder.takes import OPEN_TAKES, RecordMode, Take
from replay_service.secrets import Secrets
from replay_service.server.access import Access, check_listening
from replay_service.server.address import address_of
from replay_service.server.calls import CallHandler
from replay_service.server.exchange import BODY_WATCHER
from replay_service.server.service import Service, Worker
from replay_service.settings import Settings, demo_path
from replay_service.testing import failures, upstreams
from replay_service.testing.guard import Guard, place_of
from replay_service.testing.listener import Listener, refusal

Moment = Literal["during", "returned", "end"]  # of a test. Once its function has returned, fixtures are torn down

_UPSTREAM_OPTIONS = ("upstream", "upstream_api_key", "upstream_proxy")
_KEY_ADVICE = "Is the real key in the environment? `service.api_key` is a placeholder, which needs upstream_api_key=."


@dataclasses.dataclass(frozen=True)
class _Checks:
    outcomes: Mapping[str, str]  # those that fail the test, and their counters on `Replay`
    play_all: bool


class Replay:
    """A running service. `replaying` makes it."""

    def __init__(self, listener: Listener, worker: Worker, checks: _Checks, guard: Guard, take: Take | None) -> None:
        self._listener, self._worker, self._checks, self._guard, self.take = listener, worker, checks, guard, take
        self._service, self._settings = worker.service, worker.service.settings
        self.path = take.path if take else None  # the test's own recording
        self.is_recording = bool(take and take.records)
        self.url = listener.url  # for Anthropic's SDK
        self.base_url = f"{listener.url}/v1"  # for OpenAI's
        self.api_key = self._settings.api_key or upstreams.PLACEHOLDER
        self._access, self._handler = Access(self._settings, listener.host), CallHandler(worker)
        self._bodies: list[bytes] = []
        self._calls_without_recording = 0
        self._is_running = True
        upstreams.remember_displaced(pointing_at(self.url, self.api_key))
        # A client may outlive its test, so in a replay it gets a stand-in that a later recording can trade for the key.
        self._keys = upstreams.users_keys() if take and not self._settings.api_key else {}

    @property
    def environment(self) -> dict[str, str]:
        """The variables that point an agent here and at no real provider. While recording, it keeps its real keys."""
        if self.is_recording and not (self._settings.api_key or self._settings.upstream_api_key):
            variables = upstreams.with_own_keys(self.url)
        else:
            variables = overrides(self.url, self.api_key) | {name: _stand_in(name) for name in self._keys}
        if not self.is_recording and variables["no_proxy"] != "*":  # through a proxy, the guard would see nothing
            hosts = sorted({host for host, _ in self._guard.places})
            variables |= dict.fromkeys(["no_proxy", "NO_PROXY"], ",".join([variables["no_proxy"], *hosts]))
        upstreams.remember_displaced(variables)
        return variables

    @property
    def requests(self) -> list[Any]:
        """The JSON body of each model call so far, in order of arrival."""
        return list(map(_decoded, self._bodies))

    @property
    def calls(self) -> int:
        return self._count("requests") + self._calls_without_recording

    @property
    def misses(self) -> int:
        return self._count("misses") + self._calls_without_recording

    @property
    def divergences(self) -> int:
        return self._count("divergences")

    @property
    def drifts(self) -> int:
        return self._count("drift")

    @contextmanager
    def running(self) -> Iterator[None]:
        """It answers at the listener's address, and is checked at the end."""
        __tracebackhide__ = True
        lifespan = AsyncExitStack()
        self._listener.run(lifespan.enter_async_context(self._worker.running()))
        self._listener.app = self._answer
        try:
            with self._guard:
                yield
        except Exception as error:
            if cause := self.problem("during"):  # likely what made the agent fail
                error.add_note(cause)
            raise
        else:
            self.check()
            if self.is_recording:
                self._listener.vacate()  # a call that is cut off now is lost, which fails the test
                self.check()
        finally:
            self._listener.vacate()
            self._is_running = False
            self._listener.run(lifespan.aclose())

    def check(self) -> None:
        """Raise AssertionError now for what would raise it at the end."""
        __tracebackhide__ = True
        if problem := self.problem("end"):
            raise AssertionError(problem)

    def problem(self, moment: Moment) -> str | None:
        """What fails the test. Before the end, some recorded calls may still be made."""
        if not self._is_running:
            return "the replay service is no longer running"
        if reached := self._guard.reached:
            return (
                f"the test tried to connect to {reached[0]}, past the replay service. Let its client take the "
                "base URL from the environment. If it is built at import time, add --replay-early"
            )
        if self.take and self._calls_without_recording:
            return self.take.why_missing()
        return (self.is_recording and self._recording_problem()) or self._replay_problem(moment)

    def _replay_problem(self, moment: Moment) -> str | None:
        counts = {plural: getattr(self, plural) for plural in self._checks.outcomes.values()}
        incidents = reversed(self._listener.run(self._incidents()))  # later ones often follow from the oldest
        lines = failures.of_incidents(each for each in incidents if each.outcome in self._checks.outcomes)
        if self._checks.play_all and (ledger := self._service.ledger):
            not_made = self._not_made(ledger, moment)
            counts |= {"invalid requests": len(ledger.refusals), "calls not made": len(not_made)}
            lines = failures.with_ledger(lines, ledger.refusals, not_made)
        found = ", ".join(f"{plural}: {count}" for plural, count in counts.items() if count)
        lines += [self.take.how_to_accept()] if self.take else []
        return "\n  ".join([f"the run left its recording ({found})", *lines]) if found else None

    def _recording_problem(self) -> str | None:
        """A file that lacks a call could not be replayed."""
        self._listener.wait_for_calls(self._settings.shutdown_grace)  # a stream that the client has left
        if causes := list(self._service.recorder.causes if self._service.recorder else ()):
            advice = [_KEY_ADVICE] if any(" 401" in cause for cause in causes) else []
            return "\n  ".join(["a call could not be recorded", *causes, *advice])
        if self._count("upstream_errors") >= max(1, self._count("requests", "forwarded")):
            return "the upstream answered only with errors\n  To test just that, write the file by hand."
        return None

    def _not_made(self, ledger: Ledger, moment: Moment) -> list[str]:
        catalog = self._service.catalog
        if not catalog or moment == "during" or (self.take and self.take.is_partial):
            return []
        due = [
            each for each in ledger.never_made(catalog) if moment == "end" or not catalog.reply(each.call).in_teardown
        ]
        return [failures.of_call_not_made(each, catalog, self._service.secrets) for each in due]

    def _count(self, name: str, last_label: str | None = None) -> int:
        counts = self._service.metrics.counts(name).items()
        return sum(count for labels, count in counts if last_label is None or labels[-1] == last_label)

    async def _incidents(self) -> list[Incident]:
        return self._worker.incidents()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[BODY_WATCHER] = self._bodies.append
        for name, key in self._keys.items() if self.is_recording else ():
            scope["headers"] = [
                (n, value.replace(_stand_in(name).encode(), key.encode())) for n, value in scope["headers"]
            ]
        if self.take and not (self.take.replays or self.take.records):
            self._calls_without_recording += 1
            await refusal(self.take.why_missing())(scope, receive, send)
        elif not address_of(scope).dialect and not address_of(scope).version:
            await self._whole_app(scope, receive, send)
        elif refused := self._access.refusal(scope, is_page=False):
            await self._handler.refuse(refused, scope, receive, send)
        else:
            await self._handler(scope, receive, send)

    @cached_property
    def _whole_app(self) -> ASGIApp:
        """With the pages. Importing FastAPI costs more than most tests do."""
        from replay_service.server.app import app_of

        return app_of(self._worker, listening_on=self._listener.host)


@contextmanager
def replaying(
    *paths: str | os.PathLike[str],
    fail_on_miss: bool = True,
    fail_on_divergence: bool = True,
    api_key: str | None = None,
    record: RecordMode | None = None,
    play_all: bool | None = None,
    **options: object,
) -> Iterator[Replay]:
    """Serve `paths`, or the demo, on a free port. Leaving the block raises AssertionError if a call missed or diverged.

    `options` are those of `serve`: `inter_token_time=5`, `fresh="dates"`, `task=["django*"]`.

    `record` says when the one path is recorded: `once` if it is missing, `new` for the calls that miss, `all` afresh,
    `none` never. The file is written only if the block ends without an error. With `record` or `play_all`, each
    recorded call must be made as often as it was recorded.
    """
    __tracebackhide__ = True
    own = {"fail_on_miss": fail_on_miss, "fail_on_divergence": fail_on_divergence, "play_all": play_all}
    with serving(paths, {**options, **own, "api_key": api_key, "record": record}) as replay:
        yield replay


@contextmanager
def serving(
    paths: Sequence[str | os.PathLike[str]],
    arguments: Mapping[str, object],
    listener: Listener | None = None,
    **of_take: Any,
) -> Iterator[Replay]:
    """As `replaying`, and at the address of `listener` if that is free."""
    __tracebackhide__ = True
    options = {name: value for name, value in arguments.items() if value is not None}
    mode = options.pop("record", None)
    if mode is not None:
        options = {"strict": True, **options}
    checks = _checks_in(options, plays_all=mode is not None and options.get("on_repeat") != "last")
    if (listener and listener.app) or options.keys() & {"host", "port"}:
        listener = None
    # Alone, `serve` gives the last reply on a route such as /embeddings. Here those too come in their order.
    options = {"port": 0, **({"on_repeat": "next"} if mode or checks.play_all else {}), **options, "workers": 1}
    with ExitStack() as outer:
        take = draft = None
        if mode is None:
            settings = Settings.of(tuple(map(Path, paths)) or (demo_path(),), **options)
            guard = Guard(() if settings.forwards else upstreams.guarded_places())
        else:
            take, by_api = _take_for(paths, str(mode), options, of_take)
            guard = Guard(upstreams.guarded_places(str(each.upstream) for each in by_api.values()))
            folder = Path(outer.enter_context(tempfile.TemporaryDirectory(prefix="replay-service-")))
            settings = _settings_for(take, folder, "divergence" in checks.outcomes)
            if take.records:
                checks, draft = _Checks({}, checks.play_all), settings.output
            OPEN_TAKES.add(take)
            outer.callback(OPEN_TAKES.discard, take)
        with ExitStack() as cleanup:
            listener = listener or cleanup.enter_context(closing(Listener(settings.host, settings.port)))
            check_listening(settings, listener.host)
            ledger = Ledger(is_exact=checks.play_all or draft is not None)
            service = dataclasses.replace(Service.load(settings, cleanup), ledger=ledger)
            worker = Worker.start(service, LoopClock(), cleanup)
            if take and worker.proxy:
                worker.proxy.record_for_test(by_api)
            replay = Replay(listener, worker, checks, guard, take)
            with replay.running():
                yield replay
        if take and draft and not take.is_spoiled:
            take.save(draft)


def _checks_in(options: dict[str, object], plays_all: bool) -> _Checks:
    """Takes our own arguments out of `options`."""
    strict, play_all = bool(options.get("strict")), bool(options.pop("play_all", plays_all))
    if play_all and options.get("on_repeat") == "last":
        raise UserError('on_repeat="last" does not go with play_all, which plays each reply in its turn')
    wanted = {
        ("miss", "misses"): options.pop("fail_on_miss", True),
        ("divergence", "divergences"): options.pop("fail_on_divergence", True) or strict,
        ("drift", "drifts"): strict,
    }
    return _Checks(dict(pair for pair, is_wanted in wanted.items() if is_wanted), play_all)


def _take_for(
    paths: Sequence[str | os.PathLike[str]], mode: str, options: dict[str, object], of_take: Mapping[str, Any]
) -> tuple[Take, dict[str, Settings]]:
    """With the settings for each API's upstream."""
    if len(paths) != 1:
        raise UserError("record= needs one path. Only pytest's marker and fixture can name the file after the test")
    forwarding = {name for name in ("on_miss", "on_divergence") if options.get(name) == "forward"}
    if clashing := forwarding | (options.keys() & {"live_from", "output"}):
        raise UserError(f"{min(clashing)}= does not go with record=, which decides what reaches the upstream")
    named = upstreams.named_upstreams(options.pop("upstream", None))
    settings = Settings.of(**options)
    if settings.upstream_api_key and len(set(map(place_of, named.values()))) != 1:
        raise UserError("upstream_api_key= needs one upstream= that the key is for")
    by_api = {
        api: dataclasses.replace(
            settings, upstream=url, upstream_api_key=settings.upstream_api_key if api in named else None
        )
        for api, url in (upstreams.default_upstreams() | named).items()
    }
    keys_in_urls = {key for url in named.values() for key in Secrets.of(Settings(upstream=url)).keys if key in url}
    settings = dataclasses.replace(
        settings,
        upstream=by_api[DIALECTS[0].name].upstream,
        keep_timing=settings.keep_timing or settings.timing == "recorded",
        redact=(*settings.redact, *map(re.escape, sorted(keys_in_urls))),
    )
    return Take(Path(paths[0]), mode, settings, **of_take), by_api


def _settings_for(take: Take, folder: Path, fails_on_divergence: bool) -> Settings:
    changes: dict[str, Any] = {"paths": (take.to_replay(folder),) if take.replays else (), "readable": False}
    if take.records:
        changes |= {"on_miss": "forward", "output": folder / "draft.jsonl"}
        changes |= {"on_divergence": "forward"} if fails_on_divergence else {}
    else:
        changes |= dict.fromkeys(_UPSTREAM_OPTIONS)
    return dataclasses.replace(take.settings, **changes)


def _stand_in(variable: str) -> str:
    return f"replay-for-{variable}"


def _decoded(body: bytes) -> Any:
    try:
        return jsontext.loads(body)
    except ValueError:
        return body
