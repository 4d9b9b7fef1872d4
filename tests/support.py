"""Small recordings, and the real server on loopback in a thread, with a clock that the test may own."""

import asyncio
import json
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest

from replay_service.catalog.store import Catalog
from replay_service.dialects.chat import write_message
from replay_service.files import recording
from replay_service.files.history import Transcript
from replay_service.process.service import metric_in
from replay_service.server.lifecycle import BACKLOG, WorkerServer, uses_direct_transport
from replay_service.server.run import bind
from replay_service.server.service import Service
from replay_service.settings import Settings
from replay_service.trajectory import Message, Text, ToolCall, Trajectory, Turn, Usage

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
DEMO = ROOT / "trajectories/demo.jsonl"
needs_captures = pytest.mark.skipif(not (SHARED / "captures").is_dir(), reason="the captured traffic is not here")
HAS_DIRECT = uses_direct_transport()
BASH = {"name": "bash", "description": "Run a command.", "parameters": {"type": "object"}}


def user(text):
    return Message("user", text)


def result(call_id, text="returncode: 0\nok", **fields):
    return Message("tool", text, call_id=call_id, **fields)


def turn(text="", *call_ids, command="ls", **fields):
    calls = [ToolCall(call_id, "bash", json.dumps({"command": command})) for call_id in call_ids]
    return Turn((*([Text(text)] if text else []), *calls), **{"usage": Usage(100, 10), **fields})


def trajectory(*steps, **fields):
    """From messages and turns, in the order of the conversation."""
    transcript = Transcript()
    for step in steps:
        transcript.reply(step) if isinstance(step, Turn) else transcript.add(step)
    return Trajectory(transcript.turns, trailing=transcript.trailing, **fields)


def task(name, turns=3, tag="", **fields):
    """`turns - 1` tool calls and a closing text, each of which says whose it is."""
    steps = [user(f"# Task: {name}\nFix it.")]
    for number in range(turns - 1):
        call_id = f"call_{name}{tag}_{number}"
        steps += [turn(f"{name}{tag} step {number}", call_id), result(call_id)]
    return trajectory(*steps, turn(f"{name}{tag} done"), **fields)


def history(recorded, number):
    """The request that turn `number` answered."""
    return list(recorded.requests())[number][1]


def chat_body(messages, **fields):
    return {"model": "m", "messages": [write_message(message) for message in messages], **fields}


def store(path, *trajectories):
    recording.write(path, trajectories)
    return path


def catalog_of(trajectories, **settings):
    catalog = Catalog(Settings(**settings))
    with catalog.changing():
        catalog.add(Path("given"), trajectories)
    return catalog


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return value


class ManualClock:
    """Stands still until the test moves it."""

    def __init__(self):
        self.time = 0.0
        self._loop = None
        self._timer = None

    def now(self):
        return self.time

    def at(self, moment):
        return self.time

    def call_at(self, when, callback):
        self._loop, self._timer = asyncio.get_running_loop(), (when, callback)
        self._loop.call_soon(self._fire)
        return self

    def cancel(self):
        self._timer = None

    def move_to(self, when):
        """Returns once the server has done what is due by then."""
        wait_until(lambda: self._loop)
        asyncio.run_coroutine_threadsafe(self._move(when), self._loop).result(20)

    async def _move(self, when):
        self.time = when
        while self._fire():
            await asyncio.sleep(0)

    def _fire(self):
        if due := bool(self._timer and self._timer[0] <= self.time):
            (_, callback), self._timer = self._timer, None
            callback()
        return due


class Served:
    def __init__(self, port, client, connections=()):
        self.connections = connections
        self.port, self.url, self.http = port, f"http://127.0.0.1:{port}", client

    def chat(self, messages, path="/v1/chat/completions", headers=None, **fields):
        return self.http.post(path, content=json.dumps(chat_body(messages, **fields)), headers=headers)

    def metric(self, name, **labels):
        return metric_in(self.http.get("/metrics").text, name, **labels)


TRANSPORT = {"direct": True}  # see the `transport` fixture
on_one_transport = pytest.mark.parametrize("transport", ["direct"], indirect=True)  # for a slow test of other things


@contextmanager
def serving(*paths, clock=None, **settings):
    with ExitStack() as cleanup:
        service = Service.load(Settings(paths=paths, **{"shutdown_grace": 0, **settings}), cleanup)
        listener = cleanup.enter_context(bind("127.0.0.1", 0))
        listener.listen(BACKLOG)
        port, server = listener.getsockname()[1], WorkerServer(service, TRANSPORT["direct"] and HAS_DIRECT, clock)
        thread = threading.Thread(target=server.run_on, args=(listener,))
        thread.start()
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, verify=False, timeout=20) as client:
                wait_until(lambda: server.started)
                yield Served(port, client, server.server_state.connections)
        finally:
            server.should_exit = True
            thread.join()


def text_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def events_of(body):
    lines = body.split(b"\n")
    return [json.loads(line[6:]) for line in lines if line.startswith(b"data: ") and line != b"data: [DONE]"]
