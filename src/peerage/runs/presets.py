"""The named configs of `train` and `compare`."""

from peerage.runs.config import TrainConfig

# The defaults of `peerage compare`.
COMPARISON_DEFAULTS = TrainConfig(
    validation_fraction=0.1,
    vocab_size=1024,
    model_size=64,
    num_layers=2,
    num_heads=2,
    num_experts=65_536,
    dim_key=16,
    steps=600,
    eval_every=100,
)

# The options that identify a preset. Its other defaults can change between releases.
PRESET_SHAPE_OPTIONS = "model_size", "num_layers", "num_heads", "attn_size", "context", "batch_size"

PRESETS = {
    "tiny": TrainConfig(
        vocab_size=512,
        model_size=64,
        num_layers=2,
        num_heads=2,
        context=64,
        num_experts=4096,
        experts_per_head=8,
        dim_key=16,
        steps=200,
        batch_size=8,
        eval_every=100,
        checkpoint_every=100,
    ),
    "laptop": TrainConfig(),
    "small": TrainConfig(
        vocab_size=8192,
        model_size=384,
        num_layers=6,
        num_heads=6,
        attn_size=64,
        context=512,
        expert_heads=8,
        dim_key=64,
        steps=10_000,
        batch_size=32,
        lr=3e-3,
        weight_decay=0.1,
        warmup=0.02,
        eval_every=500,
        checkpoint_every=1000,
    ),
    # The architecture of GPT-2 small.
    "gpt2": TrainConfig(
        vocab_size=32_768,
        model_size=768,
        num_layers=12,
        num_heads=12,
        attn_size=64,
        context=1024,
        expert_heads=8,
        dim_key=128,
        steps=20_000,
        batch_size=256,
        accumulation=16,
        lr=2e-3,
        weight_decay=0.1,
        warmup=0.02,
        eval_every=500,
        checkpoint_every=1000,
    ),
}
