"""The content blocks of other SDKs, respelled as Anthropic's. A block that is not known here stays as it is."""

from collections.abc import Mapping
from typing import Any

from replay_service import jsontext
from replay_service.agents.common.values import dig, first_of
from replay_service.dialects.base import text_of

_ANTHROPIC_ENDINGS = ("tool_use", "tool_result", "thinking")  # also of `server_tool_use`, `redacted_thinking` and more
_CALLS = ("tool_use", "tool-call", "tool_call", "toolCall", "function_call", "toolUse", "functionCall")
_RESULTS = ("tool-result", "toolResult", "function_call_output", "functionResponse")
_IDS = ("toolCallId", "toolUseId", "tool_call_id", "call_id", "id")
_ARGUMENTS = ("input", "arguments", "args")


def is_anthropics(block: Any) -> bool:
    return str(dig(block, "type")).endswith(_ANTHROPIC_ENDINGS)


def respelled(block: Any) -> Any:
    if not isinstance(block, dict):
        return {"type": "text", "text": block} if isinstance(block, str) else block
    # A table gives each block the fields of all the others, as nulls.
    block = {name: value for name, value in block.items() if value is not None}
    kind, fields = block.get("type"), block
    if kind is None:  # Bedrock and Gemini name a block by its field
        kind = next((name for name in (*_CALLS, *_RESULTS, "reasoningContent", "text") if name in block), None)
        fields = block[kind] if kind and isinstance(block[kind], dict) else block
    if kind in _CALLS:
        return _call(block, fields)
    if kind in _RESULTS:
        return _result(fields)
    if kind == "reasoningContent" and (reasoning := fields.get("reasoningText")):
        return {"type": "thinking", "thinking": reasoning["text"], "signature": reasoning.get("signature")}
    if kind in ("thinking", "reasoning") or block.get("thought"):
        thought = first_of(block, "thinking", "reasoning", "text", "summary")
        return {"type": "thinking", "thinking": text_of(thought), "signature": block.get("signature")}
    return {**block, "type": "text"} if kind in ("text", "input_text", "output_text") else block


def _call(block: dict[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    if block.get("type") == "tool_use" and "input" in block:
        return {"id": "", **block}
    function = fields.get("function") or fields
    name, arguments = first_of(function, "name", "toolName"), first_of(function, *_ARGUMENTS)
    may_hold_arguments = function.keys() - {"type", "name", "toolName", *_IDS, *_ARGUMENTS}
    if name is None or (arguments is None and may_hold_arguments):
        return block
    return {"type": "tool_use", "id": first_of(fields, *_IDS) or "", "name": name, "input": arguments}


def _result(fields: Mapping[str, Any]) -> dict[str, Any]:
    output = first_of(fields, "output", "result", "content", "response")
    failed = fields.get("isError") or fields.get("status") == "error"
    if dig(output, "type") and "value" in output:  # the AI SDK's
        output, failed = output["value"], failed or output["type"].startswith("error")
    is_blocks = isinstance(output, list) and all(dig(item, "type") or dig(item, "text") for item in output)
    if not (is_blocks or isinstance(output, str | None)):
        output = jsontext.dumps(output).decode()
    return {"type": "tool_result", "tool_use_id": first_of(fields, *_IDS), "content": output, "is_error": failed}
