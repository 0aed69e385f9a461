"""A pretrained model as a fixed feature extractor: the inputs of its final norm, and the logits they give."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from peerage.evaluation.logit_lens import find_final_norm
from peerage.hf.text_model import PretrainedTextModel
from peerage.utils.devices import create_autocast_context
from peerage.utils.progress import ProgressLog

logger = logging.getLogger(__name__)

_BATCH_TOKENS = 1024
_LOGIT_BATCH_SIZE = 256
_SURPRISAL_CONTEXT = "them, and"  # Any kind of word can follow it.


class FrozenModel:
    """A *state* is the input of the final norm at one position. The head is linear in that norm's output."""

    def __init__(self, model: PretrainedTextModel) -> None:
        self._model, self.device = model, model.device
        self._norm = find_final_norm(model)
        self.norm_name = next(name for name, module in model.model.named_modules() if module is self._norm)
        self.head: Any = model.model.get_output_embeddings()
        self._check_head_is_linear()

    def _check_head_is_linear(self) -> None:
        ids = self._model.tokenizer.encode_prompt(_SURPRISAL_CONTEXT)
        if isinstance(self.head, nn.Linear):
            states, logits = self._run_backbone([ids]), self._model(torch.tensor([ids], device=self.device))
            if states.shape[-1] == self.head.in_features:
                error = self.head(self._norm(states.to(logits.dtype))) - logits
                if error.norm() <= 0.05 * logits.norm():
                    return
        raise ValueError(
            f"{self._model.model.name_or_path}: its logits are not a linear function of its final norm's "
            "output, which --method subjects requires; pass --method sparse"
        )

    def compute_states(
        self, sequences: Sequence[Sequence[int]], starts: Sequence[int], action: str
    ) -> Tensor:
        """Return the states of each sequence from its index in `starts` on, concatenated."""
        offsets = [
            0,
            *itertools.accumulate(len(ids) - start for ids, start in zip(sequences, starts, strict=True)),
        ]
        states = torch.empty(offsets[-1], self.head.in_features, device=self.device)
        progress = ProgressLog(logger, action, "tokens", sum(map(len, sequences)))
        for indices in _batch_by_length(sequences):
            batch = [sequences[index] for index in indices]
            with create_autocast_context(self.device, self._model.config.precision):
                batch_states = self._run_backbone(batch)
            for index, ids, row in zip(indices, batch, batch_states, strict=True):
                states[offsets[index] : offsets[index + 1]] = row[starts[index] : len(ids)]
            progress.advance(sum(map(len, batch)))
        return states

    def normalize(self, states: Tensor) -> Tensor:
        """Apply the final norm. Calling `forward` omits the hook that adds a graft's output."""
        return self._norm.forward(states.to(self.head.weight.dtype)).float()

    def compute_logits(self, hidden: Tensor, token_ids: Tensor) -> Tensor:
        """Return the logits of `token_ids` alone, `[len(hidden), len(token_ids)]`."""
        bias = 0 if self.head.bias is None else self.head.bias[token_ids]
        return hidden @ self.head.weight[token_ids].float().T + bias

    def compute_log_probabilities(self, hidden: Tensor, labels: Tensor, action: str) -> tuple[Tensor, Tensor]:
        """Return the log-probability of each of `labels`, and the log of each softmax's denominator."""
        results = [hidden.new_empty(0, 2)]
        batches = zip(hidden.split(_LOGIT_BATCH_SIZE), labels.split(_LOGIT_BATCH_SIZE), strict=True)
        progress = ProgressLog(logger, action, "tokens", len(labels))
        for batch, batch_labels in progress.track(batches, lambda batch: len(batch[1])):
            logits = self.head(batch.to(self.head.weight.dtype)).float()
            results.append(
                torch.cat([logits.gather(1, batch_labels[:, None]), logits.logsumexp(1, True)], dim=1)
            )
        label_logits, log_denominators = torch.cat(results).unbind(dim=1)
        return label_logits - log_denominators, log_denominators

    def compute_surprisals(self, phrases: Sequence[str]) -> list[float]:
        """Return the negative log-probability of each of `phrases`, in the middle of a sentence."""
        tokenizer, action = self._model.tokenizer, "Finding subjects"
        context = tokenizer.encode_prompt("") + tokenizer.encode(_SURPRISAL_CONTEXT)
        context_length = len(tokenizer.encode(_SURPRISAL_CONTEXT))
        encoded = tokenizer.encode_batch([f"{_SURPRISAL_CONTEXT} {phrase}" for phrase in phrases])
        encoded = [ids[context_length:][: self._model.max_len - len(context)] for ids in encoded]
        first_logits = self._model(torch.tensor([context], device=self.device))[0, -1]
        surprisals = -first_logits.float().log_softmax(dim=0)[[ids[0] if ids else 0 for ids in encoded]]

        indices = [index for index, ids in enumerate(encoded) if len(ids) > 1]
        states = self.compute_states(
            [context + encoded[index][:-1] for index in indices], [len(context)] * len(indices), action
        )
        pairs = [(index, token_id) for index in indices for token_id in encoded[index][1:]]
        owners, labels = (
            torch.tensor(pairs, dtype=torch.int64, device=self.device).reshape(-1, 2).unbind(dim=1)
        )
        log_probabilities, _ = self.compute_log_probabilities(self.normalize(states), labels, action)
        return surprisals.index_add(0, owners, -log_probabilities).tolist()

    def _run_backbone(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        """Attention is causal, so padding at the end needs no mask."""
        length, states = max(map(len, sequences)), []
        ids = torch.tensor([[*ids, *[0] * (length - len(ids))] for ids in sequences], device=self.device)
        with self._norm.register_forward_pre_hook(lambda norm, inputs: states.append(inputs[0])):
            self._model.model.base_model(ids, use_cache=False)
        return states[-1].reshape(*ids.shape, -1)


def _batch_by_length(sequences: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    """Yield the indices of batches of sequences with similar lengths."""
    batch: list[int] = []
    for index in sorted(range(len(sequences)), key=lambda index: len(sequences[index])):
        if batch and (len(batch) + 1) * len(sequences[index]) > _BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
