"""Prints a report or a comparison on a terminal."""

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from replay_service.cli.printing import printable

if TYPE_CHECKING:
    from replay_service.experiments.calls import TrialIncident
    from replay_service.experiments.compare.comparison import SideBySide
    from replay_service.experiments.report.figures import Report
    from replay_service.experiments.report.rows import TrialReport

_MOST_LISTED = 10
_LONGEST_QUOTE = 200
_QUOTED_BEFORE = 40  # characters, before the first that differs


def print_table(columns: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 0) -> None:
    """Not Rich's, which cuts figures short on a narrow terminal."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(columns, *rows, strict=True)]
    for row in [columns, *rows]:
        cells = enumerate(zip(row, widths, strict=True))
        print("  ".join(cell.ljust(width) if n < text_columns else cell.rjust(width) for n, (cell, width) in cells))


def print_report(report: "Report") -> None:
    from replay_service.experiments.report import findings

    if lead := list(filter(None, [*findings.capacity_headline(report), findings.changes_headline(report)])):
        print(*lead, "", sep="\n")
    for table in findings.tables(report).values():
        print_table(list(table[0]), [list(cells.values()) for cells in table])
        print()
    print(*filter(None, [findings.headline(report), findings.basis(report)]), sep="\n")
    if len(report.trials) > len(report.tasks) > 0:
        print(f"Tasks: {findings.stability_in_words(report)}.")
        if tasks := findings.unstable_tasks(report):
            rows = [
                [
                    t.instance,
                    t.stability,
                    findings.causes_in_words(t.causes),
                    "-" if t.changed is None else str(t.changed),
                    f"{t.passed}/{t.trials}",
                ]
                for t in tasks[:_MOST_LISTED]
            ]
            print()
            print_table(["TASK", "STABILITY", "CAUSES", "CHANGED", "PASS/TOTAL"], rows, text_columns=3)
            _print_rest(len(tasks))
    for title, entries in _trial_lists(report).items():
        _print_list(title, entries)
    _print_notes(report.notes)


def print_comparison(comparison: "SideBySide") -> None:
    from replay_service.experiments.compare import words
    from replay_service.experiments.report.findings import duration

    print(*words.headline(comparison), "", sep="\n")
    print_table(words.SIDE_COLUMNS, words.side_rows(comparison), text_columns=2)
    if comparison.phases:
        print()
        print_table(words.PHASE_COLUMNS, words.phase_rows(comparison))
    differences = [
        [
            f"{words.name_of(found)}: {words.verdicts_of(found)}. Cause: {words.cause_of(found)}",
            *_evidence(words.facts_of(found)[1:], words.steps_of(found), words.labels_of(found)),
        ]
        for found in comparison.differences
    ]
    _print_list("Verdicts that differ", differences)
    for title, commands in ("SLOWER IN B", comparison.slower), ("FASTER IN B", comparison.faster):
        rows = [
            [
                _cut(timed.command),
                timed.instance,
                duration(timed.a_seconds),
                duration(timed.b_seconds),
                str(timed.places),
            ]
            for timed in commands[:_MOST_LISTED]
        ]
        if rows:
            print()
            print_table([title, "TASK", "IN A", "IN B", "PLACES"], rows, text_columns=2)
            _print_rest(len(commands))
    _print_notes(comparison.notes)


def _trial_lists(report: "Report") -> dict[str, list[list[str]]]:
    from replay_service.experiments.report.findings import facts_of, name_of, slowdown_of, turn_of, verdict_of

    titles = (
        "Changed",
        "Steps that newly went wrong, in other trials",
        "First divergences",
        "First changed outputs",
        "First misses",
        "Stopped short",
        "Failed",
        "Errored",
    )
    lists: dict[str, list[list[str]]] = {title: [] for title in titles}
    for trial in report.trials:
        name = f"at concurrency {trial.concurrency}, {name_of(trial)}"
        if trial.changed:
            lists["Changed"].append(_changed(name, trial))
            continue
        for title, incident in ("First divergences", trial.first_divergence), ("First misses", trial.first_miss):
            if incident:
                command = _cut(incident.command or "")
                lists[title].append([f"{name}, {turn_of(incident)}: {incident.cause}{command and ': '}{command}"])
        if trial.failed_steps:
            steps = [f"  turn {step.turn - 1}: {step.error_line}" for step in trial.failed_steps]
            lists["Steps that newly went wrong, in other trials"].append([name, *steps])
        elif trial.first_change and not trial.first_divergence:
            lists["First changed outputs"].append([name, *_evidence([], [trial.first_change])])
        log = f"; see {trial.log}" if trial.log else ""
        facts = list(
            _evidence([fact for fact in facts_of(trial) if fact[0] != "folder" and fact[1] != trial.error], [])
        )
        if trial.status == "failed" and trial.changed is None:
            lists["Failed"].append([f"{name}: {verdict_of(trial)}{log}", *facts])
        if trial.error:
            lists["Errored"].append([f"{name}: {trial.error}{log}", *facts])
        elif trial.stopped_short:
            lists["Stopped short"].append([f"{name}: {trial.turns} of {trial.recorded_turns} turns"])
    lists["Errored in the recording, and not run"] = [
        [f"{t.instance or t.source}: {_cut(t.error)}"] for t in report.errored_in_recording
    ]
    lists["Slower"] = [[slowdown_of(found)] for found in report.slower or ()]
    return lists


def _changed(name: str, trial: "TrialReport") -> list[str]:
    from replay_service.experiments.report.findings import causes_in_words, change_of, facts_of, steps_of

    title = f"{name}: {change_of(trial)}. Cause: {causes_in_words([trial.cause or 'unknown'])}"
    return [title, *_evidence(facts_of(trial), steps_of(trial))]


def _evidence(
    facts: Sequence[tuple[str, str]],
    changes: Sequence["TrialIncident"],
    labels: tuple[str, str] = ("recorded", "observed"),
) -> Iterator[str]:
    for label, text in facts:
        yield f"  {label + ':':9} {text}"
    for change in changes:
        yield f"  command:  {_cut(change.command or '')} (turn {change.turn - 1})"
        if change.error_line and change.error_line not in dict(facts).values():
            yield f"  error:    {change.error_line}"
        outputs = change.recorded or "", change.observed or ""
        start = max(0, len(os.path.commonprefix(outputs)) - _QUOTED_BEFORE)  # noqa: RUF071
        statuses = change.recorded_status, change.observed_status
        for label, status, output in zip(labels, statuses, outputs, strict=True):
            quote = "…" * bool(start) + _cut(output[start:]) or "(no text)"
            yield f"  {label}: [{status}] {quote}" if status else f"  {label}: {quote}"


def _cut(text: str) -> str:
    return text[:_LONGEST_QUOTE] + "…" * (len(text) > _LONGEST_QUOTE)


def _print_list(title: str, entries: Sequence[Sequence[str]]) -> None:
    if entries:
        print(f"\n{title}:", *(f"  {printable(line)}" for lines in entries[:_MOST_LISTED] for line in lines), sep="\n")
        _print_rest(len(entries))


def _print_rest(count: int) -> None:
    if count > _MOST_LISTED:
        print(f"  and {count - _MOST_LISTED} more, in --json and --html")


def _print_notes(notes: Sequence[str]) -> None:
    if notes:
        print("\nNotes:", *(f"  {printable(note)}" for note in notes), sep="\n")
