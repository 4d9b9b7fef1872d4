"""vLLM's routes beside the model's: those for tokens, and those with which a trainer controls the server."""

import asyncio
from typing import Any

from replay_service import jsontext
from replay_service.dialects.base import InvalidRequest, Json, objects, optional, request_object, required
from replay_service.pacing.live_engine import LiveEngine
from replay_service.pacing.pieces import pretrained
from replay_service.settings import Settings

_TOKEN_ROUTES = {("POST", "/tokenize"), ("POST", "/detokenize")}
_CONTROL_ROUTES = {
    ("GET", "/is_sleeping"),
    *(("POST", route) for route in ("/sleep", "/wake_up", "/update_weights", "/reset_prefix_cache")),
}


class VllmRoutes:
    def __init__(self, settings: Settings, engine: LiveEngine | None) -> None:
        self._settings, self._engine = settings, engine
        self._is_sleeping = False
        self._has_token_routes = bool(engine or settings.tokenizer) and settings.on_miss != "forward"

    def counts_tokens(self, method: str, route: str) -> bool:
        return (method, route) in _TOKEN_ROUTES and self._has_token_routes

    def controls(self, method: str, route: str) -> bool:
        return (method, route) in _CONTROL_ROUTES and bool(self._engine)

    def control(self, route: str) -> bytes:
        """A sleeping engine still answers calls, and there are no weights to update."""
        assert self._engine
        if route in ("/sleep", "/reset_prefix_cache"):
            self._engine.reset_prefix_cache()
        if route in ("/sleep", "/wake_up"):
            self._is_sleeping = route == "/sleep"
        return jsontext.dumps({"is_sleeping": self._is_sleeping} if route == "/is_sleeping" else {"success": True})

    async def tokens(self, route: str, body: bytes) -> bytes:
        if not self._settings.tokenizer:
            raise InvalidRequest(f"{route} needs a service that was started with --tokenizer")
        tokenizer = pretrained(self._settings.tokenizer, self._settings.trust_remote_code)
        answer = self._tokenize if route == "/tokenize" else _detokenize
        return await asyncio.to_thread(lambda: jsontext.dumps(answer(tokenizer, request_object(body))))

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
