"""The vectors that experts add to the residual stream, and the output tokens that those promote."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from peerage.evaluation.token_text import format_token
from peerage.layers.base import RoutedLayer
from peerage.layers.subject_experts import SubjectExperts
from peerage.models.text_generation import TextGenerator

_PROMOTED_TOKEN_COUNT = 5
_VECTORS_PER_BATCH = 256


def get_routed_layers(model: nn.Module) -> dict[str, RoutedLayer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, RoutedLayer)}


@torch.no_grad()
def gather_output_vectors(model: TextGenerator, layer_name: str, experts: Sequence[int]) -> Tensor:
    """Return what each of `experts` adds to the residual stream at weight 1, as `[len(experts), dim]`."""
    layer: Any = model.get_submodule(layer_name)
    rows = torch.tensor(experts, dtype=torch.int64, device=model.device)[:, None]
    # `sum` also reads quantized rows.
    vectors = layer.output_tables[-1].sum(rows, torch.ones_like(rows, dtype=torch.float32))
    parent = model.get_submodule(layer_name.rpartition(".")[0])
    return vectors * getattr(parent, "gain", 1)  # A graft multiplies its layer's output by `gain`.


def find_final_norm(model: TextGenerator) -> nn.Module:
    """Architectures name their final norm differently, but outside the experts it is the last norm to run."""
    expert_modules = {module for layer in get_routed_layers(model).values() for module in layer.modules()}
    called_norms: list[nn.Module] = []
    with ExitStack() as hooks:
        for module in model.modules():
            if "norm" in type(module).__name__.lower() and module not in expert_modules:
                hook = module.register_forward_pre_hook(lambda norm, inputs: called_norms.append(norm))
                hooks.enter_context(hook)
        _run_model(model, 1)
    if not called_norms:
        raise ValueError("the model has no final norm")
    return called_norms[-1]


@torch.no_grad()
def _run_model(model: TextGenerator, batch_size: int) -> Tensor:
    return model(torch.zeros(batch_size, 1, dtype=torch.int64, device=model.device))


class LogitLens:
    """Passes experts' output vectors through a model's final norm and head, without their biases."""

    def __init__(self, model: TextGenerator) -> None:
        self._model, self._final_norm = model, find_final_norm(model)
        self._is_after_norm = any(isinstance(module, SubjectExperts) for module in model.modules())

    def find_promoted_tokens(self, vectors: Tensor) -> list[list[str]]:
        """Return, for each of `vectors` (`[count, dim]`), the tokens whose logits it raises most."""
        tokenizer, promoted_tokens = self._model.tokenizer, []
        for batch in vectors.split(_VECTORS_PER_BATCH):
            # At an RMS of 1, the norm's epsilon cannot shrink a small vector to the biases' rounding error.
            batch = nn.functional.normalize(batch, dim=1) * batch.shape[1] ** 0.5
            logits = self._compute_logits(torch.cat([torch.zeros_like(batch[:1]), batch]))
            increases = (logits[1:] - logits[0])[:, : tokenizer.vocab_size]  # A head may have unused rows.
            top_tokens = increases.topk(min(_PROMOTED_TOKEN_COUNT, increases.shape[1])).indices.tolist()
            for tokens, is_nonzero in zip(top_tokens, batch.any(dim=1).tolist(), strict=True):
                promoted_tokens.append([format_token(tokenizer, token) for token in tokens if is_nonzero])
        return promoted_tokens

    def _compute_logits(self, vectors: Tensor) -> Tensor:
        def replace_input(norm: nn.Module, inputs: Any) -> Any:
            return vectors.to(inputs[0]).reshape_as(inputs[0]), *inputs[1:]

        def replace_output(norm: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            return vectors.to(output).reshape_as(output)

        norm = self._final_norm
        with (
            norm.register_forward_hook(replace_output)
            if self._is_after_norm
            else norm.register_forward_pre_hook(replace_input)
        ):
            return _run_model(self._model, len(vectors))[:, 0].float()
