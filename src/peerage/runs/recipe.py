"""The options that define a model and its optimizer. Each field defines a command-line flag."""

from dataclasses import dataclass
from typing import Literal

from peerage.utils.hyperparameters import MUON_LR_RATIO
from peerage.utils.options import MAX_DIMENSION, MAX_EXPERTS, check_options, check_product, define_option

FFNType = Literal["peer", "lora", "pkm", "ngram", "ngram-embedding", "moe", "dense"]

MAX_COEFFICIENT = 1e30  # PyTorch raises an error for a scalar that overflows float32.

# Wider models train on far more tokens than replacing their dense FFNs has been measured for.
_MAX_REPLACED_MODEL_SIZE = 256

PRODUCT_KEY_OPTIONS = {
    "expert_heads",
    "experts_per_head",
    "dim_key",
    "router_lr_scale",
    "query_norm",
    "query_source",
}
_ROUTER_OPTIONS = PRODUCT_KEY_OPTIONS | {"num_experts"}
_MOE_OPTIONS = {"moe_experts", "moe_balance"}
# The fields whose product is the element count of a weight.
_WEIGHT_SHAPES = (
    ("model_size", "num_heads", "attn_size"),
    ("model_size", "model_size", "widening_factor"),
    ("model_size", "model_size", "widening_factor", "moe_experts"),
    ("model_size", "num_experts"),
    ("model_size", "expert_heads", "dim_key"),
)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The architecture and the learning rates. The defaults are those of the `laptop` preset."""

    backbone: Literal["modern", "haiku"] = define_option(
        "modern",
        "modern: RMSNorm, QK-norm, squared ReLU and zero-initialized outputs; haiku: LayerNorm and GELU",
    )
    model_size: int = define_option(128, "hidden size of the transformer", minimum=1, maximum=MAX_DIMENSION)
    num_layers: int = define_option(4, "number of transformer blocks", minimum=1, maximum=2**16)
    num_heads: int = define_option(4, "number of attention heads per block", minimum=1, maximum=MAX_DIMENSION)
    attn_size: int = define_option(32, "dimension of each attention head", minimum=1, maximum=MAX_DIMENSION)
    widening_factor: int = define_option(
        4, "intermediate size of a dense FFN, as a multiple of --model-size", minimum=1, maximum=MAX_DIMENSION
    )
    context: int = define_option(128, "sequence length in tokens", minimum=1, maximum=MAX_DIMENSION)
    positions: Literal["rotary", "learned"] = define_option(
        "rotary", "position embedding type: RoPE, or learned embeddings as in the Haiku transformer"
    )
    shift_keys: bool = define_option(
        True, "use the previous token's attention key for each token, in half of the attention heads"
    )

    ffn: FFNType = define_option(
        "ngram",
        "feed-forward layer type of the blocks in --ffn-blocks; a product-key flag alone selects peer",
    )
    ffn_blocks: tuple[int, ...] = define_option(
        (),
        "zero-based indices of the blocks that use --ffn "
        "(default: num_layers // 2, and more for layers that route on tokens)",
    )
    placement: Literal["auto", "beside", "replace"] = define_option(
        "auto",
        "add the --ffn layers beside the dense FFNs of their blocks, or replace those; "
        f"auto selects beside for layers that route on tokens above --model-size {_MAX_REPLACED_MODEL_SIZE}",
    )
    share_tables: bool | None = define_option(
        None,
        "share one set of expert tables among the blocks in --ffn-blocks "
        "(default: for layers that route on tokens)",
    )
    num_experts: int = define_option(
        1_048_576, "number of experts in each set of tables", minimum=1, maximum=MAX_EXPERTS
    )
    ngram_orders: tuple[int, ...] = define_option(
        (1, 2, 3),
        "n-gram lengths for --ffn ngram; a token selects one expert for each",
        minimum=1,
        maximum=64,
    )
    query_source: Literal["hidden", "tokens", "both"] = define_option(
        "hidden", "input of the router for --ffn peer: the hidden state, the last two tokens, or their sum"
    )
    expert_heads: int = define_option(
        4, "number of router heads in each peer, lora or pkm layer", minimum=1, maximum=MAX_DIMENSION
    )
    experts_per_head: int = define_option(
        16,
        "number of experts that each router head selects per token (top-k)",
        minimum=2,
        maximum=MAX_DIMENSION,
    )
    dim_key: int = define_option(
        32, "dimension of each sub-key of the product-key router", minimum=1, maximum=MAX_DIMENSION
    )
    activation: Literal["tilt", "gelu"] = define_option(
        "tilt",
        "activation function of the peer and ngram experts: tilt is 1 + h / 4; the PEER paper uses gelu",
    )
    query_norm: Literal["none", "batch"] = define_option(
        "none", "normalization of the router's queries; the PEER paper uses batch (BatchNorm)"
    )
    router_lr_scale: float = define_option(
        0.0625, "learning rate of the router, as a multiple of --lr", minimum=1e-6, maximum=MAX_COEFFICIENT
    )
    table_dtype: Literal["float32", "bfloat16"] = define_option(
        "float32", "dtype of the expert tables; bfloat16 halves their memory"
    )
    moe_experts: int = define_option(
        32, "number of MLP experts for --ffn moe, which uses top-2 routing", minimum=2, maximum=MAX_DIMENSION
    )
    moe_balance: float = define_option(
        0.01, "coefficient of the load-balancing loss for --ffn moe", minimum=0, maximum=MAX_COEFFICIENT
    )

    optimizer: Literal["muon", "adamw"] = define_option(
        "muon", "optimizer of the hidden matrices; embeddings, routers and the output head always use AdamW"
    )
    lr: float = define_option(6e-3, "peak learning rate of AdamW", minimum=0, maximum=MAX_COEFFICIENT)
    muon_lr_scale: float = define_option(
        MUON_LR_RATIO, "learning rate of Muon, as a multiple of --lr", minimum=0, maximum=1e6
    )
    table_lr: float | None = define_option(
        None,
        "learning rate of the expert tables (default: twice --lr)",
        minimum=0,
        maximum=MAX_COEFFICIENT,
    )
    output_lr_scale: float | None = define_option(
        None,
        "learning rate of the experts' output vectors, as a multiple of --table-lr "
        "(default: 25 for layers that route on tokens, 8 for the others, and 1 with --backbone haiku)",
        minimum=0,
        maximum=1e6,
    )
    weight_decay: float = define_option(
        0.0,
        "weight decay of the weight matrices, excluding the expert tables",
        minimum=0,
        maximum=MAX_COEFFICIENT,
    )

    def __post_init__(self) -> None:
        unused = {"dense": _ROUTER_OPTIONS | _MOE_OPTIONS, "moe": _ROUTER_OPTIONS}.get(self.ffn, _MOE_OPTIONS)
        if self.ffn.startswith("ngram"):
            unused = unused | PRODUCT_KEY_OPTIONS
        check_options(self, unused=unused)
        for names in filter(unused.isdisjoint, _WEIGHT_SHAPES):
            check_product(self, names)
        for index in self.ffn_blocks:
            if not 0 <= index < self.num_layers:
                raise ValueError(
                    f"--ffn-blocks {index} must be from 0 to {self.num_layers - 1}, "
                    f"because --num-layers is {self.num_layers}"
                )

    @property
    def routes_on_tokens(self) -> bool:
        return self.ffn.startswith("ngram") or (self.ffn == "peer" and self.query_source != "hidden")

    # The defaults that these properties resolve are part of the stored format.

    @property
    def keeps_dense_ffn(self) -> bool:
        if self.placement == "auto":
            return self.routes_on_tokens and self.model_size > _MAX_REPLACED_MODEL_SIZE
        return self.placement == "beside"

    @property
    def expert_blocks(self) -> list[int]:
        """The indices of the blocks whose FFN is not dense."""
        if self.ffn == "dense":
            return []
        if self.ffn_blocks:
            return sorted(set(self.ffn_blocks))
        if not self.routes_on_tokens:
            return [self.num_layers // 2]
        if self.keeps_dense_ffn:
            return sorted({0, self.num_layers // 2})
        return [index for index in range(self.num_layers) if index % 4 != 2]

    @property
    def has_shared_tables(self) -> bool:
        return self.routes_on_tokens if self.share_tables is None else self.share_tables

    @property
    def resolved_output_lr_scale(self) -> float:
        if self.output_lr_scale is not None:
            return self.output_lr_scale
        if self.backbone == "haiku":  # Its embeddings are not normalized, so its residual stream is small.
            return 1.0
        return 25.0 if self.routes_on_tokens else 8.0
