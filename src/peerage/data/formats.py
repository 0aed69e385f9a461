"""Detection of a data file's format, from its suffix and its first records."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from peerage.data.arrow_records import read_arrow_values
from peerage.data.csv_records import has_csv_column
from peerage.data.fields import match_field
from peerage.data.files import DataFile, FileFormat
from peerage.data.json_records import MAX_LEADING_RECORDS_WITHOUT_FIELD, iterate_json_records
from peerage.data.options import ReaderOptions
from peerage.data.text_stream import open_text

_SOURCE_CODE_SUFFIXES = re.compile(
    r"\.(css|py[ix]?|[ch](pp)?|cc|cxx|cuh?|cs|go|rs|java|kt|scala|swift|m|[jt]sx?|rb|php|pl|lua|r|jl|hs|ml"
    r"|exs?|erl|clj|lisp|el|zig|dart|f90|sh|sql)"
)
TEXT_SUFFIXES = re.compile(
    rf"\.(txt|text|md|markdown|rst|tex|org|adoc|html?|xml)|{_SOURCE_CODE_SUFFIXES.pattern}"
)
_DOCUMENTATION_NAME = re.compile(r"(readme|licen[cs]e|copying|notice|changelog|citation)\b", re.IGNORECASE)
_FORMAT_SUFFIXES: dict[FileFormat, tuple[str, ...]] = {
    "json": (".json", ".jsonl", ".ndjson", ".jsonlines", ".ldjson"),
    "csv": (".csv", ".tsv", ".tab"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".arrows", ".feather"),
    "tokens": (".bin", ".npy"),
    "zip": (".zip",),
}
_FORMATS = {suffix: name for name, suffixes in _FORMAT_SUFFIXES.items() for suffix in suffixes}
# These suffixes of text files are also used for JSON Lines.
_AMBIGUOUS_TEXT_SUFFIXES = ".txt", ".text", ".jl"
# Binary formats of datasets, which must not be read as text.
UNSUPPORTED_SUFFIXES = {
    *(".xls", ".xlsx", ".ods", ".avro", ".orc", ".sqlite", ".sqlite3", ".tfrecord", ".npz"),
    *(".tar", ".tgz", ".7z", ".rar", ".lz4"),
}
UNSUPPORTED_ADVICE = "extract it, or convert it to CSV, JSON Lines or Parquet"


def get_suffix_format(file: DataFile) -> FileFormat | None:
    return "text" if TEXT_SUFFIXES.fullmatch(file.suffix) else _FORMATS.get(file.suffix)


def is_source_code(file: DataFile) -> bool:
    return bool(_SOURCE_CODE_SUFFIXES.fullmatch(file.suffix))


def is_documentation(file: DataFile) -> bool:
    return file.format in ("text", None) and bool(_DOCUMENTATION_NAME.match(file.location.name))


def detect_format(file: DataFile, options: ReaderOptions) -> FileFormat | None:
    """Return the format of `file`, or None if its suffix is unknown and it does not contain JSON Lines."""
    suffix_format = get_suffix_format(file)
    if suffix_format is not None and file.suffix not in _AMBIGUOUS_TEXT_SUFFIXES:
        return suffix_format
    records = list(itertools.islice(_iterate_json_objects(file, options), 2))
    if not records or None in records:
        return suffix_format
    # With an unknown suffix, records without the text field are an error and not plain text.
    is_json = _has_text(records[0], options) or (suffix_format is None and len(records) == 2)
    return "json" if is_json else suffix_format


def has_text_field(file: DataFile, options: ReaderOptions) -> bool:
    """Return whether the first records of a JSON, CSV or Arrow `file` have the text field."""
    if file.format == "json":
        records = itertools.islice(_iterate_json_objects(file, options), MAX_LEADING_RECORDS_WITHOUT_FIELD)
        return any(_has_text(record, options) for record in records)
    with suppress(ValueError):
        if file.format == "arrow":
            return next(read_arrow_values(file, options), None) is not None
        return has_csv_column(file, _tolerate_invalid_bytes(options))
    return False


def is_malformed(file: DataFile, options: ReaderOptions) -> bool:
    """Return whether the first record of a JSON `file`, or the header of a CSV `file`, is unreadable."""
    options = _tolerate_invalid_bytes(options)
    try:
        if file.format == "csv":
            has_csv_column(file, options)
        elif file.format == "json":
            with open_text(file, options) as stream:
                next(iterate_json_records(stream), None)
    except ValueError:
        return True
    return False


def _has_text(record: dict[str, Any] | None, options: ReaderOptions) -> bool:
    field = None if record is None else match_field(options.text_field, record)
    return record is not None and field is not None and isinstance(record[field], str | None)


def _iterate_json_objects(file: DataFile, options: ReaderOptions) -> Iterator[dict[str, Any] | None]:
    """Yield the records of `file`, with None for anything that is not a valid JSON object."""
    try:
        with open_text(file, _tolerate_invalid_bytes(options)) as stream:
            for _, record, _ in iterate_json_records(stream):
                yield record if isinstance(record, dict) else None
    except (ValueError, OSError):
        yield None


def _tolerate_invalid_bytes(options: ReaderOptions) -> ReaderOptions:
    """An invalid byte must not change the detected format. The reader reports it later."""
    return ReaderOptions(text_field=options.text_field, encoding=options.encoding, encoding_errors="replace")
