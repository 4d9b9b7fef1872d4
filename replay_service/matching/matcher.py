"""Finds the recorded turn that answers a request. It keeps no state between requests."""

from collections.abc import Sequence

from replay_service.library.cues import Recording
from replay_service.library.index import Library
from replay_service.library.replies import is_start_of
from replay_service.library.task import first_message_key, prompt_key
from replay_service.matching.outcome import DivergenceKind, MissReason, Outcome, Pin
from replay_service.matching.ranking import SIMILAR, Evidence, Fit, narrowed
from replay_service.matching.side_calls import asks_for_side_call, is_side_call
from replay_service.trajectory import Conversation, Message, fingerprint

_MOST_CANDIDATES = 256  # for a request with no task: each is read from disk
_MOST_CUTS = 10
_LONGEST_KEY = 500  # of one that comes from a request, and goes into headers and logs


class Matcher:
    def __init__(self, library: Library, whole_history: bool = False) -> None:
        """`whole_history`: a live model may have written replies, so one that only looks recorded is not enough."""
        self._library = library
        self._whole_history = whole_history

    def match(self, conversation: Conversation, pin: Pin) -> Outcome:
        if conversation.continues:
            return self._match_continued(conversation, conversation.continues)
        evidence = Evidence(conversation, pin.attempt)
        key, numbers = self._candidates(evidence, pin)
        if not numbers:
            return self._match_without_task(evidence, key, pin)
        recordings = self._under_same_heading(conversation, [self._library.recording(n) for n in numbers], pin)
        if pin.attempt is not None and not any(r.entry.attempt == pin.attempt for r in recordings):
            return _miss(conversation, key, "unknown_task", f"it has no recorded attempt {pin.attempt}")
        if not recordings:
            return _miss(conversation, key, "unknown_task", "the recorded task has another heading")
        return self._match_in(evidence, recordings)

    def _candidates(self, evidence: Evidence, pin: Pin) -> tuple[str, list[int]]:
        library, opening = self._library, evidence.conversation.opening
        if key := pin.instance or library.markers.find(opening):
            return key, library.named(key)
        prompts = evidence.opening_prompts
        keys = [first_message_key(opening), prompt_key(prompts)]
        if len(prompts) > 1:
            keys += [prompt_key([prompt]) for prompt in reversed(prompts)]
        if evidence.conversation.assistant_turns and evidence.prompts:  # the task may follow a demonstration
            keys.append(prompt_key(evidence.prompts))
        # Attempts at one task can be under either of the first two keys.
        found = sorted({*library.named(keys[0]), *library.named(keys[1])})
        if not found and not evidence.conversation.assistant_turns:
            found = library.opened_by(keys[1])
        return keys[0], found or next(filter(None, map(library.named, keys[2:])), [])

    def _under_same_heading(self, conversation: Conversation, recordings: list[Recording], pin: Pin) -> list[Recording]:
        markers = self._library.markers
        if pin.instance or not recordings[0].entry.name.isalpha():
            return recordings
        heading = markers.heading(conversation.opening)
        return [r for r in recordings if not heading or markers.heading(r.main[0].opening) in (None, heading)]

    def _match_in(self, evidence: Evidence, recordings: Sequence[Recording]) -> Outcome:
        conversation = evidence.conversation
        mains, sides = _fits(conversation, recordings)
        if self._whole_history:
            mains = [fit for fit in mains if _holds_history(evidence, fit)]
        if not mains:
            return self._side_turn(evidence, sides, None, True) or self._match_unrecorded(evidence, recordings)
        return self._choose(evidence, evidence.by_history(mains) if len(mains) > 1 else mains, sides)

    def _choose(self, evidence: Evidence, mains: list[Fit], sides: list[Fit]) -> Outcome:
        conversation = evidence.conversation
        best = evidence.best(mains) if len(mains) > 1 else mains
        fit = recording, cue = best[-1]
        is_side = _is_side_call(evidence, fit)
        if sides and (outcome := self._side_turn(evidence, sides, fit, is_side)):
            return outcome
        if is_side:
            return _side_call_miss(conversation, recording)
        if len(best) > 1 and len({other.cue.position for other in best if other.recording is recording}) > 1:
            cause = "its last assistant turn stands several times in the recording"
            return _miss(conversation, recording.entry.name, "ambiguous", cause, recording)
        outcome = _outcome(fit, shifted=conversation.assistant_turns != cue.position)
        outcome.results = evidence.results(fit)
        for result in outcome.results:
            if result.diverged:
                tool = f"tool {result.call.name!r}" if result.call else "the command"
                change = f"{tool} gave {result.observed_status}, but {result.recorded_status} in the recording"
                return _diverged(outcome, "tool_status", change)
        has_results = bool(outcome.results and outcome.results[0].call)
        if has_results and cue.tail_known and len(evidence.prompts) > len(cue.prompts):
            return _diverged(outcome, "history", "a user message follows the tool results, but none was recorded")
        return outcome

    def _side_turn(self, evidence: Evidence, sides: list[Fit], main: Fit | None, is_side: bool) -> Outcome | None:
        """A recorded side call, if the request is more like it than like the main turn."""
        alike = [fit for fit in sides if fit.cue.prompts and evidence.prompt_likeness(fit) >= SIMILAR]
        if not alike and is_side and (main or asks_for_side_call(evidence.conversation, evidence.prompts)):
            alike = [fit for fit in sides if not fit.cue.prompts]  # from a log that has the reply, but not the prompt
        if not alike:
            return None
        fit = narrowed(
            alike,
            evidence.same_last_reply,
            evidence.prompt_likeness,
            lambda fit: fit.recording.entry.attempt == evidence.attempt,
            evidence.likeness,
        )[-1]
        if main and not is_side and evidence.likeness(fit) <= evidence.likeness(main):
            return None
        return _outcome(fit, shifted=fit.cue.prompts not in ([], evidence.prompts))

    def _match_unrecorded(self, evidence: Evidence, recordings: Sequence[Recording]) -> Outcome:
        """The last assistant turn is none of the recorded ones: serve by count."""
        conversation, count = evidence.conversation, evidence.conversation.assistant_turns
        if outcome := self._match_cut_reply(evidence, recordings):
            return outcome
        fits = [
            Fit(recording, cue)
            for recording in recordings
            for cue in [cue for cue in recording.main if cue.position == count] or recording.main[-1:]
        ]
        fits = narrowed(fits, evidence.same_task, evidence.known_replies)
        fit = evidence.best(fits)[-1]
        if _is_side_call(evidence, fit):
            return _side_call_miss(conversation, fit.recording)
        outcome = _outcome(fit, shifted=False)
        outcome.turn, outcome.left_recording = count if outcome.miss else outcome.turn, True
        return _diverged(outcome, "history", "the last assistant turn in the request is not a recorded one")

    def _match_cut_reply(self, evidence: Evidence, recordings: Sequence[Recording]) -> Outcome | None:
        """Agents keep the start of a reply whose stream broke, and ask again: once for each break."""
        messages = evidence.conversation.messages()
        starts: list[Message] = []
        while len(starts) < _MOST_CUTS and not self._whole_history:
            cut = Evidence(Conversation.of(messages), None)
            tail, start = cut.conversation.tail, cut.conversation.last_reply
            if start is None or cut.prompts or any(message.role == "tool" for message in tail):
                break
            starts.append(start)
            messages = messages[: -len(tail) - 1]
            before = Evidence(Conversation.of(messages, evidence.conversation.has_tools), evidence.attempt)
            mains, _ = _fits(before.conversation, recordings)
            if mains := [fit for fit in mains if fit.cue.turn and all(is_start_of(s, fit.cue.turn) for s in starts)]:
                outcome = self._choose(before, before.by_history(mains), [])
                outcome.shifted = True
                return outcome
        return None

    def _match_without_task(self, evidence: Evidence, key: str, pin: Pin) -> Outcome:
        """After a compaction the task may be gone, and only the last assistant turn says whose request this is."""
        conversation, library = evidence.conversation, self._library
        numbers = library.holding(conversation.last_reply) if conversation.last_reply and not pin.instance else []
        opened = set(library.opened_by(prompt_key(evidence.opening_prompts))) if numbers else set()
        if opened.intersection(numbers):
            numbers = [number for number in numbers if number in opened]
        elif not key.startswith("sha1:"):
            numbers = []  # it does name a task, and that one is not recorded
        if len(numbers) > _MOST_CANDIDATES:
            return _ambiguous(conversation, key, len(numbers))
        mains, sides = (
            [fit for fit in fits if evidence.same_last_reply(fit) and _may_start(evidence, fit)]
            for fits in _fits(conversation, [library.recording(number) for number in numbers])
        )
        if self._whole_history:
            mains = [fit for fit in mains if _holds_history(evidence, fit)]
        mains = narrowed(evidence.by_history(mains), lambda fit: fit.recording.entry.attempt == pin.attempt)
        runs = {(fit.recording.entry.name, fit.recording.entry.attempt) for fit in mains}
        if len(runs) > 1 and len({(r.entry.name, cue.turn and cue.turn.parts) for r, cue in mains}) > 1:
            return _ambiguous(conversation, key, len(runs))
        if mains:
            return self._choose(evidence, mains, sides)
        if outcome := self._side_turn(evidence, sides, None, True):
            return outcome
        if key.startswith("sha1:") and asks_for_side_call(conversation, evidence.prompts):
            return _miss(conversation, key, "side_call", _UNRECORDED_SIDE_CALL)
        return _miss(conversation, key, "unknown_task", "no recording has this id or this task text")

    def _match_continued(self, conversation: Conversation, reply_id: str) -> Outcome:
        """`previous_response_id`: our ids name the recording and the turn, so the history need not be kept."""
        recording_id, _, index = reply_id.partition("_")
        number = self._library.with_id(recording_id)
        if number is not None:
            recording = self._library.recording(number)
            for position, (turn, request) in enumerate(recording.trajectory.requests()):
                if str(position) == index:
                    history = [*request, turn.as_message(), *conversation.messages()]
                    whole = Conversation.of(history, conversation.has_tools, conversation.declared_side)
                    return self._match_in(Evidence(whole, None), [recording])
        return _miss(conversation, reply_id, "unknown_task", "`previous_response_id` names no recorded reply")


_UNRECORDED_SIDE_CALL = "it asks for a title, a summary or a sub-agent's turn that was not recorded"


def _fits(conversation: Conversation, recordings: Sequence[Recording]) -> tuple[list[Fit], list[Fit]]:
    """The main turns and the side calls that were recorded after the request's last reply."""
    key, mains, sides = fingerprint(conversation.last_reply), [], []
    for recording in recordings:
        for cue in recording.main_after.get(key, ()):
            mains.append(Fit(recording, cue))
        for cue in recording.side_after.get(key, ()):
            sides.append(Fit(recording, cue))
    return mains, sides


def _may_start(evidence: Evidence, fit: Fit) -> bool:
    """A first turn can follow a demonstration, which says nothing about the task."""
    return fit.cue.number > 0 or fit.cue.prompts == evidence.prompts


def _holds_history(evidence: Evidence, fit: Fit) -> bool:
    copied = fit.recording.main[0].assistant_turns
    return evidence.same_last_reply(fit) and evidence.known_replies(fit) >= len(evidence.replies) - copied


def _is_side_call(evidence: Evidence, fit: Fit) -> bool:
    conversation, prompts, (recording, cue) = evidence.conversation, evidence.prompts, fit
    if (
        not conversation.assistant_turns
        and prompts != cue.prompts
        and recording.delegated_prompts.intersection(prompts)
    ):
        return True
    return is_side_call(conversation, prompts, cue, recording.calls_tools)


def _outcome(fit: Fit, shifted: bool) -> Outcome:
    recording, cue = fit
    outcome = Outcome(key=recording.entry.name, turn=cue.number, recording=recording, cue=cue, shifted=shifted)
    if cue.turn is None:
        outcome.miss, outcome.cause = "exhausted", f"the recording ends after {cue.number} turns"
    return outcome


def _diverged(outcome: Outcome, kind: DivergenceKind, cause: str) -> Outcome:
    """Past the end there is nothing to serve, so that stays a miss and no more."""
    if not outcome.miss:
        outcome.divergence, outcome.cause = kind, cause
    return outcome


def _miss(
    conversation: Conversation, key: str, reason: MissReason, cause: str, recording: Recording | None = None
) -> Outcome:
    return Outcome(
        key=key[:_LONGEST_KEY], turn=conversation.assistant_turns, recording=recording, miss=reason, cause=cause
    )


def _side_call_miss(conversation: Conversation, recording: Recording) -> Outcome:
    return _miss(conversation, recording.entry.name, "side_call", _UNRECORDED_SIDE_CALL, recording)


def _ambiguous(conversation: Conversation, key: str, recordings: int) -> Outcome:
    cause = f"it names no task, and its last assistant turn fits {recordings} recordings; send X-Replay-Instance"
    return _miss(conversation, key, "ambiguous", cause)
