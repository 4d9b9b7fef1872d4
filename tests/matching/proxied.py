"""Recordings as the proxy makes them, without the cost of a server on each side."""

import json

from support import chat_body, turn

from replay_service.dialects import chat
from replay_service.dialects.base import CallUrl
from replay_service.matching.query import Pin
from replay_service.recorder.calls import ObservedRequest, Recorder
from replay_service.server.metrics import Metrics
from replay_service.settings import Settings
from replay_service.trajectory import Message


def system(text):
    return Message("system", text)


def call(messages, reply, pin=None, headers=None, **fields):
    """`reply` is a turn, or just its text."""
    body = json.dumps(chat_body(messages, **fields)).encode()
    request = ObservedRequest(
        method="POST",
        route="/",
        url=CallUrl(),
        dialect=chat.DIALECT,
        headers=headers or {},
        pin=pin or Pin(),
        body=body,
    )
    return request, turn(reply) if isinstance(reply, str) else reply


def recorded(path, *calls):
    path.unlink(missing_ok=True)
    recorder = Recorder(path, Settings(), Metrics(1))
    for request, reply in calls:
        recorder.add(request, reply)
    recorder.close()
    return path


def seen(response):
    """The reply's text or the error's code, and what the headers say of it."""
    body = response.json()
    text = body["error"]["code"] if "error" in body else body["choices"][0]["message"]["content"]
    drift = response.headers.get("x-replay-drift")
    return f"{text}: {response.headers['x-replay-outcome']}{f' ({drift})' if drift else ''}"
