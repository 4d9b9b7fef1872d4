"""Puts finished calls into the output file."""

import logging
from pathlib import Path

import msgspec
from msgspec.structs import replace

from replay_service import jsontext
from replay_service.dialects.base import Dialect, InvalidRequest
from replay_service.formats.appender import Appender
from replay_service.formats.history import completed
from replay_service.matching.sorter import Call, Sorter
from replay_service.matching.task import Markers
from replay_service.server.credentials import scrubbed, secrets_of
from replay_service.server.exchange import Exchange
from replay_service.server.metrics import Metrics
from replay_service.server.settings import Settings
from replay_service.trajectory import Turn

log = logging.getLogger(__name__)

_AGENTS = {"pi/": "pi", "claude-cli/": "claude-code", "codex": "codex", "opencode/": "opencode"}
_SESSION_HEADERS = ("x-session-id", "x-claude-code-session-id", "session-id")


class RecordingFailed(Exception):
    pass


class Recorder:
    def __init__(self, path: Path, settings: Settings, metrics: Metrics) -> None:
        self.failing = False  # the last write failed
        self._settings = settings
        self._metrics = metrics
        self._file = Appender(path, log.warning)
        self._sorter = Sorter(Markers(settings.selection.pattern), self._file.append)
        try:
            for run_id, trajectory in self._file.resume():
                if run_id is not None:
                    self._sorter.restore(run_id, trajectory)
        except BaseException:
            self.close()
            raise
        self._count_trajectories()

    def add(self, exchange: Exchange, dialect: Dialect, body: bytes, turn: Turn) -> None:
        """Raises RecordingFailed if the file cannot take the call."""
        try:
            self._sorter.add(self._call(exchange, dialect, body, turn))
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

    def _call(self, exchange: Exchange, dialect: Dialect, body: bytes, turn: Turn) -> Call:
        headers, pin = exchange.headers, exchange.pin()
        configured = self._settings.api_key, self._settings.upstream_api_key
        secrets = secrets_of(headers, exchange.scope["query_string"], configured)
        if _holds_any(body, secrets):
            body = jsontext.dumps(scrubbed(jsontext.loads(body), secrets))
        if _holds_any(jsontext.dumps_struct(turn), secrets):
            turn = replace(msgspec.convert(scrubbed(msgspec.to_builtins(turn), secrets), Turn), rebuilt=True)
            log.warning("a reply quotes an API key, which is left out of the recording")
        request = dialect.parse(body, headers)
        if any(not call.id for call in turn.calls):
            turn = replace(completed(turn, request.conversation.assistant_turns), rebuilt=True)
        session = next(filter(None, map(headers.get, _SESSION_HEADERS)), "")
        scope = f"{session}/{pin.run}/{pin.attempt}" if session or pin.run or pin.attempt is not None else ""
        agent = next((name for start, name in _AGENTS.items() if headers.get("user-agent", "").startswith(start)), None)
        return Call(request.conversation, turn, request.tools(), pin.instance, scope, request.model, agent)


def _holds_any(data: bytes, secrets: list[str]) -> bool:
    return any(jsontext.dumps(secret)[1:-1] in data for secret in secrets)
