"""Measured runs, from `bench --json` or from CSV."""

import csv
import io
import math
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from replay_service.errors import UserError
from replay_service.experiments.bench import results
from replay_service.experiments.bench.call import Sample
from replay_service.files.documents import Document
from replay_service.pacing.engine import Work
from replay_service.pacing.pool import Block

COLUMNS = ("start", "prompt_tokens", "output_tokens", "first_token", "duration")
_COUNT = re.compile(r"\d+(\.00?)?")  # not 1.000, which may be a thousand
_MOST_TOKENS = 10_000_000
_LONGEST_SECONDS = 86_400


class Measured(NamedTuple):
    """One request. Times are in seconds, and the last two count from the request."""

    work: Work
    start: float
    first_token: float
    duration: float
    follows: int | None = None  # the place of the request whose end its client waited for


class MeasuredRun(NamedTuple):
    name: str
    requests: Sequence[Measured]  # by their starts


class _BenchFile(Document):
    FORMAT: ClassVar[str] = results.FORMAT
    VERSION: ClassVar[int] = results.VERSION

    phases: list[results.Phase]


def read_runs(path: Path, warn: Callable[[str], None]) -> list[MeasuredRun]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        is_json = text.lstrip().startswith("{")
        runs = list(_bench_runs(path, warn)) if is_json else [MeasuredRun(str(path), _csv_requests(path, text))]
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (UnicodeError, csv.Error) as error:
        raise UserError(f"{path} is neither CSV nor the JSON of `bench`, in UTF-8: {error}") from None
    if not runs or not all(any(each.work.output > 1 for each in run.requests) for run in runs):
        raise UserError(f"{path} has nothing to fit: a run needs replies of two tokens or more, and no failed call")
    return runs


def _csv_requests(path: Path, text: str) -> list[Measured]:
    """Each request is sent at its time, whatever became of the others, and none shares a prefix."""
    rows = csv.reader(io.StringIO(text), delimiter=max(",;\t", key=text.count), skipinitialspace=True)
    filled = (row for row in rows if any(cell.strip() for cell in row))
    named = (["_".join(cell.lower().split()) for cell in row] for row in filled)
    header = next((row for row in named if set(row) & set(COLUMNS)), [])  # a title may come before it
    if wrong := [name for name in COLUMNS if header.count(name) != 1]:
        raise UserError(
            f"{path}: a header row must name the column `{wrong[0]}`, once. A run is the JSON of `bench`, "
            f"or CSV with the columns {', '.join(COLUMNS)}"
        )
    requests = []
    for row in filled:
        where = f"{path}, line {rows.line_num}"
        if len(row) < len(header) or any(cell.strip() for cell in row[len(header) :]):
            raise UserError(f"{where}: there are {len(row)} cells, and the header has {len(header)}")
        start, prompt, output, first, duration = (_number(row[header.index(name)], name, where) for name in COLUMNS)
        work = Work([(rows.line_num, int(prompt))], int(prompt), -rows.line_num, int(output))
        requests.append(_checked(Measured(work, start, first, duration), where))
    return sorted(requests, key=lambda each: each.start)


def _number(cell: str, column: str, where: str) -> float:
    try:
        value = float(cell)
    except ValueError:
        value = math.nan
    is_count = column.endswith("tokens")
    if not math.isfinite(value) or (is_count and not _COUNT.fullmatch(cell.strip())):
        kind = "a whole number, such as 1200" if is_count else "seconds, such as 1.25"
        raise UserError(f"{where}: `{column}` is {cell[:40]!r}, and must be {kind}")
    return value


def _checked(request: Measured, where: str) -> Measured:
    if not (1 <= request.work.prompt <= _MOST_TOKENS and 1 <= request.work.output <= _MOST_TOKENS):
        raise UserError(f"{where}: the prompt and the output must each have from 1 to {_MOST_TOKENS:,} tokens")
    if not 0 < request.first_token <= request.duration <= _LONGEST_SECONDS:
        raise UserError(
            f"{where}: the first token must come after the request and within the duration, which is at most a day. "
            "Both are in seconds from the request"
        )
    return request


def _bench_runs(path: Path, warn: Callable[[str], None]) -> Iterator[MeasuredRun]:
    phases = [phase for phase in _BenchFile.read(path).phases if phase.kind in ("run", "step")]
    for number, phase in enumerate(phases, 1):
        name = f"{path}, {phase.kind} {number}, {phase.sessions} at a time"
        if any(sample.error for sample in phase.samples):
            warn(f"{name} is left out: what its failed calls cost the server is unknown")
            continue
        if phase.saturated:
            warn(f"{name}: the load generator was saturated, so these times are partly its own")
        yield MeasuredRun(name, _bench_requests(name, phase))


def _bench_requests(name: str, phase: results.Phase) -> list[Measured]:
    """A turn waits for the one before, and extends its prompt. A session waits for the end of another."""
    samples = sorted(phase.samples, key=lambda sample: sample.started)
    requests: list[Measured] = []
    before = _turns_before(samples)
    last_turns = sorted(set(range(len(samples))) - set(before.values()), key=lambda place: _end_of(samples[place]))
    first_turns = [place for place in range(len(samples)) if place not in before]
    follows = before | dict(zip(first_turns[phase.sessions :], last_turns, strict=False))
    for place, sample in enumerate(samples):
        if not (sample.prompt_tokens and sample.end_to_end_ms):
            raise UserError(f"{name}: the server reported no usage, so the sizes of the prompts are unknown")
        blocks: list[Block] = []
        if (earlier := before.get(place, place)) < place:
            blocks = _shared(requests[earlier].work, samples[earlier].as_recorded, sample)
        blocks.append((place, sample.prompt_tokens - sum(tokens for _, tokens in blocks)))
        work = Work(blocks, sample.prompt_tokens, -1 - place, sample.completion_tokens or 1)
        first, duration = (sample.first_token_ms or sample.end_to_end_ms) / 1000, sample.end_to_end_ms / 1000
        requests.append(_checked(Measured(work, sample.started, first, duration, follows.get(place)), name))
    if any(each.follows is not None and each.follows >= place for place, each in enumerate(requests)):
        raise UserError(f"{name}: a call started before the one that it waited for. Was the clock set meanwhile?")
    return requests


def _turns_before(samples: Sequence[Sample]) -> dict[int, int]:
    """By their places. Among sessions that play the same trajectory, the first to end a turn starts the next."""
    ended: defaultdict[tuple[str, int, int], deque[int]] = defaultdict(deque)
    for place, sample in sorted(enumerate(samples), key=lambda pair: _end_of(pair[1])):
        ended[sample.instance, sample.attempt, sample.turn + 1].append(place)
    queues = (ended[sample.instance, sample.attempt, sample.turn] for sample in samples)
    return {place: queue.popleft() for place, queue in enumerate(queues) if queue}


def _shared(before: Work, was_as_recorded: bool, sample: Sample) -> list[Block]:
    """The blocks of the turn before that this prompt starts with. One that has shrunk was compacted."""
    prompt = sample.prompt_tokens or 0
    if was_as_recorded and prompt > before.prompt + before.output:
        return [*before.blocks, (before.reply_key, before.output)]
    return list(before.blocks) if prompt > before.prompt else []


def _end_of(sample: Sample) -> float:
    return sample.started + (sample.end_to_end_ms or 0) / 1000
