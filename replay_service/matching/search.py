"""One request against the library. It remembers what the rules have worked out."""

from functools import cached_property

from replay_service.agents import ANY_AGENT
from replay_service.identity import USER, History
from replay_service.library.cues import Cue, Kind
from replay_service.library.entries import Entry
from replay_service.library.index import Library, Scope
from replay_service.matching.differences import Differences, Verdicts
from replay_service.matching.query import Query
from replay_service.matching.tasks import Task, Tasks


class Search:
    def __init__(self, query: Query, library: Library, tasks: Tasks, verdicts: Verdicts) -> None:
        self.query, self.library, self.index = query, library, library.cues
        self._tasks, self._verdicts = tasks, verdicts
        self._differences: dict[int, Differences] = {}

    def with_history(self, history: History) -> "Search":
        return Search(self.query.with_history(history), self.library, self._tasks, self._verdicts)

    @cached_property
    def task(self) -> Task:
        return self._tasks.of(self.query)

    def entry(self, cue: Cue) -> Entry:
        return self.library.all[cue.recording]

    def differences(self, cue: Cue) -> Differences:
        if cue.number not in self._differences:
            self._differences[cue.number] = Differences(self.query, cue, self.library, self._verdicts)
        return self._differences[cue.number]

    def after_replies(self, scope: Scope, replies: int | None = None) -> list[Cue]:
        """The cues whose request has exactly the replies of this digest; by default, those of our request."""
        digest = self.query.digests.replies if replies is None else replies
        found = (self.index.after_replies(name, digest) for name in scope.names)
        return [cue for cues in found for cue in cues if cue.recording in scope.recordings]

    def prompts(self, cue: Cue) -> tuple[list[str], list[str]]:
        """The user messages after the last reply: the request's, and the recorded ones."""
        recorded, entry, texts = self.differences(cue).recorded, self.entry(cue), self.library.texts
        ours = texts.prompts(self.query.tail, self.query.profile_for(entry))
        return ours, texts.prompts(recorded.messages(recorded.tail(), USER), entry.profile)

    def is_same(self, cue: Cue) -> bool:
        """Whether the request has the cue's very messages, and that says which task it is.

        Where two tasks' logs open alike but for what their agent varies, such as a host's name, that is chance.
        """
        entry = self.entry(cue)
        is_chance = entry.shares_text and not (cue.turn or entry.by_proxy or entry.profile is ANY_AGENT)
        return cue.messages == self.query.digests.messages and not (is_chance and self.query.pin.instance is None)

    def lacks_prompt(self, cue: Cue) -> bool:
        """A log may hold a side call's reply, and as its request only the history."""
        return cue.kind == Kind.SIDE and not self.entry(cue).by_proxy and not self.prompts(cue)[1]
