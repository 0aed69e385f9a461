import math

import pytest
import torch
from helpers import assert_as_accurate, draw_small_integers, score_all_experts
from hypothesis import given
from hypothesis import strategies as st

from peerage import ops


def bound_scores(queries, keys, sizes):
    """Return the sum of each factor's largest absolute score, `[tokens, heads, 1]`."""
    factors = zip(queries.split(1, dim=2), keys.split(sizes, dim=1), sizes, strict=True)
    return sum(
        score_all_experts(query.double(), sub_keys.double(), [size]).abs().amax(2, keepdim=True)
        for query, sub_keys, size in factors
    )


def check_against_brute_force(queries, keys, sizes, k, backend=None):
    scores, experts = ops.product_topk(queries, keys, sizes, k, k)
    exact = score_all_experts(queries.double(), keys.double(), sizes)
    baseline = score_all_experts(queries.to(scores.dtype), keys.to(scores.dtype), sizes).topk(k).values
    expected = exact.topk(k).values
    truncation = 0
    if backend == "triton" and queries.itemsize == keys.itemsize == 2:
        # A sub-key's index replaces low bits of its score, in the selected and in the expected expert.
        relative_error = 2 ** (max(sizes) - 1).bit_length() * torch.finfo(torch.float32).eps
        assert relative_error <= torch.finfo(queries.dtype).eps / 2
        truncation = 2 * relative_error * bound_scores(queries, keys, sizes)
    for actual in scores, exact.gather(2, experts):
        assert_as_accurate(actual - (actual - expected).clamp(-truncation, truncation), expected, baseline)
    assert (experts.sort().values.diff() > 0).all()
    assert (scores.diff() <= 0).all()


@pytest.mark.parametrize(
    ("num_tokens", "num_heads", "num_key_sets", "sizes", "width", "k"),
    [
        (37, 3, 3, [50, 41], 19, 16),
        (1, 8, 8, [129, 130], 50, 7),
        (1, 3, 1, [33, 20], 64, 40),
        (9, 2, 1, [7, 6, 5], 3, 9),
    ],
)
def test_retrieval_equals_brute_force(backend, dtype, num_tokens, num_heads, num_key_sets, sizes, width, k):
    queries, keys = (
        torch.randn(num_tokens, num_heads, len(sizes), width),
        torch.randn(num_key_sets, sum(sizes), width),
    )
    check_against_brute_force(queries.to(dtype), keys.to(dtype), sizes, k, backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("sizes", "k"), [([1], 1), ([64, 65], 16), ([3, 140, 1], 5), ([150], 70)])
def test_integer_scores_are_exact_with_ties(backend, dtype, sizes, k):
    # A second group of 64 tokens, negative scores, and lists that take several passes over the keys.
    queries = draw_small_integers(65 if k == 1 else 3, 2, len(sizes), 2).to(dtype)
    keys = draw_small_integers(2, sum(sizes), 2).to(dtype)
    scores, experts = ops.product_topk(queries, keys, sizes, k, k)
    exact = score_all_experts(queries.float(), keys.float(), sizes)
    assert scores.equal(exact.topk(k).values)
    assert scores.equal(exact.gather(2, experts))
    assert (experts.sort().values.diff() > 0).all()


def test_top_keys_that_share_a_thread_are_all_found(backend):
    keys = torch.where(torch.arange(160) % 8 < 2, torch.randperm(160) + 1.0, -1.0)[None, :, None]
    _, experts = ops.product_topk(torch.ones(1, 1, 1, 1), keys, [160], 40, 40)
    assert experts.flatten().equal(keys.flatten().topk(40).indices)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 70), (torch.float16, 4097)], ids=str)
def test_scores_keep_all_bits_if_an_index_would_displace_input_precision(backend, dtype, size):
    keys = torch.zeros(1, size, 2, dtype=dtype)
    keys[0, :3] = torch.tensor([[1, 2], [1, 3], [1, 1]])
    queries = torch.tensor([1, 2**-14], dtype=dtype).view(1, 1, 1, 2)
    keys[..., 1] *= 2**-9
    scores, experts = ops.product_topk(queries, keys, [size], 9, 9)
    assert experts[0, 0, :3].tolist() == [1, 0, 2]
    assert scores[0, 0, :3].tolist() == [1 + units * 2**-23 for units in (3, 2, 1)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf], ids=repr)
def test_non_finite_keys_rank_as_in_torch_topk(backend, dtype, value):
    queries, keys = torch.ones(1, 1, 2, 1, dtype=dtype), torch.tensor([1, value, -2, 0, 10.0]).to(dtype)
    scores, experts = ops.product_topk(queries, keys[None, :, None], [3, 2], 6, 6)
    exact = (keys[:3, None] + keys[3:]).flatten().float()
    assert sorted(experts.flatten().tolist()) == list(range(6))
    assert exact[experts.flatten()].nan_to_num(99).equal(exact.topk(6).values.nan_to_num(99))
    assert scores.flatten().isfinite().equal(exact.topk(6).values.isfinite())


@given(data=st.data())
def test_any_shape_is_exact_with_tied_scores(backend, data):
    sizes = data.draw(st.lists(st.integers(1, 12), min_size=1, max_size=3))
    num_tokens, num_heads, width = (data.draw(st.integers(1, maximum)) for maximum in (20, 3, 9))
    k = data.draw(st.integers(1, min(math.prod(sizes), 40)))
    # Small integers tie often.
    queries = torch.randint(-2, 3, (num_tokens, num_heads, len(sizes), width)).float()
    keys = torch.randint(-2, 3, (data.draw(st.sampled_from([1, num_heads])), sum(sizes), width)).float()
    check_against_brute_force(queries, keys, sizes, k)


def _make_keys_nearly_equal(queries, keys):
    return queries, keys[:, :1] + 1e-5 * keys


def _scale_up_one_key(queries, keys):
    keys[:, 7] *= 1e4
    return queries, keys


def _scale_up_one_column(queries, keys):
    queries[..., 3] *= 1e4
    keys[..., 3] = 0
    return queries, keys


def _zero_some_queries(queries, keys):
    queries[::3] = 0
    return queries, keys


INPUT_TRANSFORMS = {
    "unchanged": lambda queries, keys: (queries, keys),
    "extreme scales": lambda queries, keys: (queries * 1e-30, keys * 1e30),
    "zero keys": lambda queries, keys: (queries, keys * 0),
    "nearly equal keys": _make_keys_nearly_equal,
    "one large key": _scale_up_one_key,
    "one large column": _scale_up_one_column,
    "some zero queries": _zero_some_queries,
}


@pytest.fixture
def force_int16_scoring(monkeypatch):
    monkeypatch.setattr("peerage.ops.cpu.topk.should_score_in_int16", lambda num_queries, *_: num_queries > 8)


@pytest.mark.usefixtures("force_int16_scoring")
@pytest.mark.parametrize("transform", INPUT_TRANSFORMS)
@pytest.mark.parametrize(("num_key_sets", "width"), [(1, 64), (2, 37), (2, 1)])
def test_int16_scoring_matches_fp32_scoring(transform, num_key_sets, width):
    queries, keys = INPUT_TRANSFORMS[transform](
        torch.randn(45, 2, 2, width + 3), torch.randn(num_key_sets, 250, width + 3)
    )
    scores, _ = ops.product_topk(queries, keys, [120, 130], 5, 5)
    # A single token is scored entirely in fp32, by the same dot product that rescoring uses.
    single_token_scores = [ops.product_topk(query[None], keys, [120, 130], 5, 5)[0] for query in queries]
    assert scores.equal(torch.cat(single_token_scores))


@pytest.mark.usefixtures("force_int16_scoring")
@pytest.mark.parametrize("non_finite_value", [torch.nan, torch.inf])
def test_int16_scoring_propagates_non_finite_keys_and_queries(non_finite_value):
    queries, keys = torch.rand(20, 2, 2, 6), torch.randn(2, 70, 6)
    keys[1, 5, 0] = queries[3, 0, 0, 0] = non_finite_value
    scores, experts = ops.product_topk(queries, keys, [30, 40], 4, 4)
    expected_non_finite = torch.tensor([[token == 3, True] for token in range(20)])
    assert scores[..., 0].isfinite().equal(~expected_non_finite)
    assert ((experts >= 0) & (experts < 1200)).all()


def test_large_batch_equals_brute_force():
    check_against_brute_force(torch.randn(130, 1, 2, 40), torch.randn(1, 200, 40), [100, 100], 2)


def test_very_large_k_is_exact(backend):
    check_against_brute_force(torch.randn(2, 1, 2, 4), torch.randn(1, 60, 4), [30, 30], 700)


def test_keys_sorted_by_score_equal_brute_force(backend):
    keys = torch.cat([torch.arange(300.0), -torch.arange(300.0)])[None, :, None]
    check_against_brute_force(torch.randn(20, 1, 2, 1), keys, [300, 300], 16)


def test_expert_indices_may_exceed_int32_range(backend):
    keys = torch.arange(2000.0).repeat(3)[None, :, None]
    _, experts = ops.product_topk(torch.ones(1, 1, 3, 1), keys, [2000] * 3, 1, 1)
    assert experts.item() == 2000**3 - 1


def test_candidates_limits_the_sub_keys_per_factor(backend):
    queries, keys = torch.randn(11, 2, 2, 5), torch.randn(2, 40, 5)
    scores, _ = ops.product_topk(queries, keys, [20, 20], 8, 3)
    first_scores, second_scores = (
        torch.einsum("thd,hnd->thn", queries[:, :, factor], keys.split(20, 1)[factor]).topk(3).values
        for factor in (0, 1)
    )
    torch.testing.assert_close(
        scores, (first_scores[..., None] + second_scores[..., None, :]).flatten(2).topk(8).values
    )


@pytest.mark.parametrize("non_finite_value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("num_tokens", [3, 40])
def test_non_finite_query_does_not_affect_other_queries(backend, non_finite_value, num_tokens):
    queries, keys = torch.randn(num_tokens, 2, 2, 6), torch.rand(2, 70, 6)
    expected = ops.product_topk(queries, keys, [30, 40], 5, 5)
    queries[1, 0, 1, 2] = non_finite_value
    scores, experts = ops.product_topk(queries, keys, [30, 40], 5, 5)
    assert not scores[1, 0].isfinite().any()
    assert ((experts >= 0) & (experts < 1200)).all()
    scores[1, 0], experts[1, 0] = expected[0][1, 0], expected[1][1, 0]
    torch.testing.assert_close((scores, experts), expected, rtol=0, atol=0)


@pytest.mark.parametrize("num_key_sets", [1, 3])
def test_gradients_equal_those_of_brute_force(backend, num_key_sets):
    inputs = torch.randn(13, 3, 2, 9), torch.randn(num_key_sets, 23, 9)
    output_grad = torch.randn(13, 3, 5)

    def compute_gradients(topk, dtype):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in inputs]
        return torch.autograd.grad(topk(*leaves)[0], leaves, output_grad.to(dtype))

    def brute_force_topk(queries, keys):
        return score_all_experts(queries, keys, [11, 12]).topk(5)

    actual = compute_gradients(
        lambda queries, keys: ops.product_topk(queries, keys, [11, 12], 5, 5), torch.float32
    )
    for results in zip(
        actual,
        compute_gradients(brute_force_topk, torch.float64),
        compute_gradients(brute_force_topk, torch.float32),
        strict=True,
    ):
        assert_as_accurate(*results)
