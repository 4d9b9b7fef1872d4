"""Synthetic logs as mini-swe-agent 2.3 writes them on SWE-bench: 64 turns and about 408 kB each."""

import json
import random
from pathlib import Path

from cold import write_lines
from prose import words

TURNS = 64
_MODEL = "synthetic"


def write(folder: Path, count: int) -> None:
    """The logs go under logs/. plain.jsonl asks for the last turn of each, to show that it was loaded."""
    draws, bodies, texts = random.Random(1), [], []
    instructions = _lines(draws, 760)
    for number in range(count):
        name = f"project__repo-{number}"
        log = _log(draws, name, instructions)
        (folder / "logs" / name).mkdir(parents=True)
        (folder / "logs" / name / f"{name}.traj.json").write_text(json.dumps(log, indent=2))
        *history, last, _ = ({k: v for k, v in message.items() if k != "extra"} for message in log["messages"])
        bodies.append({"model": _MODEL, "messages": history})
        texts.append(last["content"] + "\n")
    write_lines(folder / "plain.jsonl", bodies)
    (folder / "plain.jsonl.texts").write_text("".join(texts))


def _lines(draws: random.Random, count: int) -> str:
    return "\n".join(f'{words(draws, 6)}("{words(draws, 1)}")' for _ in range(1 + count // 8))


def _log(draws: random.Random, name: str, instructions: str) -> dict:
    template = (
        f"<pr_description>\nConsider the following PR description:\n{{{{task}}}}\n</pr_description>\n\n{instructions}"
    )
    system, patch = words(draws, 17), _lines(draws, 80)
    messages = [
        {"role": "system", "content": system},
        {"role": "user", "content": template.replace("{{task}}", _lines(draws, 210))},
    ]
    for turn in range(TURNS):
        messages += _exchange(draws, turn)
    messages[-1] = {"role": "exit", "content": patch, "extra": {"exit_status": "Submitted", "submission": patch}}
    config = {
        "agent": {"system_template": system, "instance_template": template, "step_limit": 250, "cost_limit": 3.0},
        "model": {"model_name": _MODEL, "observation_template": _lines(draws, 700)},
        "environment": {"image": name, "cwd": "/testbed", "timeout": 60},
    }
    info = {"model_stats": {"instance_cost": 0.04, "api_calls": TURNS}, "config": config, "mini_version": "2.3.0"}
    info |= {"exit_status": "Submitted", "submission": patch}
    return {"info": info, "messages": messages, "trajectory_format": "mini-swe-agent-1.1", "instance_id": name}


def _exchange(draws: random.Random, turn: int) -> list[dict]:
    """The log holds each reply twice, each command three times and each output twice."""
    text = words(draws, draws.randint(10, 250)) if turn % 5 in (1, 3) else ""
    command = _lines(draws, draws.randint(60, 360) if turn % 3 == 0 else 4)
    output = _lines(draws, int(draws.expovariate(1 / 140)))
    call_id, time = f"call_00_{draws.randbytes(12).hex()}", 1_780_000_000 + 5 * turn + draws.random()
    function = {"arguments": json.dumps({"command": command}), "name": "bash"}
    calls = [{"index": 0, "function": function, "id": call_id, "type": "function"}]
    reply = {"content": text, "role": "assistant", "tool_calls": calls, "function_call": None}
    prompt = 1700 + 530 * turn
    usage = {"completion_tokens": 80, "prompt_tokens": prompt, "total_tokens": prompt + 80}
    usage |= {"completion_tokens_details": None, "prompt_tokens_details": {"cached_tokens": prompt - 200}}
    usage |= {"prompt_cache_hit_tokens": prompt - 200, "prompt_cache_miss_tokens": 200}
    response = {
        "id": draws.randbytes(18).hex(),
        "created": int(time),
        "model": _MODEL,
        "object": "chat.completion",
        "system_fingerprint": f"fp_{'0' * 40}",
        "choices": [{"finish_reason": "tool_calls", "index": 0, "message": reply, "provider_specific_fields": {}}],
        "usage": usage,
    }
    actions = [{"command": command, "tool_call_id": call_id}]
    about_reply = {"actions": actions, "response": response, "cost": draws.random() / 1000, "timestamp": time}
    about_output = {"raw_output": output, "returncode": 0, "timestamp": time + 0.2, "exception_info": ""}
    observation = f"<returncode>0</returncode>\n<output>\n{output}</output>"
    return [
        {**reply, "provider_specific_fields": None, "extra": about_reply},
        {"content": observation, "extra": about_output, "tool_call_id": call_id, "role": "tool"},
    ]
