"""NeMo Gym's rollouts: a Responses request, and one response whose `output` holds the whole episode."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from replay_service.agents.common.chatlog import ChatLog, once_each, with_tokens
from replay_service.agents.common.reader import Errored, Reader
from replay_service.agents.common.values import decoded, dig, first_of, id_of, reward_of, tools_of
from replay_service.agents.profile import Profile
from replay_service.dialects import responses
from replay_service.dialects.base import objects
from replay_service.files.records import LogFile
from replay_service.trajectory import Message, Trajectory, Turn, Usage

Item = dict[str, Any]

_SAMPLED = ("prompt_token_ids", "generation_token_ids", "generation_log_probs")
_ROLES = ("system", "developer", "user", "assistant")


def _read(file: LogFile) -> Iterator[Trajectory | Errored]:
    warn = once_each(file)
    for row in file.records():
        request, response = decoded(row["responses_create_params"]), decoded(row.get("response")) or {}
        log = _episode(request, response, warn)
        run = Trajectory(
            log.turns,
            instance_id=id_of(first_of(row, "instance_id", "_ng_task_index", "task_idx")),
            model=response.get("model") or request.get("model"),
            reward=reward_of(row.get("reward")),
            trailing=log.trailing,
        )
        error = response.get("error")
        yield Errored(run, str(dig(error, "code") or error)[:200]) if error else run


def _episode(request: dict[str, Any], response: dict[str, Any], warn: Callable[[str], None]) -> ChatLog:
    log = ChatLog(tools_of(request.get("tools")), warn)
    if request.get("instructions"):
        log.add(Message("system", request["instructions"]))
    if isinstance(request["input"], str):
        log.add(Message("user", request["input"]))
    else:
        log.add(*responses.read_items(_items(request["input"])))
    listed = response.get("output")
    if not (isinstance(listed, list) and listed and isinstance(listed[0], list)):
        _take_output(log, _items(listed), response)
        return log
    # Transitions: the whole history after each step, in which older observations may be hidden.
    before = [] if isinstance(request["input"], str) else _items(request["input"])
    response = response if len(listed) == 1 else {**response, "usage": None}
    system = log.messages[: bool(request.get("instructions"))]
    for number, state in enumerate(map(_items, listed), 1):
        known = _known_items(state, before)
        log.messages = [*system, *responses.read_items(state[:known])]
        _take_output(log, state[known:], response if number == len(listed) else {})
        before = state
    return log


def _known_items(state: list[Item], before: list[Item]) -> int:
    """How many of a transition's items came before its own reply."""
    if _replies_in(state[: len(before)]) == _replies_in(before):
        return len(before)
    from_model = [False, *map(responses.is_model_item, state)]
    return max((n for n in range(len(state)) if from_model[n + 1] and not from_model[n]), default=len(state))


def _replies_in(items: list[Item]) -> list[Message]:
    return responses.read_items(list(filter(responses.is_model_item, items)))


def _take_output(log: ChatLog, output: list[Item], response: dict[str, Any]) -> None:
    groups = [(from_model, list(items)) for from_model, items in groupby(output, responses.is_model_item)]
    replies = [items for from_model, items in groups if from_model]
    for from_model, items in groups:
        if not from_model:
            log.add(*responses.read_items(items))
            continue
        # The response's own fields are the last call's. Its usage is that or the sum, by release.
        last = (
            responses.read_reply({**response, "output": items, "id": None})
            if response and items is replies[-1]
            else None
        )
        turn = last or Turn(responses.read_parts(items))
        turn = with_tokens(turn, *map(items[-1].get, _SAMPLED))
        log.report(log.reply(replace(turn, usage=(turn.usage if len(replies) == 1 else None) or _counted(items))))


def _items(listed: Any) -> list[Item]:
    items = objects({"items": listed}, "items")
    for item in items:
        if item.get("role") not in (None, *_ROLES):
            raise ValueError(f"the role {item['role']!r:.40} is none of {', '.join(_ROLES)}")
        if item.get("role") and item.get("type") not in (None, "message"):
            raise ValueError(f"an item with a role has the type {item['type']!r:.40}, and not 'message'")
    return [{field: value for field, value in item.items() if value is not None} for item in items]


def _counted(items: list[dict[str, Any]]) -> Usage | None:
    """Rollouts for training have each call's token ids on its last item."""
    generated = items[-1].get("generation_token_ids")
    return Usage(len(items[-1].get("prompt_token_ids") or ()), len(generated)) if generated else None


PROFILE = Profile(
    name="nemo-gym",
    hosts_agents=True,
    readers=(
        Reader(
            name="nemo-gym",
            recognises=lambda record: bool(record.get("responses_create_params")) and "response" in record,
            read=_read,
            marks=rb'"responses_create_params"\s*:',
        ),
    ),
)
