"""A streaming reader for CSV and TSV files, as spreadsheets and data frame libraries save them."""

import csv
import itertools
import re
from typing import Any, NamedTuple

from peerage.data.fields import FieldValues, match_field, select_field
from peerage.data.files import DataFile
from peerage.data.options import ReaderOptions
from peerage.data.text_stream import open_text

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # `TextStream` yields no NUL.
_DELIMITER_HINT = re.compile(r'"?sep=.', re.IGNORECASE)  # Excel's optional first line.
_MAX_HEADER_LINE_NUMBER = 20
_MAX_FIELD_SIZE = 1 << 28  # The default of the `csv` module, 128 kB, is less than a long document.


class _Header(NamedTuple):
    line_number: int
    names: list[str]
    dialect: dict[str, Any]


def read_csv_values(file: DataFile, options: ReaderOptions) -> FieldValues:
    """Yield the text column of each row that is not blank."""
    with open_text(file, options, newline="") as stream:
        lines = stream.iterate_lines()
        head = list(itertools.islice(lines, _MAX_HEADER_LINE_NUMBER))
        if (header := _find_header(head, options.text_field)) is None:
            return
        location, names = f"{file}, line {header.line_number} (the header row)", header.names
        field = select_field(location, options.text_field, names)
        if names.count(field) > 1:
            raise ValueError(f"{location}: {names.count(field)} columns are named {field!r}")
        column_index = names.index(field)
        min_length = max(index for index, name in enumerate(names, start=1) if name.strip() or name == field)
        dialect = header.dialect
        if file.format == "unquoted-tsv":
            dialect["quoting"] = csv.QUOTE_NONE
        rows = csv.reader(itertools.chain(head[header.line_number :], lines), **dialect, strict=True)
        line_number = header.line_number + 1
        try:
            for row in rows:
                if any(map(str.strip, row)):
                    if len(row) < min_length or any(map(str.strip, row[len(names) :])):
                        raise csv.Error(f"the row has {len(row)} cells, but the header has {len(names)}")
                    yield line_number, row[column_index]
                line_number = header.line_number + rows.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"{file}, line {line_number}: invalid row ({error}); quote each cell that contains a "
                f"delimiter, line break or quote, or pass --data-format unquoted-tsv if no cell is quoted"
            ) from error


def has_csv_column(file: DataFile, options: ReaderOptions) -> bool:
    """Return whether the header row of `file` has the text field."""
    with open_text(file, options, newline="") as stream:
        head = list(itertools.islice(stream.iterate_lines(), _MAX_HEADER_LINE_NUMBER))
    header = _find_header(head, options.text_field)
    return header is not None and match_field(options.text_field, header.names) is not None


def _find_header(lines: list[str], text_field: str) -> _Header | None:
    """Return the header row, with the delimiter that makes `text_field` one of its cells.

    Title rows, which have one cell, may precede it. If no row has `text_field`, return the first that has
    several cells, or the first that is not blank.
    """
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_FIELD_SIZE))
    first_row = None
    for line_number, line in enumerate(lines, start=1):
        if not line.strip(f"{_DELIMITERS} \r\n") or _DELIMITER_HINT.match(line):
            continue
        candidates = [_parse_header(line_number, line, delimiter) for delimiter in _DELIMITERS]
        candidates.sort(key=lambda header: -len(header.names))
        if len(candidates[0].names) == 1:
            # A single column can contain unquoted commas if the spreadsheet's delimiter is a semicolon.
            candidates = [_parse_header(line_number, line, _NO_DELIMITER)]
        has_several_cells = sum(bool(name.strip()) for name in candidates[0].names) > 1
        if has_several_cells or first_row is None:
            for header in candidates:
                if match_field(text_field, header.names) is not None:
                    return header
        if has_several_cells:
            return candidates[0]
        first_row = first_row or candidates[0]
    return first_row


def _parse_header(line_number: int, line: str, delimiter: str) -> _Header:
    # Unless the header has a space after each delimiter, leading spaces belong to the text.
    is_padded = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": is_padded}
    return _Header(line_number, next(csv.reader([line], **dialect)), dialect)
