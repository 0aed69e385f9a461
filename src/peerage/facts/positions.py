"""The token positions of statements at which each subject's experts are trained."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from peerage.facts.encoding import EncodedStatement
from peerage.facts.statements import Statement
from peerage.facts.subject_index import SubjectIndex
from peerage.layers.subject_router import NO_SUBJECT, SubjectRouter, pack_key
from peerage.utils.progress import ProgressLog

logger = logging.getLogger(__name__)

MAX_SCOPE = 1024
# Fitting a subject takes time and memory proportional to its positions times its distinct tokens.
MAX_POSITIONS_PER_SUBJECT = 16_384


class Position(NamedTuple):
    """The experts of `subject` see the token at `token_index` of a statement, which `label` follows."""

    statement_index: int
    token_index: int
    subject: int
    label: int
    is_target: bool  # Whether `label` is part of the completion.
    label_count: int  # How often `label` has followed the mention, this time included.
    is_primed: bool  # Whether `label` precedes the mention.


def find_positions(
    statements: Sequence[Statement], encoded: Sequence[EncodedStatement], index: SubjectIndex
) -> list[Position]:
    """Add the subjects to `index`, with the names and the scope that keep them selected at the positions."""
    spellings = defaultdict(set)
    for statement, item in zip(statements, encoded, strict=True):
        spellings[statement.subject].add(item.subject_ids)
    subjects = {name: index.add_subject(name, sorted(ids)) for name, ids in spellings.items()}
    router = index.copy_to(SubjectRouter(index.shape, index.expert_count, torch.device("cpu")))

    positions, progress = [], ProgressLog(logger, "Routing the facts", "statements", len(statements))
    for statement_index, (statement, (ids, target_indices, _)) in enumerate(
        zip(statements, encoded, strict=True)
    ):
        mentions, continues_word, is_boundary = (values.tolist() for values in router.scan(torch.tensor(ids)))
        progress.advance(1)
        scopes = _follow_scopes(subjects[statement.subject], mentions, continues_word)
        for token_index, subject, distance in scopes:
            is_target = token_index + 1 in target_indices
            if distance >= MAX_SCOPE and is_target:
                raise ValueError(
                    f"{statement.location or '--data'}: the completion ends more than {MAX_SCOPE:,} tokens "
                    f"after the last mention of its subject {statement.subject!r}; split it"
                )
            if distance >= MAX_SCOPE:
                continue
            index.scope = max(index.scope, distance + 1)
            if is_boundary[token_index]:
                index.boundary_keys.add(pack_key(subject, ids[token_index]))
            label = ids[token_index + 1]
            label_count = ids[token_index + 1 - distance : token_index + 2].count(label)
            is_primed = label in ids[: token_index + 1 - distance]
            positions.append(
                Position(statement_index, token_index, subject, label, is_target, label_count, is_primed)
            )
    counts = Counter(position.subject for position in positions)
    for name, subject in subjects.items():
        if counts[subject] > MAX_POSITIONS_PER_SUBJECT:
            raise ValueError(
                f"--data has {counts[subject]:,} tokens about {name!r}, and the limit for one subject is "
                f"{MAX_POSITIONS_PER_SUBJECT:,}; add them in several runs, or pass --method sparse"
            )
    return positions


def _follow_scopes(
    own_subject: int, mentions: Sequence[int], continues_word: Sequence[bool]
) -> Iterator[tuple[int, int, int]]:
    """Yield `(index, subject, distance from its mention)` for the latest subject, and for `own_subject`.

    A question may omit a subject that the statement mentions after its own, so both learn what follows.
    """
    mention_indices, latest_subject = {}, NO_SUBJECT
    for index, subject in enumerate(mentions[:-1]):
        if subject != NO_SUBJECT and not continues_word[index + 1]:
            mention_indices[subject], latest_subject = index, subject
        for subject in dict.fromkeys((latest_subject, own_subject)):
            if subject in mention_indices:
                yield index, subject, index - mention_indices[subject]
