"""One trial of a sweep. Above a concurrency of 1, the first attempt's command fails."""

import http.client
import json
import os
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

TOOLS = [{"type": "function", "function": {"name": "bash", "description": "Run it.", "parameters": {"type": "object"}}}]


def solve(prompt, result):
    """The last reply's text, or None after an error. Every command gives `result`."""
    url = urlsplit(os.environ["OPENAI_BASE_URL"])
    headers = {"authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "content-type": "application/json"}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]
    while True:
        connection = http.client.HTTPConnection(url.netloc)
        body = json.dumps({"model": "scripted", "messages": messages, "tools": TOOLS})
        connection.request("POST", f"{url.path}/chat/completions", body, headers)
        reply = json.load(connection.getresponse())
        connection.close()
        if "error" in reply:
            return None
        messages.append(message := reply["choices"][0]["message"])
        if not message.get("tool_calls"):
            return message["content"]
        messages += [{"role": "tool", "tool_call_id": call["id"], "content": result} for call in message["tool_calls"]]


def output(text="ok", status=0):
    """The recording has another order number, so under --strict a trial passes only with --ignore."""
    return json.dumps({"returncode": status, "output": f"Order #200: {text}"})


def hang_if_asked(task):
    """Where the stored sweeps were interrupted."""
    if os.environ.get("HANG_AT") == f"{os.environ['REPLAY_CONCURRENCY']}/{task}":
        Path("hanging").touch()
        time.sleep(60)


if __name__ == "__main__":
    task, attempt = os.environ["REPLAY_INSTANCE_ID"], os.environ["REPLAY_ATTEMPT"]
    hang_if_asked(task)
    fails = int(os.environ["REPLAY_CONCURRENCY"]) > 1 and (task, attempt) == ("build-1", "0")
    prompt = Path(os.environ["REPLAY_PROMPT_FILE"]).read_text(encoding="utf-8")
    answer = solve(prompt, output("No space left on device", 3) if fails else output())
    if fails:
        solve("Summarize this conversation.", "")  # a side call that was not recorded
    print("finished", task)
    if fails or answer is None:
        sys.exit(1)
    Path(os.environ["REPLAY_TRIAL_DIR"], "answer.txt").write_text(answer, encoding="utf-8")
