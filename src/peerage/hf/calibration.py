"""Fitting a new graft to the activations of its model."""

import functools
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from peerage.hf.attachment import get_graft_config, get_grafts, get_sites, unwrap_model
from peerage.hf.trackers import get_hidden_states

# Relative to the mean variance. It limits the amplification of directions that the text barely uses.
_RIDGE = 0.01


@torch.no_grad()
def calibrate(model: nn.Module, batches: Iterable[Tensor]) -> None:
    """Whiten an untrained graft's queries, and scale its output to that of the FFN beside it.

    A pretrained model's activations concentrate in a few directions. Without whitening, most tokens would
    select the same few experts, and training those would change the output on all text. An n-gram graft
    has no queries, and is only scaled.

    ```python
    calibrate(model, [tokenizer(text, return_tensors="pt").input_ids for text in texts])
    ```

    Args:
        model: A grafted model whose experts are untrained.
        batches: `[batch, length]` token ids of ordinary text, without padding. A few thousand suffice.
    """
    inner_model, config = unwrap_model(model), get_graft_config(model)
    grafts: Any = get_grafts(model)
    if any(graft.is_trained() for graft in grafts):
        raise ValueError("this graft has been trained, and calibrating it would change its routing")
    statistics = [_ActivationStatistics(config.dim, graft.gain.device) for graft in grafts]
    has_queries = config.layer != "ngram"
    with ExitStack() as hooks:
        for graft, site, observed in zip(grafts, get_sites(inner_model, config), statistics, strict=True):
            if has_queries:
                hooks.enter_context(graft.experts.router.register_forward_pre_hook(observed.add_input))
            hooks.enter_context(inner_model.get_submodule(site[1]).register_forward_hook(observed.add_output))
        hooks.callback(functools.partial(inner_model.train, inner_model.training))
        for tokens in batches:
            if not isinstance(tokens, Tensor):
                raise TypeError(f"each batch must be a tensor of token ids, not a {type(tokens).__name__}")
            inner_model.eval().base_model(tokens)
    if not sum(map(len, statistics[0].output_rms)):
        raise ValueError("batches must contain at least one token")

    for graft, observed in zip(grafts, statistics, strict=True):
        if has_queries:
            query = graft.experts.router.query
            query.reset_parameters()
            query.weight.copy_(query.weight.cpu().double() @ observed.compute_whitening())
        if not config.replace:  # A replaced FFN has no output to match.
            graft.gain.copy_(torch.cat(observed.output_rms).median())


class _ActivationStatistics:
    def __init__(self, dim: int, device: torch.device) -> None:
        self.outer_products, self.token_count = torch.zeros(dim, dim, device=device), 0
        self.output_rms: list[Tensor] = []

    def add_input(self, router: nn.Module, args: Any) -> None:
        x = args[0].flatten(0, -2).float()
        self.outer_products.addmm_(x.T, x)
        self.token_count += len(x)

    def compute_whitening(self) -> Tensor:
        variances, directions = torch.linalg.eigh(self.outer_products.cpu().double() / self.token_count)
        return directions * (variances + _RIDGE * variances.mean()).rsqrt() @ directions.T

    def add_output(self, ffn: nn.Module, args: Any, output: Any) -> None:
        self.output_rms.append(get_hidden_states(output).float().square().mean(dim=-1).sqrt().flatten())
