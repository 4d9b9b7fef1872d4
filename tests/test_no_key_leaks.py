"""Keys are planted all over requests and replies, and no output holds one. Only the command line and HTTP are used."""

import html
import json
import os
import random
import re
import string
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import quote

import httpx
from upstreams import Answer, answer_with, mock_upstream

from replay_service.dialects import DIALECTS
from replay_service.trajectory import Reasoning, Text, ToolCall, Turn

RANDOM = random.Random(7)
CORES = ["".join(RANDOM.choices(string.ascii_letters + string.digits, k=36)) + "7" for _ in range(5)]
OWN, IN_ENVIRONMENT, GITHUB, OPENAI = f"own/{CORES[0]}", CORES[1], f"ghp_{CORES[2]}", f"sk-proj-{CORES[3]}"
KEYS = f"{OWN} {IN_ENVIRONMENT}\n{GITHUB} é {OPENAI} postgres://app:{CORES[4]}@db/app"
LEAK = re.compile("|".join(core[start : start + 8] for core in CORES for start in range(30)))
CALL_ID, ARGUMENTS = f"call-{GITHUB}", {"command": KEYS, OPENAI: [OWN]}
SCHEMA = {"type": "object", "properties": {GITHUB: {"type": "string", "default": KEYS, "enum": [OWN]}}}

# It sends its task's calls again, with something new in a tool's output, and prints all that it sends and gets.
AGENT = """
import json, os, sys, urllib.error, urllib.request
base = os.environ["OPENAI_BASE_URL"].removesuffix("/v1")
for path, body in json.load(open(sys.argv[1]))[os.environ["REPLAY_INSTANCE_ID"].partition("-")[0]]:
    body = body.replace("exit code 0", "exit code 1")
    headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    print(body, urllib.request.urlopen(urllib.request.Request(base + path, body.encode(), headers)).status)
"""


def requests_of(api):
    """Two turns, of which the first is streamed, as paths and bodies."""
    prompt, output, arguments = f"Do {api} with {KEYS}", f"exit code 0\n{KEYS}", json.dumps(ARGUMENTS)
    tool, text = {"name": "bash", "description": KEYS}, {"type": "text", "text": KEYS}
    if api == "chat":
        field, path = "messages", "/v1/chat/completions"
        fields = {"tools": [{"type": "function", "function": tool | {"parameters": SCHEMA}}], "stop": [OWN]}
        call = {"id": CALL_ID, "type": "function", "function": {"name": "bash", "arguments": arguments}}
        image = {"type": "image_url", "image_url": {"url": f"https://example.org/a.png?k={quote(OWN, safe='')}"}}
        items = [
            {"role": "system", "content": KEYS},
            {"role": "user", "content": [{"type": "text", "text": prompt}, image]},
            {"role": "assistant", "content": KEYS, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": CALL_ID, "content": output},
        ]
    elif api == "responses":
        field, path = "input", "/v1/responses"
        fields = {"instructions": KEYS, "tools": [tool | {"type": "function", "parameters": SCHEMA}]}
        items = [
            {"role": "user", "content": prompt},
            {"role": "assistant", "content": KEYS},
            {"type": "function_call", "call_id": CALL_ID, "name": "bash", "arguments": arguments},
            {"type": "function_call_output", "call_id": CALL_ID, "output": output},
        ]
    elif api == "messages":
        field, path, fields = "messages", "/v1/messages", {"system": KEYS, "tools": [tool | {"input_schema": SCHEMA}]}
        call = {"type": "tool_use", "id": CALL_ID, "name": "bash", "input": ARGUMENTS}
        items = [
            {"role": "user", "content": prompt},
            {"role": "assistant", "content": [text, call]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": CALL_ID, "content": output}]},
        ]
    else:
        field, path = "contents", f"/v1beta/models/{GITHUB}:"
        declared = [{"functionDeclarations": [tool | {"parameters": SCHEMA}]}]
        fields = {"systemInstruction": {"parts": [{"text": KEYS}]}, "tools": declared}
        call = {"id": CALL_ID, "name": "bash"}
        items = [
            {"role": "user", "parts": [{"text": prompt}]},
            {"role": "model", "parts": [{"text": KEYS}, {"functionCall": call | {"args": ARGUMENTS}}]},
            {"role": "user", "parts": [{"functionResponse": call | {"response": {"output": output}}}]},
        ]
    fields |= {"metadata": {OWN: KEYS}, OPENAI: KEYS}
    opening = items[: 2 if api == "chat" else 1]
    for history, stream in ((opening, True), (items, False)):
        if api == "gemini":
            yield path + ("streamGenerateContent?alt=sse" if stream else "generateContent"), fields | {field: history}
        else:
            yield path, fields | {field: history, "model": GITHUB, "stream": stream}


def spelled(body):
    """With some of its characters escaped, as JSON allows."""
    return re.sub("gh|sk|own/", lambda found: "".join(f"\\u{ord(c):04x}" for c in found[0]), json.dumps(body))


def answer(seen):
    if "/files/" in seen.path:
        return Answer([json.dumps({GITHUB: KEYS}).encode()])
    api = re.search(rb"Do (\w+) with", seen.body)[1].decode()
    dialect, is_first = next(each for each in DIALECTS if each.name == api), b"exit code" not in seen.body
    parts = (
        (Text(KEYS), ToolCall(CALL_ID, "bash", json.dumps(ARGUMENTS))) if is_first else (Reasoning(KEYS), Text(KEYS))
    )
    reply = answer_with(Turn(parts), stream=is_first, dialect=dialect, reply_id=f"-{OPENAI}")
    unknown = json.dumps({GITHUB: KEYS})[:-1].encode() + b',"'
    reply.chunks = [chunk.replace(b'{"', unknown, 1) for chunk in reply.chunks]
    return reply


class Outputs:
    """A folder that gets all that is written or shown."""

    def __init__(self, folder):
        self.folder, self._count = folder, 0
        folder.mkdir()

    def keep(self, name, text):
        self._count += 1
        (self.folder / f"{self._count}-{name}.txt").write_text(text)

    def start(self, *words, **variables):
        return subprocess.Popen(
            [sys.executable, "-m", "replay_service", *map(str, words)],
            cwd=self.folder,
            env=os.environ | {"DEPLOY_TOKEN": IN_ENVIRONMENT} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *words, status=0, **variables):
        process = self.start(*words, **variables)
        self.keep(words[0], printed := process.communicate(timeout=120)[0])
        assert process.returncode == status, printed

    @contextmanager
    def service(self, *words):
        process = self.start(*words, "--port", "0", "--log-format", "json")
        try:
            url = next(json.loads(line)["url"] for line in process.stdout if '"ready"' in line)
            with httpx.Client(base_url=url, headers={"authorization": f"Bearer {OWN}"}, trust_env=False) as client:
                yield client
        finally:
            process.terminate()
            self.keep(words[0], process.communicate(timeout=60)[0])

    def leaks(self):
        """Without punctuation, the pieces of a stream join up."""
        texts = {path: path.read_text() for path in self.folder.rglob("*") if path.is_file()}
        found = {path: LEAK.search(re.sub(r"\W", "", text)) for path, text in texts.items()}
        return {
            str(path.relative_to(self.folder)): match.string[max(0, match.start() - 60) : match.end()]
            for path, match in found.items()
            if match
        }


def test_no_output_holds_a_key(tmp_path):
    outputs = Outputs(tmp_path / "outputs")
    tasks = {each.name: [(path, spelled(body)) for path, body in requests_of(each.name)] for each in DIALECTS}
    calls = [(f"/instances/{api}-{GITHUB}{path}", body) for api, turns in tasks.items() for path, body in turns]
    calls.append((f"/v1/files/{GITHUB}/{quote(OWN, safe='')}?q={quote(KEYS)}", spelled({OWN: KEYS})))

    with mock_upstream(answer) as model, outputs.service("record", "--upstream", model.url, "-o", "run.jsonl") as http:
        assert all(LEAK.search(http.post(path, content=body).raise_for_status().text) for path, body in calls)
        outputs.keep("status", http.get("/").text)

    with outputs.service("serve", "run.jsonl", "--strict", "--journal", "journal") as http:
        for path, body in calls:
            changed = body.replace("exit code 0", "exit code 1").replace("Do ", "Undo ").replace("?q=", "?r=")
            replies = [http.post(path, content=text, headers={"x-replay-run": OWN}) for text in (body, changed)]
            assert replies[0].headers["x-replay-outcome"] == "hit" and "[redacted]" in replies[0].text, replies[0].text
            assert replies[1].is_error == (changed != body)
            outputs.keep("replies", "".join(f"{reply.headers.raw}{reply.text}" for reply in replies))
        for body in ({"messages": [{"role": KEYS}]}, {"messages": [{"role": "user", "content": f"# Task: {OWN}"}]}):
            refused = http.post("/v1/chat/completions", json=body)
            assert refused.is_error
            outputs.keep("refused", f"{refused.headers.raw}{refused.text}")
        waiting, seen = ["/", "/incidents", "/metrics"], set()
        while waiting:
            outputs.keep("page", page := http.get(waiting.pop()).raise_for_status().text)
            links = {html.unescape(link) for link in re.findall(r'href="(recording[^"#]*)', page)} - seen
            seen |= links
            waiting += links
        assert len(seen) > len(calls)

    (tmp_path / "calls.json").write_text(json.dumps(tasks))
    (tmp_path / "agent.py").write_text(AGENT)
    agent = [sys.executable, "-I", "-S", tmp_path / "agent.py", tmp_path / "calls.json"]
    verifier = f"cat {tmp_path / 'calls.json'}; false"
    outputs.run("sweep", "run.jsonl", "-o", "sweep", "--verify", verifier, "--", *agent, OPENAI_API_KEY=OWN)
    outputs.run("report", "sweep", "--html", "report.html", "--json")
    assert "exit code 1" in (outputs.folder / "report.html").read_text()
    outputs.run("inspect", f"--{GITHUB}", status=2)
    assert outputs.leaks() == {}
