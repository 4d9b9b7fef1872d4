"""What a failed test says: the change, and the argument that would allow it."""

import re
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from replay_service.catalog.store import Catalog, Found
from replay_service.matching.explaining import Excerpt, Incident
from replay_service.matching.rules import texts_of
from replay_service.secrets import Secrets

MOST_LISTED = 10
_QUOTED = 100  # characters of a message
_FIELD = re.compile(r"the field (\S+)|the (model)$|the (\S+) of the tool |the list of (tools)")
_HASHED_NAME = re.compile(r" for 'sha1:\w+'|^Nearest recording: 'sha1:.*")  # tells a reader nothing
_FLAGS = {
    "fresh= or ignore=.": "--fresh or --ignore.",
    "play_all=False.": "--no-play-all.",
    "--replay-record all": "--record all",
}


def of_incidents(incidents: Iterable[Incident]) -> list[str]:
    """A retry loop repeats one, which is told once."""
    return list(dict.fromkeys("\n    ".join(_lines_of(incident)) for incident in incidents))[:MOST_LISTED]


def with_ledger(incidents: list[str], refusals: list[str], not_made: list[str]) -> list[str]:
    """A changed request also leaves calls unmade, and allowing that would not help."""
    lines = [*incidents, *(f"a request was refused: {cause}" for cause in dict.fromkeys(refusals))][:MOST_LISTED]
    is_only_the_count = all("more often than recorded" in line for line in lines)
    advice = ["To allow fewer or more calls, give play_all=False."] * is_only_the_count
    return [*lines, *not_made[:MOST_LISTED], *advice]


def of_call_not_made(found: Found, catalog: Catalog, secrets: Secrets) -> str:
    history = catalog.history(found.call).history
    size = f", with {len(history.roles)} messages" * (len(history.roles) > 1)
    lines = [
        f"a recorded call was not made (turn {found.call.turn}{size}{', which got an error' * found.call.is_error}):"
    ]
    for message in history.messages(sorted({0, len(history.roles) - 1})) if history.roles else ():
        text = secrets.removed(" ".join(texts_of(message)))
        lines.append(f"  {message.role}: {text[:_QUOTED]!r}{'…' * (len(text) > _QUOTED)}")
    return "\n    ".join(lines)


def _lines_of(incident: Incident) -> Iterator[str]:
    what = f"{incident.outcome} ({incident.reason}) for {incident.instance!r} at turn {incident.turn}: {incident.cause}"
    nearest = incident.difference.partition("\n")[0]
    yield from filter(None, (_HASHED_NAME.sub("", line) for line in (what, nearest)))
    for excerpt in incident.differences:
        yield from replace(excerpt, fresh=[]).in_words().split("\n")
        if advice := _advice(excerpt):
            yield f"  {advice}"
    if incident.more:
        yield f"And {incident.more} more."


def _advice(excerpt: Excerpt) -> str | None:
    if excerpt.fresh:
        return (
            f"If that is new in each run, give fresh={excerpt.fresh[0] if not excerpt.fresh[1:] else excerpt.fresh!r}."
        )
    if field := _FIELD.match(excerpt.where):
        return f"To allow that, give ignore_field={field[field.lastindex or 0]!r}."
    if excerpt.kind in ("system", "task", "output", "history") and (excerpt.recorded or excerpt.sent):
        return "To allow that, give a pattern for the text that varies as fresh= or ignore=."
    return None


def with_flags(failure: str) -> str:
    """The same advice for the command line. Quoted texts, whose lines end otherwise, stay as they are."""

    def flags(found: re.Match[str]) -> str:
        flag = "--" + found[1].replace("_", "-")
        return "give " + " ".join(f"{flag} {value}" for value in re.findall("'([^']*)'", found[2])) + "."

    failure = re.sub(r"give (fresh|ignore_field)=(.*)\.$", flags, failure, flags=re.MULTILINE)
    for argument, flag in _FLAGS.items():
        failure = re.sub(f"{re.escape(argument)}$", flag, failure, flags=re.MULTILINE)
    return failure
