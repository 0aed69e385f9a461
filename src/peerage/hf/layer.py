"""The module that a graft adds to a model, and its configuration."""

import dataclasses
import json
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from peerage.hf.sites import Site
from peerage.layers import NgramExperts
from peerage.layers.activations import ACTIVATIONS
from peerage.layers.base import RoutedLayer
from peerage.layers.peer import QuerySource
from peerage.layers.subject_experts import SubjectExperts
from peerage.layers.subject_router import SubjectRouterShape
from peerage.models.ffn import build_product_key_layer
from peerage.ops.packing import PACKINGS
from peerage.tables import QuantizedTable, replace_tables


@dataclass(frozen=True)
class GraftConfig:
    """The arguments of `graft`, as a model's config and `graft.json` store them."""

    sites: tuple[Site, ...]
    dim: int
    layer: Literal["peer", "pkm", "ngram", "subject"]
    num_experts: int
    heads: int
    num_experts_per_head: int
    dim_key: int
    activation: str
    query_norm: Literal["none", "batch"]
    # Format version 2 did not store these.
    replace: bool = False
    freeze_base: bool = True
    share_tables: bool = False
    orders: tuple[int, ...] = (1, 2, 3)
    query_source: QuerySource = "hidden"
    query_order: int = 2
    # Copied from the base's config if routing reads tokens, so that later changes there do not affect it.
    vocab_size: int | None = None
    separator_token_ids: tuple[int, ...] = ()
    subjects: SubjectRouterShape | None = None  # Only `finetune` creates a graft with `layer="subject"`.

    def __post_init__(self) -> None:
        # JSON stores tuples as lists.
        object.__setattr__(self, "sites", tuple((first, last) for first, last in self.sites))
        object.__setattr__(self, "orders", tuple(self.orders))
        object.__setattr__(self, "separator_token_ids", tuple(self.separator_token_ids))
        if isinstance(self.subjects, dict):
            object.__setattr__(self, "subjects", SubjectRouterShape(**self.subjects))
        if self.layer not in (("subject",) if self.subjects else ("peer", "pkm", "ngram")):
            raise ValueError(f"layer={self.layer!r} must be 'peer', 'pkm' or 'ngram'")
        if self.query_source != "hidden" and self.layer != "peer":
            raise ValueError(f"query_source={self.query_source!r} requires layer='peer', not {self.layer!r}")
        if self.subjects is None and self.activation not in ACTIVATIONS:
            raise ValueError(f"activation={self.activation!r} must be one of {', '.join(ACTIVATIONS)}")

    @property
    def reads_tokens(self) -> bool:
        return self.layer in ("ngram", "subject") or self.query_source != "hidden"

    @property
    def experts_per_token(self) -> int:
        return len(self.orders) if self.layer == "ngram" else self.heads * self.num_experts_per_head

    def to_dict(self) -> dict[str, Any]:
        return json.loads(json.dumps(dataclasses.asdict(self), default=operator.index))


class Graft(nn.Module):
    """A layer of experts whose output starts at zero. `gain` is the typical RMS of the FFN's output."""

    experts: RoutedLayer
    gain: Tensor

    def __init__(
        self,
        config: GraftConfig,
        index: int,
        device: torch.device | str,
        dtype: torch.dtype,
        table_dtype: torch.dtype | None = None,
        share_tables_with: "Graft | None" = None,
    ) -> None:
        super().__init__()
        owner = None if share_tables_with is None else share_tables_with.experts
        self.experts = _build_layer(config, index, owner, device=device, dtype=dtype, table_dtype=table_dtype)
        for table in self.experts.output_tables:
            table.std = 0.0  # `reset_parameters` then gives zeros too.
            table.weight.detach().zero_()
        self.register_buffer("gain", torch.ones((), device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        """Reset the gain. As on any module that FSDP initializes, the submodules reset their own weights."""
        self.gain.fill_(1)

    def is_trained(self) -> bool:
        """Return whether the output may be nonzero. An offloaded table counts as trained."""
        return any(table.weight.is_meta or table.weight.any() for table in self.experts.output_tables)

    def forward(self, x: Tensor, mask: Tensor | None = None, token_windows: Tensor | None = None) -> Tensor:
        """`token_windows`, `[..., token_context]`, has the IDs that each token of `x` may read."""
        if token_windows is None:
            return self.gain * self.experts(x, mask=mask)
        # Each token is a sequence of length 1, because packed sequences have no separator between them.
        mask = None if mask is None else mask[..., None]
        return self.gain * self.experts(x.unsqueeze(-2), token_ids=token_windows, mask=mask).squeeze(-2)


def _build_layer(
    config: GraftConfig, index: int, table_owner: RoutedLayer | None, **options: Any
) -> RoutedLayer:
    """Build the experts for the site `config.sites[index]`."""
    options["num_experts"] = config.num_experts
    if config.subjects is not None:
        return SubjectExperts(config.dim, config.subjects, **options)
    options |= {"pre_rmsnorm": True, "share_tables_with": table_owner}
    if config.layer != "pkm":
        options["activation"] = ACTIVATIONS[config.activation]
    if config.layer == "ngram":
        return NgramExperts(config.dim, orders=config.orders, seed=index, **options)
    names = ["heads", "num_experts_per_head", "dim_key", "query_norm"]
    if config.layer == "peer":
        names += "query_source", "query_order", "vocab_size"
    options |= {name: getattr(config, name) for name in names}
    return build_product_key_layer(config.layer, config.dim, **options)


def build_grafts(
    config: GraftConfig,
    devices_and_dtypes: Sequence[tuple[torch.device | str, torch.dtype]],
    table_dtype: torch.dtype | None = None,
) -> nn.ModuleList:
    """Build a graft for each `(device, dtype)`. A packed `table_dtype` gives empty quantized tables."""
    packing = None if table_dtype is None else PACKINGS.get(table_dtype)
    grafts: list[Graft] = []
    for index, (device, dtype) in enumerate(devices_and_dtypes):
        owner = grafts[0] if config.share_tables and grafts else None
        grafts.append(Graft(config, index, device, dtype, None if packing else table_dtype, owner))
    if packing is None:
        return nn.ModuleList(grafts)
    return replace_tables(nn.ModuleList(grafts), lambda table: QuantizedTable.empty_like(table, packing))


def build_meta_grafts(config: GraftConfig) -> nn.ModuleList:
    return build_grafts(config, [("meta", torch.float32)] * len(config.sites))
