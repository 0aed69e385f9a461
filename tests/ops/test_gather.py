import pytest
import torch
from helpers import assert_as_accurate, draw_small_integers, to_dense
from hypothesis import given
from hypothesis import strategies as st

from peerage import ops
from peerage.ops.packing import INT4, INT8, align_width, pack_rows, unpack_rows


def naive_gather_dot(table, rows, vectors, tag=None):
    return torch.einsum("tjd,td->tj", table[rows] * (rows >= 0)[..., None], vectors)


def naive_gather_sum(table, rows, coefs, tag=None):
    return torch.einsum("tjd,tj->td", table[rows] * (rows >= 0)[..., None], coefs)


def check_both_gathers(dtype, num_rows, width, num_tokens, num_pairs, draw_values=torch.randn):
    table, rows = draw_values(num_rows, width).to(dtype), torch.randint(-1, num_rows, (num_tokens, num_pairs))
    vectors, coefs = draw_values(num_tokens, width).to(dtype), draw_values(num_tokens, num_pairs).to(dtype)

    def run_forward_backward(gather, operand, output_grad, dtype):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in (table, operand)]
        out = gather(leaves[0], rows, leaves[1], ops.get_factored_tag(rows))
        assert out.dtype == dtype
        return out, *map(to_dense, torch.autograd.grad(out, leaves, output_grad.to(dtype)))

    for op, naive_op, *operands in (
        (ops.gather_dot, naive_gather_dot, vectors, coefs),
        (ops.gather_sum, naive_gather_sum, coefs, vectors),
    ):
        results = (
            run_forward_backward(op, *operands, dtype),
            run_forward_backward(naive_op, *operands, torch.float64),
            run_forward_backward(naive_op, *operands, dtype),
        )
        for actual, exact, baseline in zip(*results, strict=True):
            assert_as_accurate(actual, exact, baseline)


@pytest.mark.parametrize(
    "shape",
    [(300, 50, 17, 13), (40, 129, 5, 36), (9, 1, 1, 1), (7, 1100, 3, 5), (5, 8, 0, 3), (5, 8, 3, 0)],
    ids=str,
)
def test_values_and_gradients_agree_with_fp64(backend, dtype, shape):
    check_both_gathers(dtype, *shape)


@given(shape=st.tuples(st.integers(1, 50), st.integers(1, 70), st.integers(1, 6), st.integers(1, 19)))
def test_any_shape_agrees_with_fp64(backend, shape):
    check_both_gathers(torch.float32, *shape, draw_values=draw_small_integers)


@pytest.mark.parametrize("width", [1, 50, 160, 544])
@pytest.mark.parametrize("packing", [INT8, INT4], ids=["int8", "int4"])
def test_packed_table_matches_its_dequantized_values(backend, packing, width):
    table, rows = (
        pack_rows(torch.randn(30, width) * torch.rand(30, 1), packing),
        torch.randint(-1, 30, (3, 11)),
    )
    values, vectors, coefs = unpack_rows(table), torch.randn(3, align_width(width)), torch.randn(3, 11)
    for op, naive_op, operand in (
        (ops.gather_dot, naive_gather_dot, vectors),
        (ops.gather_sum, naive_gather_sum, coefs),
    ):
        exact = naive_op(values.double(), rows, operand.double())
        assert_as_accurate(op(table, rows, operand, None), exact, naive_op(values, rows, operand))


def test_bf16_table_with_fp32_activations_has_fp32_accuracy(backend):
    table, rows, vectors = torch.randn(30, 50).bfloat16(), torch.randint(30, (4, 9)), torch.randn(4, 50)
    exact = naive_gather_dot(table.double(), rows, vectors.double())
    assert_as_accurate(
        ops.gather_dot(table, rows, vectors, None), exact, naive_gather_dot(table.float(), rows, vectors)
    )


def test_row_index_minus_one_ignores_the_row_and_its_coefficient(backend):
    table = torch.tensor([[torch.nan] * 3, [1.0, 2.0, 3.0], [torch.nan] * 3])
    rows = torch.tensor([[-1, 1, -1, -1, 1]])
    coefs = torch.tensor([[torch.nan, 1, torch.inf, 5, 1]])
    assert ops.gather_dot(table, rows, torch.ones(1, 3), None).tolist() == [[0, 6, 0, 0, 6]]
    assert ops.gather_sum(table, rows, coefs, None).tolist() == [[2, 4, 6]]


def test_non_contiguous_arguments_are_supported(backend):
    table, rows = torch.randn(20, 60).T[::2], torch.randint(30, (14, 6)).T[:, ::2]
    vectors, coefs = torch.randn(20, 6).T, torch.randn(1, 1).expand(6, 7)
    for table_variant in table, table.contiguous():
        torch.testing.assert_close(
            ops.gather_dot(table_variant, rows, vectors, None), naive_gather_dot(table, rows, vectors)
        )
        torch.testing.assert_close(
            ops.gather_sum(table_variant, rows, coefs, None), naive_gather_sum(table, rows, coefs)
        )


def test_table_size_may_exceed_int32_range(backend):
    table = torch.empty(2**22 + 8, 512, dtype=torch.bfloat16)  # On the CPU, only accessed pages use memory.
    rows = torch.tensor([[len(table) - 1]])
    table[-1] = 2
    assert ops.gather_dot(table, rows, torch.ones(1, 512), None).item() == 1024
    ops.row_update(
        table,
        torch.zeros(len(table), 2),
        rows,
        torch.ones(1, 1),
        torch.ones(1, 512),
        1.0,
        0.5,
        0.0,
        0.0,
        0,
        None,
    )
    assert ops.gather_sum(table, rows, torch.ones(1, 1), None).eq(1).all()


def test_second_derivatives_pass_gradgradcheck():
    rows = torch.randint(-1, 6, (3, 4))
    table, vectors = (torch.randn(size, 5, dtype=torch.float64, requires_grad=True) for size in (6, 3))

    def apply_experts(table, vectors):
        return ops.gather_sum(table, rows, ops.gather_dot(table, rows, vectors, None).tanh(), None)

    assert torch.autograd.gradgradcheck(apply_experts, (table, vectors))


def test_infinite_row_gives_infinite_sum(backend):
    table = torch.tensor([[torch.inf, 1], [1, 1]])
    assert ops.gather_sum(table, torch.tensor([[0, 1]]), torch.ones(1, 2), None).tolist() == [[torch.inf, 2]]
