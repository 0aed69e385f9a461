"""The module and optimizers of each implementation, and the inputs and training step that they share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer, SparseAdam

from peerage.bench.baselines import UnsupportedCaseError, build_baseline
from peerage.bench.case import Case, ImplementationName
from peerage.bench.pytorch_peer import PyTorchPEER
from peerage.layers import PEER, PK, PKM, PEERLora, PKAttention
from peerage.layers.base import ProductKeyLayer
from peerage.layers.linear import Linear
from peerage.optim import RowAdamW
from peerage.tables import split_parameters
from peerage.utils.devices import get_free_memory

_LR = 1e-4
_SKEWED_VOCAB_SIZE = 1024
_SKEWED_NOISE_STD = 0.3


class Implementation(NamedTuple):
    module: nn.Module
    create_optimizers: Callable[[], list[Optimizer]]
    table_copy_count: int = 1  # Tensors of a table's size, per table, that a training step holds.


def build_layer(case: Case, device: torch.device | str) -> ProductKeyLayer:
    """Build the peerage layer. The seed is fixed, so that every process gets the same weights."""
    torch.manual_seed(0)
    options: dict[str, Any] = {"heads": case.heads, "dim_key": case.dim_key}
    options |= {"device": device, "dtype": getattr(torch, case.dtype)}
    if case.keys == "plain":
        options |= {"share_keys": False, "normalize_keys": False}
    if case.layer == "pk":
        num_keys = round(case.num_experts**0.5)
        if num_keys**2 != case.num_experts:
            raise ValueError(
                f"--num-experts {case.num_experts} must be a perfect square for --layer pk, "
                f"such as {num_keys**2}"
            )
        return PK(case.dim, num_keys=num_keys, final_topk=case.k, **options)
    options["non_competing_scores"] = case.k == 1
    if case.layer == "pkm":
        return PKM(case.dim, num_values=case.num_experts, topk=case.k, **options)
    options["pre_rmsnorm"] = True
    if case.layer == "attention":
        return PKAttention(case.dim, num_key_values=case.num_experts, key_value_pk_topk=case.k, **options)
    layer_class = PEER if case.layer == "peer" else PEERLora
    return layer_class(case.dim, num_experts=case.num_experts, num_experts_per_head=case.k, **options)


def count_table_bytes(case: Case) -> int:
    return sum(table.nbytes for table in split_parameters(build_layer(case, "meta"))[0])


def build_implementation(name: ImplementationName, case: Case, device: torch.device) -> Implementation:
    if name in ("dense", "dense-tuned"):
        linear = nn.Linear if name == "dense" else Linear
        ffn = nn.Sequential(linear(case.dim, 4 * case.dim), nn.GELU(), linear(4 * case.dim, case.dim))
        ffn.to(device, getattr(torch, case.dtype))
        return Implementation(ffn, lambda: [AdamW(ffn.parameters(), _LR, fused=True)], table_copy_count=0)

    if (table_bytes := count_table_bytes(case)) > (free_bytes := get_free_memory(device)):
        raise MemoryError(
            f"the tables need {table_bytes / 2**30:,.1f} GiB, but only {free_bytes / 2**30:,.1f} GiB are "
            "free: lower --num-experts or --dim"
        )
    return build_implementation_from_layer(name, case, build_layer(case, device))


def build_implementation_from_layer(
    name: ImplementationName, case: Case, layer: ProductKeyLayer
) -> Implementation:
    """Build an implementation that computes the same function as `layer` and shares its tables."""
    if name in ("peerage", "compiled"):
        module: Any = layer if name == "peerage" else torch.compile(layer, fullgraph=True, dynamic=False)
        return Implementation(module, lambda: [RowAdamW(layer.parameters(), _LR)])
    if name == "pytorch":
        if not isinstance(layer, PEER):
            raise UnsupportedCaseError("supports only --layer peer")
        peer = PyTorchPEER(layer)
        tables, dense_parameters = [peer.down, peer.up], [peer.norm_weight, peer.query, peer.keys]
        return Implementation(
            peer,
            lambda: [SparseAdam(tables, _LR), AdamW(dense_parameters, _LR, fused=True)],
            table_copy_count=3,
        )
    baseline = build_baseline(layer, case)
    if name == "peer-pytorch-compiled":
        baseline.compile(dynamic=False)
    return Implementation(
        baseline, lambda: [AdamW(baseline.parameters(), _LR, fused=True)], table_copy_count=4
    )


def sample_input(case: Case, shape: Sequence[int], device: torch.device) -> Tensor:
    """Return Gaussian noise, or with `case.skewed`, noisy embeddings of a fixed vocabulary."""
    x = torch.randn(*shape, device=device)
    if case.skewed:  # Zipf's law: a token's frequency is proportional to 1 / rank.
        token_ids = (_SKEWED_VOCAB_SIZE ** torch.rand(*shape[:-1], device=device)).long() - 1
        x = _get_embeddings(case.dim, device)[token_ids] + _SKEWED_NOISE_STD * x
    return x.to(getattr(torch, case.dtype))


@functools.cache
def _get_embeddings(dim: int, device: torch.device) -> Tensor:
    return torch.randn(_SKEWED_VOCAB_SIZE, dim, generator=torch.Generator().manual_seed(0)).to(device)


def create_training_step(implementation: Implementation) -> Callable[[Tensor, Tensor], None]:
    """Return a function `(x, output_grad)` that runs forward, backward and the optimizer step."""
    optimizers = implementation.create_optimizers()

    def run_step(x: Tensor, output_grad: Tensor) -> None:
        get_output(implementation.module(x.requires_grad_())).backward(output_grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return run_step


def get_output(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Return a layer's output, or PK's scores."""
    return result[0] if isinstance(result, tuple) else result
