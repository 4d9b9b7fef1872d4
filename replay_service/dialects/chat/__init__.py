"""OpenAI Chat Completions."""

import re

from replay_service.dialects.base import OPENAI, Deltas, Dialect, openai_error
from replay_service.dialects.chat.assembling import assemble
from replay_service.dialects.chat.fields import DONE, NAME, finish_reason_of
from replay_service.dialects.chat.replies import read_reply, read_turn, read_usage
from replay_service.dialects.chat.requests import parse, read_message
from replay_service.dialects.chat.writing import compose, events_of_body, events_of_turn, text_paths, write_message

__all__ = [
    "DIALECT",
    "NAME",
    "assemble",
    "finish_reason_of",
    "read_message",
    "read_reply",
    "read_turn",
    "read_usage",
    "write_message",
]

DIALECT = Dialect(
    name=NAME,
    title="OpenAI Chat Completions",
    vendor=OPENAI,
    path="/v1/chat/completions",
    other_paths=("/openai/deployments/{deployment}/chat/completions",),
    route=re.compile(r"(?:/openai/deployments/(?P<model>[^/]+)|.*)/chat/completions"),
    miss_status=404,
    parse=parse,
    error=openai_error,
    read_reply=read_reply,
    compose=compose,
    events_of_body=events_of_body,
    events_of_turn=events_of_turn,
    assemble=assemble,
    is_last=lambda event: event.data == DONE.data,
    deltas=Deltas(
        paths=text_paths,
        repeated={"index", "object", "created", "model", "system_fingerprint", "service_tier", "obfuscation"},
        opening={"role", "id", "type", "name"},
        closing={"finish_reason", "usage"},
    ),
)
