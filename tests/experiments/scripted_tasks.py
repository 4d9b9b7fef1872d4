"""Four small tasks, and a scripted model that solves some attempts at them."""

import contextlib
import json
import re
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Task(NamedTuple):
    instruction: str
    files: dict[str, str]
    check: str
    attempts: list[list[str]]  # the commands of each


SAME = "Write the answer that the files call for."
TABLE = "".join(" ".join(str(row * column % 991) for column in range(30)) + "\n" for row in range(35))
TASKS = {
    "sum": Task(
        "Add up numbers.txt.",
        {"numbers.txt": "2\n3\n"},
        "grep -qx 5 answer",
        [["cat numbers.txt", "awk '{ s += $1 } END { print s }' numbers.txt > answer"], ["echo 6 > answer"]],
    ),
    # These two share an instruction, and the model lists the files to tell them apart.
    "north": Task(
        SAME, {"north": "cold\n"}, "grep -qx cold answer", [["cp north answer"], ["cat north", "cp north answer"]]
    ),
    "south": Task(SAME, {"south": "warm\n"}, "grep -qx warm answer", [["cp south answer"], ["touch answer"]]),
    "table": Task(
        "Count the rows of table.txt.",
        {"table.txt": TABLE},
        "grep -qx 35 answer",
        [["cat table.txt", "wc -l < table.txt > answer"], ["cat table.txt", "echo 34 > answer"]],
    ),
}
_SUMMARY_PROMPTS = ("You are about to hand off", "You are picking up", "The next agent has")


def write_harbor_tasks(folder):
    for name, task in TASKS.items():
        files = {
            "instruction.md": task.instruction,
            "task.toml": "[agent]\ntimeout_sec = 100\n",
            **{f"environment/files/{file}": text for file, text in task.files.items()},
            "tests/test.sh": f"#!/bin/sh\ncd /work\n({task.check} && echo 1 || echo 0) > /logs/verifier/reward.txt\n",
        }
        for file, text in files.items():
            (folder / name / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / name / file).write_text(text)


class _Script:
    """Each reply carries its task, attempt and step, from which the next one follows."""

    def __init__(self):
        self._started = Counter()

    def reply(self, request):
        texts = [json.dumps(message) for message in request["messages"]]
        if marks := re.findall(r"\((\w+) (\d)\.(\d+)\)", "".join(texts)):
            name, attempt, step = marks[-1][0], int(marks[-1][1]), max(int(mark[2]) for mark in marks)
        elif SAME in "".join(texts) and not any(message["role"] == "assistant" for message in request["messages"]):
            return self._running(["ls"], "Which task is this?", "call_ls", request)
        else:
            asked = [name for name, task in TASKS.items() if task.instruction in "".join(texts)]
            name = next((name for name in asked if name in texts[-1]), asked[0])
            attempt, step = self._started[name] % 2, -1
            self._started[name] += 1
        if str(request["messages"][-1]["content"]).startswith(_SUMMARY_PROMPTS):
            return {"content": f"Notes on {len(texts)} messages ({name} {attempt}.{step})"}
        commands = TASKS[name].attempts[attempt][step + 1 : step + 2]
        return self._running(commands, f"({name} {attempt}.{step + 1})", f"call_{name}_{attempt}_{step + 1}", request)

    def _running(self, commands, mark, call_id, request):
        """With no command, the reply ends the run."""
        if not request.get("tools"):
            keys = [{"keystrokes": f"{command}\n", "duration": 0.5} for command in commands]
            reply = json.dumps({"analysis": mark, "plan": "On.", "commands": keys, "task_complete": not keys})
            # Harbor's log drops these words, so a replay counts far fewer tokens than the recorded run did.
            return {"content": "Let me think it over. " * 400 * (mark == "(sum 0.0)") + reply}
        if submit := re.search(r"echo COMPLETE_TASK\w+", json.dumps(request["messages"][:2])):
            commands = commands or [submit[0]]
        functions = [{"name": "bash", "arguments": json.dumps({"command": command})} for command in commands]
        calls = [{"index": 0, "id": call_id, "type": "function", "function": f} for f in functions]
        return {"content": mark, **({"tool_calls": calls} if calls else {})}


def _response(message, stream):
    """Its content type and its body. A stream has one chunk."""
    choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    head = {"id": "scripted", "created": int(time.time()), "model": "replay", "usage": usage}
    if not stream:
        return "application/json", json.dumps(
            {**head, "object": "chat.completion", "choices": [{**choice, "message": message}]}
        )
    chunk = {**head, "object": "chat.completion.chunk", "choices": [{**choice, "delta": message}]}
    return "text/event-stream", f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"


@contextlib.contextmanager
def scripted_model(stalls_from=None):
    """Gives its base URL. A request of `stalls_from` messages or more is never answered."""
    script, lock, closing = _Script(), threading.Lock(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            if stalls_from and len(request["messages"]) >= stalls_from:
                closing.wait()
                return
            with lock:
                message = {"role": "assistant", **script.reply(request)}
            kind, body = _response(message, request.get("stream"))
            self.send_response(200)
            self.send_header("content-type", kind)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            closing.set()
            server.shutdown()
