"""What a sweep keeps on disk, and where. The field names are those of the files."""

import fcntl
import ipaddress
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, Self, TypeVar

import msgspec
from msgspec import Struct, field

from replay_service import jsontext
from replay_service.agents.common.harness import Phase
from replay_service.errors import UserError
from replay_service.experiments.calls import Trace
from replay_service.files.documents import Document
from replay_service.files.journal import JournalCall
from replay_service.pacing.engine_file import EngineSpec
from replay_service.process.environment import PRIVATE_OPTIONS
from replay_service.secrets import Secrets
from replay_service.settings import OPTIONS, Settings, options_of

Condition = Literal["miss", "divergence", "drop", "failure", "changed", "slower"]
Status = Literal["passed", "failed", "errored"]
Saved = TypeVar("Saved", bound=Struct)

PASSING_REWARD = 1.0
NO_MODEL_CALL = "made no model call"  # how the error of such a trial starts
LOCKS = (".sweep.lock", ".children.lock")
_LEFTOVER_SECONDS = 60  # more than any guardian's grace


class Planned(Struct):
    """One trial of every level."""

    number: int
    instance: str
    attempt: int | None  # which recording; None where a harness ran the trials of a version 1 sweep
    recorded_turns: int | None
    has_prompt: bool
    recorded_reward: float | None = None
    recorded_timeout: bool = False  # the harness stopped the recorded agent too
    source: str | None = None  # the recording's file
    recorded_rewards: dict[str, float] = {}  # by name
    recorded_seconds: dict[Phase, float] = {}  # of each phase, without the model's time
    has_times: bool = False  # the log says how long the model took
    task_checksum: str | None = None


class LeftOut(Struct):
    """A recorded trial that errored, and is not run."""

    instance: str | None
    error: str
    source: str


class _SweepHeader(Document):
    FORMAT = "replay-service-sweep"
    VERSION = 4


class Sweep(_SweepHeader, kw_only=True):
    id: str  # every run id of the sweep starts with it
    settings: Settings  # the service's. The file has none of the private ones
    levels: list[int]
    command: list[str]
    directory: str  # where the commands run
    verify: list[str] | None = None
    job: bool = False
    harness: str | None = None  # the profile that runs the recorded job again; `command` has only added arguments
    play: bool = False  # the harness runs the player, and not the recorded agent
    attempts: int | None = None
    n_tasks: int | None = None
    timeout: float | None = None
    reachable_host: str | None = None
    pass_env: list[str] = field(default_factory=list)
    fail_on: list[Condition] = field(default_factory=list)
    # What the file does not hold whole, because of a secret, and a resume needs again: a digest of each, by its name.
    unsaved: dict[str, str] = field(default_factory=dict)
    recordings_sha256: str = ""  # of the recordings as they were read
    files_sha256: dict[str, str] = field(default_factory=dict)  # of each file, which no change to a reader alters
    engine: EngineSpec | None = None  # what the file of --engine held
    trials: list[Planned] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)

    def encode(self) -> bytes:
        fields = msgspec.to_builtins(self, enc_hook=str)
        saved = {"paths", "host", "port", *(declared.name for declared in options_of("sweep"))} - PRIVATE_OPTIONS
        fields["settings"] = {name: value for name, value in fields["settings"].items() if name in saved}
        return jsontext.dumps({"format": self.FORMAT, "version": self.VERSION, **fields}) + b"\n"

    @classmethod
    def read(cls, path: Path) -> Self:
        _SweepHeader.read(path)
        fields = jsontext.loads(path.read_bytes())
        try:
            fields = fields if fields["version"] >= 3 else _as_version_3(fields)
            return msgspec.convert(fields, cls, dec_hook=lambda kind, text: kind(text))
        except (ValueError, LookupError, TypeError, AttributeError, UserError) as error:
            raise UserError(f"{path} is damaged: {error}") from None


def _as_version_3(fields: dict[str, Any]) -> dict[str, Any]:
    """Versions 1 and 2 mix the sweep's options with the service's, and hold most of those as a command line."""
    old = fields["settings"]
    settings = {
        "paths": old["paths"],
        "host": old.get("host") or listening_host(old.get("reachable_host")),
        "port": old.get("port", 0),
        "task": old.get("tasks", []),
        "exclude_task": old.get("excluded_tasks", []),
        "task_pattern": old["task_pattern"],
        "include_errored": old.get("include_errored", False),
    }
    for word in old.get("serve_options", []):
        flag, has_value, text = word.partition("=")
        declared = OPTIONS[flag.removeprefix("--").replace("-", "_")]
        value = declared.checked(text if has_value else True)
        settings[declared.name] = [*settings.get(declared.name, []), *value] if declared.repeatable else value
    return {**old, **fields, "settings": settings}


def listening_host(reachable_host: str | None) -> str:
    """Loopback, unless trials come from elsewhere."""
    if reachable_host in (None, "localhost"):
        return "127.0.0.1"
    try:
        address = ipaddress.ip_address(reachable_host or "")
    except ValueError:
        return "0.0.0.0"
    return str(address) if address.is_loopback else "::" if address.version == 6 else "0.0.0.0"


class Trial(Document, kw_only=True):
    FORMAT = "replay-service-trial"
    VERSION = 3

    concurrency: int
    number: int
    instance: str
    attempt: int | None
    run: str
    status: Status
    error: str | None = None
    earlier_errors: list[str] = field(default_factory=list)  # of tries from before the sweep's first model call
    exit_code: int | None = None
    verify_exit_code: int | None = None
    reward: float | None = None
    rewards: dict[str, float] = field(default_factory=dict)  # by name
    started: float | None = None  # None where the harness does not say
    ended: float | None = None
    phases: dict[Phase, tuple[float, float]] = field(default_factory=dict)  # the start and the end of each
    failed_phase: Phase | None = None
    task_checksum: str | None = None
    remote_sandbox: str | None = None  # its provider
    directory: str | None = None  # this and the log are relative to the sweep's folder
    log: str | None = None
    calls: list[JournalCall] = field(default_factory=list)
    calls_shared: bool = False  # the calls could not be tied to the task's trials, so the first of those holds all
    paired_by_reward: bool = False  # no log says which recording it replayed, so equal rewards were paired first
    exception: str | None = None  # what the harness says went wrong, even where it went on to a verdict
    timed_out: bool = False  # the harness stopped the agent
    agent_output: str | None = None  # the end of it, if the agent failed
    verifier_output: str | None = None  # the end of it
    recorded_verifier_output: str | None = None

    @property
    def trace(self) -> Trace:
        """The calls that are known to be its own."""
        return Trace([] if self.calls_shared else self.calls)

    @property
    def lifetime(self) -> tuple[float, float] | None:
        return self.trace.lifetime() if self.started is None or self.ended is None else (self.started, self.ended)

    @property
    def own_seconds(self) -> dict[Phase, float]:
        return phase_seconds(self.phases, None if self.calls_shared else self.trace.model_seconds())


class Job(Document):
    """One run of a harness."""

    FORMAT = "replay-service-job"

    concurrency: int
    run: str
    exit_code: int | None
    error: str | None
    uncounted_results: list[str]  # the task names of results that were not asked for
    other_calls: list[JournalCall]  # those that belong to no task of the sweep


class HostSample(Struct, array_like=True):
    """The host from `start` to `end`. All but the times and `own_memory_bytes` are shares, from 0 to 1."""

    start: float
    end: float
    cpu: float
    memory: float
    disk: float  # the time that the busiest one was busy
    disk_space: float
    own_cpu: float  # the sweep's and the service's, of the same whole as `cpu`
    own_memory_bytes: int
    cpu_pressure: float | None  # the time in which some process waited for it. Only Linux tells
    memory_pressure: float | None
    disk_pressure: float | None


class HostSamples(Document):
    FORMAT = "replay-service-host"

    samples: list[HostSample]


class Slot(NamedTuple):
    concurrency: int
    number: int


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.settings_file = self.path / "sweep.json"
        self.results_file = self.path / "results.json"
        self.journal = self.path / "journal"
        self.live_runs = self.path / "live.jsonl"

    def sweep(self) -> Sweep:
        if not self.settings_file.is_file():
            raise UserError(f"{self.path} holds no sweep: it has no {self.settings_file.name}")
        return Sweep.read(self.settings_file)

    def trial_folder(self, concurrency: int, planned: Planned) -> Path:
        name = re.sub(r"[^A-Za-z0-9_.-]+", "_", planned.instance)[:80]
        return self.path / "levels" / str(concurrency) / f"{planned.number:04}-{name}"

    def job_folder(self, concurrency: int, run: str) -> Path:
        return self.path / "levels" / str(concurrency) / f"job-{run}"

    def save_trial(self, planned: Planned, trial: Trial) -> None:
        folder = self.trial_folder(trial.concurrency, planned)
        folder.mkdir(parents=True, exist_ok=True)
        trial.save(folder / "trial.json")

    def save_rerun(self, planned: Planned, trial: Trial) -> None:
        """Beside the first run, which it never replaces."""
        number = len(self.reruns(trial.concurrency, planned)) + 1
        trial.save(self.trial_folder(trial.concurrency, planned) / f"rerun-{number:04}.json")

    def reruns(self, concurrency: int, planned: Planned) -> list[Trial]:
        return [Trial.read(path) for path in sorted(self.trial_folder(concurrency, planned).glob("rerun-*.json"))]

    def host_file(self, concurrency: int, run: str) -> Path:
        return self.path / "levels" / str(concurrency) / f"host-{run}.json"

    def samples(self, concurrency: int) -> list[HostSample]:
        paths = self.path.glob(f"levels/{concurrency}/host-*.json")
        return sorted((sample for path in paths for sample in HostSamples.read(path).samples), key=lambda s: s.start)

    def trials(self, sweep: Sweep) -> Iterator[Trial]:
        """The first run of those that have ended, by level and number."""
        for concurrency in sorted(sweep.levels):
            for planned in sweep.trials:
                path = self.trial_folder(concurrency, planned) / "trial.json"
                if path.exists():
                    trial = Trial.read(path)
                    if (trial.concurrency, trial.number) != (concurrency, planned.number) or not owns(sweep, trial.run):
                        raise UserError(f"{path} belongs to another trial or another sweep")
                    yield trial

    def jobs(self) -> list[Job]:
        return [Job.read(path) for path in sorted(self.path.glob("levels/*/job-*/job.json"))]

    @contextmanager
    def locked(self) -> Iterator[int]:
        """Gives a descriptor for the guardians to hold: the next sweep waits until the last of them has gone."""
        with (self.path / LOCKS[0]).open("ab") as own, (self.path / LOCKS[1]).open("ab") as children:
            if not _lock(own):
                raise UserError(f"another sweep is running in {self.path}")
            deadline = time.monotonic() + _LEFTOVER_SECONDS
            while not _lock(children):
                if time.monotonic() > deadline:
                    raise UserError(f"processes of an earlier sweep in {self.path} have not ended")
                time.sleep(0.05)
            yield children.fileno()


def phase_seconds(phases: Mapping[Phase, tuple[float, float]], model: float | None) -> dict[Phase, float]:
    """What the sandbox took. The agent's phase is without the model's time, and is left out if that is unknown."""
    seconds = {phase: end - start for phase, (start, end) in phases.items()}
    if (agent := seconds.pop("agent", None)) is not None and model is not None:
        seconds["agent"] = max(0.0, agent - model)
    return seconds


def owns(sweep: Sweep, run: str | None) -> bool:
    return run is not None and run.startswith(f"{sweep.id}-")


def without_keys(saved: Saved, secrets: Secrets) -> Saved:
    """A copy with no key in any text. The user's patterns are for free text: here they could hit a status or an id."""
    return msgspec.convert(secrets.only_keys.removed_from(msgspec.to_builtins(saved)), type(saved))


def _lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
