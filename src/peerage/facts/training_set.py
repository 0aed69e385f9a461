"""The positions that new experts are fitted on, the experts that they need, and their weights in the loss."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from peerage.facts.augmentation import augment_statements, find_known_subjects
from peerage.facts.encoding import EncodedStatement, encode_statement
from peerage.facts.positions import find_positions
from peerage.facts.predictions import Predictor
from peerage.facts.statements import Statement
from peerage.facts.subject_index import SubjectIndex
from peerage.models.text_generation import TextGenerator

NO_EXPERT = -1

# A token that the model always predicts with at least this probability gets no expert.
_MAX_PROBABILITY = 0.5
# An answer must win by this many nats in the trained wordings, so that it still wins in other wordings.
# One about a known subject has no margin, because it should win only in close wordings.
_ANSWER_MARGIN = 6.0
# These are relative to the weight of an answer's token. The other words of a sentence only connect the facts.
_OTHER_WORD_WEIGHT, _UNLABELED_WEIGHT, _CONTRAST_WEIGHT = 0.1, 0.25, 4.0
_MAX_SAMPLED_COMPLETIONS = 256


class Completion(NamedTuple):
    states: Tensor  # Those that predict the last tokens of `ids`.
    ids: Tensor


class TrainingSet:
    """Adds the subjects of `statements` to `index`, each with an expert for every token that it must learn.

    Here, the new experts are numbered from 0.
    """

    def __init__(
        self, model: TextGenerator, predictor: Predictor, statements: Sequence[Statement], index: SubjectIndex
    ) -> None:
        device, self._predictor = model.device, predictor
        self.known_subjects = find_known_subjects(statements, predictor.frozen_model.compute_surprisals)
        all_statements = [*statements, *augment_statements(statements, self.known_subjects)]
        encoded = [encode_statement(model, statement) for statement in all_statements]
        columns = torch.tensor(find_positions(all_statements, encoded, index), device=device).T
        self.statement_indices, token_indices, subjects, labels, is_target, label_counts, is_primed = columns

        self._is_generated = self.statement_indices >= len(statements)
        # In plain text, a completion is the whole rest of the sentence, and not only the answer.
        is_record = torch.tensor(
            [statement.location is not None for statement in all_statements], device=device
        )
        known_indices = [index.add_subject(name, ()) for name in sorted(self.known_subjects)]
        self._known_indices = torch.tensor(known_indices, dtype=torch.int64, device=device)
        self._is_known = torch.isin(subjects, self._known_indices)
        self._is_answer = is_record[self.statement_indices] | self._is_generated | self._is_known

        states, origins = self._compute_states(encoded, token_indices)
        self.completions = []  # A sample, on which the loss is reported.
        stride = math.ceil(len(statements) / _MAX_SAMPLED_COMPLETIONS)
        for origin, (ids, targets, _) in zip(
            origins[::stride], encoded[: len(statements) : stride], strict=False
        ):
            rows = origin - 1 + torch.tensor(targets, device=device)
            self.completions.append(
                Completion(states[rows], torch.tensor(ids[: targets.stop], device=device))
            )
        states = states[origins[self.statement_indices] + token_indices]
        self.predictions = predictor.predict(states, subjects, labels, "Scoring the facts")

        self.expert_subjects, self.expert_tokens, self.label_experts = self._assign_experts(is_target.bool())
        limits = self.reduce_by_expert(label_counts, "amax")
        primings = self.reduce_by_expert(is_primed * ~self._is_generated, "amax")
        for expert in torch.stack(
            [self.expert_subjects, self.expert_tokens, limits, primings], dim=1
        ).tolist():
            index.add_expert(*expert)

    def reduce_by_expert(self, values: Tensor, reduction: str) -> Tensor:
        """Reduce `values` over the positions at which each expert's token is the label."""
        has_expert = self.label_experts != NO_EXPERT
        experts, values = self.label_experts[has_expert], values[has_expert]
        result = values.new_zeros(len(self.expert_tokens), *values.shape[1:])
        indices = experts.view(-1, *[1] * (values.dim() - 1)).expand_as(values)
        return result.scatter_reduce_(0, indices, values, reduction, include_self=False)

    def compute_weights_and_margins(self, positions: Tensor, experts: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weight of each of `positions`, and the margin of each of `experts`."""
        label_experts, is_generated = self.label_experts[positions], self._is_generated[positions]
        answer_experts = label_experts[self._is_answer[positions]]
        # A token has the same total weight in any number of wordings, and as much again in generated ones.
        _, inverse, counts = (2 * label_experts + is_generated).unique(
            return_inverse=True, return_counts=True
        )
        label_weights = (
            torch.where(torch.isin(label_experts, answer_experts), 1, _OTHER_WORD_WEIGHT) / counts[inverse]
        )
        other_weights = torch.where(
            is_generated & self._is_known[positions], _CONTRAST_WEIGHT, _UNLABELED_WEIGHT
        )
        has_margin = torch.isin(experts, answer_experts) & ~torch.isin(
            self.expert_subjects[experts], self._known_indices
        )
        return label_weights.where(label_experts != NO_EXPERT, other_weights), _ANSWER_MARGIN * has_margin

    def _compute_states(
        self, encoded: Sequence[EncodedStatement], token_indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the states from each statement's first position on, and the offset of its token 0."""
        device = token_indices.device
        starts = torch.tensor([item.target_indices.start - 1 for item in encoded], device=device)
        starts = starts.scatter_reduce(0, self.statement_indices, token_indices, "amin")
        inputs = [item.ids[:-1] for item in encoded]
        states = self._predictor.frozen_model.compute_states(inputs, starts.tolist(), "Reading the facts")
        lengths = torch.tensor(list(map(len, inputs)), device=device)
        return states, (lengths - starts).cumsum(dim=0) - lengths

    def _assign_experts(self, is_target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the subject and the token of each new expert, and the expert of each position's label."""
        predictions, vocab_size = self.predictions, len(self._predictor.frozen_model.head.weight)
        keys = predictions.subjects * vocab_size + predictions.labels
        needs_expert = is_target & (predictions.label_log_probabilities < math.log(_MAX_PROBABILITY))
        expert_keys = keys[needs_expert if needs_expert.any() else is_target].unique()
        has_expert = is_target & torch.isin(keys, expert_keys)
        label_experts = torch.searchsorted(expert_keys, keys).where(has_expert, NO_EXPERT)
        return expert_keys // vocab_size, expert_keys % vocab_size, label_experts
