"""Harbor: its job folders, and the ATIF files into which it converts its agents' logs."""

from replay_service.agents.harbor import atif, duplicates, jobs
from replay_service.agents.profile import Profile

PROFILE = Profile(
    name="harbor",
    hosts_agents=True,
    readers=(atif.READER,),
    trial_of=jobs.harbor_trial,
    better_log=duplicates.better_log,
)
