"""Reference implementations of the `row_*` ops, which operate on a factored gradient."""

import torch
from torch import Tensor

from peerage.ops.host_scalars import read_lr_and_seed


def row_sum(out: Tensor, rows: Tensor, coefs: Tensor, vectors: Tensor, num_rows: int) -> None:
    unique_rows, grads = _sum_by_row(rows, coefs, vectors, out.dtype)
    out[unique_rows] = grads


def row_squares(out: Tensor, rows: Tensor, coefs: Tensor, vectors: Tensor, num_rows: int) -> None:
    unique_rows, grads = _sum_by_row(rows, coefs, vectors, out.dtype)
    out[unique_rows] = grads.square().sum(dim=1)


def row_update(
    table: Tensor,
    moments: Tensor,
    rows: Tensor,
    coefs: Tensor,
    vectors: Tensor,
    lr: float,
    beta: float,
    eps: float,
    weight_decay: float,
    seed: int,
    mean_squares: Tensor | None,
    lr_scale: Tensor | None = None,
    seed_offset: Tensor | None = None,
) -> None:
    lr, seed = read_lr_and_seed(lr, seed, lr_scale, seed_offset)
    unique_rows, grads = _sum_by_row(rows, coefs, vectors, moments.dtype)
    mean_square = (grads.square().mean(dim=1) if mean_squares is None else mean_squares[unique_rows])[:, None]
    has_gradient = mean_square[:, 0] != 0
    unique_rows, grads, mean_square = (
        unique_rows[has_gradient],
        grads[has_gradient],
        mean_square[has_gradient],
    )

    bias_correction, second_moment = moments[unique_rows].split(1, dim=1)
    if beta == 1:
        bias_correction, second_moment = torch.ones_like(bias_correction), second_moment + mean_square
    else:
        bias_correction = beta * bias_correction + (1 - beta)
        second_moment = beta * second_moment + (1 - beta) * mean_square
    moments[unique_rows] = torch.cat([bias_correction, second_moment], dim=1)

    weights = table[unique_rows].to(grads.dtype)
    weights = (1 - lr * weight_decay) * weights - lr * grads / (
        (second_moment / bias_correction).sqrt() + eps
    )
    table[unique_rows] = (
        weights if weights.dtype == table.dtype else _round_stochastically(weights, table.dtype, seed)
    )


def _sum_by_row(rows: Tensor, coefs: Tensor, vectors: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the unique indices in `rows`, excluding -1, and the gradient of each of those rows."""
    tokens, pairs = (rows >= 0).nonzero(as_tuple=True)
    unique_rows, inverse_indices = rows[tokens, pairs].unique(return_inverse=True)
    terms = vectors[tokens].to(dtype).mul_(coefs[tokens, pairs, None])
    return unique_rows, terms.new_zeros(len(unique_rows), terms.shape[1]).index_add_(
        0, inverse_indices, terms
    )


def _round_stochastically(values: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Round each value to one of its two neighbors in `dtype`, with probabilities that make it unbiased."""
    nearest = values.to(dtype)
    error = values - nearest
    neighbor = nearest.nextafter(torch.full_like(values, torch.inf).copysign(error).to(dtype))
    generator = torch.Generator(values.device).manual_seed(seed)
    noise = torch.rand(values.shape, generator=generator, device=values.device)
    return torch.where(noise < error / (neighbor - nearest), neighbor, nearest)
