"""Terminal output that escapes control characters in user-supplied and generated text."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TextIO

# A terminal interprets control characters, and the surrogates in undecodable file names cannot be printed.
_UNSAFE_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str, *, one_line: bool = False) -> str:
    text = _UNSAFE_CHARACTERS.sub(lambda match: ascii(match.group())[1:-1], text)
    return text.replace("\n", "\\n") if one_line else text


def print_text(text: str = "", end: str = "\n", file: TextIO | None = None) -> None:
    encoding = (file or sys.stdout).encoding or "utf-8"
    print(
        escape_control_characters(text).encode(encoding, "backslashreplace").decode(encoding),
        end=end,
        file=file,
        flush=True,
    )


class _PrintingHandler(logging.StreamHandler[TextIO]):
    def emit(self, record: logging.LogRecord) -> None:
        print_text(record.getMessage(), file=self.stream)


def log_to_stdout(logger_name: str, level: int = logging.INFO) -> AbstractContextManager[None]:
    return log_to_stream(sys.stdout, logger_name, level)


@contextmanager
def log_to_stream(stream: TextIO, logger_name: str, level: int = logging.INFO) -> Iterator[None]:
    """Print the messages of a logger and its descendants, from `level` up, inside this block."""
    logger, handler = logging.getLogger(logger_name), _PrintingHandler(stream)
    previous_level = logger.level
    logger.setLevel(level)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
