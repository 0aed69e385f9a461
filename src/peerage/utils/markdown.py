"""Markdown tables with padded columns, which are also readable in a terminal."""


def format_markdown_table(cells: list[list[str]]) -> str:
    """Format `cells`, whose first row is the header. Column 0 is left-aligned, the others right-aligned."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    separator = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    rows = (
        [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
        for row in [cells[0], separator, *cells[1:]]
    )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
