"""mini-swe-agent's one tool, which is a call or a fenced block. Each command gets a new shell."""

import re
import shlex
from contextlib import suppress

from replay_service import jsontext
from replay_service.actions import LONGEST_SECONDS, Action, Run
from replay_service.agents.common.playing import Playing, Use, functions_in

_BLOCKS = (
    r"```mswea_bash_command\s*\n(.*?)\n```",
    r"<mswea_bash_command>(.*?)</mswea_bash_command>",
    r"```bash\s*\n(.*?)\n```",
)
_CUT = "\n<elided>\n"


def _uses_in(text: str) -> list[Use]:
    commands: list[str] = next(filter(None, (re.findall(block, text, re.DOTALL) for block in _BLOCKS)), [])
    return [Use("bash", {"command": commands[0].strip()})] if len(commands) == 1 else functions_in(text)


def _bash(use: Use) -> list[Action]:
    """Its time limit and its shell are settings, which only a result that ran into them tells."""
    limit = (
        use.in_result(r"timed out after (\d+)(?:\.\d+)? seconds") if re.search(r"returncode\W+-1", use.result) else None
    )
    limit = limit or ("60" if use.result.startswith("The last command <command>") else None)
    command = f"exec /bin/sh -c {shlex.quote(use.command)}" if use.in_result(r"(/bin/sh: \d+: )") else use.command
    return [Run(command, timeout=min(float(limit or LONGEST_SECONDS), LONGEST_SECONDS), timeout_code=-1)]


def _decode(result: str) -> str:
    with suppress(ValueError, LookupError, TypeError):
        if "returncode" in (fields := jsontext.loads(result)):
            return str(fields["output"] if "output" in fields else fields["output_head"] + _CUT + fields["output_tail"])
    return result


PLAYING = Playing(
    tools={"bash": _bash},
    uses_in=_uses_in,
    refusals=(r"Please always provide EXACTLY ONE action|Format error|Tool call error",),
    wrapping=(
        r"\A\s*(?:<exception>[\s\S]*?</exception>\s*)?<returncode>-?\d+</returncode>\s*"
        r"(?:<output>|<warning>[\s\S]*?</warning>\s*<output_head>)\n?",
        r"</output(?:_tail)?>\s*\Z",
    ),
    cuts=(_CUT, r"</output_head>[\s\S]*?<output_tail>"),
    decode=_decode,
)
