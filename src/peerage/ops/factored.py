"""The gradient of a table, stored as three small factors instead of a `[num_rows, width]` matrix.

`factored_rules` implements the ATen ops that keep it factored. `factored_tracing` supports `torch.compile`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from peerage.ops.contracts import row_squares, row_sum
from peerage.ops.precision import get_accumulation_dtype
from peerage.ops.sort_cache import enable_sort_cache
from peerage.utils.torch_compat import WrapperTensor, tree_map_only

type DispatchRule = Callable[..., Any]

_GATHER_OPS = torch.ops.peerage.gather_dot.default, torch.ops.peerage.gather_sum.default
_DISPATCH_RULES: dict[Any, DispatchRule] = {}


def register_rule(*ops: Any) -> Callable[[DispatchRule], DispatchRule]:
    """Register a function that implements `ops` for `FactoredGrad`.

    It returns `NotImplemented` for a call that must use the dense fallback.
    """

    def register(rule: DispatchRule) -> DispatchRule:
        _DISPATCH_RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


class Factors(NamedTuple):
    """The matrix whose row `r` is `Σ coefs[t, j] · vectors[t]` over the pairs with `rows[t, j] == r`."""

    rows: Tensor
    coefs: Tensor
    vectors: Tensor

    def to_dense(self, num_rows: int) -> Tensor:
        """Return the `[num_rows, width]` matrix."""
        return row_sum(self.rows, self.coefs, self.vectors, num_rows)

    def compute_squared_norms(self, num_rows: int) -> Tensor:
        """Return the squared L2 norm of each row."""
        return row_squares(self.rows, self.coefs, self.vectors, num_rows)

    @classmethod
    def from_grad(cls, grad: Tensor) -> "Factors":
        """Return the factors of any gradient. A dense gradient gets one pair per row."""
        if isinstance(grad, FactoredGrad):
            if grad.is_factored:
                return grad.factors
            grad = grad.state.dense  # type: ignore[assignment]
        rows = torch.arange(len(grad), device=grad.device)[:, None]
        return cls(rows, torch.ones_like(rows, dtype=get_accumulation_dtype(grad.dtype)), grad)


@dataclass
class GradState:
    """The value that a gradient shares with its aliases: a sum of immutable `terms`, or else `dense`."""

    terms: list[Factors] = field(default_factory=list)
    dense: Tensor | None = None
    may_be_aliased: bool = False  # Whether other code may reference the storage of `dense`.


class FactoredGrad(WrapperTensor):
    """A `[num_rows, width]` gradient that is stored as factors until an op needs its dense values.

    Accumulation, scaling, zeroing, copying and the L2 norm operate on the factors. Any other op converts it
    to a dense tensor first, so code that expects a plain tensor gets correct results.
    """

    state: GradState

    def __new__(cls, state: GradState, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Self:
        grad = super().__new__(cls, shape, dtype, device)
        grad.state = state
        return grad

    @property
    def is_factored(self) -> bool:
        return self.state.dense is None

    @property
    def factors(self) -> Factors:
        """All terms, concatenated into one."""
        terms = self.state.terms
        if not terms:
            create_empty = functools.partial(
                torch.empty, 0, device=self.device, dtype=get_accumulation_dtype(self.dtype)
            )
            return Factors(create_empty(1, dtype=torch.int64), create_empty(1), create_empty(self.shape[1]))
        if len(terms) > 1:
            pair_counts: list[Any] = [term.rows.shape[1] for term in terms]
            max_pairs = functools.reduce(torch.sym_max, pair_counts)
            rows = torch.cat(
                [F.pad(term.rows, (0, max_pairs - term.rows.shape[1]), value=-1) for term in terms]
            )
            coefs = torch.cat([F.pad(term.coefs, (0, max_pairs - term.rows.shape[1])) for term in terms])
            terms[:] = [Factors(enable_sort_cache(rows), coefs, torch.cat([term.vectors for term in terms]))]
        return terms[0]

    def materialize(self) -> Tensor:
        """Convert to dense permanently, and return the plain tensor that stores the values."""
        self.state.may_be_aliased = True
        return self.densify()

    def densify(self) -> Tensor:
        """Convert to dense until the next `zero_`. The caller must not retain the returned tensor."""
        self.state.dense = self.densify_for_accumulation().to(self.dtype)
        return self.state.dense

    def densify_for_accumulation(self) -> Tensor:
        """Convert to dense, without casting from the accumulation dtype to `self.dtype`."""
        if self.state.dense is None:
            # The result outlives the grad mode or inference mode in which the gradient is first read.
            with torch.inference_mode(False), torch.no_grad():
                self.state.dense = self.factors.to_dense(self.shape[0])
            self.state.terms = []
        return self.state.dense

    def wrap_state(self, state: GradState) -> "FactoredGrad":
        """Return a gradient with the value `state`, and the class, shape, dtype and device of this one."""
        return type(self)(state, self.shape, self.dtype, self.device)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op in _GATHER_OPS and args[-1] is not None:
            return op(*tree_map_only(FactoredGrad, FactoredGrad.materialize, args[:-1]), None)
        if op in _DISPATCH_RULES and (result := _DISPATCH_RULES[op](*args, **kwargs)) is not NotImplemented:
            return result
        to_dense = FactoredGrad.materialize if op.is_view else FactoredGrad.densify
        dense_args, dense_kwargs = tree_map_only(FactoredGrad, to_dense, (args, kwargs))
        result = op(*dense_args, **dense_kwargs)
        return args[0] if result is dense_args[0] else result

    # The members below access the storage directly, so `__torch_dispatch__` does not intercept them.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if isinstance(other, FactoredGrad):
            state = other.state
        else:
            state = GradState(dense=other.detach(), may_be_aliased=True)
        Tensor.data.__set__(self, FactoredGrad(state, other.shape, other.dtype, other.device))  # type: ignore[attr-defined]
        self.state = state

    def attach_storage(self) -> None:
        Tensor.data.__set__(self, self.materialize())  # type: ignore[attr-defined]

    def share_memory_(self) -> Self:
        self.materialize().share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.state.dense is not None and self.state.dense.is_shared()

    def __dlpack__(self, **options: Any) -> Any:
        return self.materialize().__dlpack__(**options)

    def data_ptr(self) -> int:
        return self.materialize().data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return self.materialize().numpy(force=force)

    def tolist(self) -> list[Any]:
        return self.materialize().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.materialize().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"FactoredGrad(shape={list(self.shape)}, dtype={self.dtype}, is_factored={self.is_factored})"
