"""One small run, as each agent would log it: a failing `make`, then an answer."""

import json

from replay_service.catalog.load import LoadReport, load

TASK = "Why does the build fail?"
RAW = '{"command":  "make é"}'
PARSED = {"command": "make é"}
ANSWER = "A header is missing."


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(jsonl(records if isinstance(records, list) else [records]), encoding="utf-8")
    return path


def read(*paths, **options):
    report = LoadReport()
    return list(load(paths, report, **options)), report


def histories(trajectory):
    return [[(message.role, message.text) for message in request] for _, request in trajectory.requests()]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, *call_ids, **more):
    calls = [{"id": id_, "type": "function", "function": {"name": "bash", "arguments": RAW}} for id_ in call_ids]
    return {"role": "assistant", "content": text, **({"tool_calls": calls} if calls else {}), **more}


def completion(message, id_="r1", finish_reason="stop"):
    usage = {"prompt_tokens": 30, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 20}}
    return {"id": id_, "model": "m", "choices": [{"message": message, "finish_reason": finish_reason}], "usage": usage}


def chat(answer=ANSWER):
    result = {"role": "tool", "tool_call_id": "c1", "content": "no rule"}
    return [user(TASK), assistant("Building.", "c1"), result, assistant(answer)]


def pi_reply(text, *call_ids, stop="stop", at=1000):
    calls = [{"type": "toolCall", "id": id_, "name": "bash", "arguments": PARSED} for id_ in call_ids]
    return {
        "role": "assistant",
        "content": [{"type": "text", "text": text}, *calls],
        "api": "openai-completions",
        "model": "m",
        "usage": {"input": 10, "output": 7, "cacheRead": 15, "cacheWrite": 5},
        "stopReason": stop,
        "timestamp": at,
    }


def pi_result(call_id, text="no rule"):
    return {"role": "toolResult", "toolCallId": call_id, "content": [{"type": "text", "text": text}], "isError": True}


def pi_messages(answer=ANSWER, task=TASK, at=1000):
    return [user(task), pi_reply("Building.", "c1", at=at), pi_result("c1"), pi_reply(answer, at=at + 1)]


def pi_session(items):
    """Messages or whole entries, with the ids e0, e1, ..."""
    entries = [{"type": "session", "version": 3, "id": "s1"}]
    for number, item in enumerate(items):
        entry = {"type": "message", "message": item} if "role" in item else item
        parent = f"e{number - 1}" if number else None
        entries.append({"id": f"e{number}", "parentId": parent, "timestamp": "1970-01-01T00:00:03Z", **entry})
    return entries


def pi_events(items, deltas=(RAW[:5], RAW[5:])):
    events = [{"type": "session", "version": 3, "id": "s1"}, {"type": "agent_start"}]
    for item in items:
        if "role" not in item:
            events.append(item)
            continue
        events.append({"type": "message_start", "message": item})
        if item["role"] == "assistant" and len(item["content"]) > 1:
            updates = [{"type": "toolcall_delta", "contentIndex": 1, "delta": delta} for delta in deltas]
            events += [{"type": "message_update", "assistantMessageEvent": update} for update in updates]
        events.append({"type": "message_end", "message": item})
    return [*events, {"type": "agent_end", "messages": items}]


def atif_step(text, *calls, result=None, **more):
    logged = [{"tool_call_id": id_, "function_name": name, "arguments": arguments} for id_, name, arguments in calls]
    observation = {"results": [{"content": result}] if result else []}
    return {"source": "agent", "message": text, "tool_calls": logged, "observation": observation, **more}


def atif(steps, agent="helper", extra=None, **more):
    return {
        "schema_version": "ATIF-v1.7",
        "session_id": "s1",
        "agent": {"name": agent, "model_name": "m", "extra": extra},
        "steps": [{"source": "user", "message": TASK}, *steps],
        **more,
    }


def atif_run(answer=ANSWER, **more):
    metrics = {"prompt_tokens": 30, "completion_tokens": 7, "cached_tokens": 20}
    first = atif_step("Building.", ("c1", "bash", PARSED), result="no rule", metrics=metrics)
    return atif([first, atif_step(answer)], **more)


def mini(messages):
    return {"info": {"model_stats": {}}, "messages": messages, "trajectory_format": "mini-swe-agent-1.1"}


def swe_agent(history, **more):
    return {"trajectory": [], "history": [{**entry, "agent": "main"} for entry in history], **more}


def openhands_say(source, text, id_=0):
    return {"id": id_, "source": source, "action": "message", "args": {"content": text}}


def openhands_call(response, call_id, id_=0):
    """The action and its observation."""
    common = {"source": "agent", "message": "caption"}
    common["tool_call_metadata"] = {"tool_call_id": call_id, "model_response": response}
    result = {"observation": "run", "content": "no rule", "extras": {"metadata": {"exit_code": 2}}}
    return [{"id": id_, **common, "action": "run", "args": {}}, {"id": id_ + 1, **common, **result}]


def openhands(answer=ANSWER):
    call = openhands_call(completion(assistant("Building.", "c1")), "c1", 2)
    return [openhands_say("user", TASK, 1), *call, openhands_say("agent", answer, 4)]


def trace(messages, parents=None, **more):
    parents = parents or [None, *range(len(messages) - 1)]
    nodes = [
        {"parent": parent, "message": message, "sampled": message["role"] == "assistant"}
        for parent, message in zip(parents, messages, strict=True)
    ]
    return {"id": "t1", "task": {"idx": 0}, "nodes": nodes, **more}


def claude_reply(id_, block, output_tokens=7, **more):
    usage = {"input_tokens": 10, "cache_read_input_tokens": 20, "output_tokens": output_tokens}
    block = {"type": "text", "text": block} if isinstance(block, str) else block
    message = {"id": id_, "role": "assistant", "model": "m", "content": [block], "usage": usage}
    return {"type": "assistant", "message": message, **more}


def claude_call(id_):
    return {"type": "tool_use", "id": id_, "name": "bash", "input": PARSED}


def claude_user(content, **more):
    return {"type": "user", "message": user(content), **more}


def claude_result(id_):
    return claude_user([{"type": "tool_result", "tool_use_id": id_, "content": "no rule", "is_error": True}])


def claude(lines, prefix="u", **common):
    """With the uuids u0, u1, ..., a second apart."""
    return [
        {
            "uuid": f"{prefix}{number}",
            "parentUuid": f"{prefix}{number - 1}" if number else None,
            "sessionId": "s1",
            "timestamp": f"1970-01-01T00:01:{number:02}Z",
            **common,
            **line,
        }
        for number, line in enumerate(lines)
    ]


def claude_run(answer=ANSWER):
    first = [claude_reply("m1", "Building."), claude_reply("m1", claude_call("c1"))]
    return claude([claude_user(TASK), *first, claude_result("c1"), claude_reply("m2", answer)])


def codex_item(kind, metadata=None, **fields):
    return {"type": "response_item", "payload": {"type": kind, **fields}, "metadata": metadata}


def codex_say(role, text, **metadata):
    return codex_item("message", metadata, role=role, content=[{"type": "input_text", "text": text}])


def codex_event(kind, **fields):
    return {"type": "event_msg", "payload": {"type": kind, **fields}}


def codex_start(**meta):
    return [
        {"type": "session_meta", "payload": {"id": "s1", **meta}},
        {"type": "turn_context", "payload": {"model": "m"}},
        codex_say("user", TASK),
        codex_say("assistant", "Building."),
        codex_item("function_call", call_id="c1", name="bash", arguments=RAW),
        codex_event("exec_command_end", call_id="c1", exit_code=2),
        codex_item("function_call_output", call_id="c1", output="no rule"),
    ]


def sdk_event(kind, source="agent", **fields):
    return {"kind": kind, "source": source, **fields}


def sdk_say(role, text):
    message = {"role": role, "content": [{"type": "text", "text": text}]}
    return sdk_event("MessageEvent", "user" if role == "user" else "agent", llm_message=message)


def sdk_call(call_id, text="", response="r1"):
    call = {"id": call_id, "name": "bash", "arguments": RAW, "origin": "completion"}
    thought = [{"type": "text", "text": text}] if text else []
    return sdk_event("ActionEvent", thought=thought, tool_call_id=call_id, tool_call=call, llm_response_id=response)


def sdk_result(call_id, **observation):
    observation = {"content": [{"type": "text", "text": "no rule"}], **observation}
    return sdk_event("ObservationEvent", "environment", tool_call_id=call_id, observation=observation)


def with_ids(records, field="id"):
    """e0, e1, ..."""
    return [{field: f"e{number}", **record} for number, record in enumerate(records)]


def sdk_run(answer=ANSWER):
    return with_ids(
        [sdk_say("user", TASK), sdk_call("c1", "Building."), sdk_result("c1"), sdk_say("assistant", answer)]
    )


GEMINI_HEADER = {"sessionId": "s1", "projectHash": "h"}
GEMINI_CALL = {"id": "c1", "name": "bash", "args": PARSED}
GEMINI_RESULT = {"functionResponse": {"id": "c1", "name": "bash", "response": {"output": "no rule"}}}


def gemini_say(kind, content, **more):
    return {"type": kind, "content": content, **more}


def gemini_messages(answer=ANSWER):
    first = gemini_say("gemini", "Building.", model="m", toolCalls=[{**GEMINI_CALL, "result": [GEMINI_RESULT]}])
    result = gemini_say("user", [GEMINI_RESULT])
    return with_ids([gemini_say("user", [{"text": TASK}]), first, result, gemini_say("gemini", answer)])


def qwen_say(kind, *parts, **more):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    return {"type": kind, "message": {"role": "model" if kind == "assistant" else "user", "parts": parts}, **more}


def qwen_lines(answer=ANSWER):
    first = qwen_say("assistant", "Building.", {"functionCall": GEMINI_CALL})
    return [qwen_say("user", TASK), first, qwen_say("tool_result", GEMINI_RESULT), qwen_say("assistant", answer)]


def sharegpt(*said, **more):
    return {"conversations": [{"from": speaker, "value": value} for speaker, value in said], **more}


def sharegpt_run(answer=ANSWER):
    call = json.dumps({"id": "c1", "name": "bash", "arguments": PARSED})
    first = [("gpt", "Building."), ("function_call", call)]
    return sharegpt(("human", TASK), *first, ("observation", "no rule"), ("gpt", answer))


def nemo_run(answer=ANSWER, **response):
    call = {"type": "function_call", "call_id": "c1", "name": "bash", "arguments": RAW}
    result = {"type": "function_call_output", "call_id": "c1", "output": "no rule", "id": None}
    output = [assistant("Building."), call, result, assistant(answer)]
    return {"responses_create_params": {"input": [user(TASK)]}, "response": {"output": output, **response}}


def request_rows(messages, **more):
    """A row for each reply."""
    replies = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    return [{"messages": messages[:number], "response": completion(messages[number]), **more} for number in replies]


def benchmaker_turn(text, call_id=None, **more):
    calls = [{"id": call_id, "name": "bash", "arguments": PARSED}] if call_id else []
    return {"content": text, "tool_calls": calls, **more}


def _native(answer):
    call = {"type": "tool_call", "id": "c1", "name": "bash", "arguments": RAW}
    task = {"type": "message", "role": "user", "text": TASK}
    result = {"type": "message", "role": "tool", "text": "no rule", "call_id": "c1"}
    turns = [
        {"parts": [{"type": "text", "text": "Building."}, call], "finish_reason": "tool_calls", "inputs": [task]},
        {"parts": [{"type": "text", "text": answer}], "inputs": [result]},
    ]
    return [{"format": "replay-service", "version": 1}, {"trajectory": {"turns": turns}}]


def samples(answer=ANSWER):
    """{sample: (format, records)}"""
    messages = chat(answer)
    benchmaker_turns = [benchmaker_turn("Building.", "c1"), benchmaker_turn(answer)]
    return {
        "native": ("replay-service", _native(answer)),
        "benchmaker": ("benchmaker", [{"key": "k", "turns": benchmaker_turns}]),
        "pi-session": ("pi", pi_session(pi_messages(answer))),
        "pi-events": ("pi", pi_events(pi_messages(answer))),
        "atif": ("atif", [atif_run(answer)]),
        "mini": ("mini-swe-agent", [mini(messages)]),
        "swe-agent": ("swe-agent", [swe_agent(messages)]),
        "openhands": ("openhands", [{"instance_id": "i", "history": openhands(answer)}]),
        "openhands-events": ("openhands", openhands(answer)),
        "verifiers-v0": ("verifiers", [{"id": 0, "prompt": messages[:1], "completion": messages[1:], "reward": 1}]),
        "verifiers-trace": ("verifiers", [trace(messages)]),
        "verifiers-episode": ("verifiers", [{"task": {}, "ok": True, "traces": [trace(messages)]}]),
        "claude-code": ("claude-code", claude_run(answer)),
        "codex": ("codex", [*codex_start(), codex_say("assistant", answer)]),
        "openhands-sdk": ("openhands-sdk", sdk_run(answer)),
        "openhands-sdk-row": ("openhands", [{"instance_id": "i", "history": sdk_run(answer)}]),
        "gemini-cli": ("gemini-cli", [GEMINI_HEADER, *gemini_messages(answer)]),
        "sharegpt": ("sharegpt", [sharegpt_run(answer)]),
        "tau-bench": ("tau-bench", [{"task_id": 0, "traj": messages}]),
        "nemo-gym": ("nemo-gym", [nemo_run(answer)]),
        "request-log": ("openai-messages", request_rows(messages)),
        "messages": ("openai-messages", [{"messages": messages}]),
        "bare-messages": ("openai-messages", messages),
    }
