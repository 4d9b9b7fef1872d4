"""The tool calls in the JavaScript that Codex's `exec` runs, where they can be told without running it."""

import json
import re
from typing import Any

_TOKEN = re.compile(r"""//.*|("(?:[^"\\\n]|\\[\s\S])*"|'(?:[^'\\\n]|\\[\s\S])*'|`(?:[^`\\]|\\[\s\S])*`|[\w$]+|=>|\S)""")
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|u\{([0-9a-fA-F]+)\}|([\s\S]))")
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "v": "\v", "0": "\0", "\n": ""}
# After one of these, a call may be skipped or repeated. A slash may start a pattern or a comment.
_BRANCHING = {*"?&|/", "=>", "if", "for", "while", "do", "switch", "try", "function", "return", "throw", "exit"}


def calls_in(script: str) -> list[tuple[str, Any]]:
    """Each tool with its argument. Raises ValueError unless every call is made once, with a constant."""
    tokens = [token for token in _TOKEN.findall(script) if token]
    constants: dict[str, Any] = {}
    calls, has_branched, position = [], False, 0
    while position < len(tokens):
        match tokens[position : position + 4]:
            case ["tools", ".", name, "("] if not has_branched:
                argument, position = _constant(tokens, position + 4, constants)
                if tokens[position] != ")":
                    raise ValueError("the argument is computed")
                calls.append((name, argument))
            case ["const", name, "=", start] if start[0] in "\"'`":
                value, position = _constant(tokens, position + 3, constants)
                if tokens[position : position + 1] in ([";"], ["const"], ["await"], ["text"]):
                    constants[name] = value
            case [token, *_]:
                if token == "tools" or (token[0] == "`" and re.search(r"\btools\b", token)):
                    raise ValueError("a call depends on what the script computes")
                has_branched, position = has_branched or token in _BRANCHING, position + 1
    return calls


def _constant(tokens: list[str], position: int, constants: dict[str, Any]) -> tuple[Any, int]:
    """The value that starts there, and the position after it."""
    token, position = tokens[position], position + 1
    if token[0] in "\"'`" and len(token) > 1:
        if token[0] == "`" and "${" in _ESCAPE.sub("_", token):
            raise ValueError("the text is computed")
        return _ESCAPE.sub(_unescaped, token[1:-1]), position
    if token not in ("{", "["):
        return constants[token] if token in constants else json.loads(token), position
    fields: dict[Any, Any] = {}
    while tokens[position] not in ("}", "]"):
        name = tokens[position].strip("\"'") if token == "{" else len(fields)
        position += 2 * (tokens[position + 1] == ":")  # `{cmd}` stands for `{cmd: cmd}`
        fields[name], position = _constant(tokens, position, constants)
        if tokens[position] not in (",", "}", "]"):
            raise ValueError("a value is computed")
        position += tokens[position] == ","
    return fields if token == "{" else list(fields.values()), position + 1


def _unescaped(escape: re.Match[str]) -> str:
    number = escape[1] or escape[2] or escape[3]
    return chr(int(number, 16)) if number else _ESCAPED.get(escape[4], escape[4])
