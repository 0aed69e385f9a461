import pytest
import torch
from helpers import assert_as_accurate, draw_small_integers
from hypothesis import given
from hypothesis import strategies as st

from peerage import ops


def draw_factors(num_rows, width, num_tokens, num_pairs, draw_values=torch.randn):
    return (
        torch.randint(-1, num_rows, (num_tokens, num_pairs)),
        draw_values(num_tokens, num_pairs),
        draw_values(num_tokens, width),
    )


def compute_dense_gradient(rows, coefs, vectors, num_rows, dtype):
    one_hot = rows[..., None] == torch.arange(num_rows)
    return torch.einsum("tjn,tj,td->nd", one_hot.to(dtype), coefs.to(dtype), vectors.to(dtype))


def naive_row_update(table, moments, grad, lr, beta, eps, weight_decay):
    bias_correction = beta * moments[:, :1] + (1 - beta)
    second_moment = beta * moments[:, 1:] + (1 - beta) * grad.square().mean(dim=1, keepdim=True)
    if beta == 1:
        bias_correction = torch.ones_like(bias_correction)
        second_moment += grad.square().mean(dim=1, keepdim=True)
    updated = (1 - lr * weight_decay) * table - lr * grad / ((second_moment / bias_correction).sqrt() + eps)
    has_gradient = grad.ne(0).any(dim=1, keepdim=True)
    return updated.where(has_gradient, table), torch.cat([bias_correction, second_moment], dim=1).where(
        has_gradient, moments
    )


def check_row_ops(num_rows, width, num_tokens, num_pairs, draw_values=torch.randn, beta=0.9):
    factors = draw_factors(num_rows, width, num_tokens, num_pairs, draw_values)
    exact, baseline = (
        compute_dense_gradient(*factors, num_rows, dtype) for dtype in (torch.float64, torch.float32)
    )
    assert_as_accurate(ops.row_sum(*factors, num_rows), exact, baseline)
    assert_as_accurate(ops.row_squares(*factors, num_rows), exact.square().sum(1), baseline.square().sum(1))

    table, moments, hyperparameters = (
        draw_values(num_rows, width),
        torch.rand(num_rows, 2),
        (0.1, beta, 1e-3, 0.2),
    )
    exact_state = naive_row_update(table.double(), moments.double(), exact, *hyperparameters)
    baseline_state = naive_row_update(table, moments, baseline, *hyperparameters)
    ops.row_update(table, moments, *factors, *hyperparameters, 0, None)
    for results in zip((table, moments), exact_state, baseline_state, strict=True):
        assert_as_accurate(*results)


@pytest.mark.parametrize(
    "shape",
    [(5000, 50, 30, 7), (150, 129, 40, 11), (3, 33, 70, 9), (6, 1100, 4, 3), (4, 5, 0, 2), (1, 2, 1, 1)],
    ids=str,
)
def test_row_ops_agree_with_fp64(backend, shape):
    check_row_ops(*shape)


def test_adagrad_update_agrees_with_fp64(backend):
    check_row_ops(150, 129, 40, 11, beta=1.0)


@pytest.mark.parametrize("num_rows", [9000, 2**22 + 1])
def test_row_sum_is_exact_with_multiple_radix_sort_passes(num_rows):
    selected_rows = torch.randint(num_rows, (50,))
    indices, coefs, vectors = draw_factors(50, 1 if num_rows > 9000 else 33, 300, 5, draw_small_integers)
    rows = selected_rows[indices].where(indices >= 0, -1)
    exact = torch.zeros(num_rows, vectors.shape[1])
    exact.index_add_(0, selected_rows, compute_dense_gradient(indices, coefs, vectors, 50, torch.float32))
    assert ops.row_sum(rows, coefs, vectors, num_rows).equal(exact)


@given(shape=st.tuples(st.integers(1, 40), st.integers(1, 70), st.integers(1, 8), st.integers(1, 6)))
def test_any_shape_agrees_with_fp64(backend, shape):
    check_row_ops(*shape, draw_values=draw_small_integers)


def test_column_shard_update_with_mean_squares_matches_full_table_update(backend):
    rows, coefs, vectors = draw_factors(20, 9, 5, 3)
    table, moments, hyperparameters = torch.randn(20, 9), torch.rand(20, 2), (0.1, 0.9, 1e-3, 0.2)
    grad = compute_dense_gradient(rows, coefs, vectors, 20, torch.float32)
    expected, expected_moments = naive_row_update(table, moments, grad, *hyperparameters)
    for columns in slice(0, 4), slice(9, 9):
        shard, shard_moments = table[:, columns].contiguous(), moments.clone()
        ops.row_update(
            shard, shard_moments, rows, coefs, vectors[:, columns], *hyperparameters, 0, grad.square().mean(1)
        )
        torch.testing.assert_close((shard, shard_moments), (expected[:, columns], expected_moments))


def test_row_update_leaves_rows_without_gradient_unchanged(backend, dtype):
    table, moments = torch.randn(12, 37).to(dtype), torch.rand(12, 2).to(ops.get_accumulation_dtype(dtype))
    originals = table.clone(), moments.clone()
    # Row 5 has a pair, but no gradient.
    rows, coefs = torch.tensor([[3, 5, -1], [3, 8, -1]]), torch.tensor([[1.0, 0, 1], [1, 1, 1]])
    ops.row_update(table, moments, rows, coefs, torch.randn(2, 37), 0.5, 0.9, 1e-8, 0.1, 0, None)
    for current, original in zip((table, moments), originals, strict=True):
        assert current.ne(original).any(dim=1).nonzero()[:, 0].tolist() == [3, 8]


def test_bf16_row_sum_does_not_saturate_at_256(backend):
    ones = torch.ones(1000, 3, dtype=torch.bfloat16)
    assert ops.row_sum(torch.zeros(1000, 3, dtype=torch.int64), ones, ones, 2).tolist() == [
        [3000] * 3,
        [0] * 3,
    ]


@pytest.mark.parametrize("fraction", [0.1, 0.9])
def test_row_sum_of_frequent_row_is_accurate_and_deterministic(backend, fraction, monkeypatch):
    if backend == "triton" and not torch.cuda.is_available():
        # With this length, a small input has both short and long segments.
        monkeypatch.setattr("peerage.ops.triton.rows._SEGMENT_LENGTH", 4)
    num_tokens = 3001 if torch.cuda.is_available() else 61
    rows, coefs, vectors = draw_factors(40, 50, num_tokens, 17)
    rows[torch.rand(rows.shape) < fraction] = 23
    dense_gradients = (
        compute_dense_gradient(rows, coefs, vectors, 40, dtype) for dtype in (torch.float64, torch.float32)
    )
    actual = ops.row_sum(rows, coefs, vectors, 40)
    assert_as_accurate(actual, *dense_gradients)
    assert actual.equal(ops.row_sum(rows, coefs, vectors, 40))


def update_constant_table(dtype, seed, lr, *tensor_args):
    """Return a table filled with 1.5 after one update that subtracts `lr` from every element."""
    table, ones = torch.full((32, 500), 1.5, dtype=dtype), torch.ones(1, 500)
    ops.row_update(
        table,
        torch.zeros(32, 2),
        torch.arange(32)[None],
        ones[:, :32],
        ones,
        lr,
        0.9,
        0.0,
        0.0,
        seed,
        None,
        *tensor_args,
    )
    return table.double()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_stochastic_rounding_is_unbiased_for_updates_below_one_ulp(backend, dtype):
    spacing = torch.finfo(dtype).eps
    table = update_constant_table(dtype, seed=1, lr=spacing / 8)
    assert set(table.unique().tolist()) == {1.5, 1.5 - spacing}
    standard_error = (1 / 8 * 7 / 8 / table.numel()) ** 0.5
    assert abs(table.ne(1.5).double().mean() - 1 / 8) < 4 * standard_error
    assert table.equal(update_constant_table(dtype, seed=1, lr=spacing / 8))
    assert not table.equal(update_constant_table(dtype, seed=2, lr=spacing / 8))


def test_tensor_lr_and_seed_give_the_update_of_the_equal_numbers(backend):
    actual = update_constant_table(torch.bfloat16, 2**61, 2**-8, torch.tensor(0.25), torch.tensor(3))
    assert actual.equal(update_constant_table(torch.bfloat16, 2**61 + 3, 2**-10))


def test_nan_gradient_propagates_only_to_its_row(backend, dtype):
    table, moments = torch.ones(2, 4, dtype=dtype), torch.zeros(2, 2, dtype=ops.get_accumulation_dtype(dtype))
    ops.row_update(
        table,
        moments,
        torch.tensor([[1]]),
        torch.tensor([[torch.nan]]),
        torch.ones(1, 4),
        0.1,
        0.9,
        1e-8,
        0.0,
        0,
        None,
    )
    assert table.isnan().tolist() == [[False] * 4, [True] * 4]
