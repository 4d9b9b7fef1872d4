"""Finished calls to trajectories in a file."""
