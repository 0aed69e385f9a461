"""The custom ops from which all layers are built. `contracts` specifies each op."""

from peerage.ops import autograd as autograd  # Importing it registers the backward formulas.
from peerage.ops import factored_rules as factored_rules  # Importing it registers the dispatch rules.
from peerage.ops import flops as flops  # Importing it registers the FLOP formulas.
from peerage.ops.backends import use_backend
from peerage.ops.contracts import (
    gather_dot,
    gather_sum,
    hash_ngrams,
    product_topk,
    row_squares,
    row_sum,
    row_update,
)
from peerage.ops.factored import FactoredGrad, Factors
from peerage.ops.factored_tracing import create_factored_grad, get_factored_tag
from peerage.ops.matmul import linear
from peerage.ops.precision import cast, get_accumulation_dtype, get_activation_dtype
from peerage.ops.tokens import flatten_tokens, unflatten_tokens

__all__ = [
    "FactoredGrad",
    "Factors",
    "cast",
    "create_factored_grad",
    "flatten_tokens",
    "gather_dot",
    "gather_sum",
    "get_accumulation_dtype",
    "get_activation_dtype",
    "get_factored_tag",
    "hash_ngrams",
    "linear",
    "product_topk",
    "row_squares",
    "row_sum",
    "row_update",
    "unflatten_tokens",
    "use_backend",
]
