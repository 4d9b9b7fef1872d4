"""Commands and files in a sandbox, through scripts for a POSIX shell. Recorded text is in them only in quotes.

All state is in one folder there, so each script may get a new shell. A *job* is a command with its process group.
"""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from itertools import count
from secrets import token_hex
from shlex import quote

from replay_service.actions import CUT, LONGEST_SECONDS, Feed, Result, Run, Search, Start, Type
from replay_service.errors import UserError

Sandbox = Callable[[str], Awaitable[str]]  # runs a script, and gives what it printed

_KEPT_BYTES = 100_000  # of each end of a long output
_MOST_BLOCKS = 131_072  # of 512 bytes, that a job may print
_LARGEST_FILE = 16 << 20
_CHUNK_BYTES = 16_000  # a script may become one argument of a program
_ANSWER_SECONDS = 300  # that a sandbox may take beyond a command's own limit
_TERMINAL = "\0terminal"
_KEYS = {"C-c": "\x03", "C-d": "\x04", "Enter": "\n", "C-m": "\n", "Escape": "\x1b", "Tab": "\t", "Space": " "}
# Prints a shell's variables, but for those that bash sets itself, and its functions.
_STATE = (
    "shopt -p extglob; shopt -s extglob && typeset -p $(compgen -v -X "
    "'@(BASH*|EPOCH*|*RANDOM|SECONDS|LINENO|FUNCNAME|GROUPS|DIRSTACK|PIPESTATUS|HISTCMD|SHLVL|PWD|_)') || export -p; "
    "typeset -f"
)
# Twice a second, it ends the foreground job if its time is up, and any job that has printed too much.
_WATCHDOG = """
while [ -d "$1" ]; do
  sleep 0.5 || sleep 1
  read -r job limit <"$1/limit" || continue
  if [ "$job" = "$last" ]; then ticks=$((ticks + 1)); else last=$job ticks=0; fi
  late=; [ "$limit" -gt 0 ] && [ "$ticks" -ge "$limit" ] && late=$job && : >"$1/$job.late"
  for job in $late $(cd "$1" && find . -name '*.out' -size +"$2"); do
    read -r group <"$1/${job%.out}.pid" && kill -s KILL -- "-$group"
  done
done"""


class FileError(Exception):
    """A file tool failed."""


class Shell:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._numbers = sandbox, count()
        self._name, self._shell, self._is_bash = f"replay-player-{token_hex(8)}", "sh", False
        self._folder = f'"${{TMPDIR:-/tmp}}"/.{self._name}'  # hidden, so that `rm -rf /tmp/*` spares it
        self._jobs: dict[str, str] = {}  # by handle, how the names of their files start

    @property
    def killing_all(self) -> str:
        """A script that ends every job. On Linux it also finds, by a variable, what has left its process group."""
        marked = f"$(grep -ls REPLAY_PLAYER={self._name} /proc/[0-9]*/environ | cut -d/ -f3)"
        groups = f'for p in {self._folder}/*.pid; do read -r g <"$p" && kill -s KILL -- "-$g"; done'
        return f"{{ {groups}; kill -s KILL {marked}; }} >/dev/null 2>&1"

    @property
    def cleaning_up(self) -> str:
        return f"{self.killing_all}; rm -rf {self._folder}"

    async def open(self) -> None:
        found = await self._script(
            f'f={self._folder}; mkdir -m 700 "$f" && : >"$f/variables" && '
            'pwd >"$f/directory" && echo && echo "$f:${BASH_VERSION:+yes}:$(command -v bash)"'
        )
        if not (facts := re.search(rf"^(.*{self._name}):(yes)?:(.*)$", found, re.MULTILINE)):
            raise UserError("the sandbox has no writable /tmp: give it one, or set TMPDIR there")
        self._folder, self._is_bash, self._shell = quote(facts[1]), bool(facts[2]), "bash" if facts[3] else "sh"
        watchdog = f"sh -c {quote(_WATCHDOG)} sh {self._folder} {_MOST_BLOCKS} >/dev/null 2>&1"
        await self._script(self._launching(watchdog, f"{self._folder}/watchdog", ":"))

    async def forget(self) -> None:
        """The directory and the variables that commands have kept."""
        await self._script(f"pwd >{self._folder}/directory; : >{self._folder}/variables")

    async def leave(self) -> None:
        """Where the sandbox is not ours to end: stop the watchdog, and a command that was interrupted."""
        folder = self._folder
        await self._script(
            f"read -r n t <{folder}/limit; {_killing(f'{folder}/$n', 'KILL')}; {_killing(f'{folder}/watchdog', 'KILL')}"
        )

    async def run(self, action: Run) -> Result:
        number = next(self._numbers)
        job, folder = f"{self._folder}/{number}", self._folder
        command = f"{self._program(action.command, action.directory, action.keeps)} >{job}.out 2>&1"
        script = (
            f"echo {number} {max(1, round(action.timeout * 2))} >{folder}/limit\n"
            + self._launching(command, job, f"wait $!; code=$?; [ -e {job}.late ] && code=late; echo $code")
            + f"\necho - 0 >{folder}/limit; {self._printing(f'{job}.out')}\n"
            + f': >{job}.out; read -r g <{job}.pid; kill -s 0 -- "-$g" 2>/dev/null || : >{job}.pid'
        )
        status, _, output = (await self._script(script, action.timeout)).partition("\n")
        code = action.timeout_code if status == "late" else _number(status)
        return Result(0 if code == action.harmless_code else code, output, "output")

    async def start(self, action: Start) -> Result:
        job = self._jobs[action.handle] = f"{self._folder}/{next(self._numbers)}"
        # Its input ends when the process that holds the pipe open is killed.
        holder = self._launching(f"sleep {int(LONGEST_SECONDS) * 48} 1<>{job}.in 2>/dev/null", f"{job}.in", ":")
        command = f"{self._program(action.command, action.directory, 'nothing')} >>{job}.out 2>&1 <{job}.in"
        launch = self._launching(command, job, f"wait $!; echo $? >{job}.code")
        waiter = self._launching(f"{self._shell} -c {quote(launch)} >/dev/null 2>&1", f"{job}.waiter", ":")
        await self._script(
            f"mkfifo {job}.in; : >{job}.out; {holder}\n{waiter}\n"
            f"until [ -s {job}.pid ] || [ ! -p {job}.in ]; do sleep 0.01 || sleep 1; done"
        )
        result = await self.feed(Feed(action.handle, seconds=action.seconds))
        return result if action.seconds else Result(None)

    async def feed(self, action: Feed) -> Result:
        if (job := self._jobs.get(action.handle)) is None:
            return Result(1, f"no command is running as {action.handle}")
        for keys in filter(None, re.split("([\x03\x04])", action.text)):
            if keys in "\x03\x04":
                await self._script(_killing(job, "INT") if keys == "\x03" else _killing(f"{job}.in", "KILL"))
            else:  # in the background, since a pipe that nobody reads fills up
                piece = f"{self._folder}/{next(self._numbers)}.keys"
                await self._write(piece, keys.encode(errors="replace"))
                await self._script(self._launching(f"cat {piece} 1<>{job}.in 2>/dev/null", piece, ":"))
        if action.stops:
            await self._script(_killing(job, "KILL"))
            return Result(0)
        deadline, pause = time.monotonic() + action.seconds, 0.01
        while not (code := (await self._script(f"cat {job}.code 2>/dev/null")).strip()):
            if (left := deadline - time.monotonic()) <= 0:
                break
            await asyncio.sleep(left if action.handle == _TERMINAL else min(left, pause := min(2 * pause, 0.5)))
        output = await self._script(f"{self._printing(f'{job}.out')}; : >{job}.out")
        return Result(_number(code) if code and action.reports else None, output)

    async def type(self, action: Type) -> Result:
        """The terminal is an interactive shell that reads a pipe, and shows neither prompts nor what is typed."""
        if _TERMINAL not in self._jobs:
            options = "--norc --noediting" if self._shell == "bash" else ""
            await self.start(Start(_TERMINAL, f"PS1= PS2= HISTFILE= exec {self._shell} {options} -i"))
            await self.feed(Feed(_TERMINAL, f". {self._folder}/variables 2>/dev/null; PS1= PS2= PROMPT_COMMAND=\n"))
        result = await self.feed(Feed(_TERMINAL, _KEYS.get(action.keys, action.keys), action.seconds))
        if result.code is not None:
            del self._jobs[_TERMINAL]
        return Result(None, re.sub(r".*(?:terminal process group|job control).*\n", "", result.output), "screen")

    async def search(self, action: Search) -> Result:
        path, pattern = _path(action.path), _quoted(action.pattern)
        search = f"grep -rlE -e {pattern} {path}" if action.pattern else f"find {path}"
        result = await self.run(Run(f"ls -d {path} >/dev/null && {{ {search} >/dev/null 2>&1; :; }}", timeout=60))
        return Result(result.code, result.output)

    async def read(self, path: str) -> bytes:
        """In hexadecimal, since a sandbox may pass on only text."""
        file = _path(path)
        dump = await self._on_files(
            f"ls -dL {file} >/dev/null || exit; [ -f {file} ] || {{ echo {file}: not a regular file; exit 1; }}\n"
            f"od -An -v -tx1 -N {_LARGEST_FILE + 1} {file}"
        )
        if len(data := bytes.fromhex(dump)) > _LARGEST_FILE:
            raise FileError(f"{path} is too large for the player")
        return data

    async def exists(self, path: str) -> bool:
        return bool(await self._on_files(f"[ ! -e {_path(path)} ] || echo yes"))

    async def write(self, path: str, data: bytes, makes_folders: bool = False) -> None:
        if makes_folders and (folder := path.rpartition("/")[0]):
            await self._on_files(f"mkdir -p {_path(folder)}")
        await self._write(_path(path), data)

    async def remove(self, path: str) -> None:
        await self._on_files(f"rm {_path(path)}")

    async def _write(self, file: str, data: bytes) -> None:
        await self._on_files(f"[ ! -p {file} ] && : >{file}")
        for start in range(0, len(data), _CHUNK_BYTES):
            chunk = re.sub(
                rb"[^ -~\n]|[%\\'-]", lambda byte: b"\\%03o" % byte[0][0], data[start : start + _CHUNK_BYTES]
            )
            await self._on_files(f"printf '{chunk.decode()}' >>{file}")

    async def _on_files(self, script: str) -> str:
        output, _, code = (await self._script(f"({self._entering}\n{script}) 2>&1; echo :$?")).rpartition(":")
        if _number(code):
            raise FileError(output)
        return output

    @property
    def _entering(self) -> str:
        return f'IFS= read -r d <{self._folder}/directory; cd "$d" 2>/dev/null; unset d'

    def _program(self, command: str, directory: str, keeps: str) -> str:
        """A shell that runs the command, after it has taken up what earlier ones have kept."""
        lines = [self._entering, f". {self._folder}/variables 2>/dev/null"]
        lines += [f"cd {_path(directory)} || exit"] if directory else []
        saving = f"pwd >{self._folder}/directory"
        if keeps == "directory":
            lines.append(f"trap {quote(f'{{ [ $? != 0 ] || {saving}; }} 2>/dev/null')} EXIT")
        elif keeps == "all":
            state = f"{{ set +e; {saving}; {{ {_STATE}; }} >{self._folder}/variables; }} 2>/dev/null"
            lines.append(f"trap {quote(state)} EXIT")
        return f"{self._shell} -c {_quoted('; '.join([*lines, command]))}"

    def _launching(self, command: str, job: str, then: str) -> str:
        """Starts it in a process group of its own. Without a terminal, only bash can make one itself."""
        marking, rest = f"REPLAY_PLAYER={self._name}", f"echo $! >{job}.pid; {then}"
        if self._shell != "bash":
            return f"({marking} $(command -v setsid) {command} & {rest}) 2>/dev/null"
        script = f"set -m; {marking} {command} & set +m; {rest}"
        return f"({script}) 2>/dev/null" if self._is_bash else f"bash -c {quote(script)} 2>/dev/null"

    def _printing(self, file: str) -> str:
        """bash prints a short output without starting a program, which would take longer than many commands."""
        is_short = f"! LC_ALL=C IFS= read -r -N 20000 _text <{file}" if self._is_bash else f"[ ! -s {file} ]"
        return (
            f'_text=; if {is_short}; then printf %s "$_text"; '
            f"elif [ $(wc -c <{file}) -le {2 * _KEPT_BYTES} ]; then cat {file}; "
            f"else head -c {_KEPT_BYTES} {file}; printf {quote(CUT)}; tail -c {_KEPT_BYTES} {file}; fi"
        )

    async def _script(self, script: str, seconds: float = 0) -> str:
        try:
            return await asyncio.wait_for(self._sandbox(script), 2 * seconds + _ANSWER_SECONDS)
        except TimeoutError:
            raise UserError("the sandbox does not answer") from None


def _quoted(text: str) -> str:
    return quote(text.replace("\0", ""))


def _path(path: str) -> str:
    """Never an option."""
    if "\0" in path:
        raise FileError("a path cannot hold a null character")
    if path.startswith("~/"):
        return '"$HOME"' + quote(path[1:])
    return quote(path if path.startswith("/") else f"./{path}")


def _killing(job: str, signal: str) -> str:
    return f'read -r g <{job}.pid && kill -s {signal} -- "-$g" 2>/dev/null'


def _number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise UserError(f"the sandbox gave {text[:200]!r} for an exit code: is its /tmp gone or full?") from None
