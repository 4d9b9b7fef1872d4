"""Values that are new in each run. A reply that quotes an old one gets the new one, or else is stale."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from replay_service import jsontext
from replay_service.agents import ANY_AGENT
from replay_service.agents.profile import Profile
from replay_service.catalog.keys import compiled
from replay_service.dialects import DIALECTS
from replay_service.dialects import wire as stored
from replay_service.identity import DATES, TMP, UUIDS, ValuePattern, identity, masked
from replay_service.trajectory import Part, Text, ToolCall, Turn, Wire

_NAMED = {"uuids": UUIDS, "tmp": TMP, "dates": DATES}  # a UUID may be in a folder's name, and look like a date
# Other ids: a long number, a hash, or letters and digits after a prefix.
_ID = ValuePattern(
    re.compile(
        r"(?<![\w.-])(?:(?=[a-f]*\d)[0-9a-f]{7,}|[A-Za-z]+[_-](?=[A-Za-z]*\d[A-Za-z]*\d)[A-Za-z0-9]{6,})(?![\w-])"
    ),
    sign=re.compile(r"\d\w\w\w\w\w|[A-Za-z]\d"),
)


class _Handle(ValuePattern):
    """One that an agent's profile lists."""


class Renewal(NamedTuple):
    old: str
    new: str
    is_handle: bool  # it may be a small number, so it is replaced only where the agent's patterns find it


def fresh_kinds(asked: Sequence[str], agent: Profile) -> list[ValuePattern]:
    own = compiled([what for what in asked if what not in (*_NAMED, "agent")], "--fresh")
    handles = _handles_of(agent) if "agent" in asked else []
    return [*handles, *map(ValuePattern, own), *(kind for name, kind in _NAMED.items() if name in asked)]


def would_pass_with(recorded: str, sent: str, agent: Profile) -> list[str]:
    """The values of --fresh that would make two texts the same."""

    def suffice(names: Sequence[str]) -> bool:
        return masked(recorded, kinds := fresh_kinds(names, agent)) == masked(sent, kinds)

    names = ["agent", *_NAMED]
    if not suffice(names):
        return []
    for name in reversed(names):
        names = others if suffice(others := [other for other in names if other != name]) else names
    return names


def renewals_in(recorded: str, sent: str, kinds: Sequence[ValuePattern]) -> Iterator[Renewal]:
    """The values are paired by position, where both texts have as many."""
    for kind in kinds:
        then, now = kind.find(recorded), kind.find(sent)
        for old, new in zip(then, now, strict=True) if len(then) == len(now) else ():
            if old and old != new:
                yield Renewal(*(_roots(old, new) if kind is TMP else (old, new)), is_handle=isinstance(kind, _Handle))


def ids_in(text: str, agent: Profile) -> dict[str, bool]:
    """With the temporary folders. For each, whether it is one of the agent's handles."""
    kinds = UUIDS, TMP, _ID, *_handles_of(agent)
    return {value: isinstance(kind, _Handle) for kind in kinds for value in kind.find(text)}


def quotes(text: str, value: str) -> bool:
    return value in text and _as_words([value]).search(text) is not None


def renewed(turn: Turn, renewals: Iterable[Renewal], agent: Profile) -> tuple[Turn, list[tuple[str, str]]]:
    """The turn with the new values, and those that it quoted. Of two renewals of a value, the later holds."""
    latest, used = {renewal.old: renewal for renewal in renewals}, dict[str, str]()
    words = _as_words([old for old, renewal in latest.items() if not renewal.is_handle])

    def new_in(text: str, spell: Callable[[str], str] = str) -> str:
        def new(old: str) -> str:
            return spell(used.setdefault(old, latest[old].new)) if old in latest else old

        for handle in _handles_of(agent):
            text = handle.replace(text, lambda old: new(old) if old in latest and latest[old].is_handle else old)
        return words.sub(lambda found: new(found[0]), text)

    def new_part(part: Part) -> Part:
        if isinstance(part, ToolCall):
            return replace(part, arguments=new_in(part.arguments, str if part.freeform else _in_json))
        return replace(part, text=new_in(part.text)) if isinstance(part, Text) else part

    parts = tuple(map(new_part, turn.parts))
    if not used:
        return turn, []
    quoted, turn = list(used.items()), replace(turn, parts=parts)
    return replace(turn, wire=turn.wire and _renewed_wire(turn, turn.wire, new_in)), quoted


def _renewed_wire(turn: Turn, wire: Wire, new_in: Callable[[str, Callable[[str], str]], str]) -> Wire | None:
    """The provider's whole reply, as one body, since its events may have cut a value up. None: serve the parts."""
    dialect = next(dialect for dialect in DIALECTS if dialect.name == wire.api)
    if body := stored.body_in(wire) if wire.events is None else dialect.assemble(list(stored.events_in(wire))):
        body = jsontext.loads(new_in(dialect.encode(body).decode(), _in_json))
        if (read := dialect.read_reply(body)) and identity(read.as_message()) == identity(turn.as_message()):
            return stored.of_body(wire.api, body)
    return None


@cache
def _handles_of(agent: Profile) -> list[ValuePattern]:
    return [] if agent is ANY_AGENT else [_Handle(re.compile(pattern)) for pattern in agent.handles]


def _as_words(values: Iterable[str]) -> re.Pattern[str]:
    either = "|".join(map(re.escape, sorted(values, key=len, reverse=True))) or "(?!)"
    return re.compile(rf"(?:(?<!\w)|(?<=\\[nt])|(?=\W))(?:{either})(?:(?![\w-])|(?<=\W))")


def _in_json(text: str) -> str:
    return jsontext.dumps(text).decode()[1:-1]


def _roots(old: str, new: str) -> tuple[str, str]:
    """Two folders, less the names that they end in alike: a reply may name another folder under the same root."""
    while old.rpartition("/")[2] == new.rpartition("/")[2] and min(old.count("/"), new.count("/")) > 2:
        old, new = old.rpartition("/")[0], new.rpartition("/")[0]
    return old, new
