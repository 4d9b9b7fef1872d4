"""The player's requests. It holds only its own results, so the rest of each request is supplied from the recording.

That request is then compared like any other, and the reply goes out with the actions that it stands for.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace as with_fields
from functools import partial
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from replay_service import jsontext
from replay_service.actions import CUT, Action, Delegate, Result, Run, encoded
from replay_service.agents import ANY_AGENT
from replay_service.agents.common.playing import Use
from replay_service.agents.profile import FAILED, SUCCEEDED, Profile, ToolStatus
from replay_service.catalog.records import Context, RecordedCall, Recording
from replay_service.catalog.store import Catalog, Found
from replay_service.dialects import chat
from replay_service.dialects.base import InvalidRequest
from replay_service.identity import History, digest, identity
from replay_service.matching import status
from replay_service.matching.outcome import Difference, Outcome
from replay_service.matching.query import Query
from replay_service.memo import Memo
from replay_service.trajectory import Kept, Message, Opaque, Trajectory, Turn

UNPLAYED = "a call that cannot be played: "  # as `Difference.where`, before the tool's name
_LACKS = frozenset({"tools", "options", "rewrites", "the agent"})  # what the player has not
_GUTTER = re.compile(r"^ *\d+(?:[\t→]|$)", re.MULTILINE)
_SHELLS_NAME = re.compile(r"^(?:/\S*/)?(?:ba|z)?sh: (?:-c: |eval: )?(?:line \d+: |\d+: )?", re.MULTILINE)  # in an error
_IN_TEXT = "the reply's text"  # for a tool's name, where a command is written in a form that we do not know
_REMEMBERED_RESULTS = 5000


class _Question(Struct):
    recording: str | None  # None: the one that the pin names
    index: int  # the first main turn from here on is wanted
    # By the place of the recorded result, counted from the recording's first reply.
    results: dict[int, tuple[int | None, str, Literal["output", "file", "screen", "status"]]]


class Director:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._results: Memo[status.Played] = Memo(_REMEMBERED_RESULTS)

    def supplied(self, query: Query) -> tuple[Query, Found, Context] | None:
        """The request that the recorded agent would have sent with the player's results, and its recorded call."""
        try:
            question = jsontext.loads_as(query.history.message(0).text.encode(), _Question)
        except (ValueError, IndexError):
            raise InvalidRequest("this model answers only `replay-service play`") from None
        runs = self._runs_of(query)
        wanted = [run for run in runs if run.id == question.recording or not (question.recording or run.is_sub_agent)]
        if not wanted or not (call := self._next(recording := wanted[-1], question.index)):
            return None
        call = self._with_last_results(call, recording)
        recorded, places, _ = self._catalog.history(call)
        identities, played, origin = list(recorded.identities), dict[int, Message](), self._origin(recording)
        for position, place in enumerate(places):
            if (result := question.results.get(place - origin)) and recorded.roles[position] in b"tu":
                judge = partial(self._judged, recorded, position, recording.profile, Result(*result))
                played[position] = self._results.get(hash((recording.number, place, result)), judge)
                identities[position] = identity(played[position])
        history = History(recorded.roles, identities, recorded.fields, lambda n: played.get(n) or recorded.message(n))
        context = self._catalog.context(call.context)
        lacks = (context.lacks | _LACKS) - {"output", "old output"}
        context = replace(context, lacks=lacks, api=None, model=query.request.model, shape=None)
        return query.with_history(history), Found(call, recording), context

    def direct(self, query: Query, outcome: Outcome) -> None:
        """Add the reply's actions to it."""
        recording, call, reply = outcome.recording, outcome.call, outcome.reply
        assert recording is not None and call is not None and reply is not None
        following = self._next(recording, call.index + 1)
        answers = self._answers(call, recording, following)
        places, calls, unplayed = list(answers), list[Any](), list[str]()
        if is_first := not call.turn and not recording.is_sub_agent:
            calls.append((None, list(map(encoded, recording.profile.playing.start_up))))
        for use, number in uses_of(reply, list(answers.values()), recording.profile):
            actions = recording.profile.playing.actions_of(use)
            actions = actions and [self._completed(action, recording, query) for action in actions]
            if actions is None or any(isinstance(action, Delegate) and not action.recordings for action in actions):
                unplayed.append(use.name)
            elif actions:
                place = None if number is None else places[number] - self._origin(recording)
                calls.append((place, list(map(encoded, actions))))
        play = {
            "recording": recording.id,
            "next": following and following.index,
            "calls": calls,
            "unplayed": unplayed,
            "others": [run.id for run in self._runs_of(query) if run.is_sub_agent and run.attempt == recording.attempt]
            if is_first
            else [],
        }
        parts = tuple(part for part in reply.parts if not isinstance(part, Opaque))
        outcome.reply = Turn(parts, usage=reply.usage, timing=reply.timing, native={chat.NAME: {"play": play}})
        outcome.differences = [*outcome.differences, *(Difference("tools", call.turn, UNPLAYED + n) for n in unplayed)]
        outcome.shifted = False

    def _runs_of(self, query: Query) -> list[Recording]:
        """Those within the pin."""
        catalog, pin = self._catalog, query.pin
        tasks = catalog.tasks_named([digest(pin.instance)]) if pin.instance else []
        found = (each for count in catalog.example_counts() for each in catalog.calls_at(tasks, count))
        runs = {run.number: run for _, run in found if run.turns and pin.instance in run.names}
        return [run for _, run in sorted(runs.items()) if pin.attempt in (None, run.attempt)]

    def _next(self, recording: Recording, index: int) -> RecordedCall | None:
        calls = (call for n in range(max(index, 0), recording.length) for call in self._catalog.calls_of(recording, n))
        return next((call for call in calls if call.kind == "main"), None)

    def _origin(self, recording: Recording) -> int:
        return self._catalog.calls_of(recording, 0)[0].reply

    def _with_last_results(self, call: RecordedCall, recording: Recording) -> RecordedCall:
        """A compaction may drop the last results. The request that would have been sent without it has them."""
        if call.turn:
            earlier = (each for n in range(call.index - 1, -1, -1) for each in self._catalog.calls_of(recording, n))
            last = identity(self._catalog.reply(next(each for each in earlier if each.kind == "main")).as_message())
            for other, _ in self._catalog.calls_with("last_reply", last, [call.task]):
                if other.is_unsent and (other.recording, other.index) == (call.recording, call.index):
                    return other
        return call

    def _answers(self, call: RecordedCall, recording: Recording, following: RecordedCall | None) -> dict[int, Message]:
        """The recorded messages between its reply and the next, by their places."""
        end = following or self._catalog.calls_of(recording, recording.length)[0]
        items = ((place, self._catalog.item(place)) for place in range(call.reply + 1, end.reply))
        found = {place: item for place, item in items if isinstance(item, Message)}
        history, places, _ = self._catalog.history(self._with_last_results(end, recording))
        last = [places[position] for position in history.tail()]
        return {place: found[place] for place in (*last, *found) if place in found}

    def _completed(self, action: Action, recording: Recording, query: Query) -> Action:
        if isinstance(action, Run) and action.keeps == "directory" and recording.is_sub_agent:
            return with_fields(action, keeps="nothing")  # it starts each command where its parent is
        if not isinstance(action, Delegate):
            return action
        given, prompt = [], action.prompt.strip()
        in_json = jsontext.dumps(prompt).decode()[1:-1]  # in a kind of message that we keep as it came
        for run in (run for run in self._runs_of(query) if run.is_sub_agent):
            history = self._catalog.history(self._catalog.first_call(run)).history
            messages = history.messages(history.tail())
            if any(prompt in m.text or any(in_json in each.content for each in m.attachments) for m in messages):
                given.append(run.id)
        return with_fields(action, recordings=given)

    @staticmethod
    def _judged(history: History, position: int, agent: Profile, result: Result) -> status.Played:
        recorded = history.message(position)
        step = history.messages(next(step for step in history.steps() if position in step))
        call = next((call for call in step[0].calls if call.id == recorded.call_id), None)
        return judged(recorded, call.name.lower() if call else "", agent, result)


def uses_of(reply: Turn, answers: Sequence[Message], agent: Profile) -> Iterator[tuple[Use, int | None]]:
    """A reply's calls, each with the position of its recorded result among `answers`."""
    waiting = dict(enumerate(answers))
    in_text = [] if reply.calls else [(use, "user", "") for use in _uses_in_text(reply, answers, agent)]
    for use, role, call_id in in_text or [(Use.of(call), "tool", call.id) for call in reply.calls]:
        number = next((n for n, m in waiting.items() if (m.role, m.call_id or "") == (role, call_id)), None)
        yield use if number is None else use._replace(result=waiting.pop(number).text), number


def _uses_in_text(reply: Turn, answers: Sequence[Message], agent: Profile) -> Sequence[Use]:
    """Of an unknown agent, only a reply that was answered can have been a command."""
    answer = next((message for message in answers if message.role == "user"), None)
    uses = agent.playing.uses_in(reply.text) if answer or agent is not ANY_AGENT else ()
    return uses or ([Use(_IN_TEXT, {})] if answer and agent.is_output_by_its_start(answer) else [])


def playability(trajectory: Trajectory, agent: Profile) -> tuple[int, list[str]]:
    """How many of its calls can be played, and the tool of each other one."""
    turns, playable, unplayable = trajectory.turns, 0, []
    for turn, inputs in zip(turns, [*(turn.inputs for turn in turns[1:]), trajectory.trailing], strict=True):
        answers = [entry for entry in inputs if not isinstance(entry, Kept)]
        for use, _ in () if turn.side else uses_of(turn, answers, agent):
            if agent.playing.actions_of(use) is None:
                unplayable.append(use.name)
            else:
                playable += 1
    return playable, unplayable


def judged(recorded: Message, tool: str, agent: Profile, result: Result) -> status.Played:
    """The recorded result if the player's is the same. Else that, in the recorded wrapping if its status is."""
    then = _recorded_status(recorded, tool, agent, result)
    now = None if result.code is None else ToolStatus.of_exit(result.code)
    pieces, output, text = agent.playing.pieces_in(recorded.text), result.output.replace("\r\n", "\n"), recorded.text
    if result.shows == "file" and _GUTTER.match(pieces[0]):
        pieces = [_GUTTER.sub("", piece) for piece in pieces]
    if then and now and (then.ok != now.ok or then.code not in (None, now.code)):
        text = f"{output}\n[{now}]".lstrip()
    elif result.shows != "status" and not recorded.attachments and not _is_shown(output, pieces, result.shows):
        before, found, after = text.rpartition(pieces[0].strip() or "\0")
        text = before + output.strip() + after if found and len(pieces) == 1 else output
        text += "\n[another output]" if text == recorded.text else ""
    return status.Played(**asdict(replace(recorded, text=text)), statuses=(then, now))


def _recorded_status(recorded: Message, tool: str, agent: Profile, result: Result) -> ToolStatus | None:
    if stated := agent.status_of(recorded, tool):
        return stated
    if recorded.exit_code is not None:
        return ToolStatus.of_exit(recorded.exit_code)
    if recorded.is_error is not None:
        return FAILED if recorded.is_error else SUCCEEDED
    if result.shows in ("output", "screen"):
        return agent.silent_success.get(tool)
    is_files_text = result.shows == "file" and result.output.strip() and result.output.strip()[:80] in recorded.text
    has_failed = not is_files_text and any(re.match(failure, recorded.text) for failure in agent.playing.failures)
    return FAILED if has_failed else SUCCEEDED


def _is_shown(output: str, pieces: Sequence[str], shows: str) -> bool:
    """Whether it is what the recorded pieces show, but for the space at their ends."""
    if shows == "screen" and len(pieces) == 1:  # a terminal puts words in columns
        return sorted(output.split()) == sorted(pieces[0].split())
    if shows == "file":  # some agents show a tab as spaces
        output, *pieces = (
            re.sub(r"[ \t]+", " ", text) if "\t" not in pieces[0] and "\t" in output else text
            for text in (output, *pieces)
        )
    output, first, *rest = (_SHELLS_NAME.sub("sh: ", text.strip()) for text in (output, *pieces))
    if not rest:
        head, cut, tail = output.partition(CUT)
        return first.startswith(head) and first.endswith(tail) if cut else output == first
    return output.startswith(first) and output.endswith(rest[-1]) and all(piece in output for piece in rest[:-1])
