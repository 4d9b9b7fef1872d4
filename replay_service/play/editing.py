"""The actions on files. Text is changed here, so the sandbox needs no editor."""

import posixpath
import re

from replay_service.actions import Edit, Patch, Read, Splice, Write
from replay_service.play.shell import FileError, Shell

_ALIKE = ("'\u2018\u2019", '"\u201c\u201d', "-\u2010\u2011\u2012\u2013\u2014\u2212", " \u00a0")
_PLAIN = {ord(other): kind[0] for kind in _ALIKE for other in kind[1:]}
_SECTION = re.compile(r"^\*\*\* (Add|Delete|Update) File: (.*)\n", re.MULTILINE)


async def read(shell: Shell, action: Read) -> str:
    lines = (await shell.read(action.path)).decode(errors="replace").split("\n")
    return "\n".join(lines[action.first - 1 :][: action.count])


async def change(shell: Shell, action: Write | Edit | Splice | Patch) -> None:
    match action:
        case Write():
            if not action.overwrites and await shell.exists(action.path):
                raise FileError(f"{action.path} already exists")
            await shell.write(action.path, _bytes(action.text), action.makes_folders)
        case Edit(changes=[("", new, _)]) if not await shell.exists(action.path):
            await shell.write(action.path, _bytes(new), makes_folders=True)
        case Edit():
            await shell.write(action.path, _bytes(_edited(await _text(shell, action.path), action)))
        case Splice():
            lines = re.findall(r"[^\n]*\n|[^\n]+", (await _text(shell, action.path)).replace("\r\n", "\n"))
            if not 0 <= action.start <= len(lines) + 1:
                raise FileError(f"{action.path} has no line {action.start}")
            before = [line.removesuffix("\n") + "\n" for line in lines[: action.start]]
            await shell.write(action.path, _bytes("".join([*before, action.text, *lines[action.stop :]])))
        case Patch():
            await _patch(shell, action)


def _edited(text: str, action: Edit) -> str:
    has_returns, text, held_back = "\r\n" in text, text.replace("\r\n", "\n"), dict[str, str]()
    for old, new, count in action.changes:
        if has_returns:
            old, new = old.replace("\r\n", "\n"), new.replace("\r\n", "\n")
        if action.takes_newline and old and not new and not old.endswith("\n") and f"{old}\n" in text:
            old += "\n"
        pieces = text.split(old) if old else [text] if text else ["", ""]
        if len(pieces) == 1 and old.strip() and action.tolerates != "nothing":
            pieces = re.split(_loosely(old), text)
        if len(pieces) == 1 and old.strip() and action.tolerates == "indentation":
            lines = r"[ \t]*\n[ \t]*".join(re.escape(line.strip()) for line in old.strip().split("\n"))
            if found := re.search(rf"^([ \t]*){lines}[ \t]*$", text, re.MULTILINE):
                own = len(new) - len(new.lstrip(" \t"))
                new = "\n".join(
                    found[1] + re.sub(rf"^[ \t]{{0,{own}}}", "", line) for line in new.rstrip("\n").split("\n")
                )
                pieces = text.split(found[0])
        if len(pieces) == 1 or count not in (None, len(pieces) - 1):
            raise FileError(f"the text to replace occurs {len(pieces) - 1} times in {action.path}")
        if not action.is_in_turn:  # a lone surrogate, which no decoded file has, holds its place
            place = chr(0xD800 + len(held_back))
            held_back[place], new = new, place
        text = new.join(pieces)
    text = text.translate(str.maketrans(held_back))
    return text.replace("\n", "\r\n") if has_returns and action.tolerates != "nothing" else text


def _loosely(text: str) -> str:
    """A pattern for it with any kind of quotes and dashes, and any space at the ends of lines."""
    kinds = {kind[0]: f"[{kind}]" for kind in _ALIKE} | {"\n": r"[ \t]*\n"}
    return "".join(kinds.get(each) or re.escape(each) for each in re.sub(r"[ \t]+\n", "\n", text.translate(_PLAIN)))


async def _patch(shell: Shell, action: Patch) -> None:
    """No file changes unless all of the patch fits."""
    whole = re.fullmatch(r"\s*\*\*\* Begin Patch\s*\n(.*)\*\*\* End Patch\s*", action.text, re.DOTALL)
    if not whole or len(parts := _SECTION.split(whole[1])) == 1:
        raise FileError("this is not a patch")
    files: dict[str, str | None] = {}
    for verb, name, body in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        path, lines = posixpath.join(action.directory, name.strip()), body.split("\n")[:-1]
        if verb == "Add":
            if not all(line.startswith("+") for line in lines):
                raise FileError(f"a line of the new file {path} does not start with +")
            files[path] = "".join(f"{line[1:]}\n" for line in lines)
            continue
        text, files[path] = files.get(path) or await _text(shell, path), None
        if verb == "Update":
            if lines and lines[0].startswith("*** Move to: "):
                path = posixpath.join(action.directory, lines.pop(0).partition(": ")[2].strip())
            ending = "\r\n" if "\r\n" in text else "\n"
            files[path] = _patched(text.replace(ending, "\n"), lines, path).replace("\n", ending)
    for path, content in files.items():
        await (shell.remove(path) if content is None else shell.write(path, _bytes(content), makes_folders=True))


def _patched(text: str, patch: list[str], path: str) -> str:
    lines, position = text.removesuffix("\n").split("\n") if text else [], 0
    for hunk in filter(None, re.split(r"^(?=@@)", "".join(f"{line}\n" for line in patch), flags=re.MULTILINE)):
        body = hunk.split("\n")[:-1]
        if body[0].startswith("@@") and (heading := body.pop(0)[3:]):
            position = _place_of([heading], lines, position, path) + 1
        while body and not body[-1]:
            body.pop()
        is_at_end = body[-1:] == ["*** End of File"]
        old, new = ([line[1:] for line in body if line[:1] in ("", " ", sign)] for sign in "-+")
        if not old:
            lines += new
            continue
        start = _place_of(old, lines, max(position, len(lines) - len(old)) if is_at_end else position, path)
        lines[start : start + len(old)], position = new, start + len(new)
    return "".join(f"{line}\n" for line in lines)


def _place_of(wanted: list[str], lines: list[str], start: int, path: str) -> int:
    for plain in (str, str.rstrip, str.strip, lambda line: line.translate(_PLAIN).strip()):
        ours, theirs = list(map(plain, wanted)), list(map(plain, lines))
        for place in range(start, len(lines) - len(wanted) + 1):
            if theirs[place : place + len(ours)] == ours:
                return place
    raise FileError(f"the lines to change are not in {path}")


async def _text(shell: Shell, path: str) -> str:
    return (await shell.read(path)).decode(errors="surrogateescape")


def _bytes(text: str) -> bytes:
    return re.sub("[\ud800-\udc7f\udd00-\udfff]", "\ufffd", text).encode(errors="surrogateescape")
