"""Product-key retrieval."""

import math
from typing import Literal, NamedTuple, TypedDict

import torch
from torch import Tensor, nn

from peerage import ops
from peerage.layers.decoding import can_decode, get_plain_weight
from peerage.layers.factoring import factorize_evenly
from peerage.layers.inputs import check_input, to_boolean_mask
from peerage.layers.key_cache import KeyCache
from peerage.layers.key_normalization import normalize_keys
from peerage.layers.linear import QueryProjection
from peerage.layers.modules import is_cpu_parameter, reset_children
from peerage.layers.norms import QueryBatchNorm
from peerage.layers.settings import ModuleWithSettings, Settings
from peerage.layers.token_chunks import map_token_chunks
from peerage.ops.fused import RouterWeights, run_fused
from peerage.utils.arguments import ArgumentError, check_counts

_KEY_STD = 0.02


class Route(NamedTuple):
    """The selected experts, grouped by head and by descending score. All fields are `[..., heads * k]`."""

    experts: Tensor
    scores: Tensor
    gates: Tensor


class RouterOptions(TypedDict, total=False):
    """The keyword arguments that every layer passes to its `Router`."""

    dim_key: int | None
    product_key_topk: int | None
    share_keys: bool
    normalize_keys: bool
    query_norm: Literal["none", "batch"]
    router_lr_scale: float


class BaseRouter(ModuleWithSettings):
    """A module that returns a `Route`: each of `heads` heads selects `k` of `num_experts` experts."""

    heads: int
    k: int
    num_experts: int
    num_rows: int  # The number of distinct expert indices over all heads.


class Router(BaseRouter):
    """Finds each head's exact top-k experts by product-key retrieval, without scoring every expert.

    ```python
    route = Router(512)(x)            # x: [..., 512]
    route.experts, route.gates        # both [..., 8 * 16]
    ```

    Args:
        dim: The size of the last dimension of the input.
        heads: The number of heads, each of which has a separate query.
        num_experts: The number of experts. It must be a product of `product_keys` near-equal factors.
        num_experts_per_head: The number of experts, k, that each head selects per token.
        dim_key: The size of a sub-query and a sub-key (default: `dim // 2`).
        product_keys: The number of sub-key sets. An expert's key consists of one sub-key from each set.
        product_key_topk: The maximum number of candidates from each sub-key set (default: k). Below k,
            retrieval is approximate.
        separate_embed_per_head: Whether the expert indices of head `h` are offset by `h * num_experts`.
        non_competing_scores: Whether the gates are `relu(score)` instead of a softmax within each head.
        share_keys: Whether all heads use the same sub-keys.
        normalize_keys: Whether to center each sub-key set and scale each sub-key to unit L2 norm.
        query_norm: "batch" applies batch norm to the queries, and "none" applies no normalization.
        router_lr_scale: The router's effective learning rate under an Adam-style optimizer, relative to
            that of other parameters.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Shape:
        x: `[..., dim]`.
        mask: `[...]`.
        output: A named tuple `(experts, scores, gates)`, all `[..., heads * num_experts_per_head]`.
    """

    def __init__(
        self,
        dim: int,
        *,
        heads: int = 8,
        num_experts: int = 1_000_000,
        num_experts_per_head: int = 16,
        dim_key: int | None = None,
        product_keys: int = 2,
        product_key_topk: int | None = None,
        separate_embed_per_head: bool = False,
        non_competing_scores: bool = False,
        share_keys: bool = True,
        normalize_keys: bool = True,
        query_norm: Literal["none", "batch"] = "none",
        router_lr_scale: float = 0.125,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        k = num_experts_per_head
        check_counts(
            dim=dim, heads=heads, product_keys=product_keys, num_experts=num_experts, num_experts_per_head=k
        )
        dim_key = max(dim // 2, 1) if dim_key is None else dim_key
        candidates = k if product_key_topk is None else product_key_topk
        check_counts(dim_key=dim_key, product_key_topk=candidates)
        if num_experts * heads >= 2**63:
            raise ArgumentError("{num_experts} overflows 64-bit expert indices", num_experts=num_experts)
        if k > num_experts:
            raise ArgumentError(
                "{num_experts_per_head} exceeds {num_experts}",
                num_experts_per_head=k,
                num_experts=num_experts,
            )
        self.sizes = factorize_evenly(num_experts, product_keys)
        if k > (reachable_count := math.prod(min(size, candidates) for size in self.sizes)):
            raise ArgumentError(
                f"{{num_experts_per_head}} exceeds the {reachable_count} candidates that "
                "{product_key_topk} allows",
                num_experts_per_head=k,
                product_key_topk=product_key_topk,
            )
        if k == 1 and not non_competing_scores:
            raise ArgumentError(
                "a softmax over {num_experts_per_head} is always 1, so the router would get no gradient: "
                "increase it, or pass non_competing_scores=True",
                num_experts_per_head=k,
            )
        if query_norm not in ("none", "batch"):
            raise ValueError(f"{query_norm=} must be 'none' or 'batch'")
        if not 0 < router_lr_scale < math.inf:
            raise ValueError(f"{router_lr_scale=} must be positive and finite")

        self.heads, self.k, self.candidates = heads, k, candidates
        self.dim, self.dim_key, self.num_experts = dim, dim_key, num_experts
        self.num_rows = num_experts * heads if separate_embed_per_head else num_experts
        self.non_competing_scores, self.normalize_keys = non_competing_scores, normalize_keys

        # Adam changes a weight by about `lr` regardless of its magnitude, so storing the weights scaled by
        # `1 / router_lr_scale` lowers their effective learning rate. `score_scale` cancels that factor for
        # the queries and for the keys, unless a normalization already does.
        self.lr_scale = router_lr_scale
        self.score_scale = router_lr_scale ** ((query_norm == "none") + (not normalize_keys))

        query_size = heads * product_keys * dim_key
        self.query = QueryProjection(dim, query_size, 1 / router_lr_scale, device, dtype)
        self.query_norm = (
            QueryBatchNorm(query_size, device=device, dtype=dtype) if query_norm == "batch" else None
        )
        key_heads = 1 if share_keys else heads
        self.keys = nn.Parameter(torch.empty(key_heads, sum(self.sizes), dim_key, device=device, dtype=dtype))
        self._key_cache = KeyCache()
        self._initialize_keys()

    def get_settings(self) -> Settings:
        return {
            "heads": self.heads,
            "num_experts": self.num_experts,
            "num_experts_per_head": self.k,
            "product_keys": len(self.sizes),
            "product_key_topk": self.candidates if self.candidates < self.k else None,
            "separate_embed_per_head": self.num_rows != self.num_experts,
            "non_competing_scores": self.non_competing_scores,
            "normalize_keys": self.normalize_keys,
            "query_norm": "none" if self.query_norm is None else "batch",
            "router_lr_scale": self.lr_scale,
        }

    def reset_parameters(self) -> None:
        reset_children(self)
        self._initialize_keys()

    def _initialize_keys(self) -> None:
        # On the meta device, `normal_` would spend a second importing PyTorch's compiler.
        if not self.keys.is_meta:
            nn.init.normal_(self.keys, std=_KEY_STD / self.lr_scale)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Route:
        """Route `x`, `[..., dim]`. Where `mask` is false, experts are -1, and scores and gates are 0."""
        if mask is None and (weights := self._get_fused_weights(x)) and (route := run_fused(x, weights)):
            return Route(*route)
        check_input(x, self.query.weight)
        if mask is not None:
            mask = to_boolean_mask("mask", mask, x.shape[:-1], x.device)
            x = x.where(mask[..., None], 0)

        scores, experts = self._retrieve_experts(x, mask)
        if self.score_scale != 1:
            scores = scores * self.score_scale
        gates = scores.relu() if self.non_competing_scores else scores.softmax(-1)
        if self.num_rows != self.num_experts:
            experts = experts + torch.arange(0, self.num_rows, self.num_experts, device=x.device)[:, None]

        shape, dtype = (*x.shape[:-1], self.heads * self.k), ops.get_activation_dtype(x)
        experts = experts.view(*shape)
        scores, gates = ops.cast(scores.view(*shape), dtype), ops.cast(gates.view(*shape), dtype)
        if mask is None:
            return Route(experts, scores, gates)
        is_token = mask[..., None]
        return Route(experts.where(is_token, -1), scores.where(is_token, 0), gates.where(is_token, 0))

    def _retrieve_experts(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
        """Return each head's top-k scores and expert indices, both `[tokens, heads, k]`."""
        # A GPU is fastest on 16-bit keys. The CPU kernels would only upcast them again.
        keys = (
            self.get_scoring_keys() if x.is_cpu else self.get_scoring_keys().to(ops.get_activation_dtype(x))
        )

        def select_experts(tokens: Tensor) -> tuple[Tensor, Tensor]:
            queries = self.query(tokens)
            if self.query_norm is not None:
                queries = self.query_norm(queries, None if mask is None else mask.reshape(-1))
            queries = queries.view(queries.shape[0], self.heads, len(self.sizes), self.dim_key)
            return ops.product_topk(queries, keys, self.sizes, self.k, self.candidates)

        if self.query_norm is not None:  # Batch norm needs the statistics of the whole batch.
            return select_experts(ops.flatten_tokens(x))
        return map_token_chunks(select_experts, ops.flatten_tokens(x), self.query)

    def get_scoring_keys(self) -> Tensor:
        """Return the sub-keys as they are scored: `[heads or 1, sum(sizes), dim_key]`."""
        return self._key_cache.get(self.keys, self._normalize_keys if self.normalize_keys else None)

    def _normalize_keys(self, keys: Tensor) -> Tensor:
        return normalize_keys(keys, self.sizes)

    def _get_fused_weights(self, x: Tensor) -> RouterWeights | None:
        """Return the arguments of the decoding fast path, or None if it does not apply to `x`."""
        if self.query_norm is not None or not can_decode(x, self.dim, self.heads * self.k):
            return None
        if (query := get_plain_weight(self.query, QueryProjection)) is None or not is_cpu_parameter(
            self.keys
        ):
            return None
        return RouterWeights(
            query,
            self.get_scoring_keys(),
            self.sizes,
            self.heads,
            self.k,
            self.candidates,
            float(self.score_scale),
            use_softmax=not self.non_competing_scores,
            rows_per_head=self.num_experts * (self.num_rows != self.num_experts),
        )

    def extra_repr(self) -> str:
        return f"heads={self.heads}, k={self.k}, sub_keys={self.sizes}, dim_key={self.dim_key}"
