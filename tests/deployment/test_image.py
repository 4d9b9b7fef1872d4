"""The images, each run as its own user on a read-only root file system."""

import json
import os
import re
import signal
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from deployment_tools import attempt, background, compose, free_ports, pod, run, wait_for_200
from support import DEMO, ROOT, Served, events_of, history, store, task, text_of, wait_until

from replay_service.catalog.load import LoadReport, load

pytestmark = pytest.mark.deployment

# In a mount namespace of its own, so that no mount outlives the command. Unlike `buildah run`,
# this can make the root read-only, and leaves the command as the process that gets our signals.
_ENTER = """
root=$1; user=$2; shift 2
mount --bind "$root" "$root"
mount --rbind /dev "$root/dev"
mount --rbind /proc "$root/proc"
while [ "$1" != -- ]; do mkdir -p "$root$2"; mount --bind -o "$3" "$1" "$root$2"; shift 3; done; shift
mount -o remount,bind,ro "$root"
exec chroot --userspec "$user" "$root" /usr/bin/env -i "$@"
"""


class Container:
    def __init__(self, image, name):
        self.name = name
        self.root = Path(run("buildah", "mount", name).strip())
        self.config = json.loads(run("buildah", "inspect", "--type", "image", image))["Docker"]["config"]

    def command(self, arguments, environment=None, volumes=()):
        variables = [*self.config["Env"], *(f"{name}={value}" for name, value in (environment or {}).items())]
        mounts = [part for volume in volumes for part in volume]
        enter = ["unshare", "--mount", "sh", "-ec", _ENTER, "enter", self.root, self.config["User"]]
        return [*enter, *mounts, "--", *variables, *arguments]

    @contextmanager
    def serving(self, folder, environment=None, volumes=()):
        (port,), log = free_ports(1), folder / "service.log"
        environment = {**(environment or {}), "REPLAY_HOST": "127.0.0.1", "REPLAY_PORT": port}
        command = self.command([*self.config["Entrypoint"], *self.config["Cmd"]], environment, volumes)
        with (
            background(log, *command) as process,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=20) as client,
        ):
            wait_for_200(f"http://127.0.0.1:{port}/readyz", process, log)
            yield Served(port, client)
            process.send_signal(signal.SIGTERM)
            assert process.wait(20) in (0, -signal.SIGTERM), log.read_text()


@contextmanager
def container_of(image):
    name = run("buildah", "from", "--pull-never", image).strip()
    try:
        yield Container(image, name)
    finally:
        run("buildah", "rm", name)


@pytest.fixture(scope="module")
def image():
    with container_of("replay-service") as container:
        yield container


def scratch(folder):
    (folder / "tmp").mkdir()
    (folder / "tmp").chmod(0o1777)
    return folder / "tmp", "/tmp", "rw"


def replay_demo(served):
    """Checks every turn, and returns how many events that took."""
    (demo,) = load([DEMO], LoadReport())
    count = 0
    for number, recorded in enumerate(demo.turns):
        response = served.chat(history(demo, number), stream=True)
        deltas = [choice["delta"] for event in events_of(response.content) for choice in event["choices"]]
        arguments = [call["function"].get("arguments", "") for delta in deltas for call in delta.get("tool_calls", ())]
        assert response.headers["x-replay-outcome"] == "hit"
        assert "".join(delta.get("content") or "" for delta in deltas) == recorded.text
        assert "".join(arguments) == "".join(call.arguments for call in recorded.calls)
        count += len(deltas)
    assert count
    return count


def test_hadolint_passes():
    run("hadolint", "Dockerfile", "deploy/sandbox/Dockerfile")


def test_the_user_is_not_root_and_the_root_is_read_only(image):
    assert run("buildah", "run", image.name, "--", "id", "-u") == "10001\n"
    assert "Read-only file system" in attempt(*image.command(["touch", "/tmp/file"])).stderr
    assert "REPLAY_HOST=0.0.0.0" in image.config["Env"]


def test_every_package_is_pinned_and_none_is_torch(image):
    def normal(name):
        return re.sub(r"[-_.]+", "-", name).lower()

    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = {normal(name): version for name, version in (line.split("==") for line in lines if "==" in line)}
    folders = image.root.glob("opt/venv/lib/*/site-packages/*.dist-info")
    installed = {normal(name): version for name, version in (folder.stem.split("-") for folder in folders)}
    del installed["replay-service"]
    assert installed == {name: pins.get(name) for name in installed}
    assert "torch" not in installed


def test_the_entrypoint_replays_the_demo_with_nothing_writable(image, tmp_path):
    with image.serving(tmp_path) as served:
        replay_demo(served)
        assert served.http.get("/").status_code == 200


def test_the_health_check_follows_the_service(image, tmp_path):
    kind, *check = image.config["Healthcheck"]["Test"]
    assert kind == "CMD"
    with image.serving(tmp_path) as served:
        command = image.command(check, {"REPLAY_PORT": served.port})
        run(*command)
    assert attempt(*command).returncode == 1


def test_a_baked_tokenizer_cuts_the_tokens(image, tmp_path):
    with image.serving(tmp_path) as served:
        built_in = replay_demo(served)
    with (
        container_of("replay-service-gpt2") as baked,
        baked.serving(tmp_path, volumes=[scratch(tmp_path)]) as served,
    ):
        assert replay_demo(served) != built_in


def test_the_charts_environment_configures_the_image(image, tmp_path):
    settings = {"workers": 2, "task": ["a", "b"], "task-pattern": r"(?m)^# Task: (\w+)$", "include-errored": True}
    (container,) = pod({"settings": settings, "trajectories": {"existingClaim": "logs"}})["spec"]["containers"]
    environment = {variable["name"]: variable["value"].replace("$$", "$") for variable in container["env"]}
    (mount,) = [mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] == "trajectories"]
    (logs := tmp_path / "logs").mkdir()
    store(logs / "runs.jsonl", task("a"), task("b"), task("c")).chmod(0o644)
    with image.serving(tmp_path, environment, [scratch(tmp_path), (logs, mount, "ro")]) as served:
        assert served.metric("replay_trajectories") == 2
        assert text_of(served.chat(history(task("b"), 1))) == "b step 1"
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert served.http.get(container[probe]["httpGet"]["path"]).status_code == 200
    run(*image.command([container["lifecycle"]["preStop"]["exec"]["command"][0], "0"]))


def test_compose_reads_and_watches_private_logs_as_their_owner(image, tmp_path, monkeypatch):
    def write_private(name):
        (path := store(logs / f"{name}.jsonl", task(name))).chmod(0o600)
        os.chown(path, 4321, 4321)

    (logs := tmp_path / "logs").mkdir()
    write_private("a")
    replay = compose(RUN_AS="4321:4321")["replay"]
    monkeypatch.setitem(image.config, "User", replay["user"])
    environment = {name: value for name, value in replay["environment"].items() if value is not None}
    with image.serving(tmp_path, environment, [scratch(tmp_path), (logs, "/trajectories", "ro")]) as served:
        (logs / "others").mkdir(0o700)
        write_private("b")
        wait_until(lambda: (served.metric("replay_trajectories"), served.metric("replay_skipped_files")) == (2, 1), 30)
        assert text_of(served.chat(history(task("b"), 1))) == "b step 1"


def test_the_agent_of_the_demo_profile_fixes_the_bug(image, tmp_path):
    def binds(service):
        return [(volume["source"], volume["target"], "ro") for volume in service["volumes"] if volume["type"] == "bind"]

    services = compose(REPLAY_API_KEY="demo-key")
    replay, sandbox = services["replay"], services["sandbox"]
    environment = {name: value for name, value in replay["environment"].items() if value is not None}
    with (
        image.serving(tmp_path, environment, [scratch(tmp_path), *binds(replay)]) as served,
        container_of("sandbox") as agent,
    ):
        options = [f"--volume={':'.join(volume)}" for volume in binds(sandbox)]
        for name, value in sandbox["environment"].items():
            options.append(f"--env={name}={value.replace('//replay:9100', f'//127.0.0.1:{served.port}')}")
        command = [part.replace("$$", "$") for part in sandbox["command"]]
        assert run("buildah", "run", *options, agent.name, "--", *command).endswith("\nOK\n")
        assert served.metric("replay_requests_total", outcome="hit") == served.metric("replay_requests_total") > 0
        assert served.http.get("/v1/models").status_code == 401
