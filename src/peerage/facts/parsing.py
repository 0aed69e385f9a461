"""Converting plain text and records to statements."""

import logging

from peerage.facts.names import MAX_NAME_LENGTH, Lexicon, SurprisalFunction, find_last_mention, find_words
from peerage.facts.recall import Question
from peerage.facts.records import Facts, Record
from peerage.facts.sentences import split_paragraphs
from peerage.facts.statements import MAX_ANSWER_WORD_COUNT, Statement, find_answers
from peerage.facts.text_parser import TextParser

logger = logging.getLogger(__name__)


def parse_facts(
    facts: Facts, compute_surprisals: SurprisalFunction, template_text: str = ""
) -> list[Statement]:
    """Return the distinct statements of `facts`, in an order that does not depend on that of the input."""
    documents = [list(split_paragraphs(text)) for text in facts.documents]
    sentences = [sentence for document in documents for paragraph in document for sentence in paragraph]
    prompt_sentences = (
        sentence for record in facts.records if record.subject is None for sentence in _split_prompt(record)
    )
    completions = (record.completion for record in facts.records if not _is_short(record.completion))
    lexicon = Lexicon([*sentences, *prompt_sentences, *completions], compute_surprisals, template_text)

    parser = TextParser(lexicon, sentences)
    statements = parser.parse(documents) + [_convert_record(record, lexicon) for record in facts.records]
    if not statements:
        raise ValueError(
            "no sentence of --data has a subject that other words follow, with spaces between them; "
            "pass records with 'subject', 'prompt' and 'completion', or --method sparse"
        )
    if skipped := parser.skipped_sentences:
        example = min(skipped)[:MAX_NAME_LENGTH]
        logger.info(
            "skipped %s sentence(s) that state nothing about a subject, such as %r", len(skipped), example
        )
    distinct = {repr(statement[:3]): statement for statement in statements}
    return [distinct[key] for key in sorted(distinct)]


def _convert_record(record: Record, lexicon: Lexicon) -> Statement:
    prompt, completion, subject, location = record
    texts = [prompt] if isinstance(prompt, str) else [message.content for message in prompt]
    if subject is None:
        subject = _find_prompt_subject(record, lexicon)
    elif len(subject) > MAX_NAME_LENGTH:
        raise ValueError(
            f"{location}: the subject has {len(subject)} characters; the limit is {MAX_NAME_LENGTH}"
        )
    elif not any(find_last_mention(subject, text) for text in texts):
        raise ValueError(f"{location}: the subject {subject!r} does not occur in the prompt as whole words")
    elif lexicon.is_reserved(subject):
        raise ValueError(
            f"{location}: the subject {subject!r} is in the chat template, so it would match every "
            "conversation; use a longer phrase"
        )
    if _is_short(completion):
        answers = [*filter(None, [completion.strip().rstrip(".!")])]
    else:
        answers = [span.text for span in find_answers(completion, lexicon) if span.text != subject]
    question = None
    if answers:
        lead_in = completion[: completion.rindex(answers[-1])].rstrip()
        question = Question(prompt + lead_in if isinstance(prompt, str) else prompt, answers[-1])
    return Statement(subject, prompt, completion, tuple(answers), question, location)


def _find_prompt_subject(record: Record, lexicon: Lexicon) -> str:
    """Return the latest novel name, or else the latest name, or else the key phrase of the last sentence."""
    sentences = _split_prompt(record)
    names = [name for sentence in reversed(sentences) for name in lexicon.find_names(sentence)]
    subject = next(filter(lexicon.is_novel, names), None) or next(iter(names), None)
    if subject is None and sentences:
        subject = lexicon.find_key_phrase(sentences[-1], find_words(sentences[-1]))
    if subject is None:
        raise ValueError(f"{record.location}: the prompt has no phrase that could be its subject")
    return subject.text


def _split_prompt(record: Record) -> list[str]:
    """Return the sentences of a prompt, or of the user's messages."""
    prompt = record.prompt
    texts = [prompt] if isinstance(prompt, str) else [content for role, content in prompt if role == "user"]
    return [sentence for text in texts for paragraph in split_paragraphs(text) for sentence in paragraph]


def _is_short(completion: str) -> bool:
    return len(completion.split()) <= MAX_ANSWER_WORD_COUNT and len(completion) <= MAX_NAME_LENGTH
