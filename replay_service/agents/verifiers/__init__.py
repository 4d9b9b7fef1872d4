"""verifiers, which runs any agent's harness."""

from replay_service.agents.common.harness import Harness
from replay_service.agents.profile import Profile
from replay_service.agents.verifiers import log, results

PROFILE = Profile(
    name="verifiers",
    hosts_agents=True,
    readers=(log.READER,),
    harness=Harness(result_files=("traces.jsonl", "results.jsonl"), results_in=results.results_in),
)
