"""AdamW for a model that has tables."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import Optimizer, ParamsT

from peerage import ops
from peerage.optim.muon import apply_muon_update
from peerage.optim.replacement import ReplacementDetector
from peerage.tables import get_table_weights
from peerage.tables.quantized import QUANTIZED_TRAINING_ERROR
from peerage.utils.torch_compat import foreach_copy_

type ParamGroup = dict[str, Any]
type ParamState = dict[str, Tensor]

TABLE_LR_RATIO = 2
_MUON_MOMENTUM = 0.95


class RowAdamW(Optimizer):
    """Updates only the table rows that have a gradient, and applies fused AdamW to all other parameters.

    The state of a `[num_rows, width]` table is `[num_rows, 2]` (8 bytes per row in fp32), without momentum.
    Rows without a gradient are bitwise unchanged. A 16-bit table is updated with stochastic rounding, and
    other 16-bit parameters through fp32 master weights.

    In a parameter group with `"muon": True`, the matrices get the update of `torch.optim.Muon` instead of
    AdamW's, with the group's `lr`, `weight_decay` and `momentum` (default: 0.95). `create_optimizer` builds
    such groups for a model.

    ```python
    layer = peerage.PEER(64, num_experts=4096)
    optimizer = peerage.RowAdamW(layer.parameters(), lr=1e-3)
    layer(torch.randn(8, 64)).square().mean().backward()
    optimizer.step()
    ```

    Args:
        params: Parameters or parameter groups. The tables' weights are detected automatically.
        lr: The learning rate of the non-table parameters. It also scales `table_lr`. It may be a 0-d
            float32 tensor, which a scheduler or the caller fills in place.
        betas: As in `torch.optim.AdamW`, for the non-table parameters.
        eps: As in `torch.optim.AdamW`, for the non-table parameters.
        weight_decay: As in `torch.optim.AdamW`, for the non-table parameters.
        amsgrad: Must be false. Accepted for compatibility with `torch.optim.AdamW`.
        table_lr: The tables' learning rate (default: `2 * lr`). A scheduler that scales `lr` scales it by
            the same factor.
        table_beta: The decay rate of a row's running mean squared gradient, per step that updates the row.
            1 selects Adagrad, which uses their sum, so that a row's steps shrink as it is used.
        table_eps: The term added to the square root of that running mean.
        table_weight_decay: The decoupled weight decay, applied only to the rows that a step updates.
        seed: The seed of the stochastic rounding.
        foreach: Ignored, because the update is always fused. Accepted for compatibility.
        fused: Ignored, because the update is always fused. Accepted for compatibility.
        maximize: Must be false. Accepted for compatibility.
        capturable: Whether `step` can be captured in a CUDA graph. Each replay then reads the step counts
            and a tensor `lr` from the device. The other hyperparameters are fixed by the capture.
        differentiable: Must be false. Accepted for compatibility.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        table_lr: float | None = None,
        table_beta: float = 0.99,
        table_eps: float = 1e-12,
        table_weight_decay: float = 0.0,
        seed: int = 0,
        foreach: bool | None = None,
        fused: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        _reject_unsupported_options(
            {"amsgrad": amsgrad, "maximize": maximize, "differentiable": differentiable}
        )
        self._replacement_detector = ReplacementDetector()
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "table_lr": table_lr,
            "table_beta": table_beta,
            "table_eps": table_eps,
            "table_weight_decay": table_weight_decay,
            "seed": seed,
        }
        # `torch.distributed.checkpoint` requires each key of a group to be in the checkpoint that it loads.
        super().__init__(params, defaults | ({"capturable": True} if capturable else {}))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_replacement_detector"):  # The base class neither pickles nor copies it.
            params = (param for group in self.param_groups for param in group["params"])
            self._replacement_detector = ReplacementDetector(params)

    def add_param_group(self, param_group: ParamGroup) -> None:
        _check_hyperparameters({**self.defaults, **param_group})
        super().add_param_group(param_group)
        self._replacement_detector.track_weights(param_group["params"])
        param_group["base_lr"] = float(param_group["lr"])
        # The state is created here, because `torch.distributed.checkpoint` loads into existing tensors.
        table_weights = get_table_weights()
        for param in param_group["params"]:
            if param in table_weights and not param.is_floating_point():
                raise ValueError(
                    f"{QUANTIZED_TRAINING_ERROR}, or pass only the parameters that require a gradient"
                )
            if param.requires_grad:
                self.state[param] = _create_state(param, param_group, is_table=param in table_weights)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The base class would cast the state to each parameter's dtype, which loses precision in bf16.
        # These hooks bypass that cast. They run after the user's pre-hooks and before the user's post-hooks.
        saved: dict[str, Any] = {}
        previous_groups = self.param_groups

        def extract_state(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
            if any("table_lr" not in group for group in state_dict["param_groups"]):
                raise ValueError("state_dict was not saved by RowAdamW: a parameter group has no table_lr")
            saved.update(state_dict)
            return {**state_dict, "state": {}}

        def restore_state(optimizer: Optimizer) -> None:
            _keep_capture_options(self.param_groups, previous_groups)
            self._restore_state(saved)

        with (
            self.register_load_state_dict_pre_hook(extract_state),
            self.register_load_state_dict_post_hook(restore_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _restore_state(self, state_dict: dict[str, Any]) -> None:
        keys = (key for group in state_dict["param_groups"] for key in group["params"])
        entries = ((param, group) for group in self.param_groups for param in group["params"])
        for key, (param, group) in zip(keys, entries, strict=True):
            if key in state_dict["state"]:
                self.state[param] = {name: value.clone() for name, value in state_dict["state"][key].items()}
                _match_state_to_parameter(param, self.state[param], group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._replacement_detector.check_not_replaced()
        param_number = 0
        for group in self.param_groups:
            dense_entries = []
            for param in group["params"]:
                param_number += 1
                if param.grad is None:
                    continue
                if param.grad.is_sparse:
                    raise RuntimeError("RowAdamW does not support sparse gradients: use a peerage.Table")
                if param.is_cuda and not group.get("capturable") and torch.cuda.is_current_stream_capturing():
                    raise RuntimeError("capturing RowAdamW.step in a CUDA graph requires capturable=True")
                if not self.state[param]:
                    self.state[param] = _create_state(param, group, is_table=param in get_table_weights())
                state = self.state[param]
                _match_state_to_parameter(param, state, group)
                if "moments" in state:
                    _step_table(param, state, group, param_number)
                else:
                    dense_entries.append((param, state))
            _step_dense(dense_entries, group)
        return loss


def _reject_unsupported_options(options: ParamGroup) -> None:
    for name in ("amsgrad", "maximize", "differentiable"):
        if options.get(name):
            raise ValueError(f"{name}=True is not supported by RowAdamW")


def _check_hyperparameters(group: ParamGroup) -> None:
    _reject_unsupported_options(group)
    if isinstance(lr := group["lr"], Tensor) and (lr.numel() != 1 or not lr.is_floating_point()):
        raise ValueError(f"{lr=} must be a number or a floating-point tensor with one element")
    for name in ("lr", "table_lr", "eps", "table_eps", "weight_decay", "table_weight_decay"):
        if group[name] is not None and not group[name] >= 0:
            raise ValueError(f"{name}={group[name]} must not be negative")
    if not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas={group['betas']} must be at least 0 and below 1")
    if not 0 <= group["table_beta"] <= 1:
        raise ValueError(f"table_beta={group['table_beta']} must be from 0 to 1")


def _keep_capture_options(loaded_groups: list[ParamGroup], previous_groups: list[ParamGroup]) -> None:
    """Keep each group's `capturable` and its `lr` tensor, which depend on how this process runs the steps."""
    lr_values: dict[Tensor, float] = {}
    for group, previous_group in zip(loaded_groups, previous_groups, strict=True):
        group.pop("capturable", None)
        if previous_group.get("capturable"):
            group["capturable"] = True
        group["lr"] = lr = float(group["lr"])
        if isinstance(tensor := previous_group["lr"], Tensor):
            # Groups can keep sharing a tensor only if their loaded learning rates are equal.
            group["lr"] = (tensor if lr_values.setdefault(tensor, lr) == lr else tensor.clone()).fill_(lr)


def _create_state(param: Tensor, group: ParamGroup, is_table: bool) -> ParamState:
    # The state is derived from `param`, so that a DTensor parameter gets DTensor state.
    param, dtype = param.detach(), ops.get_accumulation_dtype(param.dtype)
    if not param.is_floating_point():
        raise TypeError(f"RowAdamW requires floating-point parameters, not {param.dtype}")
    if is_table:
        is_row_sharded = any(placement.is_shard(0) for placement in getattr(param, "placements", ()))
        template = (
            param[:, :1].expand(-1, 2) if is_row_sharded else torch.empty(len(param), 2, device=param.device)
        )
        moments = torch.zeros_like(template, dtype=dtype, memory_format=torch.contiguous_format)
        step = torch.zeros((), dtype=torch.int64, device=_get_table_step_device(param, group))
        return {"step": step, "moments": moments}
    if group.get("muon"):
        if param.dim() < 2 or _to_local(param).shape != param.shape:
            raise ValueError(
                f"Muon requires whole matrices, not vectors or shards, but a parameter of shape "
                f"{list(param.shape)} has the local shape {list(_to_local(param).shape)}: use muon=False"
            )
        state = {"momentum_buffer": torch.zeros_like(param, dtype=dtype)}
    else:
        state = {name: torch.zeros_like(param, dtype=dtype) for name in ("exp_avg", "exp_avg_sq")}
        state["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
    _match_state_to_parameter(param, state, group)
    return state


def _get_table_step_device(param: Tensor, group: ParamGroup) -> torch.device:
    # On the CPU, incrementing the step count needs no kernel launch, but a CUDA graph would not repeat it.
    return param.device if group.get("capturable") else torch.device("cpu")


def _match_state_to_parameter(param: Tensor, state: ParamState, group: ParamGroup) -> None:
    """Convert `state` to the device, accumulation dtype and strides of `param`, which may have changed."""
    dtype, is_table = ops.get_accumulation_dtype(param.dtype), "moments" in state
    for name, value in state.items():
        if name == "step":
            state[name] = value.to(_get_table_step_device(param, group) if is_table else param.device)
        elif not is_table and value.stride() != param.stride():
            state[name] = torch.empty_like(param, dtype=dtype).copy_(value)
        elif value.dtype != dtype or value.device != param.device:
            state[name] = value.to(param.device, dtype)
    if is_table or param.dtype == dtype:
        state.pop("master", None)
    elif "master" not in state:
        state["master"] = param.detach().to(dtype)


def _get_table_lr(group: ParamGroup, device: torch.device) -> tuple[float, Tensor | None]:
    """Return the tables' learning rate as a product of a number and an optional tensor on `device`."""
    lr, table_lr, base_lr = group["lr"], group["table_lr"], group["base_lr"]
    if table_lr is not None and not base_lr:
        return table_lr, None
    if isinstance(lr, Tensor) and group.get("capturable"):
        return TABLE_LR_RATIO if table_lr is None else table_lr / base_lr, lr.to(device).reshape(())
    return TABLE_LR_RATIO * float(lr) if table_lr is None else table_lr * (float(lr) / base_lr), None


def _step_table(param: Tensor, state: ParamState, group: ParamGroup, param_number: int) -> None:
    lr, lr_scale = _get_table_lr(group, param.device)
    # The hash of a tuple of integers is the same in every process.
    seed, step = hash((group["seed"], param_number)) % 2**62, state["step"].add_(1)
    seed, seed_offset = (seed, step) if group.get("capturable") else (seed + int(step), None)
    table, factors = _to_local(param), ops.Factors.from_grad(_to_local(param.grad))
    mean_squares = None
    if hasattr(param.grad, "compute_mean_squares"):  # A `ShardedGrad`: each row is split across ranks.
        mean_squares = param.grad.compute_mean_squares()  # type: ignore[union-attr]
    elif table.shape[1] != param.shape[1]:
        raise ValueError(
            f"RowAdamW needs statistics of full rows, but has only {table.shape[1]} of {param.shape[1]} "
            "columns: shard the columns with peerage.shard, and modify gradients only in place"
        )
    if len(table):
        hyperparameters = group["table_beta"], group["table_eps"], group["table_weight_decay"]
        ops.row_update(
            table,
            _to_local(state["moments"]),
            *factors,
            lr,
            *hyperparameters,
            seed,
            mean_squares,
            lr_scale,
            seed_offset,
        )
    torch.autograd.graph.increment_version(param)


def _step_dense(entries: list[tuple[Tensor, ParamState]], group: ParamGroup) -> None:
    weights, grads, grad_copies = [], [], []
    for param, state in entries:
        weight = _to_local(param)
        if "master" in state:
            # A value that differs from its rounded master was loaded or modified, so it replaces the master.
            master = _to_local(state["master"])
            weight = torch.where(master.to(weight.dtype) == weight, master, weight, out=master)
        # The fused kernel iterates over raw memory, so a gradient needs the dtype and strides of its weight.
        grad = _to_local(param.grad)
        if isinstance(grad, ops.FactoredGrad):
            grad = grad.densify()
        if grad.dtype != weight.dtype or grad.stride() != weight.stride():
            grad_copies.append((torch.empty_like(weight), grad))
            grad = grad_copies[-1][0]
        weights.append(weight)
        grads.append(grad)
    _copy_tensors(grad_copies)

    def get_state_tensors(name: str) -> list[Tensor]:
        return [_to_local(state[name]) for _, state in entries]

    if group.get("muon"):
        apply_muon_update(
            weights,
            grads,
            get_state_tensors("momentum_buffer"),
            lr=group["lr"] if group.get("capturable") else float(group["lr"]),
            momentum=group.get("momentum", _MUON_MOMENTUM),
            weight_decay=group["weight_decay"],
        )
    else:
        adamw(
            weights,
            grads,
            get_state_tensors("exp_avg"),
            get_state_tensors("exp_avg_sq"),
            [],
            get_state_tensors("step"),
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{name: group[name] for name in ("lr", "eps", "weight_decay")},
        )

    _copy_tensors(
        [(_to_local(param), _to_local(state["master"])) for param, state in entries if "master" in state]
    )
    torch.autograd.graph.increment_version([param for param, _ in entries])


def _copy_tensors(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Copy the second tensor of each pair to the first, with one kernel launch per pair of dtypes."""
    for dtypes in dict.fromkeys((target.dtype, source.dtype) for target, source in pairs):
        batch = [(target, source) for target, source in pairs if (target.dtype, source.dtype) == dtypes]
        foreach_copy_([target for target, _ in batch], [source for _, source in batch])


def _to_local(tensor: Any) -> Tensor:
    """Return this rank's shard of a DTensor, or any other tensor unchanged."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
