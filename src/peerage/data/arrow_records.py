"""Streaming readers for Parquet and Arrow files."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from peerage.data.fields import FieldValues, select_field
from peerage.data.files import DataFile
from peerage.data.options import ReaderOptions
from peerage.data.text_stream import READ_SIZE
from peerage.utils.extras import import_extra

BATCH_ROW_COUNT = 256

_ARROW_FILE_MAGIC = b"ARROW1"  # The streaming format, which `datasets` writes, has none.


def read_parquet_values(file: DataFile, options: ReaderOptions) -> FieldValues:
    parquet = import_extra("pyarrow.parquet", "parquet", f"{file}: reading Parquet")
    with _open_table(file, "Parquet") as stream:
        table = parquet.ParquetFile(stream, buffer_size=READ_SIZE, pre_buffer=False)
        field = select_field(str(file), options.text_field, table.schema_arrow.names)
        batches = table.iter_batches(BATCH_ROW_COUNT, columns=[field], use_threads=False)
        yield from enumerate_column_values(batches, field)


def read_arrow_values(file: DataFile, options: ReaderOptions) -> FieldValues:
    ipc = import_extra("pyarrow.ipc", "parquet", f"{file}: reading Arrow")
    with _open_table(file, "Arrow") as stream:
        is_file_format = stream.read(len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC
        stream.seek(0)
        open_reader = ipc.open_file if is_file_format else ipc.open_stream
        reader = open_reader(stream, options=ipc.IpcReadOptions(use_threads=False))
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file_format else reader
        field = select_field(str(file), options.text_field, reader.schema.names)
        yield from enumerate_column_values(batches, field)


def enumerate_column_values(batches: Iterable[Any], field: str) -> FieldValues:
    """Yield the row numbers and the Python values of the column `field` in Arrow tables or record batches."""
    values = (
        value
        for batch in batches
        for start in range(0, len(batch), BATCH_ROW_COUNT)
        for value in batch[field].slice(start, BATCH_ROW_COUNT).to_pylist()
    )
    return enumerate(values, start=1)


@contextmanager
def _open_table(file: DataFile, format_name: str) -> Iterator[IO[bytes]]:
    import pyarrow

    with file.open() as stream:
        try:
            yield stream
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise ValueError(f"{file}: not a readable {format_name} file ({error})") from error
