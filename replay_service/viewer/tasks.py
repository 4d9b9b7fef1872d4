"""The loaded tasks by their opening words, and the search among them."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from replay_service.agents.profile import Profile
from replay_service.catalog.records import Recording
from replay_service.catalog.store import Catalog
from replay_service.identity import USER
from replay_service.matching.explaining import shared_length
from replay_service.memo import Memo
from replay_service.viewer.paging import Pager

_TASKS_ON_A_PAGE = 50
_READ_MESSAGES, _READ_CHARACTERS = 12, 50_000  # of a task's text
_TITLE_CHARACTERS = 150
_TEMPLATE_CHARACTERS = 80  # two tasks that share more at their start were written from one template
_KEPT_OF_TEMPLATE = 30


class TaskRow(NamedTuple):
    first: Recording
    title: str
    label: str
    attempts: int
    turns: str


class TaskListing(NamedTuple):
    query: str
    rows: list[TaskRow]
    pager: Pager


class TaskList:
    """Reads texts only when a page needs them."""

    def __init__(self, catalog: Catalog, without_keys: Callable[[str], str]) -> None:
        self.catalog, self._without_keys = catalog, without_keys
        self._found: Memo[list[tuple[str, Recording]]] = Memo(8)

    def listing(self, query: str, start: int) -> TaskListing:
        words = tuple(query.casefold().split())
        found = self._found.get(words, lambda: self._search(words))
        pager = Pager(wanted=start, size=_TASKS_ON_A_PAGE, total=len(found))
        return TaskListing(query.strip(), [self._row(*found[n]) for n in pager.shown], pager)

    def recordings_of(self, name: str) -> Sequence[Recording]:
        """Its attempts in order, then sub-agents and other calls."""
        return self._by_name[name]

    def title_of(self, run: Recording) -> str:
        """Its opening words, or its name if the log has no prompts."""
        text = " ".join(self._text_of(run).split())
        other = self._neighbour_of(run) if text and run.is_attempt else None
        shared = shared_length(text, " ".join(self._text_of(other).split())) if other else 0
        if _TEMPLATE_CHARACTERS < shared < len(text):
            own_words = text[max(text.rfind(" ", 0, shared) + 1, shared - _KEPT_OF_TEMPLATE) :]
            text = f"{_shortened(text, _KEPT_OF_TEMPLATE)} {own_words}"
        return _shortened(text or self._without_keys(run.name))

    @cached_property
    def _by_name(self) -> dict[str, list[Recording]]:
        by_name: dict[str, list[Recording]] = {}
        for run in self.catalog.recordings():
            by_name.setdefault(run.name, []).append(run)
        for entries in (entries for entries in by_name.values() if len(entries) > 1):
            entries.sort(key=lambda run: (not run.is_attempt, run.attempt))
        return by_name

    @cached_property
    def _names(self) -> list[str]:
        return list(self._by_name)

    def _row(self, name: str, first: Recording) -> TaskRow:
        lengths = [run.turns for run in self._by_name[name] if run.is_attempt]
        least, most = min(lengths, default=0), max(lengths, default=0)
        label = "" if not first.has_prompts else _shortened(self._without_keys(name)) if first.has_id else ""
        turns = f"{least:,}" if least == most else f"{least:,} to {most:,}"
        return TaskRow(first=first, title=self.title_of(first), label=label, attempts=len(lengths), turns=turns)

    def _search(self, words: tuple[str, ...]) -> list[tuple[str, Recording]]:
        """Each task that has such an attempt, with the first of them."""

        def has_all(run: Recording) -> bool:
            text = f"{run.name}\n{run.model or ''}\n{self._text_of(run)}".casefold()
            return all(word in text for word in words)

        def first_of(entries: list[Recording]) -> Recording | None:
            attempts = (run for run in entries if run.is_attempt or run is entries[0])
            return next((run for run in attempts if not words or has_all(run)), None)

        return [(name, first) for name, entries in self._by_name.items() if (first := first_of(entries))]

    def _neighbour_of(self, run: Recording) -> Recording | None:
        """A recording of another task, to tell a template from the task's own words."""
        others = (self._by_name[name][0] for name in self._names[:3] if name != run.name)
        return next((other for other in others if other.is_attempt and other.profile is run.profile), None)

    def _text_of(self, run: Recording) -> str:
        """The user messages of its first request, without examples and without what the agent added."""
        if not run.has_prompts:
            return ""
        request = self.catalog.history(self.catalog.first_call(run)).history
        messages = request.messages(request.tail()[:_READ_MESSAGES], USER)
        messages = messages or request.messages(request.opening()[:_READ_MESSAGES], USER)
        texts = [self._without_keys(message.text)[:_READ_CHARACTERS] for message in messages]
        return "\n".join(filter(None, (_task_in(text, run.profile) for text in texts))) or "\n".join(texts)


def _task_in(message: str, profile: Profile) -> str:
    text = profile.own_text(message)
    matches = (re.match(template, text, re.DOTALL) for template in profile.task_templates)
    return next((found[1] for found in matches if found), text)


def _shortened(text: str, most: int = _TITLE_CHARACTERS) -> str:
    if len(text) <= most:
        return text
    last_space = text.rfind(" ", most // 2, most)
    return text[: most if last_space < 0 else last_space] + "…"
