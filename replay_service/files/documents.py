"""JSON files that name their format and version, and that are written whole or not at all."""

from collections.abc import Collection
from pathlib import Path
from typing import ClassVar, Self

import msgspec

from replay_service import jsontext
from replay_service.errors import UserError
from replay_service.files.atomic import write_whole


class Document(msgspec.Struct, kw_only=True):
    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 1

    def encode(self) -> bytes:
        return jsontext.dumps({"format": self.FORMAT, "version": self.VERSION, **msgspec.to_builtins(self)}) + b"\n"

    def save(self, path: Path) -> None:
        write_whole(path, [self.encode()])

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            fields = jsontext.loads(path.read_bytes())
            version = fields.get("version") if isinstance(fields, dict) and fields.get("format") == cls.FORMAT else None
            if type(version) is not int:
                raise UserError(f"{path} is not a {cls.FORMAT} file")
            if version > cls.VERSION:
                raise UserError(
                    f"{path}: format version {version} is newer than this release reads ({cls.VERSION}): upgrade it"
                )
            return msgspec.convert(fields, cls)
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from None
        except ValueError as error:
            raise UserError(f"{path} is damaged: {error}") from None


def make_fresh_folder(path: Path, ignored: Collection[str] = ()) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
        if any(entry.name not in ignored for entry in path.iterdir()):
            raise UserError(f"{path} is not empty, and nothing is overwritten: choose another folder")
    except OSError as error:
        raise UserError(f"cannot create the folder {path}: {error.strerror}") from None
