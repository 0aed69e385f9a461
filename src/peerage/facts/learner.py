"""Adding experts for statements to a pretrained model, and fitting them."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from peerage.facts.frozen_model import FrozenModel
from peerage.facts.predictions import Predictions, Predictor
from peerage.facts.solver import Objective, OutputVectors, Samples, fit_experts
from peerage.facts.statements import Statement
from peerage.facts.subject_index import SubjectIndex
from peerage.facts.training_set import NO_EXPERT, TrainingSet
from peerage.hf.grafting import graft_subject_experts
from peerage.hf.text_model import PretrainedTextModel
from peerage.layers.subject_experts import SubjectExperts
from peerage.layers.subject_router import NO_SUBJECT
from peerage.utils.progress import ProgressLog

logger = logging.getLogger(__name__)

_ANCHOR_WEIGHT = 0.5  # It is below an answer's, so that a fact replaces an earlier one that it contradicts.
# At an anchor, a new token must lose by this many nats, so that it still loses in other wordings.
_ANCHOR_MARGIN = 6.0
_GROUP_EXPERT_COUNT = 256
_MIN_STD_FRACTION = 1e-3
_MAX_ANCHOR_LOG_PROBABILITY = -5.0


class FactLearner:
    """Grafts `model`, which has no graft, with the `earlier` experts and with new ones for `statements`.

    The new experts are inactive until `fit` is called. `background`, `[sequences, length]`, is text on which
    they must stay inactive.
    """

    def __init__(
        self,
        model: PretrainedTextModel,
        frozen_model: FrozenModel,
        earlier: SubjectExperts | None,
        statements: Sequence[Statement],
        background: Tensor,
    ) -> None:
        self._frozen_model, self._predictor = frozen_model, Predictor(frozen_model, earlier)
        self._first_expert = 0 if earlier is None else earlier.num_experts
        index = SubjectIndex(model.tokenizer, None if earlier is None else earlier.router)
        self.training_set = TrainingSet(model, self._predictor, statements, index)

        # The first position of a sequence has outlying activations, and never follows a subject.
        self._background_inputs, labels = background[:, :-1], background[:, 2:].flatten()
        inputs = self._background_inputs.tolist()
        states = frozen_model.compute_states(inputs, [1] * len(inputs), "Reading the background")
        no_subjects = torch.full_like(labels, NO_SUBJECT)
        self._background = self._predictor.predict(states, no_subjects, labels, "Scoring the background")

        is_chat_model = model.chat_template is not None
        self.layer = graft_subject_experts(
            model.model, frozen_model.norm_name, index.shape, index.expert_count, is_chat_model=is_chat_model
        )
        index.copy_to(self.layer.router)
        self._initialize_layer(earlier)

    def fit(self, step_count: int, held_out: Collection[int] = ()) -> None:
        """Fit the new experts. Given `held_out` statement indices, fit only their subjects, without them."""
        data, layer, device = self.training_set, self.layer, self._frozen_model.device
        is_held_out = torch.isin(data.statement_indices, torch.tensor(list(held_out), device=device))
        subjects = data.expert_subjects
        if held_out:
            subjects = subjects[torch.isin(subjects, data.predictions.subjects[is_held_out])]
        progress = ProgressLog(logger, "Fitting", "experts", len(subjects))
        for group in _group_subjects(subjects.tolist()):
            group_subjects = torch.tensor(group, device=device)
            experts = torch.isin(data.expert_subjects, group_subjects).nonzero()[:, 0]
            positions = (torch.isin(data.predictions.subjects, group_subjects) & ~is_held_out).nonzero()[:, 0]
            down, bias = fit_experts(self._create_objective(group_subjects, experts, positions), step_count)
            rows = experts + self._first_expert
            layer.down.weight[rows], layer.bias[rows] = down.to(layer.down.weight), bias.to(layer.bias)
            progress.advance(len(experts))

    def compute_losses(self) -> dict[str, float]:
        """Return the loss on a sample of the completions and on the background, with the current weights."""
        completions = self.training_set.completions
        new = self._score(
            torch.cat([states for states, _ in completions]),
            torch.cat([self._run_layer(states, ids[:-1]) for states, ids in completions]),
            torch.cat([ids[-len(states) :] for states, ids in completions]),
        )
        states, _, labels, log_probabilities, _ = self._background
        inputs = self._background_inputs
        outputs = self._run_layer(states.unflatten(0, (len(inputs), -1)), inputs).flatten(0, 1)
        is_changed = outputs.any(dim=1)
        changed = self._score(states[is_changed], outputs[is_changed], labels[is_changed])
        background = log_probabilities.masked_scatter(is_changed, changed)
        return {"new": -float(new.mean()), "background": -float(background.mean())}

    def _run_layer(self, states: Tensor, token_ids: Tensor) -> Tensor:
        return self.layer(states.to(self.layer.bias), token_ids).float()

    def _score(self, states: Tensor, outputs: Tensor, labels: Tensor) -> Tensor:
        hidden = self._frozen_model.normalize(states) + outputs
        return self._frozen_model.compute_log_probabilities(hidden, labels, "Evaluating")[0]

    def _initialize_layer(self, earlier: SubjectExperts | None) -> None:
        data, layer, first = self.training_set, self.layer, self._first_expert
        if earlier is None:
            std, mean = torch.std_mean(self._normalize(self._background.states), dim=0)
            layer.center.copy_(mean)
            layer.scale.copy_(1 / std.clamp_min(_MIN_STD_FRACTION * std.mean()))
        else:
            weights = _get_weights(layer)
            for name, tensor in _get_weights(earlier).items():
                weights[name][: len(tensor)] = tensor
        output_vectors = OutputVectors(self._frozen_model.head.weight, self._background.labels)
        for experts in layer.router.get_experts(data.expert_subjects.unique()):
            experts = experts[experts >= 0]
            token_ids, inverse = layer.router.expert_tokens[experts].unique(return_inverse=True)
            vectors, is_new = output_vectors.compute(token_ids)[inverse], experts >= first
            layer.up.weight[experts[is_new]] = vectors[is_new].to(layer.up.weight)
        layer.anchors[first:] = data.reduce_by_expert(self._normalize(data.predictions.states), "mean")

    def _create_objective(self, subjects: Tensor, experts: Tensor, positions: Tensor) -> Objective:
        data, anchors = self.training_set, self._predict_anchors(subjects)
        weights, margins = data.compute_weights_and_margins(positions, experts)
        predictions, tokens = (
            data.predictions.select(positions).concatenate(anchors),
            data.expert_tokens[experts],
        )
        label_experts = torch.cat([data.label_experts[positions], torch.full_like(anchors.labels, NO_EXPERT)])
        is_label = label_experts[:, None] == experts
        is_selected = predictions.subjects[:, None] == data.expert_subjects[experts]
        # A prompt may state another fact, whose expert is right to fire there.
        is_selected &= is_label | (predictions.labels[:, None] != tokens)
        samples = self._create_samples(predictions, tokens)
        samples.log_probabilities[len(positions) :].add_(_ANCHOR_MARGIN).clamp_max_(
            _MAX_ANCHOR_LOG_PROBABILITY
        )
        return Objective(
            samples,
            is_selected,
            is_label,
            torch.cat([weights, weights.new_full(anchors.labels.shape, _ANCHOR_WEIGHT)]),
            margins,
            self._create_samples(self._background, tokens),
        )

    def _predict_anchors(self, subjects: Tensor) -> Predictions:
        """Return the predictions at the anchors of the earlier experts of `subjects`."""
        experts = self.layer.router.get_experts(subjects)
        is_earlier = (experts >= 0) & (experts < self._first_expert)
        owners = subjects[:, None].expand_as(experts)[is_earlier]
        states = self.layer.anchors[experts[is_earlier]].float()
        return self._predictor.predict(states, owners, torch.zeros_like(owners), "Scoring earlier facts")

    def _create_samples(self, predictions: Predictions, token_ids: Tensor) -> Samples:
        features = self.layer.standardize(self._normalize(predictions.states))
        return Samples(features, self._predictor.compute_log_probabilities(predictions, token_ids))

    def _normalize(self, states: Tensor) -> Tensor:
        norm: Any = self.layer.norm
        return norm(states)


def _get_weights(layer: nn.Module) -> dict[str, Tensor]:
    """Return the layer's tensors, without those of its router."""
    return dict(layer.named_parameters()) | dict(layer.named_buffers(recurse=False))


def _group_subjects(expert_subjects: Sequence[int]) -> Iterator[list[int]]:
    """Yield groups of subjects whose experts are solved for together, which makes the matmuls efficient."""
    group, expert_count = [], 0
    for subject, count in Counter(expert_subjects).items():
        group.append(subject)
        if (expert_count := expert_count + count) >= _GROUP_EXPERT_COUNT:
            yield group
            group, expert_count = [], 0
    if group:
        yield group
