"""Keeps secrets out of a sweep's file, and has a resume give them again."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from replay_service import jsontext
from replay_service.errors import UserError
from replay_service.experiments.sweep_folder import Sweep
from replay_service.secrets import Secrets
from replay_service.settings import flag_of

Words = Sequence[str]
_COMMANDS = ("command", "verify")


def as_saved(sweep: Sweep, secrets: Secrets) -> Sweep:
    """A command is saved with a mark in place of each secret. Patterns that hold one are left out."""
    settings, saved = sweep.settings, replace(sweep, unsaved={})
    saved.left_out = [replace(trial, error=secrets.removed(trial.error)) for trial in sweep.left_out]
    saved.trials = [
        replace(trial, recorded_rewards={secrets.only_keys.removed(n): r for n, r in trial.recorded_rewards.items()})
        for trial in sweep.trials
    ]
    if settings.redact:
        saved.unsaved["redact"] = _digest(sweep, sorted(settings.redact))
    for name in _COMMANDS:
        words = getattr(sweep, name)
        if (kept := secrets.removed_from(words)) != words:
            setattr(saved, name, kept)
            saved.unsaved[name] = _digest(sweep, kept)  # a key may have been replaced by the time of a resume
    if any(secrets.removed(pattern) != pattern for pattern in settings.ignore):
        saved.settings = dataclasses.replace(settings, ignore=())
        saved.unsaved["ignore"] = _digest(sweep, sorted(settings.ignore))
    return saved


def restored(saved: Sweep, given: Mapping[str, Words]) -> Sweep:
    """The sweep as it began. `given` is by the names in `Sweep.unsaved`."""
    ignore = tuple(given["ignore"]) if "ignore" in saved.unsaved else saved.settings.ignore
    settings = dataclasses.replace(saved.settings, ignore=ignore, redact=tuple(given["redact"]))
    secrets = Secrets.of(settings)
    for name, digest in saved.unsaved.items():
        words = list(given[name])
        if _digest(saved, secrets.removed_from(words) if name in _COMMANDS else sorted(words)) != digest:
            what = "`-- COMMAND`" if name == "command" else flag_of(name)
            raise UserError(f"this sweep's {what} was not saved, as it may hold a secret: give it again, unchanged")
    commands = {name: list(given[name]) for name in _COMMANDS if name in saved.unsaved}
    return replace(saved, settings=settings, **commands)


def _digest(sweep: Sweep, words: Words) -> str:
    """Salted and slow, as for a password."""
    return hashlib.scrypt(jsontext.dumps(words), salt=sweep.id.encode(), n=1 << 14, r=8, p=1, dklen=16).hex()
