"""Splitting plain text and Markdown into paragraphs and sentences."""

import itertools
import re
import textwrap
from collections.abc import Iterator

ABBREVIATIONS = "Dr", "Mr", "Mrs", "Ms", "Prof", "St", "Mt", "No", "Jr", "Inc", "vs", "etc", "approx"
HEADING_MARKER = re.compile(r"#+ ")

_MONTHS = "Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec"
_MAX_SENTENCE_LENGTH = 500
# A shorter line, or one much shorter than its neighbors, was not broken by word wrapping.
_MIN_WRAPPED_LENGTH, _MIN_WRAPPED_FRACTION = 25, 0.6
_LINE_MARKER = re.compile(r"(?:[-*+•>]|#+|\d{1,3}[.)])\s+")
_MARKUP = re.compile(r"\*\*|`|\[([^\[\]]*)\]\([^()\s]*\)")  # Emphasis, code and links.
_TABLE_RULE = re.compile(r"[|: ]*-[-|: ]*\|[-|: ]*")
_FINAL_PUNCTUATION = re.compile(r"[.!?。][\"'”’)\]]*$")
_SENTENCE_CONTINUATION = re.compile(r"(,|\b[a-z]{1,3})\n|\n[a-z\d]")
_SENTENCE_BREAK = re.compile(r"[.!?][\"'”’)\]]*\s+|。")
_ABBREVIATION = re.compile(rf"(?:\b(?:[A-Z]|{_MONTHS}|{'|'.join(ABBREVIATIONS)})|\.[a-z])\.$")


def split_paragraphs(text: str) -> Iterator[list[str]]:
    """Yield the sentences of each line. The lines of a word-wrapped paragraph count as one.

    A heading keeps its marker.
    """
    for block in re.split(r"\n\s*\n", _MARKUP.sub(r"\1", text)):
        lines = [" ".join(line.split()) for line in block.strip().splitlines()]
        for line in _unwrap_lines(list(_expand_tables(lines))):
            if HEADING_MARKER.match(line):
                yield [line]
                continue
            if marker := _LINE_MARKER.match(line):
                line = line[marker.end() :]
            if sentences := list(_split_sentences(line)):
                yield sentences


def _expand_tables(lines: list[str]) -> Iterator[str]:
    """Replace each row of a Markdown table with one line for each cell after the first."""
    headings: list[str] = []
    for line, next_line in zip(lines, [*lines[1:], ""], strict=False):
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if len(cells) > 1 and _TABLE_RULE.fullmatch(next_line):
            headings = cells
        elif len(cells) != len(headings):
            headings = []
            yield line
        elif not _TABLE_RULE.fullmatch(line):
            pairs = zip(headings[1:], cells[1:], strict=True)
            yield from (
                f"- The {heading.lower()} of {cells[0]} is {cell}." for heading, cell in pairs if cell
            )


def _unwrap_lines(lines: list[str]) -> Iterator[str]:
    min_length = max(_MIN_WRAPPED_LENGTH, _MIN_WRAPPED_FRACTION * max(map(len, lines), default=0))
    if not _is_wrapped([line for line in lines if not HEADING_MARKER.match(line)], min_length):
        yield from lines
        return
    pending: list[str] = []
    for line in lines:
        if pending and (len(pending[-1]) < min_length or pending[-1][0] == "#" or _LINE_MARKER.match(line)):
            yield " ".join(pending)
            pending = []
        pending.append(line)
    yield " ".join(pending)


def _is_wrapped(lines: list[str], min_length: float) -> bool:
    """Return whether most lines end inside a sentence. In a list of facts, few or all lack a period."""
    breaks = [
        f"{line}\n{next_line}"
        for line, next_line in itertools.pairwise(lines)
        if len(line) >= min_length and not _FINAL_PUNCTUATION.search(line)
    ]
    if not breaks or not _FINAL_PUNCTUATION.search(lines[-1]):
        return False
    # A sentence that starts in the middle of a line shows that lines do not delimit sentences.
    if any(len(list(_split_sentences(line.partition("\n")[0].lstrip("0123456789.")))) > 1 for line in breaks):
        return True
    is_continued = len(breaks) > 1 or _SENTENCE_CONTINUATION.search(breaks[0]) is not None
    return is_continued and 2 * len(breaks) >= len(lines)


def _split_sentences(line: str) -> Iterator[str]:
    ends = [
        match.end()
        for match in _SENTENCE_BREAK.finditer(line)
        if not _ABBREVIATION.search(line, max(match.start() - 8, 0), match.start() + 1)
    ]
    for start, stop in zip([0, *ends], [*ends, len(line)], strict=True):
        sentence = line[start:stop].strip()
        if len(sentence) > _MAX_SENTENCE_LENGTH:
            yield from textwrap.wrap(sentence, _MAX_SENTENCE_LENGTH, break_on_hyphens=False)
        elif sentence:
            yield sentence
