"""Cline. Its logs are not read: record it."""

from replay_service.agents.profile import Profile

PROFILE = Profile(name="cline", injected_tags=("environment_details",), output_starts=(r"\[\w+(?: for .*)?\] Result:",))
