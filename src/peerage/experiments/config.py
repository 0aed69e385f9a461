"""The config of `compare`. Each field defines a command-line flag."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from peerage.runs.recipe import MAX_COEFFICIENT, FFNType
from peerage.utils.options import MAX_EXPERTS, check_options, define_option

Kind = Literal[FFNType, "peer-tokens", "dense-haiku"]

# The options that define the kinds that are not a value of --ffn.
KIND_OPTIONS: dict[str, dict[str, Any]] = {
    "peer-tokens": {
        "ffn": "peer",
        "query_source": "tokens",
        "num_experts": 16_384,
        "expert_heads": 4,
        "experts_per_head": 2,
        "dim_key": 16,
        "router_lr_scale": 0.002,
    },
    "dense-haiku": {
        "ffn": "dense",
        "backbone": "haiku",
        "optimizer": "adamw",
        "weight_decay": 0.1,
        "warmup": 0.05,
        "cooldown": 0.5,
    },
}


@dataclass(frozen=True)
class CompareConfig:
    """The options that `peerage compare` adds to `TrainConfig`."""

    kinds: tuple[Kind, ...] = define_option(
        ("ngram", "ngram-embedding", "peer-tokens", "peer", "pkm", "moe"),
        "models to compare with the dense one: values of --ffn, a small PEER that routes on tokens "
        "(peer-tokens), or the dense Haiku transformer with AdamW (dense-haiku)",
    )
    budget: Literal["flops", "time", "steps"] = define_option(
        "flops",
        "give each model the FLOPs, the wall-clock time or the steps of the dense model trained for --steps",
    )
    lr_factors: tuple[float, ...] = define_option(
        (0.5, 1.0, 2.0),
        "multiples of --lr to sweep for each model; three or more are extended if the best is at an end",
        maximum=MAX_COEFFICIENT,
    )
    fixed_lr_kinds: tuple[Kind, ...] = define_option((), "kinds to train only at --lr, without the sweep")
    seeds: int = define_option(
        2, "number of seeds to train for each model at its best learning rate", minimum=1, maximum=2**16
    )
    max_dense_budget: float = define_option(
        4.0,
        "largest multiple of --steps that the dense model is trained for, to measure the speedups",
        minimum=1,
        maximum=2**16,
    )
    expert_counts: tuple[int, ...] = define_option(
        (), "additional values of --num-experts to train PEER models with", minimum=1, maximum=MAX_EXPERTS
    )

    def __post_init__(self) -> None:
        check_options(self)
        if not all(0 < factor < math.inf for factor in self.lr_factors):
            raise ValueError(f"--lr-factors must be positive, not {' '.join(map(str, self.lr_factors))}")
