"""One module for each wire API: its routes and credentials, its requests, and its replies in every form. No I/O."""

from replay_service.dialects import chat, gemini, messages, responses

DIALECTS = (chat.DIALECT, responses.DIALECT, messages.DIALECT, gemini.DIALECT)
