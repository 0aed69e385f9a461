"""Questions, and the fraction of them that a model answers correctly."""

import itertools
import logging
from collections.abc import Sequence
from typing import NamedTuple

from peerage.data.options import ReaderOptions
from peerage.facts.names import find_last_mention
from peerage.facts.records import Prompt, read_facts
from peerage.models.text_generation import TextGenerator
from peerage.utils.devices import create_autocast_context
from peerage.utils.progress import ProgressLog

logger = logging.getLogger(__name__)

_BATCH_SIZE = 50
_REPLY_LEAD_IN_TOKENS = 24  # A reply may restate the question before it answers.


class Question(NamedTuple):
    prompt: Prompt
    answer: str


def read_questions(patterns: Sequence[str], options: ReaderOptions, model: TextGenerator) -> list[Question]:
    """Read records, or lines of text whose last word is the answer."""
    facts = read_facts(patterns, options, has_chat_template=model.chat_template is not None)
    pairs = [record[:2] for record in facts.records]
    lines = (line.strip() for document in facts.documents for line in document.splitlines() if line.strip())
    for line in lines:
        prompt, _, last_word = line.rpartition(" ")
        if not prompt or line.endswith("?"):
            raise ValueError(
                f"--questions: the line {line[:80]!r} does not end in an answer; write each as a statement "
                "whose last word is the answer, or pass records with 'prompt' and 'completion'"
            )
        pairs.append((prompt.rstrip(), last_word))
    return [Question(prompt, answer.strip().rstrip(".!") or answer.strip()) for prompt, answer in pairs]


def measure_recall(model: TextGenerator, questions: Sequence[Question]) -> float:
    """Return the fraction of greedy continuations that start with the answer, or of replies that contain it.

    The comparison is of whole words, in any case.
    """
    progress, correct_count = ProgressLog(logger, "Measuring recall", "questions", len(questions)), 0
    by_length = sorted(questions, key=lambda question: _count_new_tokens(model, question))
    for batch in progress.track(itertools.batched(by_length, _BATCH_SIZE), len):
        prompts = [question.prompt for question in batch]
        outputs = [""] * len(batch)
        with create_autocast_context(model.device, model.config.precision):
            for index, text in model.stream_texts(
                prompts, _count_new_tokens(model, batch[-1]), temperature=0
            ):
                outputs[index] += text or ""
        correct_count += sum(map(_is_correct, batch, outputs))
    return correct_count / len(questions)


def _count_new_tokens(model: TextGenerator, question: Question) -> int:
    """One more token shows whether the answer's last word ends."""
    lead_in_count = 0 if isinstance(question.prompt, str) else _REPLY_LEAD_IN_TOKENS
    return lead_in_count + len(model.tokenizer.encode(f" {question.answer}")) + 1


def _is_correct(question: Question, output: str) -> bool:
    if isinstance(question.prompt, str):
        output = output.lstrip(" \"'“(")[: len(question.answer) + 1]
    return find_last_mention(question.answer, output) is not None
