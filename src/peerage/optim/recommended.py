"""The recommended optimizer for a whole model."""

from typing import Any

from torch import Tensor, nn

from peerage.layers.base import RoutedLayer
from peerage.layers.router import Router
from peerage.layers.token_features import TokenFeatures
from peerage.optim.row_adamw import TABLE_LR_RATIO, RowAdamW
from peerage.tables import get_named_tables, split_parameters
from peerage.utils.hyperparameters import MUON_LR_RATIO


def create_optimizer(
    model: nn.Module,
    lr: float = 6e-3,
    *,
    muon: bool = True,
    muon_lr: float | None = None,
    table_lr: float | None = None,
    output_lr_scale: float = 1.0,
    weight_decay: float = 0.0,
    betas: tuple[float, float] = (0.8, 0.95),
    seed: int = 0,
) -> RowAdamW:
    """Return one optimizer: Muon for the hidden matrices, row updates for the tables, AdamW for the rest.

    AdamW trains the embeddings, the routers, the output head, convolutions, and vectors such as biases. The
    head is `model.get_output_embeddings()`, as in transformers.

    The tables of a layer that routes on tokens use Adagrad, so that a rare n-gram takes large steps and a
    frequent one small steps. A scheduler scales all learning rates alike.

    ```python
    optimizer = create_optimizer(model, lr=6e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=1000)
    ```

    Args:
        model: Any module. Its frozen parameters are omitted.
        lr: The learning rate of AdamW.
        muon: Whether to use Muon. If false, AdamW also trains the hidden matrices.
        muon_lr: The learning rate of Muon (default: `3 * lr`).
        table_lr: The learning rate of the tables (default: `2 * lr`).
        output_lr_scale: The learning rate of the layers' output tables, as a multiple of `table_lr`.
        weight_decay: The decoupled weight decay of the matrices, excluding the tables.
        betas: The decay rates of AdamW.
        seed: The seed of the stochastic rounding of 16-bit tables.
    """
    table_lr = TABLE_LR_RATIO * lr if table_lr is None else table_lr
    table_options = _get_table_options(model, table_lr, output_lr_scale)
    hidden_matrices = _find_hidden_matrices(model) if muon else set()

    def get_group_options(param: Tensor) -> dict[str, Any]:
        if param in hidden_matrices:
            return {"muon": True, "lr": MUON_LR_RATIO * lr if muon_lr is None else muon_lr, "momentum": 0.9}
        return table_options.get(param, {} if param.dim() >= 2 else {"weight_decay": 0.0})

    # The first two groups are those of format 2. A parameter's position seeds its stochastic rounding.
    groups: dict[Any, list[Tensor]] = {(): [], (("weight_decay", 0.0),): []}
    for param in model.parameters():
        if param.requires_grad:
            groups.setdefault(tuple(get_group_options(param).items()), []).append(param)
    return RowAdamW(
        [{"params": params, **dict(options)} for options, params in groups.items() if params],
        lr,
        betas,
        weight_decay=weight_decay,
        table_lr=table_lr,
        seed=seed,
    )


def _get_table_options(
    model: nn.Module, table_lr: float, output_lr_scale: float
) -> dict[Tensor, dict[str, Any]]:
    """Return the group options of the table weights that do not use the optimizer's defaults."""
    table_options: dict[Tensor, dict[str, Any]] = {}
    for layer in (module for module in model.modules() if isinstance(module, RoutedLayer)):
        for table in get_named_tables(layer).values():
            options: dict[str, Any] = {"table_beta": 1.0} if layer.token_context else {}
            if output_lr_scale != 1 and table in layer.output_tables:
                options["table_lr"] = output_lr_scale * table_lr
            table_options |= dict.fromkeys(table.get_row_parameters(), options)
    return table_options


def _find_hidden_matrices(model: nn.Module) -> set[Tensor]:
    excluded: set[Tensor] = set(split_parameters(model)[0])
    for name, module in model.named_modules():
        is_router = isinstance(module, Router) or name.rpartition(".")[2] == "router"
        if is_router or isinstance(module, nn.Embedding | TokenFeatures | nn.Conv1d | nn.ConvTranspose1d):
            excluded.update(module.parameters())
        get_head = getattr(module, "get_output_embeddings", None)
        if get_head and (head := get_head()) is not None:
            excluded.update(head.parameters())
    # A 3-D parameter is a batch of matrices, as in a mixture of experts.
    params = (param for param in model.parameters() if param not in excluded)
    return {param for param in params if param.dim() in (2, 3) and min(param.shape[-2:]) > 1}
