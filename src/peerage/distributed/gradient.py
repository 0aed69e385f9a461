"""The gradient of a sharded table."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from peerage.distributed.layout import ShardLayout
from peerage.ops import FactoredGrad, Factors, create_factored_grad, get_accumulation_dtype
from peerage.utils import torch_compat
from peerage.utils.torch_compat import WrapperTensor, tree_leaves, tree_map_only

aten = torch.ops.aten

# The ops that each rank applies to its local columns, without communication.
_LOCAL_OPS = {
    *(aten.detach, aten.alias, aten.clone, aten.copy_, aten.zero_),
    *(aten.add, aten.add_, aten.mul, aten.mul_, aten.div, aten.div_),
    *(torch_compat.foreach_mul_, torch_compat.foreach_div_, torch_compat.foreach_zero_),
}


class ShardedGrad(WrapperTensor):
    """A gradient with the full table's shape, which stores this rank's columns in factored form.

    It is not a DTensor, because `clip_grad_norm_` cannot mix DTensors with the plain gradients of DDP. Its
    norm is a plain tensor, and it converts to a dense DTensor for any op that it does not implement.
    """

    _columns: Tensor
    _layout: ShardLayout

    def __new__(cls, columns: Tensor, layout: ShardLayout) -> Self:
        shape = layout.num_rows, layout.width
        grad = super().__new__(cls, shape, columns.dtype, columns.device)
        grad._columns, grad._layout = columns, layout
        return grad

    def to_local(self) -> Tensor:
        return self._columns

    def share_memory_(self) -> Self:
        self._columns.share_memory_()
        return self

    def full_tensor(self) -> Tensor:
        return self.clone()._to_dtensor().full_tensor()  # type: ignore[attr-defined]

    def compute_mean_squares(self) -> Tensor:
        """Return `mean(g²)` of each full row. This is a collective operation of the shard group."""
        layout, factors = self._layout, Factors.from_grad(self._columns)
        squared_norms = factors.compute_squared_norms(layout.num_rows)
        if max(layout.shards.all_gather_int(factors.rows.numel())) >= layout.num_rows:
            layout.shards.all_reduce_(squared_norms)
        else:  # All shards have the same pairs, so only the selected rows are reduced.
            rows = factors.rows.flatten().clamp_min(0)
            squared_norms[rows] = layout.shards.all_reduce_(squared_norms[rows])
        return squared_norms / layout.width

    def _compute_norm(self, order: float = 2, dtype: torch.dtype | None = None) -> Tensor:
        shards, accumulation_dtype = self._layout.shards, get_accumulation_dtype(self.dtype)
        norms = torch.zeros(shards.size, dtype=accumulation_dtype, device=self.device)
        if self._columns.numel():
            norms[shards.rank] = torch.linalg.vector_norm(self._columns, order, dtype=accumulation_dtype)
        return torch.linalg.vector_norm(shards.all_reduce_(norms), order).to(dtype or self.dtype)

    def _to_dtensor(self) -> DTensor:
        columns = self._columns
        return self._layout.to_dtensor(
            columns.materialize() if isinstance(columns, FactoredGrad) else columns
        )

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A DTensor among the arguments would be dispatched first, and does not support this class.
        dtensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, DTensor)]
        if any(dtensor.dim() for dtensor in dtensors):
            args, kwargs = tree_map_only(cls, cls._to_dtensor, (args, kwargs))
        elif dtensors:
            args, kwargs = tree_map_only(DTensor, DTensor.full_tensor, (args, kwargs))
        with torch_compat.disable_subclass_torch_function():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        grad = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        if op is aten.linalg_vector_norm.default and len(args) <= 2:
            return grad._compute_norm(*args[1:], **kwargs)
        if op is torch_compat.foreach_norm.Scalar:
            return [torch.linalg.vector_norm(tensor, *args[1:], **kwargs) for tensor in args[0]]
        if op is aten.new_empty_strided.default and tuple(args[1]) == grad.shape:
            return cls(op(grad._columns, grad._columns.shape, grad._columns.stride(), **kwargs), grad._layout)

        if op is torch_compat.check_finite_and_unscale_.default:
            grads, found_inf, inverse_scale = args
            op(tree_map_only(cls, cls.to_local, grads), found_inf, inverse_scale)
            grad._layout.shards.all_reduce_(found_inf).clamp_(max=1)
            return None
        if op.overloadpacket in _LOCAL_OPS:
            result = op(*tree_map_only(cls, cls.to_local, args), **kwargs)
            if result is None:
                return None
            return grad if result is grad._columns else cls(result, grad._layout)
        dtensor_args, dtensor_kwargs = tree_map_only(cls, cls._to_dtensor, (args, kwargs))
        result = op(*dtensor_args, **dtensor_kwargs)
        return args[0] if result is dtensor_args[0] else result

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ShardedGrad(shape={list(self.shape)}, columns={self._columns!r})"


def average_over_ranks(columns: Tensor, layout: ShardLayout) -> ShardedGrad:
    """Return the mean gradient over all ranks, as in DDP. `columns` is the sum over one shard group."""
    replicas, rank_count = layout.replicas, layout.mesh.size()
    if isinstance(columns, FactoredGrad) and columns.is_factored:
        rows, coefs, vectors = columns.factors
        token_counts = replicas.all_gather_int(len(rows))
        token_bytes = rows.shape[1] * (4 + coefs.itemsize) + vectors.shape[1] * vectors.itemsize
        # Per byte of its result, an all-reduce sends twice as much as an all-gather.
        if replicas.size == 1 or sum(token_counts) * token_bytes <= 2 * columns.numel() * columns.itemsize:
            gathered = Factors(
                replicas.all_gather_indices(rows, token_counts, layout.num_rows),
                replicas.all_gather(coefs / rank_count, token_counts),
                replicas.all_gather(vectors, token_counts),
            )
            return ShardedGrad(create_factored_grad(gathered, columns), layout)
        columns = columns.materialize()
    return ShardedGrad(replicas.all_reduce_(columns / rank_count), layout)
