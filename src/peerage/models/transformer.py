"""The stack of transformer blocks."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from peerage.layers import NgramExperts
from peerage.layers.base import RoutedLayer
from peerage.layers.inputs import check_input, to_boolean_mask
from peerage.layers.modules import reset_children
from peerage.layers.settings import ModuleWithSettings, Settings
from peerage.layers.token_windows import NO_TOKEN, check_token_ids
from peerage.models.attention import RotaryEmbedding, SelfAttention, compute_rotary_embedding
from peerage.models.backbone import Backbone, BackboneName, create_backbone, normalize_rms
from peerage.models.cache import BlockCache, compute_positions
from peerage.models.ffn import MLP, PRODUCT_KEY_LAYERS, build_product_key_layer
from peerage.models.moe import MoE
from peerage.utils.arguments import ArgumentError, check_counts

_FFN_TYPES = *PRODUCT_KEY_LAYERS, "ngram", "moe", "dense"


class Block(nn.Module):
    """Attention and an FFN. `experts` is an optional second FFN with the same input."""

    experts: nn.Module | None

    def __init__(
        self, dim: int, attention: SelfAttention, ffn: nn.Module, backbone: Backbone, **factory_kwargs: Any
    ) -> None:
        super().__init__()
        self.attention_norm, self.attention = backbone.build_norm(dim, **factory_kwargs), attention
        self.ffn_norm, self.ffn = backbone.build_norm(dim, **factory_kwargs), ffn
        self.experts, self.token_context = None, 0

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None,
        rotary_embedding: RotaryEmbedding | None,
        cache: BlockCache | None,
        token_ids: Tensor | None = None,
    ) -> Tensor:
        routing_inputs = {}
        if self.token_context:
            token_ids = check_token_ids(token_ids, x)
            token_ids = token_ids if mask is None else token_ids.where(mask, NO_TOKEN)
            if cache is not None:
                token_ids = cache.extend_token_ids(token_ids, self.token_context - 1)
            routing_inputs["token_ids"] = token_ids
        x = x + self.attention(self.attention_norm(x), mask, rotary_embedding, cache)
        hidden = self.ffn_norm(x)
        if self.experts is None:
            return x + self.ffn(hidden, mask=mask, **routing_inputs)
        return x + self.ffn(hidden) + self.experts(hidden, mask=mask, **routing_inputs)


class Transformer(ModuleWithSettings):
    """A causal pre-norm transformer in which selected blocks use an expert layer as their FFN.

    ```python
    transformer = Transformer(256, num_heads=4, num_layers=6, attn_size=64, num_experts=65_536)
    hidden_states = transformer(embeddings)      # [batch, length, 256]
    haiku_baseline = Transformer(256, num_heads=4, num_layers=6, attn_size=64, ffn="dense")
    ```

    Args:
        model_size: The hidden size.
        num_heads: The number of attention heads.
        num_layers: The number of blocks.
        attn_size: The size of each attention head.
        widening_factor: The ratio of a dense FFN's intermediate size to `model_size`.
        ffn: The FFN type of the blocks in `ffn_blocks`: "peer", "lora", "pkm", "ngram", "moe" or "dense".
        ffn_blocks: The zero-based indices of the blocks that use `ffn` (default: `[num_layers // 2]`). All
            other blocks use a dense FFN.
        placement: Whether the `ffn` layers "replace" the dense FFNs of their blocks, or run "beside" them.
        share_tables: Whether the blocks in `ffn_blocks` share one set of tables.
        backbone: "haiku" has LayerNorm, GELU and biases. "modern" has RMSNorm, squared ReLU, normalized
            embeddings, queries and keys, zero-initialized outputs, and no biases.
        rotary: Whether attention uses rotary position embeddings. A `LanguageModel` then adds no learned
            position embeddings.
        shift_keys: Whether half of the attention heads use the previous token's key for each token.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        **ffn_options: Arguments for the `ffn` layer, such as `num_experts` and `heads`.

    Shape:
        embeddings: `[batch, length, model_size]`.
        mask: `[batch, length]`.
        token_ids: `[batch, length]`.
        output: `[batch, length, model_size]`.
    """

    def __init__(
        self,
        model_size: int,
        *,
        num_heads: int,
        num_layers: int,
        attn_size: int,
        widening_factor: int = 4,
        ffn: str = "peer",
        ffn_blocks: Sequence[int] | None = None,
        placement: Literal["replace", "beside"] = "replace",
        share_tables: bool = False,
        backbone: BackboneName = "haiku",
        rotary: bool = False,
        shift_keys: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **ffn_options: Any,
    ) -> None:
        super().__init__()
        check_counts(model_size=model_size, num_heads=num_heads, num_layers=num_layers)
        check_counts(attn_size=attn_size, widening_factor=widening_factor)
        if ffn not in _FFN_TYPES:
            raise ValueError(f"{ffn=} must be one of {', '.join(_FFN_TYPES)}")
        if placement not in ("replace", "beside"):
            raise ValueError(f"{placement=} must be 'replace' or 'beside'")
        if ffn == "dense" and ffn_options:
            raise TypeError(f"unexpected arguments for ffn='dense': {', '.join(ffn_options)}")
        ffn_indices = [num_layers // 2] if ffn_blocks is None else sorted(set(ffn_blocks))
        if not all(0 <= index < num_layers for index in ffn_indices):
            raise ValueError(f"{ffn_blocks=} must be from 0 to {num_layers - 1} for {num_layers=}")
        if rotary and attn_size % 2:
            raise ArgumentError("{attn_size} must be even for rotary positions", attn_size=attn_size)
        self.model_size, self.attn_size, self.rotary = model_size, attn_size, rotary
        self.num_heads, self.shift_keys = num_heads, shift_keys

        # The dense model is initialized first, so that a seed gives the same backbone for every `ffn`.
        factory_kwargs: dict[str, Any] = {"device": device, "dtype": dtype}
        self.backbone = parts = create_backbone(backbone, num_layers)
        intermediate_size = widening_factor * model_size
        blocks = []
        for _ in range(num_layers):
            attention = SelfAttention(model_size, num_heads, attn_size, parts, shift_keys, **factory_kwargs)
            mlp = MLP(model_size, intermediate_size, parts, **factory_kwargs)
            blocks.append(Block(model_size, attention, mlp, parts, **factory_kwargs))
        self.blocks, self.norm = nn.ModuleList(blocks), parts.build_norm(model_size, **factory_kwargs)

        options = factory_kwargs | ffn_options
        for index in [] if ffn == "dense" else ffn_indices:
            layer: nn.Module
            if ffn == "moe":
                layer = MoE(model_size, intermediate_size, parts, **options)
            elif ffn == "ngram":
                layer = NgramExperts(model_size, **options | {"seed": options.get("seed", 0) + index})
            else:
                layer = build_product_key_layer(ffn, model_size, **options)
            setattr(blocks[index], "ffn" if placement == "replace" else "experts", layer)
            if isinstance(layer, RoutedLayer):
                blocks[index].token_context = layer.token_context
                for table in layer.output_tables if parts.output_gain == 0 else ():
                    if table.std != 0:  # A shared table is zeroed only once.
                        table.std = 0
                        table.reset_parameters()
                if share_tables:
                    options.setdefault("share_tables_with", layer)
        self.token_context = max(block.token_context for block in blocks)
        self.reads_tokens = self.token_context > 0

    def get_settings(self) -> Settings:
        return {name: getattr(self, name) for name in ("num_heads", "attn_size", "rotary", "shift_keys")}

    def reset_parameters(self) -> None:
        reset_children(self)

    def create_cache(self) -> list[BlockCache]:
        """Return an empty key-value cache per block, to pass to `forward`."""
        return [BlockCache() for _ in self.blocks]

    def prepare_embeddings(self, embeddings: Tensor, mask: Tensor | None) -> Tensor:
        """Return the input of the first block, which is 0 where the boolean `mask` is false."""
        x = embeddings if mask is None else embeddings.where(mask[..., None], 0)
        return normalize_rms(x) if self.backbone.normalize_embeddings else x

    def forward(
        self,
        embeddings: Tensor,
        mask: Tensor | None = None,
        *,
        cache: list[BlockCache] | None = None,
        token_ids: Tensor | None = None,
    ) -> Tensor:
        """Map `[batch, length, model_size]` to the same shape. `mask` is false at padding.

        A token-routed `ffn` requires the `token_ids` of `embeddings`, with -1 at document separators.
        """
        check_input(embeddings, self.norm.weight[None])
        if embeddings.dim() != 3:
            raise ValueError(
                f"embeddings has shape {list(embeddings.shape)}, expected [batch, length, model_size]"
            )
        mask = to_boolean_mask("mask", mask, embeddings.shape[:2], embeddings.device)
        x = self.prepare_embeddings(embeddings, mask)
        rotary_embedding = None
        if self.rotary:
            positions = compute_positions(cache, x.shape[1], x.device)
            rotary_embedding = compute_rotary_embedding(positions, self.attn_size, x.dtype)
        for index, block in enumerate(self.blocks):
            x = block(x, mask, rotary_embedding, cache[index] if cache else None, token_ids)
        return self.norm(x)
