"""A trial's folder often holds one run several times: in the agent's own log, as ATIF, and request by request."""

from pathlib import Path

from replay_service.agents.common.reader import Reader
from replay_service.agents.common.requestlog import later_dump
from replay_service.agents.harbor import episodes, summaries
from replay_service.agents.profile import LoggedTrial, Neighbours
from replay_service.trajectory import Trajectory


def better_log(path: Path, reader: Reader, trial: LoggedTrial | None, neighbours: Neighbours) -> Path | None:
    if reader.converted and (holder := summaries.log_that_holds(path, neighbours)):
        return holder
    if holder := episodes.log_that_holds(path, neighbours):
        return holder
    if trial is None or not (reader.converted or reader.single_requests):
        return None
    if reader.converted:
        logs = neighbours.grouped(_agent_folder).get(_agent_folder(path), [])
        converted = neighbours.runs_in(path)[:1]
        return next((log for log in logs if converted and _is_original(log, converted[0], trial, neighbours)), None)
    return None if _is_on_top(path, trial) else neighbours.log_in(trial.logs) or later_dump(path, neighbours)


def _is_original(log: Path, converted: Trajectory, trial: LoggedTrial, neighbours: Neighbours) -> bool:
    """Converters rename calls and invent text, so within one trial any trait in common will do."""
    reader = neighbours.reader_of(log)
    if reader is None or reader.converted or (reader.single_requests and not _is_on_top(log, trial)):
        return False
    return any(not run.parent_session and _traits(run) & _traits(converted) for run in neighbours.runs_in(log))


def _traits(run: Trajectory) -> set[str | None]:
    call_ids = [call.id for turn in run.turns for call in turn.calls]
    return {run.agent, run.session, run.turns[0].text, *call_ids} - {None, ""}


def _is_on_top(path: Path, trial: LoggedTrial) -> bool:
    return _folder(path) == trial.logs


def _folder(path: Path) -> Path:
    return path.parent.resolve()


def _agent_folder(path: Path) -> Path | None:
    folder = _folder(path)
    return next((ancestor for ancestor in (folder, *folder.parents) if ancestor.name == "agent"), None)
