"""A lower bound on a layer's time: its matmuls at peak throughput, plus its row reads at peak bandwidth."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from peerage import ops
from peerage.bench.case import Case
from peerage.bench.implementations import build_layer, count_table_bytes
from peerage.layers.cost import compute_token_cost
from peerage.utils.timing import measure_times_ms


class UnitCosts(NamedTuple):
    """The lowest measured times on a device, in ms per multiply-add (the first two) or per byte."""

    matmul_ms: float
    key_score_ms: float
    read_ms: float
    copy_ms: float


def measure_unit_costs(dtype_name: str, device: torch.device, seconds: float) -> UnitCosts:
    dtype = getattr(torch, dtype_name)
    size, buffer_bytes = (8192, 1 << 31) if device.type == "cuda" else (1024, 1 << 29)
    a, b = torch.randn(2, size, size, device=device, dtype=dtype)

    def measure_min_ms(function: Callable[..., Any], *args: Any) -> float:
        return min(measure_times_ms([function], lambda: args, device=device, seconds=seconds / 2)[0])

    matmul_ms = min(measure_min_ms(ops.linear, a, b), measure_min_ms(torch.matmul, a, b)) / size**3
    source, target = torch.ones(2, buffer_bytes // 4, device=device)
    read_ms = measure_min_ms(source.sum) / buffer_bytes
    copy_ms = measure_min_ms(target.copy_, source) / (2 * buffer_bytes)
    # A CPU can preselect sub-keys in int16, at twice its fp32 throughput.
    scores_in_int16 = device.type == "cpu" and dtype == torch.float32
    return UnitCosts(matmul_ms, matmul_ms / (1 + scores_in_int16), min(read_ms, copy_ms), copy_ms)


def estimate_roofline(case: Case, unit_costs: UnitCosts) -> dict[str, Any]:
    """Return the values of the `roofline` row of the results file."""
    matmul_ms, key_score_ms, read_ms, copy_ms = unit_costs
    cost, itemsize = compute_token_cost(build_layer(case, "meta")), getattr(torch, case.dtype).itemsize
    # Causal attention adds two matmuls over, on average, half of the sequence.
    attention_multiply_adds = (case.layer == "attention") * case.heads * case.dim * case.input_shape[1]
    multiply_adds = cost.projections + attention_multiply_adds
    scoring_ms = cost.key_scores * key_score_ms
    # At best, a row that is read again is in the cache, and costs only its arithmetic.
    read_bytes = min(case.tokens * cost.rows * itemsize, count_table_bytes(case))
    rows_ms = max(read_bytes * read_ms, case.tokens * cost.rows * matmul_ms)
    training_ms = (
        cost.count_training_multiply_adds(multiply_adds) - cost.key_scores
    ) * matmul_ms + scoring_ms
    note = (
        f"the forward pass has {case.tokens * multiply_adds / 1e9:.3g} G multiply-adds "
        f"at {1e-6 / matmul_ms:,.0f} G/s, "
        f"{case.tokens * cost.key_scores / 1e9:.3g} G for sub-key scores at {1e-6 / key_score_ms:,.0f} G/s, "
        f"and {read_bytes / 1e6:,.0f} MB of row reads at {1e-6 / read_ms:,.0f} GB/s"
    )
    return {
        "forward_ms": case.tokens * (multiply_adds * matmul_ms + scoring_ms) + rows_ms,
        # For a single token, the dense weights stay in the cache, but the table rows do not.
        "token_ms": (cost.projections + cost.key_scores) * matmul_ms + cost.rows * itemsize * read_ms,
        # The forward and backward passes each read a row, and the optimizer reads and writes it.
        "step_ms": case.tokens * training_ms + 4 * rows_ms,
        "peak_gib": count_table_bytes(case) / 2**30,
        "copy_gb_s": 1e-6 / copy_ms,
        "note": note,
    }
