"""Reading and writing the results CSV file, and formatting its rows as Markdown tables.

A row holds the result of one implementation on one case. `peerage bench` fills the numeric columns. Other
benchmarks store their table cells in the `figures` column, as a JSON object keyed by column heading.
"""

import csv
import io
import itertools
import json
from pathlib import Path
from typing import Any

from peerage.utils.files import write_text_atomically
from peerage.utils.markdown import format_markdown_table

type Row = dict[str, Any]

TIME_HEADINGS = {"forward_ms": "forward (ms)", "token_ms": "one token (ms)", "step_ms": "training step (ms)"}
MEMORY_HEADING = "peak memory (GiB)"

_REQUIRED_COLUMNS = ["machine", "case", "implementation"]
_NUMERIC_COLUMNS = [*TIME_HEADINGS, "peak_gib", "dot_gb_s", "sum_gb_s", "copy_gb_s"]
_COLUMNS = [*_REQUIRED_COLUMNS, *_NUMERIC_COLUMNS, "note", "command", "figures"]
_PARSERS: dict[str, Any] = dict.fromkeys(_NUMERIC_COLUMNS, float) | {
    "figures": lambda text: dict(json.loads(text))
}
_OLD_COLUMN_ERROR = (
    "rename the column 'contender' to 'implementation', and rename its values: incumbent to peer-pytorch, "
    "incumbent-compiled to peer-pytorch-compiled, stock to pytorch, and floor to roofline"
)


def read_results(path: Path) -> list[Row]:
    """Return the rows of a results file. A row omits the columns whose cells are empty."""
    try:
        reader = csv.DictReader(io.StringIO(path.read_text(encoding="utf-8-sig")))
        _check_columns(set(reader.fieldnames or _COLUMNS))
        return [
            {name: _PARSERS.get(name, str)(row[name]) for name in _COLUMNS if row.get(name)}
            for row in reader
            if any(row.values())
        ]
    except (ValueError, TypeError, csv.Error) as error:
        raise ValueError(f"{path}: invalid results file: {error}") from error


def _check_columns(columns: set[str]) -> None:
    if "contender" in columns:
        raise ValueError(_OLD_COLUMN_ERROR)
    if not set(_REQUIRED_COLUMNS) <= columns <= set(_COLUMNS):
        raise ValueError(f"expected the columns {', '.join(_COLUMNS)}, of which the first three are required")


def save_results(path: Path, rows: list[Row]) -> None:
    """Add the rows of one case to the file, replacing any rows with the same machine and case."""
    saved_rows = read_results(path) if path.exists() else []
    tables = {key: list(group) for key, group in itertools.groupby(saved_rows, _get_table_key)}
    tables[_get_table_key(rows[0])] = rows
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, _COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for row in itertools.chain(*tables.values()):
        writer.writerow({column: _serialize_cell(column, value) for column, value in row.items()})
    write_text_atomically(path, buffer.getvalue())


def format_results(rows: list[Row]) -> str:
    """Return one Markdown table per case. A ratio is the implementation's time divided by peerage's."""
    return "\n\n".join(_format_table(list(group)) for _, group in itertools.groupby(rows, _get_table_key))


def _get_table_key(row: Row) -> tuple[str, str]:
    return row.get("machine", ""), row.get("case", "")


def _serialize_cell(column: str, value: Any) -> str:
    if column == "figures":
        return json.dumps(value, ensure_ascii=False)
    return f"{value:.5g}" if column in _NUMERIC_COLUMNS else value


def _format_table(rows: list[Row]) -> str:
    reference_row, names = rows[0], [row.get("implementation", "") for row in rows]
    cells_by_row = [row.get("figures") or _format_measurements(row, reference_row) for row in rows]
    headings = list(cells_by_row[0])
    body = [
        [name, *(str(cells.get(heading, "–")) for heading in headings)]
        for name, cells in zip(names, cells_by_row, strict=True)
    ]

    notes = [f"{name}: {row['note']}." for name, row in zip(names, rows, strict=True) if "note" in row]
    if "dot_gb_s" in reference_row and (roofline := next((row for row in rows if "copy_gb_s" in row), None)):
        notes.append(
            f"Memory bandwidth: gather-dot {reference_row['dot_gb_s']:,.0f} GB/s, "
            f"gather-sum {reference_row['sum_gb_s']:,.0f} GB/s, "
            f"contiguous copy {roofline['copy_gb_s']:,.0f} GB/s."
        )
    machine, title = _get_table_key(reference_row)
    source = f"`{reference_row['command']}` on {machine}" if "command" in reference_row else f"On {machine}"
    paragraphs = f"**{title}**", source, format_markdown_table([["", *headings], *body]), "\n".join(notes)
    return "\n\n".join(filter(None, paragraphs))


def _format_measurements(row: Row, reference_row: Row) -> dict[str, str]:
    times = {heading: _format_time(row, reference_row, column) for column, heading in TIME_HEADINGS.items()}
    return times | {MEMORY_HEADING: f"{row['peak_gib']:.2f}" if "peak_gib" in row else "–"}


def _format_time(row: Row, reference_row: Row, column: str) -> str:
    if column not in row:
        return "–"
    if row is reference_row or not reference_row.get(column):
        return format_number(row[column])
    return f"{format_number(row[column])} ({format_number(row[column] / reference_row[column], 2)}×)"


def format_number(value: float, significant_digits: int = 3) -> str:
    """Format `value` with `significant_digits`, or as an integer if it has at least that many digits."""
    if value >= 10 ** (significant_digits - 1) - 0.5:
        return f"{value:,.0f}"
    return f"{value:#.{significant_digits}g}"
