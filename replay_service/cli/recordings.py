"""`import` and `inspect`."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from replay_service import jsontext
from replay_service.catalog.load import LoadReport, load
from replay_service.catalog.readiness import Summary, exposed_in, summaries
from replay_service.catalog.store import Catalog
from replay_service.cli.options import with_options
from replay_service.cli.printing import console, counted, hide, printable
from replay_service.errors import UserError
from replay_service.files import recording
from replay_service.matching.playing import playability
from replay_service.recorder.redaction import redacted_trajectory
from replay_service.recorder.tidying import tidied
from replay_service.secrets import Secrets
from replay_service.settings import Settings
from replay_service.trajectory import Kept, Message, Opaque, Reasoning, Text, Trajectory, Turn

_EXAMPLES = 3  # files named for each reason to skip
_PROBLEMS = {
    "missing id": "a request finds it by its task text, or by its sha1: name in the URL or a header",
    "duplicate id": "the task has several attempts. They are served in turn, unless a call names one",
    "shared id": "different tasks have this id, so each is named by the id and a hash",
    "shared text": "another task has the same prompt, so a call must name its id, as in /instances/ID/v1",
    "missing usage": "those turns report 0 tokens",
    "rebuilt turns": "the log does not hold them verbatim, so their bytes may differ from the model's",
    "not linear": "the agent rewrote its history, as in a compaction. It replays, but is unfit for RL training",
    "exposed key": "revoke it if it is real. `import` writes a copy without it",
}


@with_options("import")
def import_logs(
    sources: Annotated[list[Path], typer.Argument(metavar="SOURCE", help="Files or folders of logs.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The new file to write.")],
    force: Annotated[
        bool, typer.Option("--force", help="Replace FILE if it exists, all goes well and no recorder holds it.")
    ] = False,
    **options: object,
) -> None:
    """Convert logs, in any format that `serve` reads, to one file in our own format.

    `serve` needs no import. Use it to gather logs, to redact them, or to make a readable copy.
    """
    settings, report = Settings.of(**options), LoadReport()
    hide(secrets := Secrets.of(settings))
    if output.exists() and not force:
        raise UserError(f"{output} exists: write to a new file, or replace it with --force")

    def progress(files: Sequence[Path]) -> Iterable[Path]:
        from rich.progress import track

        if any(output.exists() and file.exists() and file.samefile(output) for file in files):
            raise UserError(f"{output} is among the sources: write to another file, outside them")
        return track(files, "Reading", console=console(stderr=True), transient=True, disable=not sys.stderr.isatty())

    def redacted() -> Iterator[Trajectory]:
        errored, damaged = settings.include_errored, settings.skip_damaged
        for trajectory in load(sources, report, include_errored=errored, skip_damaged=damaged, progress=progress):
            left = redacted_trajectory(trajectory, secrets)
            if secrets.by_shape and left != trajectory:
                name = left.instance_id or left.source
                report.warnings += [f"{name} holds {found}: it is left out" for found in exposed_in(trajectory)]
            yield left

    if settings.readable:
        recording.write_readable(output, tidied(redacted(), settings), "idle" if force else "none")
    else:
        recording.write(output, redacted(), "idle" if force else "none")
    formats = ", ".join(f"{count} {name}" for name, count in report.read.most_common())
    print(f"Wrote {counted(report.read.total(), 'trajectory', 'trajectories')} to {printable(str(output))}: {formats}.")
    print(*_left_out(report), sep="", end="")


@with_options("inspect")
def inspect(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH", help="Files or folders of logs.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list, not a table.")] = False,
    strict: Annotated[
        bool,
        typer.Option("--strict", help="Exit with 1 on a problem, a warning or an unreadable file, but not on a note."),
    ] = False,
    show: Annotated[
        str | None, typer.Option("--show", metavar="ID", help="Print the task with this id turn by turn.")
    ] = None,
    **options: object,
) -> None:
    """Tell whether logs will replay.

    It prints a row for each recording. PROBLEMS keep it from replaying, and NOTES do not. Both are explained below the
    table.
    """
    settings, report = Settings.of(tuple(paths), **options), LoadReport()
    with Catalog.of(settings, report) as catalog:
        rows = list(summaries(catalog))
        for row, entry in zip(rows, catalog.recordings(), strict=True):
            row.playable_calls, unplayable = playability(catalog.trajectory(entry), entry.profile)
            row.unplayable_calls = dict(Counter(unplayable))
        report.warnings += [f"{row.key} holds {finding}" for row in rows for finding in row.exposed_keys]
        if show is not None:
            _show(catalog, show, as_json, Secrets.of(settings))
        elif as_json:
            sys.stdout.buffer.write(jsontext.dumps_struct(rows) + b"\n")
        else:
            _print_table(rows)
    print(*_left_out(report), sep="", end="", file=sys.stderr)
    if strict and (report.warnings or report.unread or any(row.blocking for row in rows)):
        raise typer.Exit(1)


def _left_out(report: LoadReport) -> Iterable[str]:
    for warning in dict.fromkeys(report.warnings):
        yield f"warning: {printable(warning)}\n"
    unread = dict.fromkeys(report.unread)
    for reason in unread:
        yield f"Skipped 1, {printable(reason)}\n"
    by_reason: defaultdict[str, list[Path]] = defaultdict(list)
    for path, reason in report.skipped:
        if reason not in unread:
            by_reason[reason].append(path)
    for reason, paths in by_reason.items():
        yield printable(f"Skipped {len(paths)}, {reason}: {_examples(paths)}") + "\n"
    if others := [path for path, _ in report.passed_over]:
        others.sort(key=lambda path: ".jsonl" not in path.suffixes)  # the likeliest to be a log in another format
        kinds = "in no format that we read, or with a run that another file holds"
        yield printable(f"{counted(len(others), 'other file')}, {kinds}: {_examples(others)}") + "\n"


def _examples(paths: list[Path]) -> str:
    files = list(dict.fromkeys(map(str, paths)))
    return ", ".join(files[:_EXAMPLES]) + (f" and {len(files) - _EXAMPLES} more" if len(files) > _EXAMPLES else "")


def _print_table(rows: list[Summary]) -> None:
    from rich.table import Column, Table

    numbers = [Column(title, justify="right") for title in ("ATTEMPT", "TURNS", "CALLS", "TOKENS", "REWARD")]
    table = Table(Column("INSTANCE", overflow="fold"), "AGENT", *numbers, "PROBLEMS", "NOTES", box=None, pad_edge=False)
    for row in rows:
        name = row.key + (" (sub-agent)" if row.sub_agent else "")
        cells = name, row.agent, row.attempt, row.turns, row.tool_calls, row.completion_tokens, row.reward
        findings = ", ".join(row.blocking), ", ".join(row.notes)
        table.add_row(*(printable("-" if cell is None else str(cell)) for cell in cells), *findings)
    console().print(table)
    print(f"\n{counted(len(rows), 'trajectory', 'trajectories')}, {counted(sum(row.turns for row in rows), 'turn')}.")
    unplayable = sum((Counter(row.unplayable_calls) for row in rows), Counter[str]())
    if calls := unplayable.total() + sum(row.playable_calls for row in rows):
        others = ", ".join(f"{tool} ({count})" for tool, count in unplayable.most_common())
        playable = f"`play` can play {calls - unplayable.total()} of {counted(calls, 'call')}"
        print(printable(f"{playable}, but not {others}." if others else f"{playable}."))
    for problem, count in Counter(problem for row in rows for problem in (*row.blocking, *row.notes)).items():
        print(f"{problem} ({count}): {_PROBLEMS[problem]}.")


def _show(catalog: Catalog, name: str, as_json: bool, secrets: Secrets) -> None:
    entries = [entry for entry in catalog.recordings() if entry.name == name]
    if not entries:
        raise UserError(f"no trajectory has the id {name!r}: the table's first column lists them")
    trajectories = [redacted_trajectory(catalog.trajectory(entry), secrets) for entry in entries]
    if as_json:
        sys.stdout.buffer.write(jsontext.dumps_struct(trajectories) + b"\n")
        return
    for entry, trajectory in zip(entries, trajectories, strict=True):
        title = f"===== {name}, attempt {entry.attempt}{', sub-agent' if entry.is_sub_agent else ''}"
        print(printable("\n".join([title, *_transcript(trajectory)]), keep_lines=True))


def _transcript(trajectory: Trajectory) -> Iterable[str]:
    number = 0
    for turn in trajectory.turns:
        yield f"\n--- {'side call' if turn.side else f'turn {number}'}{', history rewritten' if turn.rewrites else ''}"
        yield from map(_input_line, turn.inputs)
        yield from _reply_lines(turn)
        number += not turn.side
    yield from map(_input_line, trajectory.trailing)


def _input_line(entry: Message | Kept) -> str:
    if isinstance(entry, Kept):
        return f"[messages {entry.start} to {entry.stop - 1} kept]"
    attached = "".join(f" [{attachment.kind}]" for attachment in entry.attachments)
    status = f" exit {entry.exit_code}" if entry.exit_code is not None else " error" if entry.is_error else ""
    return f"[{entry.role}{status}] {entry.text}{attached}"


def _reply_lines(turn: Turn) -> Iterable[str]:
    for part in turn.parts:
        if isinstance(part, Text | Reasoning):
            yield f"[{'assistant' if isinstance(part, Text) else 'reasoning'}] {part.text}"
        elif isinstance(part, Opaque):
            yield f"[{part.api} item] {jsontext.abridged(part.item)}"
        else:
            yield f"[call {part.id}] {part.name} {part.arguments}"
    if turn.wire and turn.unread:
        yield f"[HTTP {turn.wire.status}, replayed as it came]"
    usage = f"{turn.usage.prompt_tokens} in, {turn.usage.completion_tokens} out" if turn.usage else "no usage"
    yield f"({turn.finish_reason}; {usage}{'; rebuilt' if turn.rebuilt else ''})"
