"""A program written against a release keeps working: no name in its `surface.json` goes. New ones may come."""

import inspect
import json
import re
import sys
from contextlib import ExitStack
from functools import cache

import httpx
import pytest
import typer
from public_surface import listening, post, rows
from released_tools import DROPPED, RELEASES, keys_of, losses, read
from sweeping import cli

from replay_service import testing
from replay_service.cli import app

KEY = "released-key"
CHAT = "/v1/chat/completions"


def asking(text):
    """A body that all four APIs take."""
    contents = [{"role": "user", "parts": [{"text": text}]}]
    return {"model": "scripted", "messages": [{"role": "user", "content": text}], "input": text, "contents": contents}


TASK, UNMARKED = asking("# Task: build-1"), asking("Hello")


@pytest.fixture
def surface(release):
    return read(release / "surface.json")


@pytest.fixture(scope="module")
def service_of():
    """One service for each release, set up through variables, to show that they are read and not only declared."""

    @cache
    def start(stored):
        journal, log = stored / "new-journal", stored / "service.log"
        variables = {"REPLAY_PATHS": stored / "imported.jsonl", "REPLAY_API_KEY": KEY, "REPLAY_JOURNAL": journal}
        stderr = services.enter_context(log.open("wb"))
        client = services.enter_context(listening("serve", stderr=stderr, REPLAY_ON_REPEAT="last", **variables))
        client.headers["authorization"], client.journal, client.log = f"Bearer {KEY}", journal, log
        return client

    with ExitStack() as services:
        yield start


@pytest.fixture
def service(service_of, stored):
    return service_of(stored)


def gone(old, new):
    return sorted(set(old) - set(new))


def commands():
    """Each command's arguments in order, and its options under each of their names."""

    def described(command, parameter):
        usage, _ = parameter.get_help_record(typer.Context(command)) or ("", "")
        choices = re.search(r"[\w-]+(\|[\w-]+)+", usage)
        variables = parameter.envvar or []
        return {
            "flag": bool(getattr(parameter, "is_flag", False)),
            "repeatable": parameter.multiple or parameter.nargs == -1,
            "required": parameter.required,
            "aliases": parameter.opts,
            "choices": choices[0].split("|") if choices else [],
            "variables": [variables] if isinstance(variables, str) else list(variables),
        }

    return {
        name: {
            alias if alias.startswith("-") else f"argument {number}": described(command, parameter)
            for number, parameter in enumerate(sorted(command.params, key=lambda p: p.param_type_name != "argument"))
            for alias in [*parameter.opts, *parameter.secondary_opts]
        }
        for name, command in typer.main.get_command(app).commands.items()
    }


def series_in(exposition):
    """The types, and each series with one label at a time: a later release may add labels."""
    found = set(re.findall(r"^# TYPE (\w+ \w+)$", exposition, re.MULTILINE))
    for name, labels in re.findall(r"^(\w+)(?:\{(.*)\})? ", exposition, re.MULTILINE):
        found |= {name, *(f"{name} {label}={value}" for label, value in re.findall(r'(\w+)="(.*?)"', labels))}
    return found


def test_commands_options_and_their_variables(surface):
    now = commands()
    assert gone(surface["commands"], now) == []
    for command, parameters in surface["commands"].items():
        assert gone(parameters, now[command]) == [], command
        for name, new in now[command].items():
            old = parameters.get(name, {})
            was_required = any(parameters.get(alias, {}).get("required") for alias in [name, *new["aliases"]])
            assert was_required or not new["required"], (command, name)
            if name in parameters:
                assert old.get("flag", False) == new["flag"], (command, name)
                assert new["repeatable"] or not old.get("repeatable"), (command, name)
                assert gone(old.get("variables", []), new["variables"]) == [], (command, name)
                assert gone(old.get("choices", []), new["choices"]) == [], (command, name)


def test_the_values_of_fail_on(surface, stored):
    conditions = ",".join(surface["values"]["--fail-on"])
    status, output = cli("report", stored / "sweep-finished", "--json", "--fail-on", conditions)
    assert status == 1 and json.loads(output)["levels"]


def test_routes(surface, service):
    routes = surface["routes"]
    under_prefixes = [
        route.replace(" ", f" {prefix}{version}")
        for route in routes["api"]
        for prefix in routes["prefixes"]
        for version in ("", "/v1")
    ]
    for route in [*routes["open"], *routes["behind_the_key"], *routes.get("gemini", []), *under_prefixes]:
        method, path = route.format(run="nightly", id="build-1", n=0).split()
        assert service.request(method, path, json=TASK if method == "POST" else None).is_success, route
        keyless = service.request(method, path, headers={"authorization": ""})
        assert keyless.status_code == (200 if route in routes["open"] else 401), route
    for route in routes.get("described", []):
        assert service.request(*route.split()).is_success, route
    assert service.get("/v1/responses", headers={"connection": "upgrade", "upgrade": "websocket"}).status_code == 426


def test_prefixes_and_request_headers_pick_the_recording_and_name_the_run(surface, service):
    names = surface["request_headers"]
    for attempt in 0, 1:
        pins = {names["run"]: f"header-{attempt}", names["instance"]: "build-1", names["attempt"]: str(attempt)}
        service.post(CHAT, json=UNMARKED, headers=pins)
        prefix = surface["routes"]["prefixes"][-1].format(run=f"prefix-{attempt}", id="build-1", n=attempt)
        service.post(prefix + CHAT, json=UNMARKED)
    service.post("/journal/flush")
    calls = [line["call"] for path in service.journal.glob("*.jsonl") for line in rows(path) if "call" in line]
    expected = [(f"{way}-{attempt}", "build-1", attempt) for way in ("header", "prefix") for attempt in (0, 1)]
    assert gone(expected, [(call["run"], call["instance"], call["attempt"]) for call in calls]) == []
    for name, value in names["key"].items():
        assert service.get("/v1/models", headers={"authorization": "", name: value.format(key=KEY)}).is_success


def test_reply_headers(surface, service):
    replies = {
        "hit": service.post(CHAT, json=TASK),
        "stream": service.post(CHAT, json={**TASK, "stream": True}),
        "miss": service.post(CHAT, json=UNMARKED),
        "401": service.get("/", headers={"authorization": ""}),
        "drift": service.post(CHAT, json={**TASK, "model": "another"}),
    }
    for kind, reply in replies.items():
        assert gone(surface["reply_headers"].get(kind, []), reply.headers) == [], kind


def test_the_errors_of_a_miss(surface, service):
    for path, expected in surface["miss_errors"].items():
        reply = service.post(path, json=UNMARKED)
        assert gone(expected["keys"], keys_of(reply.json())) == [], path
        assert losses(expected["values"], {"status": reply.status_code, **reply.json()}) == [], path


def test_metrics(surface, service):
    assert gone(surface["metrics"], series_in(service.get("/metrics").text)) == []


def test_the_keys_of_log_lines_journal_lines_and_other_routes(surface, stored, service):
    for call in rows(stored / "expected/journal-calls.jsonl"):
        post(service, call)
    service.post("/journal/flush")
    logged = rows(service.log)
    found = {
        "ready": service.ready,
        **{event: [line for line in logged if line["message"] == event] for event in ("miss", "divergence", "drift")},
        "journal": [line for path in service.journal.glob("*.jsonl") for line in rows(path)],
        "models": service.get("/v1/models").json(),
        "count_tokens": service.post("/v1/messages/count_tokens", json=TASK).json(),
    }
    assert service.ready["message"] == "ready"
    for name, value in found.items():
        assert gone(surface["json"].get(name, []), keys_of(value)) == [], name


def test_the_keys_of_inspect_report_and_rescore(surface, printed, rescored):
    found = {
        "inspect": printed("inspect", "imported.jsonl"),
        "report": printed("report", "sweep-finished"),
        "rescore": read(rescored / "summary.json"),
        "scores": rows(rescored / "scores.jsonl"),
    }
    for name, value in found.items():
        assert gone(surface["json"][name], keys_of(value) | DROPPED) == [], name


def test_the_keys_of_bench(surface, stored, service):
    options = "--task", "build-1", "--warmups", "0", "--runs", "1", "--inter-turn-gap", "const:0s", "--json"
    url = f"{service.ready['url']}/v1"
    status, output = cli("bench", stored / "imported.jsonl", "--url", url, "--api-key", KEY, *options)
    assert status == 0
    found = json.loads(output)
    assert gone(surface["json"]["bench"], keys_of(found)) == []
    before = read(stored / "bench.json")
    assert (found["format"], found["as_recorded"]) == (before["format"], before["as_recorded"])


@pytest.mark.parametrize("mode", ["trial", "job"])
def test_the_variables_that_a_sweep_gives(tmp_path, monkeypatch, mode):
    """One sweep serves for all releases."""
    given = [read(release / "surface.json")["sweep_variables"] for release in RELEASES]
    expected = {to: [name for variables in given for name in variables[to]] for to in ("trial", "verifier", "job")}
    for name in {name for names in expected.values() for name in names}:
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "names.py").write_text("import os, sys\nopen(sys.argv[1], 'w').write(' '.join(os.environ))\n")
    options = ["--job"] if mode == "job" else ["--verify", f"'{sys.executable}' names.py verifier"]
    command = sys.executable, "names.py", mode
    recordings = RELEASES[0] / "imported.jsonl"
    monkeypatch.chdir(tmp_path)
    cli("sweep", recordings, "--task", "lint-2", "-o", "out", *options, "--", *command)
    for name in [mode] if mode == "job" else [mode, "verifier"]:
        assert gone(expected[name], (tmp_path / name).read_text().split()) == [], name


def test_the_testing_module(surface):
    expected = surface["testing"]
    assert gone(expected["names"], dir(testing)) == []
    parameters = inspect.signature(testing.replaying).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
    upgraded = {"fail_on_divergence": True}  # the changelog has the step
    assert losses(expected["replaying"] | upgraded, defaults) == []
    assert {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD} <= {p.kind for p in parameters}


def test_the_values_of_replay_record(pytestconfig):
    """pytest itself parses them, as it does a user's command line."""
    modes = {
        mode for release in RELEASES for mode in read(release / "surface.json")["values"].get("--replay-record", [])
    }
    assert modes
    for mode in modes:
        config = type(pytestconfig).fromdictargs({}, ["--replay-record", mode, "--noconftest"])
        assert config.getoption("--replay-record") == mode


def test_the_fixture_and_the_values_of_fault(surface, stored, request):
    expected = surface["testing"]
    faults = [f"{kind}={int(kind == '429')}" for kind in surface["values"]["--fault"]]
    start = request.getfixturevalue(expected["fixture"])
    replay = start(stored / "imported.jsonl", fail_on_miss=False, api_key=KEY, fault=faults, inter_token_time=1)
    assert isinstance(replay, testing.Replay)
    assert gone(expected["Replay"], dir(replay)) == []
    assert gone(expected["environment"], replay.environment) == []
    assert (replay.base_url, replay.api_key) == (f"{replay.url}/v1", KEY)
    with httpx.Client(base_url=replay.url, headers={"x-api-key": KEY}, trust_env=False) as client:
        fault, miss = client.post(CHAT, json=TASK), client.post(CHAT, json=UNMARKED)
    assert (fault.status_code, fault.headers["x-replay-outcome"], miss.status_code) == (429, "fault", 404)
    assert gone(surface["reply_headers"]["429"], fault.headers) == []
    assert (replay.calls, replay.misses, replay.divergences) == (2, 1, 0)
    replay.check()
