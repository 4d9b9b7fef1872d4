"""A tiny agent that starts in milliseconds. It pretends to run each tool call, and notes what it was given.

`plan.json` in the working directory maps an instance id, or `ID@CONCURRENCY`, to a way to misbehave.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path

HOSTILE = "</pre><script>document.title='run'</script><img src=x id=injected>\x1b[31m {{ 7*7 }}"


def post(url, messages):
    address, _, path = url.removeprefix("http://").partition("/")
    body = json.dumps({"model": "m", "messages": messages}).encode()
    head = (
        f"POST /{path}/chat/completions HTTP/1.1\r\nhost: {address}\r\nconnection: close\r\n"
        f"authorization: Bearer {os.environ['OPENAI_API_KEY']}\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    with socket.create_connection(address.rsplit(":", 1), timeout=20) as connection:
        connection.sendall(head.encode() + body)
        return json.loads(connection.makefile("rb").read().partition(b"\r\n\r\n")[2])


def converse(url, prompt, quirk=None):
    messages = [{"role": "user", "content": prompt}]
    for turn in range(10):
        reply = post(url, messages)
        if "error" in reply:
            return None
        messages.append(message := reply["choices"][0]["message"])
        if quirk == "hang":
            hang()
        if quirk == "quit" or not message.get("tool_calls"):
            break
        output = f"returncode: 1\n{HOSTILE}" if quirk == "diverge" and turn == 1 else "returncode: 0\nok"
        messages += [{"role": "tool", "tool_call_id": call["id"], "content": output} for call in message["tool_calls"]]
    if quirk == "miss":
        post(url, [*messages, {"role": "user", "content": "Go on."}])
    return message["content"]


def hang():
    """With a child in a session of its own, as real agents start their tools."""
    if os.fork() == 0:
        os.setsid()
        note("hanging", os.getppid(), os.getpid())
    time.sleep(60)
    os._exit(1)


def note(name, *values):
    with Path(f"{name}.jsonl").open("a") as file:
        file.write(json.dumps(values) + "\n")


def quirk_of(instance):
    plan = json.loads(Path("plan.json").read_text())
    return plan.get(f"{instance}@{os.environ['REPLAY_CONCURRENCY']}") or plan.get(instance)


def run_trial():
    instance, url = os.environ["REPLAY_INSTANCE_ID"], os.environ["OPENAI_BASE_URL"]
    quirk, work = quirk_of(instance), Path(os.environ["REPLAY_TRIAL_DIR"])
    note("started", instance, int(os.environ["REPLAY_CONCURRENCY"]))
    note("given", dict(os.environ), sys.argv[1:], list(map(str, work.iterdir())))
    if quirk == "silent":
        return 0
    if quirk == "stray":
        post(url.partition("/runs/")[0] + "/v1", [{"role": "user", "content": "# Task: nobody"}])
    answer = converse(url, Path(os.environ["REPLAY_PROMPT_FILE"]).read_text(), quirk)
    (work / "answer").write_text(answer or "")
    return int(answer is None or quirk == "diverge")


def run_job():
    """Leaves the files that Harbor leaves."""
    job = Path(os.environ["REPLAY_JOB_DIR"], "job")
    job.mkdir()
    note("given", dict(os.environ), sys.argv[1:], [])
    (job / "result.json").write_text(json.dumps({"n_total_trials": 1}))
    for task in [*Path(os.environ["REPLAY_TASKS_FILE"]).read_text().splitlines(), *sys.argv[2:]]:
        for attempt in range(int(os.environ["REPLAY_ATTEMPTS"])):
            note("started", task, int(os.environ["REPLAY_CONCURRENCY"]))
            quirk = quirk_of(task)
            is_offline = quirk == "offline" or (quirk == "offline once" and attempt == 0)
            answer = None if is_offline else converse(os.environ["OPENAI_BASE_URL"], f"# Task: {task}\nFix it.", quirk)
            reward = float(quirk != "diverge" and "wrong" not in (answer or ""))
            result = {"task_name": task, "verifier_result": {"rewards": {"reward": reward}}}
            if quirk == "crash" and attempt == 0:
                result = {"task_name": task, "exception_info": {"exception_type": "EnvironmentStartTimeoutError"}}
            (trial := job / f"{task}__{attempt}").mkdir()
            if quirk != "silent":
                (trial / "result.json").write_text(json.dumps(result))
    return 0


if __name__ == "__main__":
    sys.exit(run_job() if sys.argv[1:2] == ["--job"] else run_trial())
