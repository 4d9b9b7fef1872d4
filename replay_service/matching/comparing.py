"""Step 3: compare a request with a recorded one by digests. Only where those differ is text read, and `rules` asked."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from replay_service import jsontext
from replay_service.agents import ANY_AGENT
from replay_service.catalog.records import Context
from replay_service.catalog.store import Catalog, Found
from replay_service.identity import ASSISTANT, SYSTEM, History
from replay_service.matching import status
from replay_service.matching.aligning import align
from replay_service.matching.excuses import Excuses
from replay_service.matching.fresh import Renewal, ids_in, quotes, renewals_in
from replay_service.matching.outcome import REPLY, Difference, Texts
from replay_service.matching.query import Query
from replay_service.matching.rules import Change, Rules, StepRole, name_of, texts_of
from replay_service.memo import Memo
from replay_service.trajectory import Message, Turn

Changes = Callable[[], Iterable[Change]]


class Verdict(NamedTuple):
    """What two parts came to, without their texts. A run sends the same early steps again and again."""

    changes: tuple[Change, ...]
    renewals: tuple[Renewal, ...]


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
        self.alignment = align(query.history, query.steps, self.recorded, query.keys, next_reply)
        self.differences: list[Difference] = []
        self.renewals: list[Renewal] = []
        self._sources: dict[Difference, Changes] = {}  # from which each one's texts can be had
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
        for change in self._sources.get(difference, tuple)():
            if (change.kind, change.where) == (difference.kind, difference.where):
                return Texts(difference, change.recorded, change.sent)
        return Texts(difference, "", "")

    def check_reply(self, reply: Turn) -> None:
        """Add what is wrong with serving `reply` to this request. Only the chosen turn needs that."""
        changes = [*self._stale_values(reply), *self._tools_not_offered(reply)]
        self._add(changes, self.call.turn, len(self.alignment.pairs))

    def _compare(self) -> None:
        call, sent, recorded = self.call, self.query.history, self.recorded
        self._add_remembered((call.context, self.query.context), self._in_context, tuple, call.turn, None)
        with_fields = "fields" not in self.lacks
        if sent.identities != recorded.identities or (with_fields and sent.fields != recorded.fields):
            if "system" in self.lacks:
                self._compare_system()
            for step, (ours, theirs) in enumerate(self.alignment.pairs):
                if ours is None or theirs is None:
                    self._add_unpaired(step, ours, theirs)
                    continue
                now, then = sent.identities[ours.start : ours.stop], recorded.identities[theirs.start : theirs.stop]
                if with_fields:
                    now, then = (
                        now + sent.fields[ours.start : ours.stop],
                        then + recorded.fields[theirs.start : theirs.stop],
                    )
                if now != then:
                    self._compare_step(step, ours, theirs, (*now, None, *then))
        if call.is_unsent and "rewrites" not in self.lacks and not self._goes_on_from_cut_reply():
            change = Change("history", "the history", "(rewritten before this turn)", "(not rewritten)")
            self._add([change], call.turn, len(self.alignment.pairs))

    def _compare_step(self, step: int, ours: range, theirs: range, digests: Hashable) -> None:
        is_last = step == len(self.alignment.pairs) - 1
        has_own_prompts = self.call.kind == "end" and is_last if step else self.alignment.is_compacted
        role = StepRole(
            step > 0, step <= self.recording.examples, has_own_prompts, is_last and "old output" in self.lacks
        )
        turn, known = self._turns[theirs.start] if theirs else 0, len(self.differences)
        self._changed_steps.append(theirs)
        changes, renewals = partial(self._in_step, ours, theirs, role), partial(self._renewals_in, ours, theirs)
        self._add_remembered((digests, role), changes, renewals, turn, step)
        if (
            is_last
            and step
            and all(found.where != REPLY or found.kind != "history" for found in self.differences[known:])
        ):
            failed = [result for result in self.results if result.diverged]
            self._add([Change("tool_status", r.where, r.recorded.text, r.observed.text) for r in failed], turn, step)

    def _compare_system(self) -> None:
        sides = [(side, side.with_role(SYSTEM)) for side in (self.recorded, self.query.history)]
        key = tuple([tuple([side.identities[position] for position in positions]) for side, positions in sides])
        if key[0] and key[0] != key[1]:
            self._add_remembered(
                key,
                lambda: self._rules.in_parts_of_system(*(s.messages(p) for s, p in sides)),
                tuple,
                self.call.turn,
                None,
            )

    def _add_unpaired(self, step: int, ours: range | None, theirs: range | None) -> None:
        where = "a turn that the request lacks" if theirs else REPLY

        def with_texts() -> list[Change]:
            sides = (self.recorded, theirs), (self.query.history, ours)
            then, now = ("\n".join(texts_of(side.message(span.start))) if span else "" for side, span in sides)
            return [Change("history", where, then, now)]

        turn = self._turns[theirs.start] if theirs else max(0, step - 1 - self.recording.examples)
        self._add([Change("history", where)], turn, step, with_texts)

    def _add_remembered(
        self, key: Hashable, changes: Changes, renewals: Callable[[], Iterable[Renewal]], turn: int, step: int | None
    ) -> None:
        if (verdict := self._memo.find(key := hash((self._basis, key)))) is None:
            found = list(changes())
            verdict = Verdict(tuple([change._replace(recorded="", sent="") for change in found]), tuple(renewals()))
            self._memo.get(key, lambda: verdict)
            changes = found.copy
        self.renewals += verdict.renewals
        self._add(verdict.changes, turn, step, changes)

    def _add(self, changes: Sequence[Change], turn: int, step: int | None, source: Changes | None = None) -> None:
        for change in changes:
            self.differences.append(
                difference := Difference(change.kind, turn + change.is_of_next_turn, change.where, step)
            )
            self._sources[difference] = source or partial(list, changes)

    # Reading text

    def _in_context(self) -> Iterator[Change]:
        return self._rules.in_context(self._catalog.tools(self.context))

    def _in_step(self, ours: range, theirs: range, role: StepRole) -> Iterator[Change]:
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
        """A step's recorded messages, and its sent ones. A reply that both have is read once."""
        if ours not in self._read_steps:
            sent, recorded, now = self.query.history, self.recorded, self.query.history.messages(ours)
            starts = [
                (side.identities[s.start], side.fields[s.start]) for side, s in ((sent, ours), (recorded, theirs)) if s
            ]
            is_shared = len(starts) == 2 and starts[0] == starts[1] and now[0].role == "assistant"
            self._read_steps[ours] = (
                [now[0], *recorded.messages(theirs[1:])] if is_shared else recorded.messages(theirs),
                now,
            )
        return self._read_steps[ours]

    def _next_reply(self) -> Message | None:
        return self.reply.as_message() if self.call.kind == "main" else None

    def _goes_on_from_cut_reply(self) -> bool:
        """Whether the request that was really sent differs from this one only by a reply that was cut."""
        (sent,) = self._catalog.calls_of(self.recording, self.call.index)
        history = self._catalog.history(sent).history
        alignment = align(history, history.steps(), self.recorded, self.query.keys, self._next_reply)
        return alignment.cut_replies > 0 and all(None not in pair for pair in alignment.pairs)

    # The reply that is to be served

    def _stale_values(self, reply: Turn) -> Iterator[Change]:
        """The ids and temporary folders that it acts on, and that came from a prompt or a result that has changed."""
        has_commands_in_text = self.agent is not ANY_AGENT and self.agent.output_starts and not reply.calls
        command = reply.text if has_commands_in_text else "\n".join([call.arguments for call in reply.calls])
        if self._changed_steps and (ids := ids_in(command, self.agent)):
            then = _inputs_of(self.recorded, (position for step in self._changed_steps for position in step))
            if ids := {value for value in ids if quotes(then, value)}:
                now = _inputs_of(self.query.history, range(len(self.query.history.roles)))
                gone = sorted(value for value in ids if not quotes(now, value))
                yield from (Change("stale", "a value that the reply quotes", value) for value in gone[:1])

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


def _inputs_of(history: History, positions: Iterable[int]) -> str:
    messages = history.messages(position for position in positions if history.roles[position] != ASSISTANT)
    return "\n".join(text for message in messages for text in texts_of(message))
