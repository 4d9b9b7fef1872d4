"""What a difference is. Everything is compared, and the only changes that are none are these:

- spelling: the order of keys; null, empty or absent; a string or one text part; the spacing of tool arguments
- the ids of calls and items, and the order of results, while each result answers the same call
- carriage, such as `stream` and `user`, which `dialects/fields.py` leaves out of a request
- what the source does not hold, as `Profile.log_lacks` words it
- what the agent varies, what the user names, and what was redacted, all in `excuses.py`
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from replay_service import jsontext
from replay_service.agents.profile import Profile
from replay_service.catalog.keys import Keys
from replay_service.catalog.records import Context
from replay_service.dialects.base import Request
from replay_service.dialects.fields import PARTS, hashed, kept, kept_tools, spelled_plainly
from replay_service.files.migrations import shape_in_version_2
from replay_service.identity import arguments_of
from replay_service.matching import status
from replay_service.matching.excuses import Excuses, is_same_when_joined, with_names_of
from replay_service.matching.outcome import PROMPT, REPLY, Kind
from replay_service.secrets import REDACTED
from replay_service.trajectory import Message, Tool, ToolCall

_ACROSS_APIS = frozenset({"fields", "tool settings", "boundaries", "echo", "attachments"})  # what one lacks of another
_ANY_MODEL = "replay"
_RELEASE = re.compile(r"(?:[-@](?:\d{4}[-\d]*|latest|v\d+:\d+)|\[\w+\])+$")  # at the end of a model's name


class Change(NamedTuple):
    """A difference with its texts, before it is given its turn."""

    kind: Kind
    where: str
    recorded: str = ""
    sent: str = ""
    is_of_next_turn: bool = False  # it was new in the request that followed its step's reply


class StepRole(Struct, frozen=True):
    """What a step is to its history."""

    has_reply: bool
    is_task: bool  # it is the opening, or an example
    has_own_prompts: bool  # they are a summary, or follow the end of the recording, and have nothing to equal
    is_newest: bool


class Rules:
    def __init__(self, context: Context, request: Request, excuses: Excuses, agent: Profile, keys: Keys) -> None:
        self._context, self._request, self._excuses, self._agent, self._keys = context, request, excuses, agent, keys
        self._is_same_api = context.api in (None, request.api)
        self.lacks = context.lacks if self._is_same_api else context.lacks | _ACROSS_APIS

    # The history

    def in_step(self, then: list[Message], now: list[Message], role: StepRole) -> Iterator[Change]:
        recorded_reply, reply = (then[0], now[0]) if role.has_reply else (None, None)
        if recorded_reply and reply and recorded_reply is not reply:
            yield from self._in_reply(recorded_reply, reply)
        if "prompts" in self.lacks:
            return
        holds_output = "output" not in self.lacks and (role.is_newest or "old output" not in self.lacks)
        for call, before, after, where in status.paired(recorded_reply, then, reply, now) if holds_output else ():
            if before or not call or "results" not in self.lacks:
                yield from self._in_messages("output", where, [before] if before else [], [after] if after else [])
        for change in self._in_prompts(then, now, role, holds_output):
            yield change._replace(is_of_next_turn=role.has_reply and change.kind != "output")

    def in_parts_of_system(self, then: list[Message], now: list[Message]) -> Iterator[Change]:
        """Each part that the log has must be somewhere in the request's system prompt."""
        parts, sent = self._excuses.remaining([m.text for m in then], [m.text for m in now])
        whole = "".join("".join(sent).split())
        if missing := [part for part in parts if any(p not in whole for p in "".join(part.split()).split(REDACTED))]:
            yield Change("system", "the system prompt", "\n".join(missing), "\n".join(sent))

    def _in_prompts(
        self, then: list[Message], now: list[Message], role: StepRole, holds_output: bool
    ) -> Iterator[Change]:
        recorded, sent = _with_role(then, "system"), _with_role(now, "system")
        if "system" not in self.lacks and (recorded or sent):
            yield from self._in_messages("system", "the system prompt", recorded, sent)
        recorded, sent = _with_role(then, "user"), _with_role(now, "user")
        for change in self._in_messages("task", PROMPT, recorded, sent) if recorded or sent else ():
            if change.kind == "task" and not role.is_task:
                change = self._of_follow_up(change, recorded, sent, then[0])
            if change.kind != "output":
                yield from () if role.has_own_prompts else [change]
            elif holds_output and (recorded or "results" not in self.lacks):
                yield change
        before, after = [message.role for message in then], [message.role for message in now]
        if before != after and sorted(before) == sorted(after) and "boundaries" not in self.lacks:
            yield Change("fields", "the order of the messages", ", ".join(before), ", ".join(after))

    def _of_follow_up(self, change: Change, then: list[Message], now: list[Message], reply: Message) -> Change:
        """A user message after a reply changes the run's course, unless it is a tool's output or has another date."""
        is_output = now and (then or not reply.calls) and all(map(self._agent.carries_output, [*then[:1], now[0]]))
        if is_output or (now and isinstance(now[0], status.Played)):
            return change._replace(kind="output", where=status.OUTPUT)
        before, after = (
            self._keys.masked(self._agent.without_quoted_output(t)) for t in (change.recorded, change.sent)
        )
        return change if before == after and len(then) == len(now) else change._replace(kind="history")

    def _in_reply(self, recorded: Message, sent: Message) -> Iterator[Change]:
        then, now = texts_of(recorded), texts_of(sent)
        is_verbatim, start = then == now, sent.text.removesuffix(recorded.text)
        if start != sent.text and recorded.text.startswith(start.replace(recorded.text, "")):
            now[0] = recorded.text  # an API joined what was kept of a cut reply to the whole one
        for place, (old, new) in enumerate(zip(recorded.calls, sent.calls, strict=False), 1):
            if REDACTED in old.arguments and not old.freeform and _is_object(old):
                named = _with_sorted_keys(new.arguments, partial(with_names_of, jsontext.loads(old.arguments)))
                now[place] = f"{new.name}({arguments_of(replace(new, arguments=named))})"
        if "echo" in self.lacks:
            then[0], now[0] = then[0].strip(), now[0].strip()
            for place, (old, new) in enumerate(zip(recorded.calls, sent.calls, strict=False), 1):
                if old.name == new.name and not _is_object(old) and _is_object(new):  # the agent mended it
                    now[place] = then[place]
            if not (recorded.attachments and sent.attachments):
                then, now = then[: 1 + len(recorded.calls)], now[: 1 + len(sent.calls)]
        then, now = self._excuses.remaining(then, now)
        if then != now:
            yield Change("history", REPLY, "\n".join(filter(None, then)), "\n".join(filter(None, now)))
        elif is_verbatim:  # else its reasoning may quote a fresh value too
            yield from self._in_fields(REPLY, recorded, sent)

    def _in_messages(self, kind: Kind, where: str, then: list[Message], now: list[Message]) -> Iterator[Change]:
        with_attachments = "attachments" not in self.lacks or any(message.attachments for message in then)
        with_flag = all(message.is_error is not None for message in (*then, *now))
        before, after = ([t for m in side for t in texts_of(m, with_attachments, with_flag)] for side in (then, now))
        if "key order" in self.lacks and kind == "output":
            before, after = list(map(_with_sorted_keys, before)), list(map(_with_sorted_keys, after))
        before, after = self._excuses.remaining(before, after)
        if before != after and not ("boundaries" in self.lacks and is_same_when_joined(before, after)):
            yield Change(kind, where, "\n".join(before), "\n".join(after))
        elif len(then) == len(now):
            for old, new in zip(then, now, strict=True):
                yield from self._in_fields(where, old, new)

    def _in_fields(self, where: str, then: Message, now: Message) -> Iterator[Change]:
        if "fields" not in self.lacks and then.fields != now.fields:
            for name in sorted((then.fields.keys() | now.fields.keys()) - self._excuses.fields):
                if name != PARTS or then.text == now.text:
                    yield from self._in_values(
                        "fields", f"the field {name} of {where}", then.fields.get(name), now.fields.get(name)
                    )

    # The context

    def in_context(self, recorded_tools: Sequence[Tool]) -> Iterator[Change]:
        context, request, ignored = self._context, self._request, self._excuses.fields
        if "model" not in ignored and not self._is_same_model(context.model, request.model):
            yield from self._in_values("model", "the model", context.model, request.model)
        if "tools" not in ignored and "tools" not in self.lacks:
            yield from self._in_tools(recorded_tools, kept_tools(request.tools))
        options = with_names_of(context.options, request.options)
        for name in sorted((context.options.keys() | options.keys()) - ignored) if "options" not in self.lacks else ():
            then, now = context.options.get(name), options.get(name)
            means_the_same = self._is_same_api or all(isinstance(value, int | float) for value in (then, now))
            if means_the_same and f"field {name}" not in self.lacks and then != hashed(now):  # version 2 has hashes
                yield from self._in_values(
                    "model" if name == "seed" else "options", f"the field {name}", then, kept(now, name)
                )
        if (
            self._is_same_api
            and context.shape is not None
            and context.shape != shape_in_version_2(request.options, request.tools)
        ):
            yield Change("tools", "the output format or a tool's setting, of which this recording has only a hash")

    def _is_same_model(self, recorded: str | None, sent: str | None) -> bool:
        """A log often has the provider's longer name for the model, or the agent's with a prefix."""
        if "model name" not in self.lacks:
            return recorded == sent
        names = [_RELEASE.sub("", (name or "").rpartition("/")[2]) for name in (recorded, sent)]
        shorter, longer = sorted(names, key=len)
        return names[1] == _ANY_MODEL or shorter in ("", longer) or longer.endswith(f".{shorter}")

    def _in_tools(self, then: Sequence[Tool], now: Sequence[Tool]) -> Iterator[Change]:
        is_whole = "tool settings" not in self.lacks
        if not is_whole:
            then, now = sorted(then, key=name_of), sorted(now, key=name_of)
        if list(map(name_of, then)) != list(map(name_of, now)):
            yield Change("tools", "the list of tools", ", ".join(map(name_of, then)), ", ".join(map(name_of, now)))
        unpaired = list(now)
        for old in then:
            if new := next((tool for tool in unpaired if name_of(tool) == name_of(old)), None):
                unpaired.remove(new)
                held = {
                    name for name in ("description", "parameters") if old.get(name) is not None or self._context.api
                }
                for name in sorted((old.keys() | new.keys() if is_whole else held) - self._excuses.fields):
                    yield from self._in_values(
                        "tools", f"the {name} of the tool {name_of(old)}", old.get(name), new.get(name)
                    )

    def _in_values(self, kind: Kind, where: str, recorded: Any, sent: Any) -> Iterator[Change]:
        if jsontext.canonical(recorded) != jsontext.canonical(sent):
            then, now = self._excuses.remaining(
                [self._as_text(recorded)], [self._as_text(with_names_of(recorded, sent))]
            )
            if then != now:
                yield Change(kind, where, "".join(then), "".join(now))

    def _as_text(self, value: Any) -> str:
        plain = spelled_plainly(value, list(self._excuses.fields))
        return "" if plain in (None, [], {}) else plain if isinstance(plain, str) else jsontext.abridged(plain)


def texts_of(message: Message, with_attachments: bool = True, with_flag: bool = False) -> list[str]:
    """A message as a person would read it."""
    texts = [message.text, *[f"{call.name}({arguments_of(call)})" for call in message.calls]]
    for attached in message.attachments if with_attachments else ():
        texts.append(f"[{attached.kind} {_with_sorted_keys(attached.content, spelled_plainly)}]")
    return [*texts, "[flagged as an error]"] if with_flag and message.is_error else texts


def name_of(tool: Tool) -> str:
    return str(tool.get("name"))


def _with_role(messages: list[Message], role: str) -> list[Message]:
    return [message for message in messages if message.role == role]


def _with_sorted_keys(text: str, change: Callable[[Any], Any] = lambda value: value) -> str:
    try:
        return jsontext.canonical(change(jsontext.loads(text))).decode()
    except ValueError:
        return text


def _is_object(call: ToolCall) -> bool:
    try:
        return call.freeform or isinstance(jsontext.loads(call.arguments or "{}"), dict)
    except ValueError:
        return False
