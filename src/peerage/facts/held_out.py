"""Selecting questions from the statements themselves."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from peerage.facts.recall import Question
from peerage.facts.statements import Statement

_MAX_QUESTION_COUNT = 100


class RecallTest(NamedTuple):
    questions: list[Question]
    held_out: list[int]  # The indices of the statements that the questions must not have been trained on.
    description: str


def select_questions(statements: Sequence[Statement]) -> RecallTest:
    """Select one wording of each fact that has several. If most have one, select trained wordings."""
    wordings: dict[tuple[str, str], dict[Question, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, statement in enumerate(statements):
        if question := statement.question:
            wordings[statement.subject, question.answer.casefold()][question].append(index)

    def hash_question(item: tuple[Question, list[int]]) -> int:
        return zlib.crc32(ascii(item[0]).encode())

    facts = [fact for fact in wordings.values() if len(fact) > 1]
    facts = facts if 2 * len(facts) >= len(wordings) else []
    candidates = (min(fact.items(), key=hash_question) for fact in facts or wordings.values())
    selected = dict(sorted(candidates, key=hash_question)[:_MAX_QUESTION_COUNT])
    if not facts:
        return RecallTest(list(selected), [], "trained wording(s), since most facts have only one")
    held_out = [index for indices in selected.values() for index in indices]
    return RecallTest(list(selected), held_out, "held-out wording(s)")
