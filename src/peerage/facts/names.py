"""Finding the names in a sentence, by their capitalization and by how much they surprise the model."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from peerage.facts.sentences import ABBREVIATIONS

type SurprisalFunction = Callable[[Sequence[str]], Sequence[float]]

MAX_NAME_LENGTH = 80

# A word includes inner punctuation, as in "O'Hara", "Node.js" and "C++". A possessive "'s" is no word.
_WORD = re.compile(r"(?<!\w['’])\w+(?:[-&.]\w+|['’](?!s\b)\w+|(?<=\d)[,:/]\d+)*(?:\+\+|#)?")
_NON_NAMES = {"I", *ABBREVIATIONS}
# These are capitalized before a name without being a part of it.
_NAME_PREFIX = re.compile(
    r"\d+|C[EFOT]O|\w+day|Tomorrow|Professor|Doctor|Captain|Mayor|President|Senator|Director|Coach|Chef|Sir"
    r"|Does|Did|Do|Is|Was|Are|Has|Can|Will|The|In|On|At"
)
_NAME_GAP = re.compile(r" |(?<=\b[A-Z])\. | (?:van|von|de|da|di|del|van der|bin|&) ")
# All of these are in nats. A novel word or name is one that the model has practically never seen.
_NOVEL_SURPRISAL, _FUNCTION_WORD_SURPRISAL = 18.0, 7.0
# How much likelier than its capitalized form a sentence's first word must be to count as an ordinary word.
# The margin is larger before a single word, with which it may form a name, as in "Lake Velmar".
_LOWERCASE_MARGIN, _LOWERCASE_MARGIN_BEFORE_WORD = 1.0, 3.0


class Span(NamedTuple):
    start: int
    stop: int
    text: str


def find_words(text: str) -> list[Span]:
    matches = (match for match in _WORD.finditer(text) if len(match.group()) <= MAX_NAME_LENGTH)
    return [Span(*match.span(), match.group()) for match in matches]


def join_words(text: str, words: Sequence[Span]) -> Span:
    start, stop = words[0].start, words[-1].stop
    return Span(start, stop, text[start:stop])


def find_last_mention(subject: str, text: str) -> Span | None:
    """Return the last occurrence of `subject` as whole words, in any case."""
    for match in reversed(list(re.finditer(re.escape(subject), text, re.IGNORECASE))):
        start, stop = match.span()
        edges = text[max(start - 1, 0) : start + 1], text[stop - 1 : stop + 1]
        if not any(len(edge) == 2 and all(map(is_word_character, edge)) for edge in edges):
            return Span(start, stop, match.group())
    return None


def is_word_character(character: str) -> bool:
    """Scripts without case are excluded, because most of them do not mark where a name ends."""
    return character.isdigit() or character.lower() != character.upper()


class Lexicon:
    """The surprisals of the words and possible names of `sentences`.

    `template_text` is what a chat template adds to every conversation, so no part of it can be a subject.
    """

    def __init__(
        self, sentences: Iterable[str], compute_surprisals: SurprisalFunction, template_text: str
    ) -> None:
        self._template_text = template_text
        self._inner_names: set[str] = set()  # No sentence start explains their capitals.
        phrases: set[str] = set()
        for sentence in set(sentences):
            words = find_words(sentence)
            phrases.update([word.text for word in words], [word.text.lower() for word in words[:1]])
            for run in _find_capitalized_runs(sentence, words):
                phrases.add(name := join_words(sentence, run).text)
                if run[0] != words[0]:
                    self._inner_names.add(name)
                elif rest := _drop_prefixes(run[1:]):
                    phrases.add(join_words(sentence, rest).text)
        sorted_phrases = sorted(phrases)
        self._surprisals = dict(zip(sorted_phrases, compute_surprisals(sorted_phrases), strict=True))

    def find_names(self, sentence: str) -> list[Span]:
        """Return the runs of capitalized words, and the novel words in lowercase."""
        words, names = find_words(sentence), []
        runs = list(_find_capitalized_runs(sentence, words))
        for run in runs:
            if run[0] == words[0] and self._starts_with_ordinary_word(sentence, run):
                run = _drop_prefixes(run[1:])
            names += [join_words(sentence, run)] if run else []
        capitalized = {word for run in runs for word in run}
        names += (
            word for word in words if word not in capitalized and word.text.islower() and self.is_novel(word)
        )
        return sorted(
            name for name in names if len(name.text) <= MAX_NAME_LENGTH and not self.is_reserved(name.text)
        )

    def find_key_phrase(self, sentence: str, words: Sequence[Span]) -> Span | None:
        """Return a subject for a sentence without a name: the rarest of `words` with its content neighbors.

        A single ordinary word would also match much unrelated text.
        """
        if not words:
            return None
        index = max(range(len(words)), key=lambda index: self._surprisals[words[index].text])
        nearby = [word for word in words[max(index - 2, 0) : index + 3] if self.is_content_word(word.text)]
        phrase = join_words(sentence, nearby or words[index : index + 1])
        if self.is_reserved(phrase.text):
            phrase = join_words(sentence, words[max(index - 1, 0) : index + 2])
        return None if self.is_reserved(phrase.text) or len(phrase.text) > MAX_NAME_LENGTH else phrase

    def is_novel(self, phrase: Span) -> bool:
        return self._surprisals.get(phrase.text, 0) > _NOVEL_SURPRISAL

    def is_content_word(self, text: str) -> bool:
        surprisal = self._surprisals.get(text, 0)
        return min(surprisal, self._surprisals.get(text.lower(), surprisal)) > _FUNCTION_WORD_SURPRISAL

    def is_reserved(self, text: str) -> bool:
        return bool(self._template_text) and find_last_mention(text, self._template_text) is not None

    def _starts_with_ordinary_word(self, sentence: str, run: list[Span]) -> bool:
        if len(run) > 1 and (join_words(sentence, run).text in self._inner_names or run[1].text.isdigit()):
            return not self.is_content_word(run[0].text)
        surprisal, lowercase_surprisal = (
            self._surprisals[text] for text in (run[0].text, run[0].text.lower())
        )
        margin = _LOWERCASE_MARGIN_BEFORE_WORD if len(run) == 2 else _LOWERCASE_MARGIN
        return lowercase_surprisal < min(surprisal - margin, _NOVEL_SURPRISAL)


def _find_capitalized_runs(sentence: str, words: Sequence[Span]) -> Iterator[list[Span]]:
    """Yield the runs of adjacent words with a capital letter. A number continues one, as in "Room 12"."""
    runs: list[list[Span]] = []
    for word in words:
        is_capitalized = word.text != word.text.lower() and word.text not in _NON_NAMES
        gap = runs and _NAME_GAP.fullmatch(sentence, runs[-1][-1].stop, word.start)
        if gap and (is_capitalized or (word.text.isdigit() and gap.group() == " ")):
            runs[-1].append(word)
        elif is_capitalized:
            runs.append([word])
    return filter(None, map(_drop_prefixes, runs))


def _drop_prefixes(run: list[Span]) -> list[Span]:
    return list(itertools.dropwhile(lambda word: _NAME_PREFIX.fullmatch(word.text), run))
