"""Runs scorers over saved trials, into a fresh folder."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count, islice
from pathlib import Path
from statistics import fmean, stdev
from typing import IO, Any

import msgspec

from replay_service import jsontext
from replay_service.errors import UserError
from replay_service.experiments.rescore.scorers import Score, Scorer, load_scorer
from replay_service.experiments.rescore.subjects import Subject, Subjects, Warn, subjects_in
from replay_service.experiments.sweep_folder import without_keys
from replay_service.files.documents import Document, make_fresh_folder
from replay_service.secrets import Secrets
from replay_service.settings import Settings

_SCORES_HEADER = {"format": "replay-service-scores", "version": 1}


class ScoreRow(msgspec.Struct):
    scorer: str
    name: str | None  # None where the scorer never gave a value
    concurrency: int | None
    trials: int  # those with a value
    mean: float | None  # of the trials' means
    repeat_stdev: float | None  # the mean, over trials, of the sample standard deviation between repeats
    errors: int  # calls of the scorer that failed


class ScoreSummary(Document):
    FORMAT = "replay-service-rescore"

    source: str
    repeats: int
    trials: int
    errored_trials: int  # copied through, and in no row
    first_error: str | None
    scores: list[ScoreRow]


def rescore(
    source: Path, names: Sequence[str], output: Path | None, limit: int | None, repeats: int, at_once: int, warn: Warn
) -> tuple[Path, ScoreSummary]:
    scorers, source = [load_scorer(name) for name in dict.fromkeys(names)], source.resolve()
    secrets = Secrets.of(Settings())
    if output is None:
        output = next(path for n in count(1) if not (path := Path(f"{source}-rescore-{n}")).exists())
    if output.resolve().is_relative_to(source):
        raise UserError(f"{output} is inside {source}, which rescore only reads: choose another folder")
    with ExitStack() as cleanup:
        subjects = islice(subjects_in(source, cleanup, warn), limit)
        make_fresh_folder(output)
        try:
            with (output / "scores.jsonl").open("xb") as file, ThreadPoolExecutor(at_once) as threads:
                file.write(jsontext.dumps(_SCORES_HEADER) + b"\n")
                scoring = _Scoring(scorers, repeats, at_once, file, threads, secrets)
                asyncio.run(scoring.run(subjects))
        except OSError as error:
            raise UserError(f"cannot write to {output}: {error.strerror}") from None
    scored = scoring.scored
    errors = (f"{s.scorer} on {subject.instance}: {s.error}" for subject, scores in scored for s in scores if s.error)
    summary = ScoreSummary(
        source=str(source),
        repeats=repeats,
        trials=len(scored),
        errored_trials=sum(subject.status == "errored" for subject, _ in scored),
        first_error=next(errors, None),
        scores=[row for scorer in scorers for row in _rows(scorer.name, scored)],
    )
    summary = without_keys(summary, secrets)
    summary.save(output / "summary.json")
    return output, summary


class _Scoring:
    def __init__(
        self, scorers: list[Scorer], repeats: int, at_once: int, file: IO[bytes], threads: Executor, secrets: Secrets
    ) -> None:
        self._calls = [(scorer, repeat) for scorer in scorers for repeat in range(repeats)]
        self._at_once, self._file, self._threads, self._secrets = at_once, file, threads, secrets
        self._room = asyncio.Semaphore(at_once)
        self.scored: list[tuple[Subject, list[Score]]] = []

    async def run(self, subjects: Subjects) -> None:
        await asyncio.gather(*(self._work(subjects) for _ in range(self._at_once)))

    async def _work(self, subjects: Subjects) -> None:
        for subject, trial in subjects:
            calls = [] if subject.status == "errored" else self._calls
            scores = list(await asyncio.gather(*(self._score(scorer, trial, repeat) for scorer, repeat in calls)))
            line = msgspec.to_builtins({**msgspec.structs.asdict(subject), "scores": scores})
            self._file.write(jsontext.dumps(self._secrets.removed_from(line)) + b"\n")
            self._file.flush()  # a judge's calls cost money: an interruption keeps those that ended
            self.scored.append((subject, scores))

    async def _score(self, scorer: Scorer, trial: dict[str, Any], repeat: int) -> Score:
        async with self._room:
            return await scorer.score(trial, repeat, self._threads)


def _rows(scorer: str, scored: list[tuple[Subject, list[Score]]]) -> list[ScoreRow]:
    repeated: defaultdict[int | None, defaultdict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    errors: Counter[int | None] = Counter()
    for subject, scores in scored:
        own = [score for score in scores if score.scorer == scorer]
        by_name = repeated[subject.concurrency]
        errors[subject.concurrency] += sum(score.error is not None for score in own)
        for name in dict.fromkeys(name for score in own for name in score.values):
            by_name[name].append([score.values[name] for score in own if name in score.values])
    rows = []
    for level, by_name in sorted(repeated.items(), key=lambda item: item[0] or 0):
        for name, trials in sorted(by_name.items()):
            spreads = [stdev(values) for values in trials if len(values) > 1]
            mean, spread = fmean(map(fmean, trials)), fmean(spreads) if spreads else None
            rows.append(ScoreRow(scorer, name, level, len(trials), mean, spread, errors[level]))
        if not by_name:
            rows.append(ScoreRow(scorer, None, level, 0, None, None, errors[level]))
    return rows
