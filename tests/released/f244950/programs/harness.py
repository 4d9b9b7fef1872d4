"""One level of a sweep with --job."""

import json
import os
from pathlib import Path

from agent import hang_if_asked, output, solve

for task in Path(os.environ["REPLAY_TASKS_FILE"]).read_text().splitlines():
    hang_if_asked(task)
    for attempt in range(int(os.environ["REPLAY_ATTEMPTS"])):
        rewards = {"reward": int(solve(f"# Task: {task}", output()) is not None)}
        folder = Path(os.environ["REPLAY_JOB_DIR"], f"{task}__{attempt}")
        folder.mkdir()
        (folder / "result.json").write_text(json.dumps({"task_name": task, "verifier_result": {"rewards": rewards}}))
    print("finished", task, flush=True)
