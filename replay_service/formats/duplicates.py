"""Finds second logs of one run, which would otherwise load as a second attempt."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from replay_service.formats import atif, openai_messages, pi, registry
from replay_service.formats.jobs import Trial
from replay_service.formats.logfile import LogError
from replay_service.formats.reader import Reader
from replay_service.trajectory import Trajectory

_PI_HEADER = re.compile(rb'^\W*"type":\s*"session"\s*,[^{}]*?"id":\s*"([^"]+)"', re.MULTILINE)


class Duplicates:
    def __init__(self, files: Iterable[Path]) -> None:
        self._files = set(files)
        self._by_agent_folder: dict[Path, list[Path]] = defaultdict(list)
        self._top_logs: dict[Path, Path | None] = {}
        self._pi_sessions: dict[bytes | None, list[Path]] | None = None
        for path in sorted(self._files):
            folder = path.parent.resolve()
            for ancestor in (folder, *folder.parents):
                if ancestor.name == "agent":
                    self._by_agent_folder[ancestor].append(path)

    def better_log(self, path: Path, reader: Reader, trial: Trial | None) -> Path | None:
        """Another of the files that holds the same run, and holds it better."""
        if reader is pi.READER:
            return self._better_pi_log(path)
        if trial and reader is atif.READER:
            return self._native_log(path, trial)
        if reader is openai_messages.READER:
            return self._whole_run(path, trial)
        return None

    def _better_pi_log(self, path: Path) -> Path | None:
        """The event log has the raw arguments, but only the session file has all of a resumed session."""
        if self._pi_sessions is None:
            self._pi_sessions = defaultdict(list)
            for file in sorted(self._files):
                self._pi_sessions[_pi_session(file)].append(file)
        session = _pi_session(path)
        others = [other for other in self._pi_sessions[session] if other != path] if session else []
        if not others or not (own := _replies(path)):
            return None
        is_events = pi.is_event_log(registry.quietly(path))
        for other in others:
            theirs = _replies(other)
            covered = own < theirs if is_events else own <= theirs
            if covered and pi.is_event_log(registry.quietly(other)) != is_events:
                return other
        return None

    def _native_log(self, path: Path, trial: Trial) -> Path | None:
        converted = _runs(path)[:1]
        for other in self._by_agent_folder[trial.logs]:
            unfit = (atif.READER,) if _is_on_top(other, trial) else (atif.READER, openai_messages.READER)
            for native in _runs(other, unfit):
                if not native.parent_session and any(_same_run(native, run) for run in converted):
                    return other
        return None

    def _whole_run(self, path: Path, trial: Trial | None) -> Path | None:
        """Harnesses also dump each request to a file of its own, in a folder beside the log of the run."""
        if trial is None:
            dumps = [folder for folder in path.parents if folder.name == "llm_completions"]
            return next((log for folder in dumps if (log := folder.with_name("output.jsonl")) in self._files), None)
        if trial.logs not in self._top_logs:
            on_top = [other for other in self._by_agent_folder[trial.logs] if _is_on_top(other, trial)]
            self._top_logs[trial.logs] = next(filter(_runs, on_top), None)
        return None if _is_on_top(path, trial) else self._top_logs[trial.logs]


def _is_on_top(path: Path, trial: Trial) -> bool:
    return path.parent.resolve() == trial.logs


def _pi_session(path: Path) -> bytes | None:
    try:
        header = _PI_HEADER.search(registry.quietly(path).head(16384))
    except LogError:
        return None
    return header[1] if header else None


def _runs(path: Path, but_not: tuple[Reader, ...] = ()) -> list[Trajectory]:
    """None from a damaged file: it stands in for no other, and reports itself when its turn comes."""
    try:
        reader = registry.recognise(path)
        items = [] if reader in but_not else list(registry.read(reader, registry.quietly(path)))
    except LogError:
        return []
    return [item for item in items if isinstance(item, Trajectory) and item.turns]


def _replies(path: Path) -> set[object]:
    """A session id alone proves nothing, as a harness can choose it. The time of each request does."""
    return {
        (run.session, turn.timing and turn.timing.started, turn.text, tuple(call.id for call in turn.calls))
        for run in _runs(path)
        for turn in run.turns
    }


def _same_run(native: Trajectory, converted: Trajectory) -> bool:
    """Converters rename calls and invent text, so within one trial any trait in common will do."""
    return not _traits(native).isdisjoint(_traits(converted))


def _traits(run: Trajectory) -> set[str | None]:
    call_ids = [call.id for turn in run.turns for call in turn.calls]
    return {run.agent, run.session, run.turns[0].text, *call_ids} - {None, ""}
