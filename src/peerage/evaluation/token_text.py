"""Tokens and their surrounding text, decoded for display."""

import itertools
import json
import operator
from typing import Any, NamedTuple

from numpy.typing import NDArray

from peerage.data.tokenizer import Tokenizer

_EOS_LABEL = "<eos>"
_REPLACEMENT_CHARACTER = "\ufffd"  # What a part of a multi-byte character decodes to.
_PRECEDING_TOKEN_COUNT, _FOLLOWING_TOKEN_COUNT = 12, 5


class Excerpt(NamedTuple):
    before: str
    span: str
    after: str


def format_token(tokenizer: Tokenizer, token: int) -> str:
    """Return the token's text in quotes, or `<eos>`, or `<id N>` if it does not decode on its own."""
    if token == tokenizer.eos_token_id:
        return _EOS_LABEL
    # A SentencePiece decoder strips the leading space of the first token, so this decodes it second.
    text = tokenizer.decode([token, token]).removeprefix(tokenizer.decode([token]))
    if not text or _REPLACEMENT_CHARACTER in text:
        return f"<id {token}>"
    return json.dumps(text, ensure_ascii=False)


def decode_excerpt(tokenizer: Tokenizer, ids: NDArray[Any], start: int, stop: int) -> Excerpt:
    """Decode `ids[start:stop]`, extended to whole characters, and the nearby text of the same document."""

    def trim_to_last_document(tokens: list[int]) -> list[int]:
        eos_indices = [index for index, token in enumerate(tokens) if token == tokenizer.eos_token_id]
        return tokens[max(eos_indices, default=-1) + 1 :]

    preceding = ids[max(start - _PRECEDING_TOKEN_COUNT, 0) : start].tolist()
    if ids[stop - 1] == tokenizer.eos_token_id:
        text = tokenizer.decode(trim_to_last_document(preceding + ids[start : stop - 1].tolist()))
        return Excerpt(text.lstrip(_REPLACEMENT_CHARACTER), _EOS_LABEL, "")
    tokens = trim_to_last_document(preceding + ids[start:stop].tolist())
    following = trim_to_last_document(ids[stop : stop + _FOLLOWING_TOKEN_COUNT][::-1].tolist())[::-1]
    text, through_span = tokenizer.decode(tokens + following), tokenizer.decode(tokens)
    span_start = _count_common_characters(text, tokenizer.decode(tokens[: start - stop]))
    span_stop = _count_common_characters(text, through_span) + (not text.startswith(through_span))
    return Excerpt(
        text[:span_start].lstrip(_REPLACEMENT_CHARACTER),
        text[span_start:span_stop],
        text[span_stop:].rstrip(_REPLACEMENT_CHARACTER),
    )


def _count_common_characters(first: str, second: str) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, first, second)))
