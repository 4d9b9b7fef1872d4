"""verifiers, which runs any agent's harness."""

from replay_service.agents.profile import Profile
from replay_service.agents.verifiers import log

PROFILE = Profile(name="verifiers", hosts_agents=True, readers=(log.READER,))
