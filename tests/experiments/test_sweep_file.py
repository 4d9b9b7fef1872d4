"""sweep.json holds the service's options once, and its older versions open."""

import json
from pathlib import Path

import httpx
import pytest
from support import chat_body, turn, user
from sweeping import Workplace
from upstreams import answer_with, mock_upstream

from replay_service.errors import UserError
from replay_service.experiments.sweep_folder import Sweep
from replay_service.process.service import running_service
from replay_service.settings import Settings

OLD_SETTINGS = {
    "paths": ["/logs"],
    "levels": [1, 4],
    "command": ["harbor", "-y"],
    "directory": "/here",
    "job": True,
    "harness": "harbor",
    "tasks": ["a*"],
    "excluded_tasks": ["ab"],
    "task_pattern": "(x)",
    "include_errored": True,
    "host": None,
    "port": 7,
    "reachable_host": "box",
    "serve_options": ["--skip-damaged", "--speed=2.0", "--live-from=3", "--ignore=a=b c", "--ignore=--d"],
    "fail_on": ["miss"],
    "forwards": True,
    "keeps_live_runs": True,
}


def version_2(path, **changes):
    head = {"format": "replay-service-sweep", "version": 2, "id": "s", "recordings_sha256": "0", "trials": []}
    path.write_text(json.dumps({**head, "settings": OLD_SETTINGS | changes}))
    return path


def test_version_2_keeps_every_option(tmp_path):
    sweep = Sweep.read(version_2(tmp_path / "sweep.json"))
    selection = {"task": ("a*",), "exclude_task": ("ab",), "task_pattern": "(x)", "include_errored": True}
    served = {"skip_damaged": True, "speed": 2, "live_from": 3, "ignore": ("a=b c", "--d")}
    assert sweep.settings == Settings(paths=(Path("/logs"),), host="0.0.0.0", port=7, **selection, **served)
    own = ["levels", "command", "directory", "job", "harness", "reachable_host", "fail_on"]
    assert [getattr(sweep, name) for name in own] == [OLD_SETTINGS[name] for name in own]
    sweep.save(tmp_path / "new.json")
    assert Sweep.read(tmp_path / "new.json") == sweep


@pytest.mark.parametrize("damage", [{"serve_options": ["--no-such"]}, {"serve_options": [1]}, {"paths": [1]}])
def test_a_damaged_old_file_is_named(tmp_path, damage):
    with pytest.raises(UserError, match=r"sweep\.json is damaged"):
        Sweep.read(version_2(tmp_path / "sweep.json", **damage))


def test_the_sweep_and_its_service_agree_on_attempts_under_ignore(tmp_path):
    """Without the option, the second recording would be another agent's part in the first attempt."""
    place, ignore = Workplace(tmp_path), r"Q\wQ"
    place.recordings.unlink()
    with (
        mock_upstream(lambda seen: answer_with(turn("done"))) as upstream,
        running_service(["record", "--upstream", upstream.url, "-o", place.recordings]) as recorder,
    ):
        for name in "ab":
            body = chat_body([user(f"Fix ticket Q{name}Q.")])
            httpx.post(f"{recorder.url}/instances/t/v1/chat/completions", json=body, trust_env=False).raise_for_status()
    place.sweep(f"--ignore={ignore}")
    assert [(trial["attempt"], trial["status"]) for trial in place.report()["trials"]] == [(0, "passed"), (1, "passed")]
