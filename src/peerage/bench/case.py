"""Benchmark cases (a layer type, its sizes and its input), and the names of the implementations."""

from dataclasses import dataclass, fields
from typing import Literal

from peerage.utils.options import (
    MAX_DIMENSION,
    MAX_EXPERTS,
    check_options,
    check_product,
    define_option,
    format_flag,
)

ImplementationName = Literal[
    "peerage",
    "compiled",
    "peer-pytorch",
    "peer-pytorch-compiled",
    "pytorch",
    "dense",
    "dense-tuned",
    "roofline",
]

_MAX_SEQUENCE_LENGTH = 1024


@dataclass(frozen=True)
class Case:
    """The configuration of one benchmark. The defaults are the example in `peer-pytorch`'s README."""

    layer: Literal["peer", "lora", "pk", "attention", "pkm"] = define_option("peer", "layer type")
    dim: int = define_option(512, "input and output dimension of the layer", minimum=1, maximum=MAX_DIMENSION)
    heads: int = define_option(8, "number of router heads", minimum=1, maximum=MAX_DIMENSION)
    num_experts: int = define_option(
        1_000_000, "number of experts; for attention, table rows per head", minimum=1, maximum=MAX_EXPERTS
    )
    k: int = define_option(
        16, "experts selected per head; 1 uses ReLU gates", minimum=1, maximum=MAX_DIMENSION
    )
    dim_key: int = define_option(128, "dimension of a sub-key", minimum=1, maximum=MAX_DIMENSION)
    tokens: int = define_option(
        2048, "tokens per batch, in sequences of up to 1,024", minimum=1, maximum=2**30
    )
    dtype: Literal["float32", "bfloat16", "float16"] = define_option(
        "float32", "dtype of weights and activations"
    )
    keys: Literal["plain", "default"] = define_option(
        "plain",
        "plain: unnormalized sub-keys per head, as in peer-pytorch; default: normalized and shared by heads",
    )
    skewed: bool = define_option(
        False, "sample tokens with Zipfian frequencies, which makes the expert load uneven"
    )

    def __post_init__(self) -> None:
        check_options(self)
        for names in ("dim", "num_experts", "heads"), ("dim", "dim_key", "heads"):
            check_product(self, names)

    @property
    def minimum_bytes(self) -> int:
        """A lower bound on memory: one table, the query weights, the input, and the router's output."""
        itemsize = 4 if self.dtype == "float32" else 2
        element_count = 2 * self.dim * (self.heads * self.dim_key + self.tokens)
        element_count += 0 if self.layer == "pk" else self.num_experts * self.dim
        return itemsize * element_count + (8 + itemsize) * self.tokens * self.heads * self.k

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """`(batch_size, sequence_length, dim)`, with the longest sequence length that divides `tokens`."""
        sequence_length = next(n for n in range(_MAX_SEQUENCE_LENGTH, 0, -1) if self.tokens % n == 0)
        return self.tokens // sequence_length, sequence_length, self.dim

    def format_title(self) -> str:
        """Return the title that identifies this case in a results file."""
        sizes = (
            f"dim {self.dim}, {self.num_experts:,} experts, {self.heads} × {self.k}, dim_key {self.dim_key}"
        )
        return (
            f"{self.layer}: {sizes}, {self.tokens:,} tokens, {self.dtype}, {self.keys} keys"
            + ", skewed" * self.skewed
        )

    def format_command(self) -> str:
        """Return the command line that runs this case."""
        overrides = {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if getattr(self, field.name) != field.default
        }
        flags = (format_flag(name) + f" {value}" * (value is not True) for name, value in overrides.items())
        return " ".join(["peerage bench", *flags])


SUITES = {
    "peer": [
        Case(),
        Case(dim_key=256, keys="default"),
        Case(dtype="bfloat16"),
        Case(k=1),  # peer-pytorch selects one expert per head unless it is configured with softmax gates.
    ],
    # The tables are about the largest that the baselines can train in 23 GiB.
    "family": [
        Case(layer="lora", heads=4, k=4, num_experts=640**2, dim_key=256),
        Case(layer="pk", dim_key=256),
        Case(layer="attention", dim=256, num_experts=540**2),
        Case(layer="pkm", heads=4, k=32, num_experts=1440**2),
    ],
    "gpu": [Case(dim=1024, tokens=16_384, dtype="bfloat16")],
}
