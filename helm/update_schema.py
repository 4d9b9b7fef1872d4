"""Writes the chart's `settings` schema from the options of `serve`. Run it after adding an option."""

import json
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from replay_service.settings import DeclaredOption, flag_of, options_of

SCHEMA = Path(__file__).with_name("values.schema.json")
_TYPES = {bool: "boolean", int: "integer"}


def schema_of(declared: DeclaredOption) -> dict[str, Any]:
    option = declared.option
    limits = {name: value for name in ("minimum", "maximum") if (value := getattr(option, name)) is not None}
    if declared.repeatable:  # the values share one variable, separated by spaces
        shape: dict[str, Any] = {"type": "array", "items": {"type": "string", "pattern": "^\\S+$"}}
    elif choices := [kind for kind in (declared.kind, *get_args(declared.kind)) if get_origin(kind) is Literal]:
        shape = {"enum": list(get_args(choices[0]))}
    elif declared.kind is float and declared.name != "shutdown_grace":  # Kubernetes takes whole seconds
        shape = {"allOf": [{"$ref": "#/definitions/decimal"}]}
    else:
        shape = {"type": "integer" if declared.kind is float else _TYPES.get(declared.kind, "string")}
    return {"description": option.help, **shape, **limits}


def updated(text: str) -> str:
    options = [declared for declared in options_of("serve") if declared.option.in_chart]
    lines = [f'        "{flag_of(declared.name)[2:]}": {json.dumps(schema_of(declared))}' for declared in options]
    opening = '"properties": {\n'
    start = text.index(opening, text.index('"settings": {')) + len(opening)
    return text[:start] + ",\n".join(lines) + text[text.index("\n      },", start) :]


if __name__ == "__main__":
    SCHEMA.write_text(updated(SCHEMA.read_text()))
