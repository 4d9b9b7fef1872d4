"""Samples this host's CPU, memory and disk while a level runs."""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from replay_service.experiments.sweep_folder import HostSample, HostSamples

_LEAST_SECONDS = 0.25
_GROWTH = 0.005  # a sample lasts this share of the level so far, so that a long level has few
_SAVE_EVERY = 20  # samples: a sweep that is killed loses no more
# For cgroup v2 and v1: the pattern of our group, its root, and the names of the limit, the use, and the idle cache.
_CGROUPS = (
    (r"^0::/(.*)", "/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    (
        r":memory:/(.*)",
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
)


@asynccontextmanager
async def sampling(file: Path, service_pid: int) -> AsyncIterator[None]:
    file.parent.mkdir(parents=True, exist_ok=True)
    sampler = _Sampler(file, service_pid)
    task = asyncio.create_task(sampler.run())
    try:
        yield
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
    sampler.take()
    sampler.save()


class _Counters(NamedTuple):
    """All in seconds."""

    time: float
    cpu: float
    idle: float
    own_cpu: float
    disks: dict[str, float]
    waits: list[float | None]  # for the CPU, memory and the disk


class _Sampler:
    def __init__(self, file: Path, service_pid: int) -> None:
        self._file, self._samples = file, list[HostSample]()
        service = psutil.Process(service_pid)
        self._own = [psutil.Process(), service, *service.children(recursive=True)]
        self._own_cpu: dict[int, float] = {}
        self._own_memory = 0
        self._last = self._counters()

    async def run(self) -> None:
        began = self._last.time
        while True:
            await asyncio.sleep(max(_LEAST_SECONDS, (self._last.time - began) * _GROWTH))
            self.take()
            if not len(self._samples) % _SAVE_EVERY:
                self.save()

    def save(self) -> None:
        HostSamples(self._samples).save(self._file)

    def take(self) -> None:
        then, now = self._last, self._counters()
        seconds, cpu = now.time - then.time, now.cpu - then.cpu
        if seconds <= 0 or cpu <= 0:
            return
        self._last = now
        busiest = max((busy - then.disks.get(name, busy) for name, busy in now.disks.items()), default=0)
        waits = [
            None if a is None or b is None else _share(b - a, seconds)
            for a, b in zip(then.waits, now.waits, strict=True)
        ]
        sample = HostSample(
            start=then.time,
            end=now.time,
            cpu=_share(cpu - (now.idle - then.idle), cpu),
            memory=_share(max([psutil.virtual_memory().percent / 100, *_shares_of_memory_limits()]), 1),
            disk=_share(busiest, seconds),
            disk_space=_share(psutil.disk_usage(str(self._file.parent)).percent, 100),
            own_cpu=_share(now.own_cpu - then.own_cpu, cpu),
            own_memory_bytes=self._own_memory,
            cpu_pressure=waits[0],
            memory_pressure=waits[1],
            disk_pressure=waits[2],
        )
        self._samples.append(sample)

    def _counters(self) -> _Counters:
        self._own_memory = 0
        for process in self._own:
            with suppress(psutil.Error):
                self._own_cpu[process.pid] = sum(process.cpu_times()[:2])
                self._own_memory += process.memory_info().rss
        cores = psutil.cpu_times(percpu=True)
        if hasattr(os, "sched_getaffinity"):  # only those that the trials may use
            cores = [core for number, core in enumerate(cores) if number in os.sched_getaffinity(0)] or cores
        disks = psutil.disk_io_counters(perdisk=True)
        return _Counters(
            time=time.time(),
            cpu=sum(sum(core[:8]) for core in cores),  # Linux counts guests' time, which follows, twice
            idle=sum(core.idle + getattr(core, "iowait", 0) for core in cores),
            own_cpu=sum(self._own_cpu.values()),
            disks={name: getattr(disk, "busy_time", 0) / 1000 for name, disk in disks.items()},
            waits=[_waited(resource) for resource in ("cpu", "memory", "io")],
        )


def _share(part: float, whole: float) -> float:
    return round(min(1.0, max(0.0, part / whole)), 4)


def _waited(resource: str) -> float | None:
    """Linux's pressure stall information, which psutil does not read."""
    total = _found(r"total=(\d+)", Path("/proc/pressure", resource))
    return int(total) / 1e6 if total else None


def _shares_of_memory_limits() -> Iterator[float]:
    """In a container, its limit is reached long before the host's."""
    for pattern, root, limit_file, use_file, cache_name in _CGROUPS:
        group = Path(_found(pattern, Path("/proc/self/cgroup")) or "")
        for folder in (Path(root, name) for name in (group, *group.parents)):
            if limit := int(_found(r"(\d+)", folder / limit_file) or 0):
                cache = _found(rf"^{cache_name} (\d+)", folder / "memory.stat")
                yield (int(_found(r"(\d+)", folder / use_file) or 0) - int(cache or 0)) / limit


def _found(pattern: str, file: Path) -> str | None:
    try:
        found = re.search(pattern, file.read_text(), re.MULTILINE)
    except OSError:
        return None
    return found[1] if found else None
