"""Puts finished calls into the output file."""

import dataclasses
import logging
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from replay_service import jsontext
from replay_service.agents import session_of_request
from replay_service.catalog.keys import Keys
from replay_service.dialects import other_routes
from replay_service.dialects.base import CallUrl, Dialect, InvalidRequest, Request
from replay_service.files import recording
from replay_service.files.appender import Appender
from replay_service.files.records import quietly
from replay_service.matching.query import Pin, Query
from replay_service.recorder.redaction import redacted_body, redacted_path, redacted_query, redacted_reply
from replay_service.recorder.redactor import Redactor
from replay_service.recorder.replies import NoTurn
from replay_service.recorder.sorter import Sorter
from replay_service.recorder.tidying import tidied
from replay_service.secrets import Secrets
from replay_service.settings import Settings
from replay_service.trajectory import OTHER_API, Turn

log = logging.getLogger(__name__)

_MOST_REMEMBERED_READS = 10_000


@dataclass(slots=True, kw_only=True)
class ObservedRequest:
    method: str
    route: str
    url: CallUrl
    dialect: Dialect | None  # where it is a model call
    headers: Mapping[str, str]
    pin: Pin
    body: bytes

    def as_model_call(self) -> Request:
        """Raises InvalidRequest."""
        if self.dialect is None:
            raise InvalidRequest("this route is no model call")
        return self.dialect.parse(self.body, self.url)

    def as_other_route(self) -> Request:
        return other_routes.parse(self.method, self.route, self.url.query, self.headers, self.body)

    def redacted(self, redactor: Redactor) -> "ObservedRequest":
        """In all of it that a recording keeps."""
        url, pin = self.url, self.pin
        query = redacted_query(url.query.decode("latin-1"), redactor).encode("latin-1")
        return dataclasses.replace(
            self,
            route=redacted_path(self.route, redactor),
            url=CallUrl(url.model and redactor.name(url.model), url.action, query),
            pin=replace(pin, instance=pin.instance and redactor.name(pin.instance)),
            body=redacted_body(self.body, redactor),
        )


class RecorderCounts(Protocol):
    def count(self, *series: str) -> None: ...
    def set_trajectories(self, count: int) -> None: ...


class RecordingFailed(Exception):
    pass


class Recorder:
    def __init__(self, path: Path, settings: Settings, metrics: RecorderCounts) -> None:
        self.failing = False  # the last write failed
        self.causes: dict[str, None] = {}  # why calls were not recorded. There are only a few such texts
        self._settings, self._metrics, self._secrets = settings, metrics, Secrets.of(settings)
        self._adding = threading.Lock()
        self._reads: dict[tuple[Pin, str, bytes], str] = {}  # a hash of the last reply to each GET
        self._keys = Keys(settings)
        self._file = Appender(path, log.warning)
        try:
            self._sorter = Sorter(self._keys, self._file.append)
            for run_id, trajectory in self._file.resume():
                if recording.was_numbered(trajectory.scope):
                    trajectory = replace(trajectory, scope=None)
                if run_id is not None and trajectory.turns:
                    self._sorter.restore(run_id, trajectory)
        except BaseException:
            self._file.close()
            raise
        self._count_trajectories()

    def add(self, observed: ObservedRequest, turn: Turn) -> None:
        """Raises RecordingFailed if the file cannot take the call."""
        for _ in self.adding(observed, turn):
            pass

    def adding(self, observed: ObservedRequest, turn: Turn) -> Iterator[None]:
        """As `add`, in short steps."""
        if observed.dialect and turn.unread and turn.wire and turn.wire.status < 300 and not turn.is_error:
            log.warning("a reply holds no finished turn, so it is recorded as it came, and serves only its own API")
        try:
            with self._adding:
                if self._is_known_read(observed, turn):
                    return
                query, turn = self._without_secrets(observed, turn)
            yield
            with self._adding:
                self._sorter.add(query, turn, _scope_of(observed))
        except (InvalidRequest, RecursionError) as error:
            self.report(NoTurn(f"its request cannot be read: {type(error).__name__}"))
        except OSError as error:
            self.failing = True
            self._reads.clear()
            self._metrics.count("record_failures")
            message = f"cannot record to {self._file.path}: {error.strerror}"
            log.error(message)
            self.causes[message] = None
            raise RecordingFailed(message) from None
        else:
            self.failing = False
            self._count_trajectories()

    def report(self, reason: NoTurn) -> None:
        self._metrics.count("upstream_errors" if reason.is_upstream_error else "record_failures")
        self.causes[str(reason)] = None
        level = logging.WARNING if reason.is_upstream_error else logging.ERROR
        log.log(level, "a call was relayed but not recorded", extra={"fields": {"cause": str(reason)}})

    def close(self) -> None:
        """Until now the file has been lines, which survive a kill. A readable one that was continued loses no times."""
        settings, path = self._settings, self._file.path
        try:
            if (settings.readable or self._file.was_readable) and self._sorter.trajectories and not self.failing:
                settings = dataclasses.replace(settings, keep_timing=settings.keep_timing or not settings.readable)
                runs = (run for _, run in recording.read_with_ids(quietly(path)))
                recording.write_readable(path, tidied(runs, settings), "own")
        finally:
            self._file.close()

    def _count_trajectories(self) -> None:
        if not self._settings.paths:
            self._metrics.set_trajectories(self._sorter.trajectories)

    def _is_known_read(self, observed: ObservedRequest, turn: Turn) -> bool:
        """Every agent that starts may fetch the same list of models."""
        if observed.method != "GET":
            return False
        if len(self._reads) > _MOST_REMEMBERED_READS:
            self._reads.clear()
        key, reply = (
            (observed.pin, observed.route, observed.url.query),
            jsontext.short_hash(jsontext.dumps_struct(turn.wire)),
        )
        is_known, self._reads[key] = self._reads.get(key) == reply, reply
        return is_known

    def _without_secrets(self, observed: ObservedRequest, turn: Turn) -> tuple[Query, Turn]:
        secrets = self._secrets.with_call(observed.headers, observed.url.query)
        redactor, body, parts = Redactor(secrets), observed.body, turn.parts
        observed = observed.redacted(redactor)
        turn = redacted_reply(turn, secrets, in_request=observed.body is not body)
        if turn.parts != parts and not secrets.patterns:
            log.warning("a reply quotes a key, so a replay will say [redacted] there. --keep-keys keeps a fake one")
        try:
            request = observed.as_model_call()
        except InvalidRequest:  # the upstream has answered it all the same, so it is kept whole
            request = observed.as_other_route()
            turn = Turn((), timing=turn.timing, wire=turn.wire and replace(turn.wire, api=OTHER_API), unread=True)
        return Query(request, observed.pin, observed.headers, self._keys), turn


def _scope_of(observed: ObservedRequest) -> str | None:
    """Equal for the calls of one run, where the client tells. It is a hash, since no header is stored."""
    session, run = session_of_request(observed.headers), observed.pin.run
    if session is None and run is None:
        return None
    return f"{'session' if session else 'run'}:{jsontext.short_hash([session, run])}"
