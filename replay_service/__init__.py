"""Serves a coding agent's recorded model turns back to it. The public Python API is `replay_service.testing`."""
