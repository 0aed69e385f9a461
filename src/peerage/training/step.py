"""One optimizer step of pretraining, which runs eagerly or from a CUDA graph."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from peerage.models.capture import find_capture_obstacle
from peerage.models.moe import pop_balance_loss
from peerage.runs.config import TrainConfig
from peerage.utils.collectives import get_world, is_distributed
from peerage.utils.cuda_graphs import GraphedFunction
from peerage.utils.devices import create_autocast_context


class TrainingStep:
    """Updates `model`, which is called through `wrapped_model`: itself, its DDP or its compiled wrapper.

    `capture_obstacle` says why the step runs eagerly. It is None if the step is replayed from a CUDA graph.
    """

    def __init__(
        self,
        config: TrainConfig,
        model: nn.Module,
        wrapped_model: Any,
        optimizer: Optimizer,
        device: torch.device,
    ) -> None:
        self._optimizer, self._device = optimizer, device
        with create_autocast_context(device, config.precision):
            obstacle = find_capture_obstacle(model)
        self.capture_obstacle = "the run is distributed" if is_distributed() else obstacle
        self._update: Callable[[Tensor], Tensor]
        self._update = functools.partial(_update_model, config, model, wrapped_model, optimizer)
        if self.capture_obstacle is None:
            for group in optimizer.param_groups:
                group["capturable"] = True
                group["lr"] = torch.tensor(group["lr"], dtype=torch.float32, device=device)
            self._update = GraphedFunction(self._update, device)

    def __call__(self, batch: Tensor, lr_factor: float) -> Tensor:
        """Return the loss and the gradient norm of `batch`, the CPU tensor of all processes' sequences."""
        for group in self._optimizer.param_groups:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(group["base_lr"] * lr_factor)
            else:
                group["lr"] = group["base_lr"] * lr_factor
        if self._device.type == "cuda":  # A copy from pageable memory may wait for the previous step.
            batch = batch.pin_memory()
        return self._update(batch.to(self._device, non_blocking=True))


def _update_model(
    config: TrainConfig, model: nn.Module, wrapped_model: Any, optimizer: Optimizer, batch: Tensor
) -> Tensor:
    world, total_loss = get_world(), torch.zeros((), device=batch.device)
    for index, micro_batch in enumerate(batch.tensor_split(config.accumulation), 1):
        sequences = world.get_local_batch(micro_batch)
        skip_sync = index < config.accumulation and world.size > 1
        with wrapped_model.no_sync() if skip_sync else nullcontext():
            with create_autocast_context(batch.device, config.precision):
                loss = wrapped_model(sequences[:, :-1], targets=sequences[:, 1:]) / batch[:, 1:].numel()
            balance_loss = config.moe_balance * pop_balance_loss(model) / config.accumulation
            (loss * world.size + balance_loss).backward()  # DDP averages the ranks' gradients.
        total_loss += loss.detach()

    grad_norm = nn.utils.clip_grad_norm_(model.parameters(), config.clip)
    optimizer.step()
    optimizer.zero_grad()
    return torch.stack([world.all_reduce_(total_loss), grad_norm.float()])
