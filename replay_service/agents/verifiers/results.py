"""The verdicts in the log of an evaluation."""

from pathlib import Path

from replay_service.agents.common.harness import TrialResult
from replay_service.agents.common.reader import Errored
from replay_service.agents.verifiers.log import READER
from replay_service.files.records import LogError, quietly
from replay_service.trajectory import Trajectory


def results_in(path: Path) -> list[TrialResult]:
    results: list[TrialResult] = []
    try:
        if not READER.recognises(next(quietly(path).records(), {})):
            return []
        items = list(READER.read(quietly(path)))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise LogError(path, None, f"is no log of verifiers that we can read: {error!r}") from None
    for number, item in enumerate(items):
        run, failure = (item.trajectory, item.reason) if isinstance(item, Errored) else (item, None)
        if isinstance(run, Trajectory) and run.instance_id is not None and not run.parent_session:
            results.append(
                TrialResult(
                    id=f"{path}:{run.session or number}",
                    instance_id=run.instance_id,
                    folder=path.parent,
                    reward=None if failure else run.reward,
                    rewards={} if failure else run.rewards,
                    exception=failure,
                    timed_out=run.cut_short,
                    run=run,
                )
            )
    return results
