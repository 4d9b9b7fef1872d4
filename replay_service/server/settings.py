"""Everything that can be set on the service."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from replay_service.matching.library import DEFAULT_CACHE_BYTES, Selection
from replay_service.pacing.script import Pace

MissPolicy = Literal["error", "stop", "forward"]
DivergencePolicy = Literal["continue", "stop", "error", "forward"]
FaultKind = Literal["429", "500", "503", "cut", "stall"]


@dataclass(frozen=True)
class Settings:
    paths: tuple[Path, ...] = ()  # none: every call goes to the upstream
    selection: Selection = field(default_factory=Selection)
    include_errored: bool = False
    cache_bytes: int = DEFAULT_CACHE_BYTES

    host: str = "127.0.0.1"
    port: int = 9100
    workers: int = 1
    api_key: str | None = None
    max_body_bytes: int = 64 << 20
    send_timeout: float = 60.0
    shutdown_grace: float = 30.0

    tokenizer: str | None = None
    trust_remote_code: bool = False
    pace: Pace = field(default_factory=Pace)

    on_miss: MissPolicy = "error"
    on_divergence: DivergencePolicy = "continue"
    validate_observations: bool = False
    faults: tuple[tuple[FaultKind, float], ...] = ()
    stall_seconds: float = 30.0

    upstream: str | None = None
    upstream_api_key: str | None = None
    output: Path | None = None
    journal: Path | None = None

    @property
    def forwards(self) -> bool:
        return "forward" in (self.on_miss, self.on_divergence)
