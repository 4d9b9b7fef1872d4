"""Step 3: compare a request with a recorded one by digests. Only where those differ is text read, and `rules` asked."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import compress, count
from operator import ne

from msgspec import Struct

from replay_service import jsontext
from replay_service.agents import ANY_AGENT
from replay_service.catalog.records import Context
from replay_service.catalog.store import Catalog, Found
from replay_service.identity import ASSISTANT, SYSTEM, History
from replay_service.matching import status
from replay_service.matching.aligning import align
from replay_service.matching.excuses import Excuses
from replay_service.matching.fresh import Renewal, ids_in, quotes, renewals_in
from replay_service.matching.outcome import HANDLE, REPLY, Difference, Texts
from replay_service.matching.query import Query
from replay_service.matching.rules import Change, Rules, StepRole, name_of, texts_of
from replay_service.memo import Memo, cached_property
from replay_service.trajectory import Message, Turn

_GONE = "a turn that the request lacks"


class Verdict(Struct, frozen=True):
    """What two steps or two contexts came to. A run sends the same ones again and again."""

    differences: tuple[Difference, ...]
    renewals: tuple[Renewal, ...] = ()


class Comparison:
    def __init__(
        self,
        query: Query,
        found: Found,
        context: Context,
        catalog: Catalog,
        excuses: Excuses,
        memo: Memo[Verdict],
        may_be_cut: bool,
    ) -> None:
        self.query, self.call, self.recording, self.context = query, found.call, found.recording, context
        self._catalog, self._excuses, self._memo = catalog, excuses, memo
        self.agent = self.recording.profile if query.caller is ANY_AGENT else query.caller
        self._rules = Rules(context, query.request, excuses, self.agent, query.keys)
        self.lacks = self._rules.lacks
        self._basis = hash((id(excuses), self.lacks))  # all that a verdict rests on, beside its two parts
        self.recorded, _, self._turns = catalog.history(self.call)
        next_reply = self._next_reply if may_be_cut else lambda: None
        self.alignment = align(query.history, query.steps, self.recorded, query.keys, next_reply, self.agent)
        self._has_parts_of_system = "system" in self.lacks and SYSTEM in self.recorded.roles
        self.differences: list[Difference] = []
        self.renewals: list[Renewal] = []
        self._own_changes: dict[Difference, Change] = {}  # those that no verdict holds
        self._changed_steps: list[range] = []  # of the recording
        self._read_steps: dict[range, tuple[list[Message], list[Message]]] = {}
        self._compare()

    @cached_property
    def reply(self) -> Turn:
        return self._catalog.reply(self.call)

    @cached_property
    def results(self) -> Sequence[status.ToolResult]:
        """The tools' statuses after the last reply, then and now."""
        ours, theirs = self.alignment.pairs[-1]
        if len(self.alignment.pairs) == 1 or ours is None or theirs is None:
            return ()
        (recorded_reply, *then), (reply, *now) = self._messages(ours, theirs)
        return status.compare(recorded_reply, then, reply, now, self.recording.profile, self.query.caller)

    def texts_of(self, difference: Difference) -> Texts:
        own, step = self._own_changes.get(difference), difference.step
        for change in [own] if own else self._in_context() if step is None else self._in_step(step):
            if (change.kind, change.where) == (difference.kind, difference.where):
                return Texts(difference, change.recorded, change.sent)
        return Texts(difference, "", "")

    def check_reply(self, reply: Turn) -> None:
        """Add what is wrong with serving `reply` to this request. Only the chosen turn needs that."""
        if changes := [*self._stale_values(reply), *self._tools_not_offered(reply)]:
            self._add(changes, self.call.turn)

    def _compare(self) -> None:
        call, sent, recorded = self.call, self.query.history, self.recorded
        sides = (sent, recorded) if self._has_parts_of_system else ()
        systems = [tuple(side.identities[position] for position in side.with_role(SYSTEM)) for side in sides]
        key = hash((self._basis, call.context, self.query.context, *systems))
        context = self._memo.get(key, lambda: Verdict(tuple(_placed(self._in_context(), 0, None))))
        self.differences += [difference._replace(turn=call.turn) for difference in context.differences]
        if sent.identities != recorded.identities or ("fields" not in self.lacks and sent.fields != recorded.fields):
            self._compare_steps()
        if call.is_unsent and "rewrites" not in self.lacks and not self._goes_on_from_cut_reply():
            self._add([Change("history", "the history", "(rewritten before this turn)", "(not rewritten)")], call.turn)

    def _compare_steps(self) -> None:
        sent, recorded, pairs = self.query.history, self.recorded, self.alignment.pairs
        with_fields = "fields" not in self.lacks
        situation = self._basis, self.recording.examples, self.alignment.is_compacted
        last_is_special = "end" if self.call.kind == "end" else "old output" in self.lacks
        steps: Iterable[int] = range(len(pairs))
        if sent.roles == recorded.roles:  # then the messages are paired too, and most steps need no look
            changed = [*compress(count(1), map(ne, sent.identities, recorded.identities))]
            changed += compress(count(1), map(ne, sent.fields, recorded.fields)) if with_fields else ()
            steps = sorted({sent.roles.count(ASSISTANT, 0, size) for size in changed})
        for step in steps:
            ours, theirs = pairs[step]
            if ours is None or theirs is None:
                self.differences += _placed([Change("history", _GONE if theirs else REPLY)], self._turn_of(step), step)
                continue
            now, then = sent.identities[ours.start : ours.stop], recorded.identities[theirs.start : theirs.stop]
            if with_fields:
                now += sent.fields[ours.start : ours.stop]
                then += recorded.fields[theirs.start : theirs.stop]
            if now == then:
                continue
            turn, is_last = self._turns[theirs.start] if theirs else 0, step == len(pairs) - 1
            key = hash((situation, step, turn, is_last and last_is_special, *now, None, *then))
            verdict = self._memo.find(key) or self._memo.get(key, partial(self._verdict_on, step, ours, theirs))
            self._changed_steps.append(theirs)
            self.differences += verdict.differences
            self.renewals += verdict.renewals
            if is_last and step and Difference("history", turn, REPLY, step) not in verdict.differences:
                for each in self.results:
                    if each.diverged:
                        self._add([Change("tool_status", each.where, each.recorded.text, each.observed.text)], turn)

    def _verdict_on(self, step: int, ours: range, theirs: range) -> Verdict:
        differences = _placed(self._in_step(step), self._turn_of(step), step)
        return Verdict(tuple(differences), tuple(self._renewals_in(ours, theirs)))

    def _add(self, changes: Sequence[Change], turn: int) -> None:
        for change, difference in zip(changes, _placed(changes, turn, len(self.alignment.pairs)), strict=True):
            self.differences.append(difference)
            self._own_changes[difference] = change

    def _turn_of(self, step: int) -> int:
        _, theirs = self.alignment.pairs[step]
        return self._turns[theirs.start] if theirs else max(0, step - 1 - self.recording.examples)

    # Reading text

    def _in_context(self) -> Iterator[Change]:
        if self._has_parts_of_system:
            then, now = (side.messages(side.with_role(SYSTEM)) for side in (self.recorded, self.query.history))
            yield from self._rules.in_parts_of_system(then, now)
        yield from self._rules.in_context(self._catalog.tools(self.context))

    def _in_step(self, step: int) -> Iterable[Change]:
        ours, theirs = self.alignment.pairs[step]
        if ours is None or theirs is None:
            sides = (self.recorded, theirs), (self.query.history, ours)
            then, now = ("\n".join(texts_of(side.message(span.start))) if span else "" for side, span in sides)
            return [Change("history", _GONE if theirs else REPLY, then, now)]
        is_last = step == len(self.alignment.pairs) - 1
        has_own_prompts = self.call.kind == "end" and is_last if step else self.alignment.is_compacted
        role = StepRole(step > 0, step <= self.recording.examples, has_own_prompts, is_last)
        return self._rules.in_step(*self._messages(ours, theirs), role)

    def _renewals_in(self, ours: range, theirs: range) -> Iterator[Renewal]:
        """Also from text that is not compared: an agent's own note of its folder may be all that names the new one."""
        if kinds := self._excuses.fresh:
            then, now = self._messages(ours, theirs)
            replies = [side[0] if side and side[0].role == "assistant" else None for side in (then, now)]
            pairs = [
                (old.text, new.text)
                for _, old, new, _ in status.paired(replies[0], then, replies[1], now)
                if old and new
            ]
            for role in ("system", "user"):
                pairs.append(
                    (
                        "\n".join(m.text for m in then if m.role == role),
                        "\n".join(m.text for m in now if m.role == role),
                    )
                )
            yield from (renewal for old, new in pairs if old != new for renewal in renewals_in(old, new, kinds))

    def _messages(self, ours: range, theirs: range) -> tuple[list[Message], list[Message]]:
        """A step's recorded messages, and its sent ones. What both have is read once."""
        if ours not in self._read_steps:
            sent, recorded = self.query.history, self.recorded
            now = sent.messages(ours)
            alike = [n for n in ours if sent.roles[n] == ASSISTANT or not self.recording.has_statuses]
            known = {(sent.identities[n], sent.fields[n]): now[n - ours.start] for n in alike}
            then = [known.get((recorded.identities[n], recorded.fields[n])) or recorded.message(n) for n in theirs]
            self._read_steps[ours] = then, now
        return self._read_steps[ours]

    def _next_reply(self) -> Message | None:
        return self.reply.as_message() if self.call.kind == "main" else None

    def _goes_on_from_cut_reply(self) -> bool:
        """Whether the request that was really sent differs from this one only by a reply that was cut."""
        (sent,) = self._catalog.calls_of(self.recording, self.call.index)
        history = self._catalog.history(sent).history
        alignment = align(history, history.steps(), self.recorded, self.query.keys, self._next_reply, self.agent)
        return alignment.cut_replies > 0 and all(None not in pair for pair in alignment.pairs)

    # The reply that is to be served

    def _stale_values(self, reply: Turn) -> Iterator[Change]:
        """The ids and temporary folders that it acts on, and that came from a prompt or a result that has changed."""
        has_commands_in_text = self.agent is not ANY_AGENT and self.agent.output_starts and not reply.calls
        command = reply.text if has_commands_in_text else "\n".join([call.arguments for call in reply.calls])
        if self._changed_steps and (ids := ids_in(command, self.agent)):
            then = _inputs_of(self.recorded, (position for step in self._changed_steps for position in step))
            if quoted := [value for value in sorted(ids) if quotes(then, value)]:
                now = _inputs_of(self.query.history, range(len(self.query.history.roles)))
                if gone := next((value for value in quoted if not quotes(now, value)), None):
                    yield Change("stale", HANDLE if ids[gone] else "a value that the reply quotes", gone)

    def _tools_not_offered(self, reply: Turn) -> Iterator[Change]:
        """The log has no tools to compare, but its reply shows one that the agent had."""
        tools, history = self.query.request.tools, self.query.history
        if tools and "tools" in self.lacks and "tools" not in self._excuses.fields:
            names = list(map(name_of, tools))
            for call in (call for call in reply.calls if call.name not in names):
                # It may be in a namespace, or have been loaded by a search.
                elsewhere = jsontext.dumps(tools).decode() + _inputs_of(history, range(len(history.roles)))
                if not re.search(rf'"name":\s*"{re.escape(call.name)}"', elsewhere):
                    yield Change("tools", "the tool that the reply calls", call.name, ", ".join(names))


def _placed(changes: Iterable[Change], turn: int, step: int | None) -> list[Difference]:
    return [Difference(change.kind, turn + change.is_of_next_turn, change.where, step) for change in changes]


def _inputs_of(history: History, positions: Iterable[int]) -> str:
    messages = history.messages(position for position in positions if history.roles[position] != ASSISTANT)
    return "\n".join(text for message in messages for text in texts_of(message))
