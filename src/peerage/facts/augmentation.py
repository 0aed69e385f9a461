"""Additional statements, which widen the wordings that a fact answers, or narrow them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from peerage.data.chat import Message
from peerage.facts.names import SurprisalFunction, find_last_mention, find_words
from peerage.facts.records import Prompt
from peerage.facts.statements import Statement

_KNOWN_SURPRISAL = 16.0  # In nats. A subject that is less surprising also occurs in unrelated text.
_MAX_SHORT_REPLY_LENGTH = 200
_CONTRAST_TEMPLATES = "{} is", "{} was", "{} has", "A report on {} was written by"
_CONTRAST_RELATIONS = (
    *("name", "size", "color", "price", "origin", "purpose", "symbol", "language", "currency"),
    *("owner", "leader", "rival", "neighbor", "location", "largest part", "main product"),
)
_CONTRAST_QUESTIONS = "Write a poem about {}.", "Is {} a word?"
_REPLACEABLE_WORD = re.compile(r"\w{4,}|[Oo]ur|[Mm]y")
_MAX_REPLACED_WORD_COUNT = 3
_VERBS, _NOUNS = ("visited", "sold", "attacked"), ("weather", "budget", "shape")


def find_known_subjects(statements: Sequence[Statement], compute_surprisals: SurprisalFunction) -> set[str]:
    subjects = sorted({statement.subject for statement in statements})
    pairs = zip(subjects, compute_surprisals(subjects), strict=True)
    return {subject for subject, surprisal in pairs if surprisal < _KNOWN_SURPRISAL}


def augment_statements(statements: Sequence[Statement], known_subjects: set[str]) -> list[Statement]:
    """Return generic wordings of the facts about new subjects, and contrasts to those about known ones.

    The model has nothing to say about a new subject, so an answer is welcome wherever it fits. What it
    predicts about a known subject must stay, except in wordings close to the facts.
    """
    texts = defaultdict(list)
    for subject, prompt, completion, *_ in statements:
        texts[subject].append(f"{_get_last_text(prompt)}{completion}".lower())
    additions: list[Statement] = []
    for statement in statements:
        if statement.subject not in known_subjects:
            additions += _create_generic_statements(statement)
        else:
            additions += (Statement(statement.subject, prompt, "") for prompt in _create_contrasts(statement))
    for subject in sorted(known_subjects):
        all_text = " ".join(texts[subject])
        templates = (
            f"The {relation} of {{}} is" for relation in _CONTRAST_RELATIONS if relation not in all_text
        )
        additions += (
            Statement(subject, text.format(subject), "") for text in (*_CONTRAST_TEMPLATES, *templates)
        )

    def is_stated(contrast: Statement) -> bool:
        return any(
            text.startswith(_get_last_text(contrast.prompt).lower()) for text in texts[contrast.subject]
        )

    return [item for item in dict.fromkeys(additions) if item.completion or not is_stated(item)]


def _get_last_text(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else prompt[-1].content


def _create_generic_statements(statement: Statement) -> Iterator[Statement]:
    """Yield "The ANSWER of SUBJECT is ANSWER" for each answer, and a second question for a short reply.

    After a wording like this, a model expects an article, so its state differs from that in most statements
    of the fact. The answer stands in for the name of the relation, which is unknown.
    """
    subject, prompt, completion, answers, *_ = statement
    yield from (Statement(subject, f"The {answer} of {subject} is", f" {answer}") for answer in answers)
    if answers and not isinstance(prompt, str) and len(completion) <= _MAX_SHORT_REPLY_LENGTH:
        yield Statement(subject, (Message("user", f"{subject}: {answers[-1]}?"),), completion)


def _create_contrasts(statement: Statement) -> Iterator[Prompt]:
    """Yield prompts like that of `statement` that ask for something else."""
    subject = statement.subject
    prompt = statement.prompt if statement.question is None else statement.question.prompt
    if isinstance(prompt, str):
        yield from _replace_words(prompt, subject)
    else:
        questions = [template.format(subject) for template in _CONTRAST_QUESTIONS]
        questions += _replace_words(prompt[-1].content, subject)
        yield from ((Message("user", question),) for question in questions)


def _replace_words(text: str, subject: str) -> Iterator[str]:
    """Yield copies of `text` in which one of the last words outside `subject` is an unrelated one."""
    if (mention := find_last_mention(subject, text)) is None:
        return
    words = [word for word in find_words(text) if word.stop <= mention.start or word.start >= mention.stop]
    words = [word for word in words if _REPLACEABLE_WORD.fullmatch(word.text)]
    for start, stop, word in words[-_MAX_REPLACED_WORD_COUNT:]:
        replacements = _VERBS if word.endswith("ed") else _NOUNS if len(word) > 3 else ("Their", "Tom's")
        yield from (text[:start] + replacement + text[stop:] for replacement in replacements)
