"""Statements, the form that all facts are converted to: a prompt about one subject, and its completion."""

from typing import NamedTuple

from peerage.facts.names import Lexicon, Span, find_words
from peerage.facts.recall import Question
from peerage.facts.records import Prompt

MAX_ANSWER_WORD_COUNT = 3


class Statement(NamedTuple):
    """The model learns `completion` after `prompt`, which mentions `subject`.

    If `completion` is empty, the model is to keep its prediction after `prompt`.
    """

    subject: str
    prompt: Prompt
    completion: str
    answers: tuple[str, ...] = ()  # The phrases of `completion` that a question could ask for.
    question: Question | None = None
    location: str | None = None  # That of the record, or None for plain text.


def find_answers(text: str, lexicon: Lexicon) -> list[Span]:
    """Return the names, the numbers, and the last word unless it is the unit of a number."""
    words, names = find_words(text), lexicon.find_names(text)
    others = [word for word in words if word.text[0].isdigit()]
    if words and not {*words[-2:]} & {*others}:
        others.append(words[-1])
    return sorted(names + [word for word in others if not any(a <= word.start < b for a, b, _ in names)])
