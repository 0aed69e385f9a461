"""Memory and FLOP estimates for a training run, computed without allocating the model."""

import torch

from peerage.distributed.process_groups import get_local_world_size, resolve_shard_count
from peerage.layers.cost import compute_token_cost
from peerage.models.moe import MoE
from peerage.runs.config import TrainConfig
from peerage.runs.model import build_transformer
from peerage.tables import split_parameters
from peerage.utils.arguments import rename_arguments
from peerage.utils.collectives import get_world_size
from peerage.utils.devices import get_free_memory

# The flags that set the model's constructor arguments.
_ARGUMENT_FLAGS = {
    "num_experts": "--num-experts",
    "num_experts_per_head": "--experts-per-head",
    "attn_size": "--attn-size",
    "orders": "--ngram-orders",
}
_TABLE_ADVICE = "lower --num-experts or --model-size, or pass --table-dtype bfloat16"


def estimate_memory(config: TrainConfig, vocab_size: int) -> dict[str, int]:
    """Return the components of a process's peak memory in bytes, keyed by the advice for reducing each.

    Building the model on the meta device also validates `config`.
    """
    # Only one dense and one routed block are built, so the run time is independent of `num_layers`.
    with torch.device("meta"):
        transformer = build_transformer(config.replace(num_layers=2, ffn_blocks=(1,)))
    dense_block_numel, routed_block_numel, norm_numel = (
        sum(param.numel() for param in split_parameters(module)[1])
        for module in (*transformer.blocks, transformer.norm)
    )
    routed_block_count = len(config.expert_blocks)
    hidden_size = config.model_size
    parameter_count = (
        config.num_layers - routed_block_count
    ) * dense_block_numel + routed_block_count * routed_block_numel
    parameter_count += norm_numel + 2 * vocab_size * hidden_size

    # A table has 8 bytes of optimizer state and 4 bytes of routing statistics per row.
    tables = split_parameters(transformer)[0]
    table_bytes = sum(
        table.nbytes // resolve_shard_count(config.shards) + 12 * len(table) for table in tables
    )
    table_bytes *= 1 if config.has_shared_tables else routed_block_count

    block_activations = (
        6 + 2 * config.widening_factor
    ) * hidden_size + 8 * config.num_heads * config.attn_size
    routing_activations = config.expert_heads * (6 * config.dim_key + 16 * config.experts_per_head)
    if config.ffn.startswith("ngram"):
        routing_activations = 16 * len(config.ngram_orders)
    token_count = max(config.micro_batch_tokens // get_world_size(), config.context)
    # Only validation holds a whole batch's logits, and their log-softmax.
    activation_count = token_count * (
        config.num_layers * block_activations + routed_block_count * routing_activations + 2 * vocab_size
    )
    size_flags = "--num-layers, --model-size, --widening-factor, --num-heads, --attn-size, --vocab-size, " + (
        "--moe-experts" if config.ffn == "moe" else "--expert-heads, --experts-per-head, --dim-key"
    )
    return {
        _TABLE_ADVICE: table_bytes,
        # A dense weight has a gradient and two moments.
        f"lower one of {size_flags}": 16 * parameter_count,
        f"raise --accumulation, or lower one of --batch-size, --context, {size_flags}": 4 * activation_count,
        # Every process holds the whole batch as int64, and an array object per sequence while stacking it.
        "lower --batch-size or --context": config.batch_size * (8 * config.context + 128),
    }


def count_step_flops(config: TrainConfig, vocab_size: int) -> int:
    """Return the matmul FLOPs of a training step, including routing. A multiply-accumulate (MAC) is two."""
    with torch.device("meta"):
        transformer = build_transformer(config)
    cost = compute_token_cost(transformer)
    moe_layers = (module for module in transformer.modules() if isinstance(module, MoE))
    moe_macs = sum(layer.top_k * 2 * layer.down[0].numel() for layer in moe_layers)
    # Causal attention has two matmuls, each over half of the context on average.
    attention_macs = config.num_layers * config.num_heads * config.attn_size * config.context
    token_macs = cost.projections + cost.rows + moe_macs + attention_macs + vocab_size * config.model_size
    return 2 * config.batch_size * config.context * cost.count_training_multiply_adds(token_macs)


def check_model_fits(config: TrainConfig, vocab_size: int, device: torch.device) -> None:
    with rename_arguments(_ARGUMENT_FLAGS):
        estimates = estimate_memory(config, vocab_size)
    if device.type != "cpu" and config.offload_tables:
        check_free_memory(estimates.pop(_TABLE_ADVICE), torch.device("cpu"), _TABLE_ADVICE)
    elif device.type != "cpu" and get_world_size() == 1:
        estimates[f"{_TABLE_ADVICE} or --offload-tables"] = estimates.pop(_TABLE_ADVICE)
    required_bytes = sum(estimates.values()) * (get_local_world_size() if device.type == "cpu" else 1)
    check_free_memory(required_bytes, device, max(estimates, key=estimates.__getitem__))


def check_free_memory(required_bytes: int, device: torch.device, advice: str) -> None:
    if required_bytes > (free_bytes := get_free_memory(device)):
        raise MemoryError(
            f"this run needs about {required_bytes / 2**30:,.1f} GiB, "
            f"and {device} has {free_bytes / 2**30:,.1f} GiB free: {advice}"
        )
