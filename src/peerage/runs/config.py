"""The configs of `train` and `finetune`. Each field defines a command-line flag."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

from peerage.data.options import DATA_HELP, CorpusOptions, ReaderOptions
from peerage.runs.recipe import MAX_COEFFICIENT, Recipe
from peerage.utils.options import (
    MAX_DIMENSION,
    MAX_EXPERTS,
    check_options,
    define_option,
    format_flag,
)

# These options are paths on the machine that trained the model.
PATH_OPTIONS = "data", "validation_data", "tokenizer", "init_from"

OFFLOAD_HELP = "keep the expert tables in host memory or mapped from disk, while the rest is on --device"

_MAX_SAMPLED_TOKENS = 2**28

# The options of `finetune` that have no meaning for `--method subjects`, and that method's own defaults.
SPARSE_METHOD_OPTIONS = "num_experts", "layer", "blocks", "modules", "rows", "lr"
SUBJECT_METHOD_DEFAULTS: dict[str, Any] = {"steps": 40, "background_tokens": 2048}


@dataclass(frozen=True)
class TrainConfig(Recipe, CorpusOptions):
    """The options of `peerage train`. The defaults are the `laptop` preset."""

    init_from: str | None = define_option(
        None, "run whose weights and tokenizer this run starts from, and whose config sets the defaults"
    )
    steps: int = define_option(1200, "number of optimizer steps", minimum=1, maximum=1e100)
    batch_size: int = define_option(
        16, "number of sequences per optimizer step, summed over all processes", minimum=1, maximum=2**30
    )
    accumulation: int = define_option(
        1,
        "number of gradient accumulation micro-batches per optimizer step; more use less memory",
        minimum=1,
        maximum=2**30,
    )
    warmup: float = define_option(
        0.0, "fraction of --steps for the linear learning rate warmup", minimum=0, maximum=1
    )
    cooldown: float = define_option(
        0.3, "fraction of --steps for the final linear learning rate decay to zero", minimum=0, maximum=1
    )
    clip: float = define_option(1.0, "maximum gradient norm, for gradient clipping", minimum=1e-9)
    seed: int = define_option(
        0, "random seed for weight initialization and data order", minimum=0, maximum=2**32 - 1
    )

    device: str = define_option(
        "auto", "PyTorch device, such as cpu or cuda; auto selects CUDA if it is available"
    )
    precision: Literal["auto", "fp32", "bf16"] = define_option(
        "auto", "compute precision; auto selects bf16 autocast on CUDA and fp32 otherwise"
    )
    offload_tables: bool = define_option(False, OFFLOAD_HELP)
    compile: bool = define_option(False, "compile the model with torch.compile")
    eval_every: int = define_option(200, "number of optimizer steps between validations", minimum=1)
    checkpoint_every: int = define_option(400, "number of optimizer steps between checkpoints", minimum=1)
    keep_checkpoints: int = define_option(
        0, "number of earlier checkpoints to keep in the subdirectory checkpoints of --out", minimum=0
    )
    tensorboard: bool = define_option(False, "also write the metrics as TensorBoard event files in --out")
    wandb: bool = define_option(
        False, "also log the metrics to Weights & Biases, which its WANDB_* environment variables configure"
    )
    peak_tflops: float | None = define_option(
        None, "peak TFLOP/s of one device, for the MFU metric (default: known for common GPUs)", minimum=1e-6
    )
    shards: int | None = define_option(
        None,
        "number of torchrun processes that each expert table is sharded across "
        "(default: the largest divisor of the world size up to 8)",
        minimum=1,
    )
    timeout: float = define_option(
        600.0, "timeout in seconds for communication between torchrun processes", minimum=1, maximum=1e6
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.accumulation > self.batch_size:
            raise ValueError(f"--accumulation {self.accumulation} exceeds --batch-size {self.batch_size}")

    @property
    def micro_batch_tokens(self) -> int:
        """The number of tokens in the largest micro-batch."""
        return -(-self.batch_size // self.accumulation) * self.context

    def replace(self, **changes: Any) -> "TrainConfig":
        return dataclasses.replace(self, **changes)


def _reuse_training_option(name: str, default: Any = None) -> Any:
    """Return a field with the help text and bounds of the `TrainConfig` field `name`."""
    field = TrainConfig.__dataclass_fields__[name]
    return define_option(field.default if default is None else default, **field.metadata)


@dataclass(frozen=True)
class FinetuneConfig(ReaderOptions):
    """The options of `peerage finetune`."""

    model: str = define_option(
        "", "Hugging Face model name or directory, or an output directory of train or finetune"
    )
    data: tuple[str, ...] = define_option(
        (), f"{DATA_HELP} to finetune on: text, records with a prompt and a completion, or conversations"
    )
    questions: tuple[str, ...] = define_option(
        (), "files of prompts and completions to measure recall on (default: held-out wordings of --data)"
    )
    background: tuple[str, ...] = define_option(
        (),
        f"{DATA_HELP} of general text, whose predictions are to be kept (default: sampled from the model)",
    )
    background_tokens: int = define_option(
        16_384,
        f"number of background tokens to read or sample; {SUBJECT_METHOD_DEFAULTS['background_tokens']} "
        "with --method subjects",
        minimum=256,
    )
    method: Literal["auto", "subjects", "sparse"] = define_option(
        "auto",
        "subjects gives each subject of the facts its own experts; sparse trains the most specific rows of "
        "routed tables on running text; auto selects subjects if the model, data and flags allow it",
    )

    num_experts: int | None = define_option(
        None,
        "number of experts in each graft, the layer added to a Hugging Face model (default: 262144)",
        minimum=1,
        maximum=MAX_EXPERTS,
    )
    layer: Literal["peer", "pkm", "ngram"] | None = define_option(
        None, "layer type of the grafts added to a Hugging Face model (default: peer)"
    )
    blocks: tuple[int, ...] = define_option(
        (), "zero-based indices of the blocks that get a graft (default: num_layers // 4)"
    )
    modules: tuple[str, ...] = define_option(
        (), "qualified names of the FFN modules that get a graft, instead of --blocks"
    )

    rows: int = define_option(
        8192,
        "maximum number of rows updated per expert table and step, ranked by TF-IDF on the batch",
        minimum=1,
    )
    steps: int = define_option(
        200,
        f"number of optimizer steps; {SUBJECT_METHOD_DEFAULTS['steps']} with --method subjects",
        minimum=1,
        maximum=1e100,
    )
    batch_size: int = define_option(8, "number of sequences per optimizer step", minimum=1, maximum=2**30)
    context: int = define_option(64, "sequence length in tokens", minimum=1)
    lr: float = define_option(
        0.25,
        "peak learning rate of the table rows, relative to the magnitude of their output",
        minimum=0,
        maximum=MAX_COEFFICIENT,
    )
    warmup: float = _reuse_training_option("warmup", 0.0)
    cooldown: float = _reuse_training_option("cooldown", 0.5)
    seed: int = _reuse_training_option("seed")

    device: str = _reuse_training_option("device")
    precision: Literal["auto", "fp32", "bf16"] = _reuse_training_option("precision")
    offload_tables: bool = _reuse_training_option("offload_tables")
    eval_every: int = _reuse_training_option("eval_every")
    checkpoint_every: int = _reuse_training_option("checkpoint_every")
    keep_checkpoints: int = _reuse_training_option("keep_checkpoints")
    tensorboard: bool = _reuse_training_option("tensorboard")
    wandb: bool = _reuse_training_option("wandb")

    def __post_init__(self) -> None:
        check_options(self)
        for name in (*SPARSE_METHOD_OPTIONS, "offload_tables") if self.method == "subjects" else ():
            if getattr(self, name) != getattr(FinetuneConfig, name):
                raise ValueError(f"{format_flag(name)} applies only to --method sparse")
        # With background text, both are clamped to the lengths of the texts and the model's context.
        for name, limit in ("context", MAX_DIMENSION), ("background_tokens", _MAX_SAMPLED_TOKENS):
            if not self.background and (value := getattr(self, name)) > limit:
                raise ValueError(
                    f"{format_flag(name)} must be at most {limit} without --background, not {value}"
                )

    @property
    def micro_batch_tokens(self) -> int:
        return self.batch_size * self.context

    @property
    def graft_options(self) -> dict[str, Any]:
        """The keyword arguments for `graft` that the user specified."""
        names = "num_experts", "layer", "blocks", "modules"
        return {name: getattr(self, name) for name in names if getattr(self, name)}


def compute_lr_factor(config: Any, step: int) -> float:
    """Return the multiplier of the peak learning rate at `step`, which is counted from 1."""
    warmup_factor = step / max(math.ceil(config.warmup * config.steps), 1)
    cooldown_factor = (config.steps - step + 1) / max(math.ceil(config.cooldown * config.steps), 1)
    return min(warmup_factor, cooldown_factor, 1.0)
