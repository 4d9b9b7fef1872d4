"""A workload's Chat Completions request as the other two APIs would send it."""

import json


def as_responses(body: dict) -> dict:
    system, *history = body["messages"]
    items = []
    for message in history:
        text = message["content"]
        if message["role"] == "tool":
            items.append({"type": "function_call_output", "call_id": message["tool_call_id"], "output": text})
            continue
        kind = "output_text" if message["role"] == "assistant" else "input_text"
        items.append({"type": "message", "role": message["role"], "content": [{"type": kind, "text": text}]})
        for call in message.get("tool_calls", ()):
            items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
    return {"model": body["model"], "instructions": system["content"], "input": items, "store": False, "stream": True}


def as_messages(body: dict) -> dict:
    system, *history = body["messages"]
    messages = []
    for message in history:
        if message["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
            messages.append({"role": "user", "content": [result]})
            continue
        blocks = [{"type": "text", "text": message["content"]}]
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        messages.append({"role": message["role"], "content": blocks})
    fields = {"model": body["model"], "max_tokens": 4096, "stream": True}
    return {**fields, "system": system["content"], "messages": messages}


OTHER_APIS = {"responses": as_responses, "messages": as_messages}
