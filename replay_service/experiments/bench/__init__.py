"""Plays the agent's side of recorded trajectories against a Chat Completions endpoint, and times the replies."""
