"""What journal lines say about a trial: its misses, its divergences, and where its time went."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from msgspec import Struct

from replay_service import jsontext
from replay_service.experiments.statistics import merged
from replay_service.files.journal import JournalCall, JournalResult
from replay_service.matching.outcome import DivergenceKind, MissReason

_MISS_REASONS, _DIVERGENCE_KINDS = get_args(MissReason), get_args(DivergenceKind)


class TrialIncident(Struct):
    """A miss, a divergence or a changed output."""

    turn: int  # of the request; the command is from the turn before
    reason: str
    cause: str | None
    side: bool
    tool: str | None = None
    command: str | None = None
    recorded_status: str | None = None
    observed_status: str | None = None
    recorded: str | None = None
    observed: str | None = None
    error_line: str | None = None  # of `observed`, if the step newly went wrong


class Span(Struct, array_like=True):
    kind: Literal["model", "sandbox", "divergence", "miss", "fault"]
    start: float  # seconds into the trial
    end: float


def is_miss(call: JournalCall) -> bool:
    return call.reason in _MISS_REASONS


def is_divergence(call: JournalCall) -> bool:
    return call.reason in _DIVERGENCE_KINDS


def is_main(call: JournalCall) -> bool:
    return not call.side and call.reason != "side_call"


def is_answered(call: JournalCall) -> bool:
    """Whether the agent got a reply to go on from."""
    failed = call.outcome == "fault" and not (call.reason == "stall" or is_divergence(call))
    return (
        call.completed
        and not failed
        and call.outcome not in ("miss", "provider_error")
        and call.action not in ("stop", "error")
    )


def incident_of(call: JournalCall) -> TrialIncident:
    incident = TrialIncident(call.turn, call.reason or "", call.cause, not is_main(call))
    result = next((result for result in call.results if result.diverged), None)
    return _with_result(incident, result) if result else incident


def changes_in(calls: Iterable[JournalCall]) -> Iterator[TrialIncident]:
    """Each result whose status or output is not the recorded one."""
    for call in calls:
        for result in call.results:
            if result.diverged or result.output_changed:
                reason, cause = (
                    ("tool_status", "its status changed") if result.diverged else ("output", "its output changed")
                )
                yield _with_result(TrialIncident(call.turn, reason, cause, not is_main(call)), result)


def _with_result(incident: TrialIncident, result: JournalResult) -> TrialIncident:
    incident.tool, incident.command = result.tool, command_line(result.command)
    incident.recorded_status, incident.observed_status = result.recorded_status, result.observed_status
    incident.recorded, incident.observed = result.recorded, result.observed
    return incident


def command_line(arguments: str | None) -> str | None:
    """A shell tool's command line, else the arguments as they are."""
    try:
        fields = jsontext.loads(arguments or "")
    except ValueError:
        return arguments
    command = fields.get("command") or fields.get("cmd") if isinstance(fields, dict) else None
    return command if isinstance(command, str) and not fields.keys() & {"path", "file_path"} else arguments


@dataclass(eq=False)
class Trace:
    """The calls of one run of an agent, in the order that they came."""

    calls: list[JournalCall] = field(default_factory=list)
    unsure: set[int] = field(default_factory=set)  # calls that may follow another run's reply, by index

    def lifetime(self) -> tuple[float, float] | None:
        return (self.calls[0].started, max(call.ended for call in self.calls)) if self.calls else None

    def model_seconds(self) -> float:
        """Calls that overlap count once."""
        return sum(end - start for start, end in merged((call.started, call.ended) for call in self.calls))

    def turns_served(self) -> int:
        return max((call.turn + 1 for call in self.calls if is_main(call) and is_answered(call)), default=0)

    def recorded_turns(self) -> int | None:
        return next((c.recorded_turns for c in reversed(self.calls) if is_main(c) and c.recorded_turns), None)

    def sandbox_waits(self) -> Iterator[tuple[float, JournalCall]]:
        """Each reply's end, and the next request. A retry's wait is the agent's, and a side call's the model's."""
        previous: JournalCall | None = None
        for index, call in enumerate(self.calls):
            if is_main(call):
                if previous and is_answered(previous) and call.turn > previous.turn and index not in self.unsure:
                    yield min(previous.ended, call.started), call
                previous = call
            elif previous and call.started >= previous.ended:
                previous = None

    def timeline(self, start: float) -> list[Span]:
        spans = [Span("sandbox", since, call.started) for since, call in self.sandbox_waits()]
        for call in self.calls:
            spans.append(span := Span("fault" if call.outcome == "fault" else "model", call.started, call.ended))
            span.kind = "miss" if is_miss(call) else "divergence" if is_divergence(call) else span.kind
        spans.sort(key=lambda span: span.start)
        return [Span(span.kind, round(span.start - start, 4), round(span.end - start, 4)) for span in spans]


def traces_in(calls: Iterable[JournalCall]) -> list[Trace]:
    """For calls that no URL ties to a trial. Several runs of one task may be among them, even at once."""
    groups: defaultdict[tuple[str | None, str], list[JournalCall]] = defaultdict(list)
    for call in sorted(calls, key=lambda call: call.started):
        groups[call.run, call.instance].append(call)
    return [trace for group in groups.values() for trace in _untangled(group)]


def _untangled(calls: Sequence[JournalCall]) -> list[Trace]:
    traces: list[Trace] = []
    waiting: defaultdict[int, list[Trace]] = defaultdict(list)  # by the turn that each will ask for next
    crowded: set[int] = set()  # turns that several waited for, until none does
    for call in calls:
        if not is_main(call):
            if not traces:
                traces.append(Trace())
                waiting[0].append(traces[0])
            traces[-1].calls.append(call)
            continue
        if candidates := waiting[call.turn]:
            if len(candidates) > 1:
                crowded.add(call.turn)
            trace, sure = candidates.pop(), call.turn not in crowded
            if not candidates:
                crowded.discard(call.turn)
        elif call.turn and traces:  # a call that was repeated, or one that skipped a turn
            trace, sure = traces[-1], len(traces) == 1
            for others in waiting.values():
                if trace in others:
                    others.remove(trace)
        else:
            traces.append(trace := Trace())
            sure = True
        if not sure and call.turn:
            trace.unsure.add(len(trace.calls))
        trace.calls.append(call)
        if not is_miss(call) or is_answered(call):
            waiting[call.turn + is_answered(call)].append(trace)
    return traces
