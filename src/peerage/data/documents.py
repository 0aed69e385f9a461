"""The documents of a data source of any format, split into blocks."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from peerage.data.arrow_records import read_arrow_values, read_parquet_values
from peerage.data.csv_records import read_csv_values
from peerage.data.fields import FieldValues
from peerage.data.files import DataFile
from peerage.data.hf_datasets import HFDataset
from peerage.data.json_records import read_json_values
from peerage.data.options import ReaderOptions
from peerage.data.text_stream import REPLACEMENTS, open_text

type Source = DataFile | HFDataset

_RECORD_READERS = {
    "json": read_json_values,
    "csv": read_csv_values,
    "unquoted-tsv": read_csv_values,
    "parquet": read_parquet_values,
    "arrow": read_arrow_values,
}
_SURROGATE = re.compile("[\ud800-\udfff]")


class TextBlock(NamedTuple):
    """A whole document, or a contiguous part of a long one."""

    text: str
    ends_document: bool


def has_records(source: Source) -> bool:
    """Return whether the documents of `source` are the text fields of records."""
    return source.format in _RECORD_READERS


def read_field_values(source: Source, options: ReaderOptions) -> FieldValues:
    """Yield the value of `options.text_field` in each record of `source`."""
    if isinstance(source, HFDataset):
        return source.read_values(options.text_field)
    return _RECORD_READERS[source.format or "json"](source, options)


def read_blocks(
    source: Source, options: ReaderOptions, block_size: int, on_empty_record: Callable[[], None] | None = None
) -> Iterator[TextBlock]:
    """Yield the documents in `source`, split at line breaks into blocks of at most `block_size` characters.

    `on_empty_record` is called for each record whose text is null, missing or blank.
    """
    if isinstance(source, DataFile) and not has_records(source):
        with open_text(source, options) as stream:
            yield from _split_document(iter(stream.read, ""), block_size)
        return
    for position, value in read_field_values(source, options):
        if not (isinstance(value, str) and value.isascii()):
            value = convert_to_text(value, source, position, options)
        if not (text := value.replace("\r\n", "\n").rstrip()):
            if on_empty_record:
                on_empty_record()
        elif len(text) <= block_size and not text[0].isspace():  # The common case needs no splitting.
            yield TextBlock(text, True)
        else:
            yield from _split_document([text], block_size)


def convert_to_text(value: Any, source: Source, position: int, options: ReaderOptions) -> str:
    """Return a field's `value` as valid Unicode text, which is empty for a missing value."""
    if isinstance(value, str):
        if not _SURROGATE.search(value):
            return value
        if options.encoding_errors != "strict":
            return _SURROGATE.sub(REPLACEMENTS[options.encoding_errors], value)
        problem = "contains an unpaired Unicode surrogate; pass --encoding-errors replace"
    elif value is None or (isinstance(value, float) and math.isnan(value)):  # pandas uses NaN for null.
        return ""
    else:
        problem = f"must be a string, not {type(value).__name__}"
    unit = "row" if source.format in ("parquet", "arrow") else "line"
    raise ValueError(f"{source}, {unit} {position}: field {options.text_field!r} {problem}")


def _split_document(chunks: Iterable[str], block_size: int) -> Iterator[TextBlock]:
    """Yield the blocks of one document's `chunks`, without leading blank lines and trailing whitespace."""
    buffer, has_text = "", False
    for chunk in chunks:
        buffer += chunk
        if not has_text:
            buffer = buffer[buffer.rfind("\n", 0, len(buffer) - len(buffer.lstrip())) + 1 :]
            has_text = bool(buffer.strip())
        start, end = 0, len(buffer.rstrip())
        while end - start > block_size:
            stop = buffer.rfind("\n", start + block_size // 2, start + block_size) + 1 or start + block_size
            yield TextBlock(buffer[start:stop], ends_document=False)
            start = stop
        buffer = buffer[start:]
    if has_text:
        yield TextBlock(buffer.rstrip(), ends_document=True)
