"""Assigning the sentences of plain text to subjects."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from peerage.facts.names import Lexicon, Span, find_words
from peerage.facts.recall import Question
from peerage.facts.sentences import HEADING_MARKER
from peerage.facts.statements import MAX_ANSWER_WORD_COUNT, Statement, find_answers

_LOWERCASE_PRONOUNS = "he", "she", "it", "they", "his", "her", "its", "their"
_PRONOUNS = {*_LOWERCASE_PRONOUNS, *map(str.capitalize, _LOWERCASE_PRONOUNS)}  # "IT" is none.


class TextParser:
    """`sentences` are all those that `parse` will get: a name in one may be the subject of another."""

    def __init__(self, lexicon: Lexicon, sentences: Iterable[str]) -> None:
        self._lexicon = lexicon
        self._subjects: set[str] = set()
        self._main_subjects: set[str] = set()  # Those that are the first of a sentence.
        for sentence in set(sentences):
            words = find_words(sentence)
            names = [
                name.text
                for name in _drop_final(lexicon.find_names(sentence), words)
                if lexicon.is_novel(name)
                or (name.start == words[0].start and not sentence.startswith(" of ", name.stop))
            ]
            self._subjects.update(names)
            self._main_subjects.update(names[:1] if words and words[0].text not in _PRONOUNS else [])
        self.skipped_sentences: list[str] = []

    def parse(self, documents: Iterable[Sequence[Sequence[str]]]) -> list[Statement]:
        statements = [statement for document in documents for statement in self._parse_document(document)]
        return _extend_answers(statements, self._lexicon)

    def _parse_document(self, paragraphs: Sequence[Sequence[str]]) -> Iterator[Statement]:
        heading: Span | None = None
        topics: list[str] = []
        for paragraph in paragraphs:
            if len(paragraph) == 1 and self._is_title(paragraph[0]):
                # An ordinary title, such as "History", keeps the subject of the earlier heading.
                names = self._lexicon.find_names(paragraph[0])
                if titles := list(filter(self._lexicon.is_novel, names)) or (
                    names if heading is None else []
                ):
                    heading, topics = titles[0], [titles[0].text]
                continue
            has_subject_heading = heading is not None and self._lexicon.is_novel(heading)
            for index, sentence in enumerate(paragraph):
                # A line of one sentence stands alone, so that the order of such lines does not matter.
                defaults = topics if len(paragraph) > 1 else [heading.text] if heading else []
                may_change_topic = index == 0 and not has_subject_heading
                if statements := list(self._parse_sentence(sentence, topics, defaults, may_change_topic)):
                    topics = self._update_topics(topics, sentence, statements)
                    yield from statements
                elif find_words(sentence):
                    self.skipped_sentences.append(sentence)

    def _is_title(self, line: str) -> bool:
        words, names = find_words(line), self._lexicon.find_names(line)
        is_name = bool(names) and names[0][:2] == (words[0].start, words[-1].stop)
        return is_name or HEADING_MARKER.match(line) is not None

    def _update_topics(self, topics: list[str], sentence: str, statements: Sequence[Statement]) -> list[str]:
        """Return the main subject, and the first other subject or novel name that is never a main one."""
        main_subject = statements[0].subject
        novel_names = [
            name.text for name in self._lexicon.find_names(sentence) if self._lexicon.is_novel(name)
        ]
        new_subjects = (item.subject for item in statements if item.subject not in topics)
        key_phrases = [subject for subject in new_subjects if subject not in self._subjects]
        earlier = topics if main_subject in topics[:1] else []
        others = [name for name in (*key_phrases, *earlier, *novel_names) if name not in self._main_subjects]
        return [main_subject, *[name for name in others if name != main_subject][:1]]

    def _parse_sentence(
        self, sentence: str, topics: list[str], defaults: list[str], may_change_topic: bool
    ) -> Iterator[Statement]:
        """A pronoun refers to `topics`, and a sentence without a subject is about `defaults`.

        With `may_change_topic`, such a sentence also gets a subject of its own.
        """
        words, names = find_words(sentence), self._lexicon.find_names(sentence)
        inner_names = _drop_final(names, words)
        subjects = [name for name in inner_names if name.text in self._subjects]
        final_name = names[-1] if len(names) > len(inner_names) else None
        is_final_subject = final_name is not None and final_name.text in self._subjects

        if len(words) < 2:
            return
        if any(word.text in _PRONOUNS for word in words[: 1 if subjects else 4]) and topics:
            implied, may_change_topic = topics, False
        elif subjects:  # A surname stands for the full name, and "Weighs 2" only resembles "Server 2".
            is_doubtful = subjects[0].start == 0 and subjects[0].text.split()[-1].isdigit()
            implied = [topic for topic in defaults[:1] if is_doubtful or subjects[0].text in topic.split()]
        else:
            implied = defaults
        if not subjects and (may_change_topic or not implied):
            subjects = self._find_fallback_subjects(sentence, inner_names)

        mentioned = {name.text for name in (*subjects, *names[-1:])}
        yield from (self._create_statement(name, sentence, None) for name in implied if name not in mentioned)
        yield from (self._create_statement(name.text, sentence, name) for name in subjects)
        has_novel_subject = implied or any(map(self._lexicon.is_novel, subjects))
        if final_name and (
            is_final_subject or (self._lexicon.is_novel(final_name) and not has_novel_subject)
        ):
            yield self._create_reversed_statement(final_name, sentence)

    def _find_fallback_subjects(self, sentence: str, inner_names: Sequence[Span]) -> list[Span]:
        """Return the first name that "of" does not follow, or else the key phrase before the first answer."""
        if names := [name for name in inner_names if not sentence.startswith(" of ", name.stop)]:
            return names[:1]
        words = find_words(sentence)
        answer_start = min((span.start for span in find_answers(sentence, self._lexicon)), default=0)
        leading_words = [word for word in words if word.stop <= answer_start] or words[:-1]
        phrase = self._lexicon.find_key_phrase(sentence, leading_words)
        return [phrase] if phrase else []

    def _create_statement(self, subject: str, sentence: str, mention: Span | None) -> Statement:
        """Without a `mention` in `sentence`, the subject is put before it."""
        prefix, start = ("", mention.stop) if mention else (f"{subject}: ", 0)
        answers = [span for span in find_answers(sentence, self._lexicon) if span.start >= start]
        answers = [span for span in answers if span.text != subject]
        question = None
        if answers:
            question = Question((prefix + sentence[: answers[-1].start]).rstrip(), answers[-1].text)
        text, prompt_length = prefix + sentence, start or len(subject)
        texts = tuple(answer.text for answer in answers)
        return Statement(subject, text[:prompt_length], text[prompt_length:], texts, question)

    def _create_reversed_statement(self, subject: Span, sentence: str) -> Statement:
        """Handle "Copper is the export of Velmorath", in which no word follows the subject."""
        names = [name.text for name in self._lexicon.find_names(sentence) if name != subject]
        words = [word.text.lower() for word in find_words(sentence) if word.stop <= subject.start]
        answers = names or list(filter(self._lexicon.is_content_word, words))
        return Statement(subject.text, subject.text, f": {sentence}", tuple(answers[:1]))


def _drop_final(names: Sequence[Span], words: Sequence[Span]) -> list[Span]:
    """Return the `names` that another of `words` follows."""
    return [name for name in names if name.stop < words[-1].stop]


def _extend_answers(statements: list[Statement], lexicon: Lexicon) -> list[Statement]:
    """Extend a last word, such as "oil", by the words before it in all its wordings, such as "olive"."""
    wordings: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for index, (subject, *_, question, _) in enumerate(statements):
        if question is not None and question.answer.islower():
            wordings[subject, question.answer][index] = str(question.prompt)
    for (subject, last_word), prompts in wordings.items():
        if words := _find_shared_modifiers(set(prompts.values()), subject, lexicon):
            answer = " ".join([*words, last_word])
            for index, prompt in prompts.items():
                question = Question(prompt.rsplit(" ", len(words))[0], answer)
                answers = (*statements[index].answers[:-1], answer)
                statements[index] = statements[index]._replace(answers=answers, question=question)
    return statements


def _find_shared_modifiers(prompts: set[str], subject: str, lexicon: Lexicon) -> list[str]:
    """Return the content words in which all `prompts` end, unless they may include the verb."""
    columns = zip(*(reversed(prompt.split(" ")) for prompt in prompts), strict=False)
    shared = [words[0] for words in itertools.takewhile(lambda words: len(set(words)) == 1, columns)]
    if len(prompts) < 2 or subject.split()[-1] in " ".join(shared):
        return []
    modifiers = list(itertools.takewhile(lexicon.is_content_word, shared))
    return modifiers[::-1] if len(modifiers) < MAX_ANSWER_WORD_COUNT else []
