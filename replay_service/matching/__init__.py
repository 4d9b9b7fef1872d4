"""Conversation in, Outcome out: the index, the choice of a turn, and divergence."""
