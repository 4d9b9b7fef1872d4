"""OpenHands event lists of before the SDK, and an evaluation's `output.jsonl`, whose rows hold either kind."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from replay_service.agents.common.chatlog import ChatLog, once_each, turn_of_response
from replay_service.agents.common.reader import Reader, rows_of
from replay_service.agents.common.values import decoded, decoded_or_text, dig, id_of, number_of, timing_of, tools_of
from replay_service.agents.openhands import sdk
from replay_service.dialects.base import objects
from replay_service.files.records import LogFile
from replay_service.trajectory import Message, Text, Trajectory, Turn

_NOT_FROM_THE_MODEL = ("change_agent_state", "condensation_request", "null", "recall", "finish")
_PLAIN_ACTIONS = ("initialize", "system", "message", "condensation", *_NOT_FROM_THE_MODEL)
_ID_OF_PARSED_CALL = re.compile(r"toolu_\d{1,4}")  # what OpenHands names a call that it found in text


class _EventHistory:
    def __init__(self, metrics: Any, warn: Callable[[str], None]) -> None:
        self.log = ChatLog(warn=warn)
        self.model: str | None = None
        self._latencies = sdk.by_response([metrics], "response_latencies")
        self._event_ids: list[int] = []  # of each message in the history
        self._response_id: str | None = None
        self._calls_to_come: list[str] = []

    def take(self, event: dict[str, Any]) -> None:
        if event.get("action"):
            self._take_action(event, event.get("args") or {})
        else:
            self._take_observation(event)
        self._event_ids += [event.get("id", 0)] * (len(self.log.messages) - len(self._event_ids))

    def _take_action(self, event: dict[str, Any], arguments: dict[str, Any]) -> None:
        action = event["action"]
        if metadata := event.get("tool_call_metadata"):
            self._take_response(metadata["model_response"], metadata.get("tool_call_id"))
        elif action == "system":
            self.log.tools = tools_of(arguments.get("tools"))
            self.log.add(Message("system", arguments["content"]))
        elif action == "condensation":
            self._condense(arguments)
        elif event["source"] != "agent":
            if action == "message":
                self.log.add(Message("user", arguments["content"]))
        elif action == "message":
            self.log.reply(Turn((Text(arguments["content"]),)))
        elif action not in _NOT_FROM_THE_MODEL:
            raise ValueError(f"event {event.get('id')} ({action}) does not hold the model's reply")

    def _take_response(self, response: dict[str, Any], call_id: str | None) -> None:
        """Each call of a reply is an event of its own, and each repeats the whole response."""
        if response.get("id") != self._response_id or call_id not in self._calls_to_come:
            if (turn := turn_of_response(response)) is None:
                raise ValueError(f"the response {response.get('id')} holds no reply")
            from_text = any(_ID_OF_PARSED_CALL.fullmatch(call.id) for call in turn.calls)
            timing = timing_of(duration=number_of(dig(next(self._latencies[response.get("id")], None), "latency")))
            self.log.reply(replace(turn, rebuilt=turn.rebuilt or from_text, timing=timing))
            self.log.report(turn, response["choices"][0]["message"])
            self.model = self.model or response.get("model")
            self._response_id, self._calls_to_come = response.get("id"), [call.id for call in turn.calls]
        if call_id in self._calls_to_come:
            self._calls_to_come.remove(call_id)

    def _take_observation(self, event: dict[str, Any]) -> None:
        failed = event["observation"] == "error"
        if call_id := dig(event, "tool_call_metadata", "tool_call_id"):
            shell = dig(event, "extras", "metadata") or {}
            content = dig(event, "extras", "formatted_output_and_error") or event.get("content") or ""
            text = (shell.get("prefix") or "") + content + (shell.get("suffix") or "")
            code = shell.get("exit_code", dig(event, "extras", "exit_code"))
            still_running = code == -1
            self.log.add(Message("tool", text, (), call_id, failed or None, None if still_running else code))
        elif failed:  # about a reply that the agent refused, and did not log
            self.log.add(Message("user", event["content"]))

    def _condense(self, arguments: dict[str, Any]) -> None:
        first, last = arguments.get("forgotten_events_start_id"), arguments.get("forgotten_events_end_id")
        forgotten = arguments.get("forgotten_event_ids") or (range(first, last + 1) if first and last else ())
        # -1: an earlier summary, which this one replaces.
        history = list(zip(self._event_ids, self.log.messages, strict=True))
        gone = [position for position, (id_, _) in enumerate(history) if id_ in forgotten or id_ == -1]
        kept = [item for position, item in enumerate(history) if position not in gone]
        if arguments.get("summary"):
            kept.insert(gone[0] if gone else len(kept), (-1, Message("user", arguments["summary"])))
        self._event_ids, self.log.messages = [id_ for id_, _ in kept], [message for _, message in kept]


def _trajectory(row: dict[str, Any], warn: Callable[[str], None]) -> Trajectory:
    row = {**row, **{name: decoded_or_text(row.get(name)) for name in ("metrics", "metadata", "report")}}
    events = objects({"history": decoded(row.get("history"))}, "history")
    run = sdk.run_of(events, row, warn) if events and sdk.is_event(events[0]) else _run_of(events, row, warn)
    return replace(run, instance_id=id_of(row.get("instance_id")), reward=number_of(dig(row, "report", "resolved")))


def _run_of(events: list[dict[str, Any]], row: dict[str, Any], warn: Callable[[str], None]) -> Trajectory:
    run, events = _EventHistory(row.get("metrics"), warn), list(_with_sources(events, warn))
    # The event store keeps single events and pages of them in files of their own. Without a task they are no run.
    if any(event.get("action") == "message" and event.get("source") == "user" for event in events):
        for event in events:
            run.take(event)
    return Trajectory(
        run.log.turns,
        model=run.model or dig(row, "metadata", "llm_config", "model"),
        agent="openhands",
        trailing=run.log.trailing,
    )


def _with_sources(events: list[dict[str, Any]], warn: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    """An export may leave `source` out of the user's actions, or out of all."""
    names_agent = any(event.get("action") and event.get("source") == "agent" for event in events)
    is_agents_turn = False
    for event in events:
        if (action := event.get("action")) and not event.get("source"):
            if not (names_agent or action in _PLAIN_ACTIONS or event.get("tool_call_metadata")):
                warn(f"an action {action!r:.40} has no `source` and no model's reply, and is not served")
            waits = dig(event, "args", "wait_for_response") if action == "message" else None
            is_agents = is_agents_turn and not names_agent if waits is None else waits
            event = {**event, "source": "agent" if is_agents else "user"}
        if action in ("message", "finish"):
            is_agents_turn = action == "message" and event["source"] == "user"
        yield event


def _read(file: LogFile) -> Iterator[Trajectory]:
    warn = once_each(file)
    return (_trajectory(row, warn) for row in rows_of(file, "history", _is_event))


def _is_event(value: Any) -> bool:
    if dig(value, "source") is None:
        return isinstance(value, dict) and (
            value.keys() >= {"action", "args"} or value.keys() >= {"observation", "extras"}
        )
    return dig(value, "source") in ("user", "agent", "environment") and ("action" in value or "observation" in value)


def _recognises(record: dict[str, Any]) -> bool:
    history = decoded_or_text(record.get("history"))
    if isinstance(history, list) and history:
        return _is_event(history[0]) or sdk.is_event(history[0])
    return _is_event(record) or record.keys() >= {"history", "instance_id", "test_result"}


READER = Reader(name="openhands", recognises=_recognises, read=_read, marks=rb'"test_result"\s*:')
