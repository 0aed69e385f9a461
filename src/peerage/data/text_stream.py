"""Decoding of data files, with errors that name the line."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager

from peerage.data.files import DataFile
from peerage.data.options import ReaderOptions

READ_SIZE = 1 << 20

# `surrogateescape` decodes invalid bytes as surrogates, and a NUL indicates UTF-16 or a binary format.
_NUL_OR_SURROGATE = re.compile("[\0\ud800-\udfff]")
# UTF-16 text that is decoded as UTF-8 has far more NULs than a text with a few corrupt bytes.
_MAX_NUL_FRACTION, _MIN_NUL_COUNT = 0.25, 2
_ADVICE = "pass its --encoding, such as utf-16 or cp1252, or pass --encoding-errors replace"

REPLACEMENTS = {"replace": "\ufffd", "ignore": ""}


class TextStream:
    """The validated text of `file`, without its byte-order mark."""

    def __init__(self, file: DataFile, stream: io.TextIOWrapper, options: ReaderOptions) -> None:
        self.file, self._stream, self._options = file, stream, options
        self._line_number, self._is_at_start = 1, True

    def read(self, size: int = READ_SIZE) -> str:
        """Return up to `size` characters. The result is empty only at the end of the file."""
        while chunk := self._stream.read(size):
            if text := self._validate(chunk):
                return text
        return ""

    def iterate_lines(self) -> Iterator[str]:
        return map(self._validate, self._stream)

    def _validate(self, text: str) -> str:
        is_at_start, self._is_at_start = self._is_at_start, False
        if is_at_start:
            text = text.removeprefix("\ufeff")
        if ("\0" in text or not text.isascii()) and (match := _NUL_OR_SURROGATE.search(text)):
            line_number = self._line_number + text.count("\n", 0, match.start())
            problem = f"{self.file}, line {line_number}: not {self._options.encoding.upper()} text"
            if is_at_start and text.count("\0") >= max(_MAX_NUL_FRACTION * len(text), _MIN_NUL_COUNT):
                raise ValueError(
                    f"{problem} (NUL bytes indicate UTF-16 or binary data, which --encoding-errors cannot "
                    f"repair); pass its --encoding, such as utf-16 or utf-16-le"
                )
            if self._options.encoding_errors == "strict":
                cause = "a NUL byte" if match[0] == "\0" else "invalid byte sequence"
                raise ValueError(f"{problem} ({cause}); {_ADVICE}")
            text = _NUL_OR_SURROGATE.sub(REPLACEMENTS[self._options.encoding_errors], text)
        self._line_number += text.count("\n")
        return text


@contextmanager
def open_text(file: DataFile, options: ReaderOptions, newline: str | None = None) -> Iterator[TextStream]:
    """Open `file` for reading text. `newline` is as in `open`."""
    errors = "surrogateescape" if options.encoding_errors == "strict" else options.encoding_errors
    try:
        with file.open() as binary, io.TextIOWrapper(binary, options.encoding, errors, newline) as stream:
            yield TextStream(file, stream, options)
    except UnicodeError as error:  # `surrogateescape` handles only bytes above 127.
        raise ValueError(f"{file}: not {options.encoding.upper()} text ({error}); {_ADVICE}") from error


def check_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError:
        raise ValueError(f"--encoding {encoding} is not a text encoding that Python knows") from None
