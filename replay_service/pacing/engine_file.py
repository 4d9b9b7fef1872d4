"""The engine file: a few numbers in TOML that say how fast an inference server is, and how much it holds."""

import difflib
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Self

import msgspec
from msgspec import Meta, Struct

from replay_service import jsontext
from replay_service.errors import UserError

FORMAT, VERSION = "replay-service-engine", 1
SHORTEST_STEP_MS, LONGEST_MS, LARGEST_LIMIT = 0.001, 3_600_000, 10**12
_LARGEST_FILE_BYTES = 1 << 20

_Limit = Annotated[int, Meta(ge=1, le=LARGEST_LIMIT)]
_Time = Annotated[float, Meta(ge=0, le=LONGEST_MS)]

_COMMENTS = {
    "model_name": "The label of the vllm: metrics",
    "token_budget": "Tokens in one step: vLLM's --max-num-batched-tokens",
    "max_sequences": "Requests that run at once: vLLM's --max-num-seqs",
    "pool_tokens": "The KV cache, which running requests and cached prefixes share",
    "arrival_ms": "From a request to its place in the queue",
    "step_ms": "Every step takes this, and in addition:",
    "token_ms": "for each token that it prefills or decodes",
    "context_ms": "for each token in the contexts of the requests that it decodes",
    "attention_ms": "for each token that it prefills, times the tokens before that one",
    "admission_ms": "for each token of the prompts that it admits, cached or not",
}


class EngineSpec(Struct, frozen=True, kw_only=True):
    """The file's keys, which `_COMMENTS` explains."""

    model_name: str = "replay"
    token_budget: _Limit = 2048
    max_sequences: _Limit = 256
    pool_tokens: _Limit
    arrival_ms: _Time = 0
    step_ms: Annotated[float, Meta(ge=SHORTEST_STEP_MS, le=LONGEST_MS)]
    token_ms: _Time = 0
    context_ms: _Time = 0
    attention_ms: _Time = 0
    admission_ms: _Time = 0

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open(encoding="utf-8-sig") as file:
                text = file.read(_LARGEST_FILE_BYTES + 1)
            if len(text) > _LARGEST_FILE_BYTES:
                raise ValueError("it is over 1 MB")
            fields = tomllib.loads(text)
        except OSError as error:
            raise UserError(f"cannot read the engine file {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is no engine file, which is TOML in UTF-8: {error}") from None
        version = fields.pop("version", None)
        if fields.pop("format", None) != FORMAT or type(version) is not int or version < 1:
            raise UserError(f'{path} is no engine file: it must start with format = "{FORMAT}" and version = {VERSION}')
        if version > VERSION:
            raise UserError(
                f"{path}: format version {version} is newer than this release reads ({VERSION}): upgrade it"
            )
        if unknown := [key for key in fields if key not in _COMMENTS]:
            known = difflib.get_close_matches(unknown[0].lower(), _COMMENTS, 1) or _COMMENTS
            raise UserError(f"{path}: there is no key `{unknown[0]}`. Use {', '.join(known)}")
        try:
            return msgspec.convert(fields, cls)
        except msgspec.ValidationError as error:
            raise UserError(f"{path}: {str(error).replace('`$.', '`')}") from None

    def summary(self) -> str:
        """All that decides its times."""
        return ", ".join(f"{key} {value}" for key in _COMMENTS if key != "model_name" and (value := getattr(self, key)))

    def text(self, remarks: Iterable[str] = ()) -> str:
        """`remarks` are single lines, which head the file."""
        lines = [*(f"# {remark}" for remark in remarks), f'format = "{FORMAT}"', f"version = {VERSION}", ""]
        for key, comment in _COMMENTS.items():
            entry = f"{key} = {jsontext.dumps(getattr(self, key)).decode()}".replace("\x7f", "\\u007f")  # as TOML asks
            lines.append(f"{entry:26} # {comment}")
        return "\n".join(lines) + "\n"
