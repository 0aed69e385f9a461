"""Construction of a model and its optimizer from a `TrainConfig`."""

import zlib
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from peerage.data.tokenizer import Tokenizer
from peerage.layers.activations import ACTIVATIONS
from peerage.models import LanguageModel, Transformer
from peerage.models.text_generation import TextGenerator
from peerage.optim import RowAdamW, create_optimizer
from peerage.runs.config import TrainConfig
from peerage.tables import offload_tables


class TextModel(LanguageModel, TextGenerator):
    """A `LanguageModel` with its `tokenizer` and the `config` that it was built from."""

    config: TrainConfig

    def __init__(self, config: TrainConfig, tokenizer: Tokenizer) -> None:
        super().__init__(
            build_transformer(config),
            vocab_size=tokenizer.vocab_size,
            max_len=config.context,
            eos_token=tokenizer.eos_token_id,
        )
        self.config, self.tokenizer = config, tokenizer


def _get_ffn_options(config: TrainConfig) -> dict[str, Any]:
    if config.ffn in ("dense", "moe"):
        return {"num_experts": config.moe_experts} if config.ffn == "moe" else {}
    options = {"num_experts": config.num_experts, "table_dtype": getattr(torch, config.table_dtype)}
    activation = None if config.ffn == "ngram-embedding" else ACTIVATIONS[config.activation]
    if config.ffn.startswith("ngram"):
        return options | {"orders": config.ngram_orders, "activation": activation}
    options |= {
        "heads": config.expert_heads,
        "num_experts_per_head": config.experts_per_head,
        "dim_key": config.dim_key,
        "query_norm": config.query_norm,
        "router_lr_scale": config.router_lr_scale,
    }
    if config.ffn == "peer":
        options |= {
            "activation": activation,
            "query_source": config.query_source,
            "vocab_size": config.vocab_size,
        }
    return options


def build_transformer(config: TrainConfig) -> Transformer:
    return Transformer(
        config.model_size,
        num_heads=config.num_heads,
        num_layers=config.num_layers,
        attn_size=config.attn_size,
        widening_factor=config.widening_factor,
        ffn=config.ffn.removesuffix("-embedding"),
        ffn_blocks=config.expert_blocks,
        placement="beside" if config.keeps_dense_ffn else "replace",
        share_tables=config.has_shared_tables,
        backbone=config.backbone,
        rotary=config.positions == "rotary",
        shift_keys=config.shift_keys,
        **_get_ffn_options(config),
    )


def build_seeded_model(
    config: TrainConfig,
    tokenizer: Tokenizer,
    device: torch.device | str = "cpu",
    mesh: DeviceMesh | None = None,
) -> TextModel:
    """Return a newly initialized model, sharded over `mesh` if it is given.

    A weight's values depend on `config.seed` and its module's name, not on other layers or on the sharding.
    """
    with torch.device("meta"):
        model = TextModel(config, tokenizer)
    if mesh is not None:
        from peerage.distributed.table import shard  # DTensor is slow to import.

        shard(model, mesh)
    if config.offload_tables:
        offload_tables(model)
    for name, module in model.to_empty(device=device).named_modules():
        if any(True for _ in module.parameters(recurse=False)):
            torch.manual_seed(zlib.crc32(f"{config.seed} {name}".encode()))
            module.reset_parameters()
    return model


def build_optimizer(model: nn.Module, config: TrainConfig) -> RowAdamW:
    return create_optimizer(
        model,
        config.lr,
        muon=config.optimizer == "muon",
        muon_lr=config.muon_lr_scale * config.lr,
        table_lr=config.table_lr,
        output_lr_scale=config.resolved_output_lr_scale,
        betas=(0.8 if config.optimizer == "muon" else 0.9, 0.95),
        weight_decay=config.weight_decay,
        seed=config.seed,
    )
