"""What a model predicts before new experts are added to it."""

from typing import NamedTuple

import torch
from torch import Tensor

from peerage.facts.frozen_model import FrozenModel
from peerage.layers.subject_experts import SubjectExperts
from peerage.layers.subject_router import NO_SUBJECT


class Predictions(NamedTuple):
    """Each field has one entry for each position."""

    states: Tensor
    subjects: Tensor
    labels: Tensor
    label_log_probabilities: Tensor
    log_denominators: Tensor

    def select(self, selection: Tensor) -> "Predictions":
        return Predictions(*(field[selection] for field in self))

    def concatenate(self, other: "Predictions") -> "Predictions":
        return Predictions(*map(torch.cat, zip(self, other, strict=True)))


class Predictor:
    """`frozen_model` with the `earlier` experts, if there are any."""

    def __init__(self, frozen_model: FrozenModel, earlier: SubjectExperts | None) -> None:
        self.frozen_model, self.earlier = frozen_model, earlier

    def predict(self, states: Tensor, subjects: Tensor, labels: Tensor, action: str) -> Predictions:
        scores = self.frozen_model.compute_log_probabilities(
            self._compute_hidden(states, subjects), labels, action
        )
        return Predictions(states, subjects, labels, *scores)

    def compute_log_probabilities(self, predictions: Predictions, token_ids: Tensor) -> Tensor:
        """Return those of `token_ids` at each position, `[positions, len(token_ids)]`."""
        hidden = self._compute_hidden(predictions.states, predictions.subjects)
        logits = self.frozen_model.compute_logits(hidden, token_ids)
        return (logits - predictions.log_denominators[:, None]).clamp_max(0)

    def _compute_hidden(self, states: Tensor, subjects: Tensor) -> Tensor:
        hidden, earlier = self.frozen_model.normalize(states), self.earlier
        if earlier is None:
            return hidden
        subjects = subjects.where(subjects < earlier.router.shape.subject_count, NO_SUBJECT)
        return hidden + earlier.compute_subject_output(states.to(earlier.bias), subjects)
