"""Puts finished calls into the output file."""

import logging
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import msgspec
from msgspec.structs import replace

from replay_service import jsontext
from replay_service.agents import ANY_AGENT, declares_side_call, profile_of_request, session_of_request
from replay_service.dialects.base import Dialect, InvalidRequest
from replay_service.files.appender import Appender
from replay_service.files.history import completed
from replay_service.library.task import Markers
from replay_service.matching.outcome import Pin
from replay_service.recorder.secrets import scrubbed, secrets_of
from replay_service.recorder.sorter import FinishedCall, Sorter
from replay_service.settings import Settings
from replay_service.trajectory import Turn

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ObservedRequest:
    dialect: Dialect
    headers: Mapping[str, str]
    query: bytes
    pin: Pin
    body: bytes


class RecorderCounts(Protocol):
    def count(self, *series: str) -> None: ...
    def set_trajectories(self, count: int) -> None: ...


class RecordingFailed(Exception):
    pass


class Recorder:
    def __init__(self, path: Path, settings: Settings, metrics: RecorderCounts) -> None:
        self.failing = False  # the last write failed
        self._settings = settings
        self._metrics = metrics
        self._adding = threading.Lock()
        self._file = Appender(path, log.warning)
        self._sorter = Sorter(Markers(settings.task_pattern), self._file.append)
        try:
            for run_id, trajectory in self._file.resume():
                if run_id is not None:
                    self._sorter.restore(run_id, trajectory)
        except BaseException:
            self.close()
            raise
        self._count_trajectories()

    def add(self, observed: ObservedRequest, turn: Turn) -> None:
        """Raises RecordingFailed if the file cannot take the call."""
        try:
            with self._adding:
                self._sorter.add(self._call(observed, turn))
        except (InvalidRequest, RecursionError) as error:
            self.report_unreadable("request", error)
        except OSError as error:
            self.failing = True
            self._metrics.count("record_failures")
            message = f"cannot record to {self._file.path}: {error.strerror}"
            log.error(message)
            raise RecordingFailed(message) from None
        else:
            self.failing = False
            self._count_trajectories()

    def report_unreadable(self, what: str, error: Exception) -> None:
        self._metrics.count("record_failures")
        cause = str(error) if isinstance(error, InvalidRequest) else type(error).__name__  # others may quote the text
        log.error(
            "a call was relayed but not recorded: its %s cannot be read", what, extra={"fields": {"cause": cause}}
        )

    def close(self) -> None:
        self._file.close()

    def _count_trajectories(self) -> None:
        if not self._settings.paths:
            self._metrics.set_trajectories(len(self._sorter))

    def _call(self, observed: ObservedRequest, turn: Turn) -> FinishedCall:
        headers, pin, body = observed.headers, observed.pin, observed.body
        configured = self._settings.api_key, self._settings.upstream_api_key
        secrets = secrets_of(headers, observed.query, configured)
        if _holds_any(body, secrets):
            body = jsontext.dumps(scrubbed(jsontext.loads(body), secrets))
        if _holds_any(jsontext.dumps_struct(turn), secrets):
            turn = replace(msgspec.convert(scrubbed(msgspec.to_builtins(turn), secrets), Turn), rebuilt=True)
            log.warning("a reply quotes an API key, which is left out of the recording")
        request = observed.dialect.parse(body)
        if any(not call.id for call in turn.calls):
            turn = replace(completed(turn, request.conversation.assistant_turns), rebuilt=True)
        session = session_of_request(headers) or ""
        scope = f"{session}/{pin.run}/{pin.attempt}" if session or pin.run or pin.attempt is not None else ""
        profile = profile_of_request(headers)
        agent = None if profile is ANY_AGENT else profile.name
        conversation = replace(request.conversation, declared_side=declares_side_call(headers))
        return FinishedCall(conversation, turn, request.tools(), pin.instance, scope, request.model, agent)


def _holds_any(data: bytes, secrets: list[str]) -> bool:
    return any(jsontext.dumps(secret)[1:-1] in data for secret in secrets)
