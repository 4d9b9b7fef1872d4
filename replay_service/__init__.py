"""Serves an agent's recorded model turns back to it. The public Python API is `create_app` and `testing`."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastapi import FastAPI

__all__ = ["create_app"]


def create_app(*paths: str | os.PathLike[str], **options: object) -> "FastAPI":
    """An ASGI app that serves `paths`, or the demo. `options` are those of `serve`: `inter_token_time=5`."""
    from replay_service.server.app import standalone_app  # pytest imports this package at every start

    if options.pop("record", None) is not None:
        from replay_service.errors import UserError

        raise UserError("an app has no end at which to save a recording: give record= to `replaying` or the fixture")
    return standalone_app(paths, options)
