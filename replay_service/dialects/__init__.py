"""One module for each wire API: parse a request, render a reply or an error, assemble a stream. No I/O."""

from replay_service.dialects import chat, messages, responses

DIALECTS = (chat.DIALECT, responses.DIALECT, messages.DIALECT)
