"""Harbor: its job folders, and the ATIF files into which it converts its agents' logs."""

from replay_service.agents.common.harness import Harness, Relauncher
from replay_service.agents.harbor import atif, duplicates, episodes, jobs, relaunch
from replay_service.agents.profile import Profile

PROFILE = Profile(
    name="harbor",
    hosts_agents=True,
    readers=(atif.READER, episodes.READER),
    trial_of=jobs.harbor_trial,
    better_log=duplicates.better_log,
    harness=Harness(
        result_files=("result.json",),
        results_in=jobs.results_in,
        result_of_log=jobs.result_of_log,
        relauncher=Relauncher(check=relaunch.check, prepare=relaunch.prepare),
    ),
)
