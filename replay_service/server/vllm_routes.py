"""vLLM's routes beside the model's: those for tokens, and those with which a trainer controls the server."""

import asyncio
from typing import Any

from replay_service import jsontext
from replay_service.dialects import chat, responses
from replay_service.dialects.base import (
    CallUrl,
    Dialect,
    InvalidRequest,
    Json,
    objects,
    optional,
    request_object,
    required,
)
from replay_service.memo import Memo
from replay_service.pacing.live_engine import LiveEngine
from replay_service.pacing.pieces import CHARACTERS_PER_TOKEN, pretrained
from replay_service.pacing.work import parts_of
from replay_service.settings import Settings

_RENDERED = {"/chat/completions/render": chat.DIALECT, "/responses/render": responses.DIALECT}
_TOKENS = ("/tokenize", "/detokenize")
_CONTROLS = ("/sleep", "/wake_up", "/is_sleeping", "/update_weights", "/reset_prefix_cache")
_REMEMBERED_PARTS = 100_000


class VllmRoutes:
    def __init__(self, settings: Settings, engine: LiveEngine | None) -> None:
        self._settings, self._engine = settings, engine
        self._is_sleeping = False
        self._lengths: Memo[int] = Memo(_REMEMBERED_PARTS)
        # Those that are answered here at once, and those that are unless a recording holds the call.
        self.own = {*_CONTROLS, *_RENDERED} if engine else set()
        self.unless_recorded = {*_RENDERED, *(_TOKENS if engine or settings.tokenizer else ())}
        if settings.on_miss == "forward":
            self.unless_recorded.clear()

    async def answer(self, method: str, route: str, body: bytes) -> bytes:
        if method != (allowed := "GET" if route == "/is_sleeping" else "POST"):
            raise InvalidRequest(f"use {allowed}", 405)
        if route in _CONTROLS:
            return jsontext.dumps(self._control(route))
        if route in _RENDERED:
            return await asyncio.to_thread(self._render, _RENDERED[route], body)
        if not self._settings.tokenizer:
            raise InvalidRequest(f"{route} needs a service that was started with --tokenizer")
        tokenizer = pretrained(self._settings.tokenizer, self._settings.trust_remote_code)
        answer = self._tokenize if route == "/tokenize" else _detokenize
        return await asyncio.to_thread(lambda: jsontext.dumps(answer(tokenizer, request_object(body))))

    def _control(self, route: str) -> Json:
        """A sleeping engine still answers calls, and there are no weights to update."""
        if self._engine and route in ("/sleep", "/reset_prefix_cache"):
            self._engine.reset_prefix_cache()
        if route in ("/sleep", "/wake_up"):
            self._is_sleeping = route == "/sleep"
        return {"is_sleeping": self._is_sleeping} if route == "/is_sleeping" else {"success": True}

    def _render(self, dialect: Dialect, body: bytes) -> bytes:
        """A cache-aware router asks every replica for every prompt's tokens, only to compare their prefixes.

        Tokenizing them would cost more than all else. So a message stands as its digest, once for each token.
        """
        request = dialect.parse(body, CallUrl())
        digests, texts = parts_of(request.history, request.tools)
        lengths = self._lengths.get_all(digests, texts, lambda text: 1 + len(text()) // CHARACTERS_PER_TOKEN)
        ids = b"".join([b",%d" % (each % 2**31) * length for each, length in zip(digests, lengths, strict=True)])
        return b'{"token_ids":[%b],"stand_ins":true}' % ids[1:]

    def _tokenize(self, tokenizer: Any, request: Json) -> Json:
        is_chat = request.get("messages") is not None
        text = _templated(tokenizer, request) if is_chat else required(request, "prompt", str)
        special = optional(request, "add_special_tokens", bool)
        (encoding,) = tokenizer.backend_tokenizer.encode_batch(
            [jsontext.without_surrogates(text)], add_special_tokens=not is_chat if special is None else special
        )
        return {
            "count": len(encoding.ids),
            "max_model_len": self._engine.spec.pool_tokens if self._engine else min(tokenizer.model_max_length, 2**31),
            "tokens": encoding.ids,
            "token_strs": encoding.tokens if optional(request, "return_token_strs", bool) else None,
        }


def _templated(tokenizer: Any, request: Json) -> str:
    options = {
        "tools": objects(request, "tools") or None,
        "add_generation_prompt": optional(request, "add_generation_prompt", bool) is not False,
        "continue_final_message": bool(optional(request, "continue_final_message", bool)),
    }
    messages = objects(request, "messages")
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))
    except Exception as error:  # a template is a program, and may refuse a history in any way
        raise InvalidRequest(f"the tokenizer's chat template cannot render `messages`: {error}") from None


def _detokenize(tokenizer: Any, request: Json) -> Json:
    tokens, size = required(request, "tokens", list), len(tokenizer)
    if not all(type(token) is int and 0 <= token < size for token in tokens):
        raise InvalidRequest(f"every item of `tokens` must be a whole number from 0 to {size - 1}")
    return {"prompt": tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False)}
