"""Runs real agents against a scripted model, and stores their trimmed traffic and logs beside this file.

.ci/install-agents all
.ci/loopback-only .venv/bin/python tests/captures/make_captures.py [AGENT...]
"""

import copy
import json
import platform
import re
import shutil
import sys
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

import real_agents  # noqa: E402
from public_surface import listening, post, rows  # noqa: E402

# name: how to start it, its shell tool, the argument for the command, and its log's name here
AGENTS = {
    "pi": (real_agents.pi, "bash", "command", "events.jsonl"),
    "mini-swe-agent": (real_agents.mini, "bash", "command", "traj.json"),
    "codex": (real_agents.codex, "exec_command", "cmd", "rollout.jsonl"),
    "claude-code": (real_agents.claude, "Bash", "command", "session.jsonl"),
    "opencode": (real_agents.opencode, "bash", "command", None),  # it writes no log that we read
}
MARKED_TASK = (real_agents.DEMO_REPO / "TASK.md").read_text().strip()
TASK = MARKED_TASK.split("\n", 2)[2]
HEADERS = {
    "user-agent",
    "anthropic-version",
    "session-id",
    "x-session-id",
    "x-claude-code-session-id",
    "x-codex-turn-metadata",
}
DEMO = rows(real_agents.ROOT / "trajectories/demo.jsonl")
SCRIPTED = "\n".join(part.get("text", "") for turn in DEMO[1]["trajectory"]["turns"] for part in turn["parts"])
OURS = re.compile(r'median|stats\.py|check\.py|^Chunk ID|^\{"')  # the task, commands, their output, and JSON
THEIRS = "<system-reminder>", "Note: "  # even where they quote our files


def write_rows(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n" for value in values)
    path.write_text("".join(lines), encoding="utf-8")


def script(name):
    """The demo's turns in the agent's own shell tool, and a title, with no prompts to compare."""
    _, tool, argument, _ = AGENTS[name]
    header, demo = copy.deepcopy(DEMO)
    turns = [
        {k: turn[k] for k in ("parts", "finish_reason", "usage") if k in turn} for turn in demo["trajectory"]["turns"]
    ]
    for call in (part for turn in turns for part in turn["parts"] if part["type"] == "tool_call"):
        more = {"description": "run"} if name == "opencode" else {}
        call.update(name=tool, arguments=json.dumps({argument: json.loads(call["arguments"])["command"], **more}))
    title = [{"parts": [{"type": "text", "text": "Fix the median"}]}]
    return [header, {"trajectory": {"key": "main", "turns": turns}}, {"trajectory": {"key": "title", "turns": title}}]


def coarse_tokenizer(folder):
    """Tokens of 60 characters, so that a stream has few events."""
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]{1,60}"), "isolated")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@contextmanager
def relay(model, wire):
    """Passes calls on to `model`, and adds them to `wire`. Yields its URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            headers = {name.lower(): value for name, value in self.headers.items() if name.lower() in HEADERS}
            call = {"path": self.path, "headers": headers, "body": body}
            if body.get("tools"):
                reply = post(model, {**call, "path": f"/instances/main{self.path}"})
            else:
                asked = {**body, "messages": [{"role": "user", "content": "Go."}]}
                reply = post(model, {"path": f"/instances/title{self.path}", "body": asked})
            kind = reply.headers["content-type"]
            wire.append({**call, "response": {"status": reply.status_code, "content_type": kind, "body": reply.text}})
            self.send_response(reply.status_code)
            self.send_header("content-type", kind)
            self.send_header("content-length", str(len(reply.content)))
            self.end_headers()
            self.wfile.write(reply.content)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def capture(name, scratch):
    """The agent's calls, and the records of its log."""
    write_rows(scratch / "script.jsonl", script(name))
    wire, repo = [], real_agents.broken_repo(scratch / "repo")
    tokenizer = coarse_tokenizer(scratch / "tokenizer")
    with listening("serve", scratch / "script.jsonl", "--tokenizer", tokenizer) as model, relay(model, wire) as url:
        log = real_agents.run_agent(AGENTS[name][0], url, MARKED_TASK if name == "pi" else TASK, repo, scratch / "home")
    assert real_agents.is_fixed(repo), (scratch / "home/stderr.txt").read_text()
    if AGENTS[name][3] is None:
        return wire, []
    (log,) = log.rglob("*.jsonl") if log.is_dir() else [log]
    return wire, [json.loads(log.read_bytes())] if log.suffix == ".json" else rows(log)


def shortened(text):
    """A vendor's text is cut to its first words, inside its tag. Equal texts stay equal."""
    if TASK in text and "<system_information>" in text:  # mini-swe-agent's template
        return f"{text[: text.index(TASK)]}{TASK}\n\n[cut]\n\n<system_information>\nLinux\n</system_information>"
    is_ours = text in SCRIPTED or (OURS.search(text) and len(text) < 1000 and not text.startswith(THEIRS))
    if is_ours or len(text) <= 80 or len(text.split()) < 8:
        return text
    if tagged := re.fullmatch(r"(\s*<([\w -]+)>\n)(.*)(\n</\2>\s*)", text, re.DOTALL):
        return tagged[1] + shortened(tagged[3]) + tagged[4]
    return " ".join(text.split()[:5]) + " [cut]"


def tool_name(tool):
    return tool if isinstance(tool, str) else tool.get("function", tool).get("name")


def trimmed(value, tool, key=None):
    if isinstance(value, dict):
        return {name: trimmed(item, tool, name) for name, item in value.items()}
    if isinstance(value, list):
        kept = [item for item in value if key not in ("tools", "toolsAdded") or tool_name(item) == tool]
        return [trimmed(item, tool) for item in kept]
    if key == "description" and isinstance(value, str) and len(words := value.split()) > 3:
        return " ".join(words[:3]) + " [cut]"
    return shortened(value) if isinstance(value, str) else value


def neutral(value, scratch):
    """Without this machine's paths, names and ids."""
    text = json.dumps(value, ensure_ascii=False)
    for ours, theirs in {
        str(scratch / "home"): "/home/user",
        str(scratch): "/home/user",
        re.sub(r"[\W_]", "-", str(scratch)): "-home-user",
        str(real_agents.ROOT): "/opt/replay-service",
        platform.version(): "#1",
        platform.release(): "6.0.0",
    }.items():
        text = text.replace(ours, theirs)
    text = re.sub(rf"\b{re.escape(platform.node())}\b", "host", text)
    return json.loads(re.sub(r'((?:device|installation)[_-]id\\*": ?\\*")[\w-]+', r"\g<1>0", text))


def main(names):
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder).resolve()
            wire, log = neutral(capture(name, scratch), scratch)
        _, tool, _, log_name = AGENTS[name]
        shutil.rmtree(HERE / name, ignore_errors=True)
        write_rows(HERE / name / "wire.jsonl", ({**call, "body": trimmed(call["body"], tool)} for call in wire))
        if log_name:
            write_rows(HERE / name / "log" / log_name, trimmed(log, tool))


if __name__ == "__main__":
    main(sys.argv[1:] or AGENTS)
