"""Replays recordings in a test, and fails it if the application changed. With a mode, it also records them."""

from replay_service.testing.service import Replay, replaying

__all__ = ["Replay", "replaying"]
