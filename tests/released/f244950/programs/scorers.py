"""Between them, these read every key that a scorer gets."""

from pathlib import Path

VERDICT = "number", "concurrency", "instance", "attempt", "status", "error", "exit_code", "verify_exit_code", "reward"


def sizes(trial):
    return {
        "known": sum(trial[key] is not None for key in VERDICT),
        "files": len(list(Path(trial["directory"]).iterdir())),
        "log": len(Path(trial["log"]).read_text()),
        "hits": sum(call["outcome"] == "hit" for call in trial["calls"]),
        "parts": sum(len(turn["parts"]) for turn in trial["trajectory"]["turns"]),
        "prompt": len(trial["prompt"] or ""),
    }


async def reply(trial):
    return len(trial["reply"])
