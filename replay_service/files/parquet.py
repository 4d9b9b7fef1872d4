"""A Parquet file's rows as lines of JSON. pyarrow is optional, and is imported only for such a file."""

from collections.abc import Iterator
from typing import IO, Any

from replay_service import jsontext

MAGIC = b"PAR1"
_BATCH_ROWS = 16  # a row is a whole run
_BUFFER_BYTES = 1 << 20


class ExtraMissing(Exception):
    pass


def json_lines(file: IO[bytes], row_bytes: int) -> Iterator[bytes]:
    """Raises ExtraMissing, or OSError for a damaged file."""
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise ExtraMissing("Parquet needs replay-service[parquet]: in a clone, pip install '.[parquet]'") from None
    try:
        table = ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        for group in map(table.metadata.row_group, range(table.num_row_groups)):
            if group.total_byte_size > row_bytes * max(group.num_rows, 1):
                raise OSError(f"its rows inflate to more than {row_bytes >> 20} MiB each, the limit for one record")
        for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
            row_type = pyarrow.struct(batch.schema)
            for row in batch.to_pylist():
                yield jsontext.dumps_struct(_plain(row, row_type)) + b"\n"
    except (pyarrow.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise OSError(str(error)) from None


def _plain(value: Any, kind: Any) -> Any:
    """The JSON value that the column was made from."""
    if isinstance(value, dict):
        # Parquet gives each object the fields of all others, as nulls. In a tool call they would be new arguments.
        return {name: _plain(item, kind.field(name).type) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        if hasattr(kind, "key_type"):  # a map
            return {str(key): _plain(item, kind.item_type) for key, item in value}
        return [_plain(item, kind.value_type) for item in value]
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return jsontext.loads(value)
    if isinstance(value, bytes):  # some writers do not mark text as text. Other bytes become base64
        try:
            return value.decode()
        except UnicodeDecodeError:
            pass
    return value
