"""Copies and compares what a release stored. The folders beside this file are never regenerated."""

import json
import shutil
import sys
from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))


# The deliberate breaks since the releases. CHANGELOG.md tells users of each.
DROPPED = {
    "[].problems",  # `inspect --json` has `blocking` and `notes`
    "[].removed",  # `inspect --show`: the fingerprints of redacted text
}
MOVED = {  # within a turn's `ask`, by format version 3
    "seed": "options.seed",
    "options.stream": "stream",
    "options.include_usage": "include_usage",
}
HASH_PREFIX = "sha256:"  # options are values now, so the hashes that version 2 has for some are marked


def with_breaks(trajectories):
    """What `inspect` printed then, as it must be printed now."""
    for trajectory in trajectories:
        for path in DROPPED:
            trajectory.pop(path.removeprefix("[]."), None)
        turns = trajectory["turns"] if isinstance(trajectory["turns"], list) else []  # or their count
        for ask in (turn["ask"] for turn in turns if "ask" in turn):
            flat = {
                f"options.{n}": HASH_PREFIX + v if isinstance(v, str) else v for n, v in ask.pop("options", {}).items()
            }
            flat |= {name: ask.pop(name) for name in list(ask)}
            for path, value in flat.items():
                holder, _, name = MOVED.get(path, path).rpartition(".")
                (ask.setdefault(holder, {}) if holder else ask)[name] = value
    return trajectories


def held(*patterns):
    """Parameters for a test: each release, with each of its paths that fits a pattern."""
    paths = [(release, path) for release in RELEASES for pattern in patterns for path in sorted(release.glob(pattern))]
    found = [(release, path.relative_to(release).as_posix()) for release, path in paths]
    assert found, patterns
    return [pytest.param(release, name, id=f"{release.name}-{name}") for release, name in found]


def unpack(release, folder):
    """A copy to work in, with this machine's paths in place of the placeholders."""
    copy = shutil.copytree(release, folder.resolve() / release.name)
    for path in copy.rglob("*.json"):
        data = path.read_bytes()
        for placeholder, value in (b"@ROOT@", copy), (b"@PYTHON@", sys.executable):
            data = data.replace(placeholder, json.dumps(str(value))[1:-1].encode())
        path.write_bytes(data)
    for name in (copy / "empty-folders.txt").read_text().split():  # git does not keep them
        (copy / name).mkdir(parents=True, exist_ok=True)
    return copy


def read(path):
    return json.loads(path.read_bytes())


def losses(old, new, where="$"):
    """What `new` lacks or has changed. It may have more keys. Wording may change, and so may the version written."""
    if isinstance(old, dict) and isinstance(new, dict):
        found = [f"{where}.{key} is gone" for key in old if key not in new]
        for key in (key for key in old if key in new):
            if key in ("notes", "cause", "version"):
                found += losses(bool(old[key]), bool(new[key]), f"{where}.{key}")
            else:
                found += losses(old[key], new[key], f"{where}.{key}")
        return found
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [loss for n, pair in enumerate(zip(old, new, strict=True)) for loss in losses(*pair, f"{where}[{n}]")]
    return [] if old == new else [f"{where} was {old!r}, and is {new!r}"]


def promised(kind, value):
    """A command's JSON with only the keys that some release's surface names."""
    keys = {key for release in RELEASES for key in read(release / "surface.json")["json"].get(kind, [])}

    def kept(value, path):
        if isinstance(value, list):
            return [kept(item, f"{path}[]") for item in value]
        if isinstance(value, dict):
            paths = {name: f"{path}.{name}".removeprefix(".") for name in value}
            return {name: kept(value[name], paths[name]) for name in value if paths[name] in keys}
        return value

    return kept(value, "")


def keys_of(value, path=""):
    """The path to every key, as in `levels[].accuracy`."""
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, f"{path}[]")}
    if isinstance(value, dict):
        paths = {name: f"{path}.{name}".removeprefix(".") for name in value}
        return {*paths.values(), *(key for name in value for key in keys_of(value[name], paths[name]))}
    return set()
