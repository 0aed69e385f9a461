"""`Table`, a weight matrix of which each token reads a few rows, and functions that find a model's tables."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from peerage import ops
from peerage.tables.initialization import draw_seed, fill_normal
from peerage.tables.load_checks import check_loaded_weight
from peerage.utils.torch_compat import is_exporting

# An optimizer receives only parameters, and finds the tables' weights through this registry. A marker
# attribute on the parameter would not survive `deepcopy`, `to_empty` or FSDP.
_live_tables: "weakref.WeakSet[Table]" = weakref.WeakSet()


class Table(nn.Module):
    """A learned `[num_rows, width]` matrix whose compute cost is proportional to the rows that are selected.

    `dot` and `sum` take `rows`, an int64 tensor of shape `[..., pairs]` with the row indices of each token.
    Index -1 is padding and selects no row.

    `weight.grad` is stored as factors. Set `table.dense_grad = True` for an optimizer that reads the
    gradient's storage directly.

    ```python
    table = peerage.Table(10_000, 64)
    rows, x = torch.randint(10_000, (8, 16)), torch.randn(8, 64)
    hidden = table.dot(rows, x)  # [8, 16]
    y = table.sum(rows, hidden)  # [8, 64]
    ```

    Args:
        num_rows: The number of rows.
        width: The number of columns.
        std: The standard deviation of the normal initialization (default: `width ** -0.5`).
        device: The device of `weight`.
        dtype: The dtype of `weight`: float64, float32, bfloat16 or float16.
    """

    # If the table is memory-mapped, `prefetch(weight, rows)` is called before each gather.
    prefetch: Callable[[Tensor, Tensor], None] | None = None
    is_offloaded = False  # Whether `offload_tables` keeps the weight in host memory.

    def __init__(
        self,
        num_rows: int,
        width: int,
        *,
        std: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if num_rows < 1 or width < 1:
            raise ValueError(f"{num_rows=} and {width=} must be at least 1")
        if dtype not in (None, torch.float64, torch.float32, torch.bfloat16, torch.float16):
            raise TypeError(f"a table's dtype must be float64, float32, bfloat16 or float16, not {dtype}")
        self.num_rows, self.width = num_rows, width
        self.std = width**-0.5 if std is None else std
        self.dense_grad = False
        self.weight = nn.Parameter(torch.empty(num_rows, width, device=device, dtype=dtype))
        self.reset_parameters()
        self.register_load_state_dict_pre_hook(check_loaded_weight)
        _live_tables.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _live_tables.add(self)

    @property
    def is_sharded(self) -> bool:
        return hasattr(self.weight, "placements")

    @property
    def has_derived_weight(self) -> bool:
        """Whether `weight` is computed from other parameters, by pruning or a parametrization."""
        # Pruning and the hook-based `weight_norm` and `spectral_norm` keep `weight` as a plain attribute.
        return is_parametrized(self) or "weight" in self.__dict__

    def check_plain_weight(self, name: str) -> None:
        """Raise if `weight`, whose qualified name is `name`, is derived from other parameters."""
        if self.has_derived_weight:
            raise ValueError(
                f"{name} is pruned or parametrized: first call prune.remove or remove_parametrizations on it"
            )

    def configure_replacement(self, replacement: "Table") -> "Table":
        """Return `replacement`, prepared to take this table's position in a model."""
        return replacement.train(self.training)

    def get_row_parameters(self) -> list[Tensor]:
        """Return `weight`, or the parameters with `num_rows` rows of a pruned or parametrized table."""
        return [param for param in self.parameters() if param.dim() == 2 and len(param) == self.num_rows]

    def reset_parameters(self) -> None:
        if type(self.weight.data) is not Tensor:  # A subclass, such as FSDP's DTensor, initializes its shard.
            nn.init.normal_(self.weight, std=self.std)
        elif not self.weight.is_meta:
            fill_normal(self.weight, self.std, int(draw_seed()), self.width)

    def dot(self, rows: Tensor, x: Tensor, trainable: Tensor | None = None) -> Tensor:
        """Return the dot products `weight[rows] · x`, of shape `[..., pairs]`.

        Args:
            rows: Row indices, of shape `[..., pairs]`.
            x: One vector per token, of shape `[..., width]`.
            trainable: A boolean mask of shape `[num_rows]`. Rows where it is false get no gradient.
        """
        return self(ops.gather_dot, rows, x, trainable)

    def sum(self, rows: Tensor, weights: Tensor, trainable: Tensor | None = None) -> Tensor:
        """Return the weighted sums `Σ weights · weight[rows]`, of shape `[..., width]`.

        Args:
            rows: Row indices, of shape `[..., pairs]`.
            weights: The coefficient of each selected row, of shape `[..., pairs]`.
            trainable: A boolean mask of shape `[num_rows]`. Rows where it is false get no gradient.
        """
        return self(ops.gather_sum, rows, weights, trainable)

    def forward(self, op: Any, rows: Tensor, operand: Tensor, trainable: Tensor | None) -> Tensor:
        """Run the gather `op`. `dot` and `sum` call the module, so that hooks such as FSDP's run for both."""
        if rows.dim() == 0 or operand.dim() == 0 or rows.shape[:-1] != operand.shape[:-1]:
            name = "x" if op is ops.gather_dot else "weights"
            raise ValueError(
                f"rows.shape={list(rows.shape)} and {name}.shape={list(operand.shape)} must have at least "
                "one dimension, and be equal in all dimensions except the last"
            )
        if self.prefetch is not None:
            self.prefetch(self.weight, rows)
        return self._gather(op, rows, operand, trainable)

    def _gather(self, op: Any, rows: Tensor, operand: Tensor, trainable: Tensor | None) -> Tensor:
        weight = self._get_local_weight()
        needs_grad = torch.is_grad_enabled() and weight.requires_grad
        if needs_grad and trainable is not None:
            self._check_trainable(trainable)
            weight = _FreezeRows.apply(weight, ~trainable)
        factored = needs_grad and not self.dense_grad and not is_exporting()
        return op(weight, rows, operand, ops.get_factored_tag(rows) if factored else None)

    def _check_trainable(self, trainable: Tensor) -> None:
        if trainable.shape != (self.num_rows,) or trainable.dtype != torch.bool:
            raise ValueError(
                f"trainable has dtype {trainable.dtype} and shape {list(trainable.shape)}, "
                f"expected torch.bool and [{self.num_rows}]"
            )
        if self.has_derived_weight and (is_parametrized(self) or not hasattr(self, "weight_mask")):
            raise ValueError(
                "train_mem_mask cannot freeze rows of a parametrized table, because a parametrization can "
                "make each row depend on the others: remove the parametrization or the mask"
            )

    def _get_local_weight(self) -> Tensor:
        """Return the part of the weight that this process stores."""
        return self.weight

    def extra_repr(self) -> str:
        return f"{self.num_rows}, {self.width}, dtype={self.weight.dtype}"


class _FreezeRows(torch.autograd.Function):
    """The identity function, whose backward pass zeroes the gradient of the `frozen` rows."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, frozen: Tensor) -> Tensor:
        ctx.save_for_backward(frozen)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (frozen,) = ctx.saved_tensors
        return grad.masked_fill(frozen[:, None], 0), None


def get_table_weights() -> set[Tensor]:
    """Return the row parameters of every table in this process."""
    return {param for table in _live_tables for param in table.get_row_parameters()}


def get_named_tables(model: nn.Module) -> dict[str, Table]:
    """Return the tables of `model`, keyed by their weights' names. A shared table appears under each name."""
    modules = model.named_modules(remove_duplicate=False)
    return {f"{name}.weight".lstrip("."): table for name, table in modules if isinstance(table, Table)}


def replace_tables[Model: nn.Module](model: Model, convert: Callable[[Table], Table]) -> Model:
    """Replace each table of `model` with `convert(table)`, and return `model`.

    Shared tables stay shared, and offloaded ones offloaded. If a conversion raises, no table is replaced.
    """
    if isinstance(model, Table):
        raise TypeError("model must contain a Table, not be one: wrap it, as in nn.ModuleList([table])")
    tables = get_named_tables(model)
    if not tables:
        raise ValueError(f"model, a {type(model).__name__}, contains no peerage.Table")
    for name, table in tables.items():
        table.check_plain_weight(name)
    converted: dict[Tensor, Table] = {}
    for table in tables.values():
        if table.weight not in converted:
            converted[table.weight] = table.configure_replacement(convert(table))
    for name, table in tables.items():
        model.set_submodule(name.removesuffix(".weight"), converted[table.weight])
    return model


def split_parameters(model: nn.Module) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """Return `(table_parameters, other_parameters)`, so that each list can have its own optimizer.

    ```python
    tables, others = peerage.split_parameters(peerage.PEER(64, num_experts=4096))
    optimizers = [peerage.RowAdamW(tables, table_lr=2e-3), torch.optim.SGD(others, lr=0.1)]
    ```

    Args:
        model: Any module. The table parameters are the `[num_rows, width]` weights of its `Table`s. Both
            lists are in the order of `model.parameters()`, with each shared parameter listed once.
    """
    table_weights, params = get_table_weights(), list(model.parameters())
    return (
        [param for param in params if param in table_weights],
        [param for param in params if param not in table_weights],
    )
