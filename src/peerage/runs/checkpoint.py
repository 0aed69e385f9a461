"""Checkpoints. The model and the optimizer state share one safetensors file, so they are always consistent.

The file is independent of the world size: the main process gathers and writes sharded tables in slices.
"""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from peerage.layers.settings import drop_settings
from peerage.ops.packing import PACKINGS
from peerage.serialization.tensor_file import StreamedTensor, TensorFile, sort_in_file_order, write_tensors
from peerage.serialization.versions import FORMAT_VERSION, check_format_version
from peerage.tables import QuantizedTable, get_named_tables, replace_tables
from peerage.tables.prefetch import enable_row_prefetch
from peerage.tables.quantized import QUANTIZED_TRAINING_ERROR
from peerage.utils.collectives import is_main_process


def save_checkpoint(
    path: Path,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    step: int = 0,
    *,
    single_process: bool = False,
) -> None:
    """Write a checkpoint. Every rank must call this, and only the main process writes.

    With `alone=True`, the calling process writes the file whatever its rank.
    """
    sharded_tables = _get_sharded_tables(model)
    tensors = {
        name: sharded_tables[name].stream_weight()
        if name in sharded_tables
        else StreamedTensor.from_tensor(tensor)
        for name, tensor in _iterate_named_tensors(model, optimizer)
    }
    if is_main_process() or single_process:
        write_tensors(path, tensors, {"format_version": str(FORMAT_VERSION), "step": str(step)})
        return
    # Reading a slice of a sharded table is a collective, so all ranks must read them in the same order.
    for name, tensor in sort_in_file_order(tensors).items():
        for _ in tensor.slices if name in sharded_tables else ():
            pass


@torch.no_grad()
def restore_checkpoint(path: Path, model: nn.Module, optimizer: Optimizer | None) -> int:
    """Copy a checkpoint into a model and its optimizer, and return its step."""
    file, sharded_tables = open_checkpoint(path), _get_sharded_tables(model)
    if any(tensor.dtype in PACKINGS for tensor in file.tensors.values()):
        raise ValueError(f"{path}: {QUANTIZED_TRAINING_ERROR}")
    targets = dict(_iterate_named_tensors(model, optimizer))
    _check_keys_and_shapes(path, file.tensors, targets)
    for name, target in targets.items():
        columns = slice(None)
        if name in sharded_tables:
            target, layout = sharded_tables[name].columns, sharded_tables[name].layout
            columns = slice(layout.first_column, layout.first_column + layout.local_width)
        file.stream_tensor(name).copy_to(target, columns)
    return int(file.metadata.get("step", 0))


def map_weights(path: Path, model: nn.Module, device: torch.device | str = "cpu") -> None:
    """Load a checkpoint into a meta-device `model`. Weights that stay on the CPU are memory-mapped."""
    assign_weights(path, open_checkpoint(path).tensors, model)
    try:
        model.to(device)
    except torch.OutOfMemoryError as error:
        raise MemoryError(
            f"{path}: does not fit on {device}; pass --offload-tables, run `peerage quantize`, "
            "or memory-map it with --device cpu"
        ) from error
    for table in set(get_named_tables(model).values()):
        if table.weight.is_cpu:
            enable_row_prefetch(table)


def assign_weights(source: Path, saved: Mapping[str, Tensor], model: nn.Module) -> None:
    """Assign the `saved` tensors to a meta-device `model` without copying. Errors name `source`.

    A table that was saved in quantized form is replaced with a `QuantizedTable`.
    """
    saved_dtypes = {
        table: saved[f"model.{name}"].dtype
        for name, table in get_named_tables(model).items()
        if f"model.{name}" in saved
    }
    if packings := {table: PACKINGS[dtype] for table, dtype in saved_dtypes.items() if dtype in PACKINGS}:
        replace_tables(
            model,
            lambda table: QuantizedTable.empty_like(table, packings[table]) if table in packings else table,
        )
    targets = dict(_iterate_named_tensors(model, None))
    _check_keys_and_shapes(source, saved, targets)
    replacements = {tensor: saved[name] for name, tensor in targets.items()}
    state_dict = drop_settings(model.state_dict(keep_vars=True))
    model.load_state_dict({name: replacements[tensor] for name, tensor in state_dict.items()}, assign=True)


def read_weights(path: Path, model: nn.Module) -> tuple[dict[str, StreamedTensor], dict[str, str]]:
    """Return a checkpoint's weights and metadata, after validating them against the meta-device `model`."""
    file = open_checkpoint(path)
    assign_weights(path, file.tensors, model)
    return {
        name: file.stream_tensor(name) for name in file.tensors if name.startswith("model.")
    }, file.metadata


def open_checkpoint(path: Path) -> TensorFile:
    file = TensorFile(path)
    check_format_version(path, file.metadata.get("format_version"))
    return file


def _get_sharded_tables(model: nn.Module) -> dict[str, Any]:
    return {f"model.{name}": table for name, table in get_named_tables(model).items() if table.is_sharded}


def _iterate_named_tensors(model: nn.Module, optimizer: Optimizer | None) -> Iterator[tuple[str, Tensor]]:
    """Yield each checkpoint key with its tensor. A shared table appears once, under its first name."""
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        yield f"model.{name}", tensor
        if optimizer is not None:
            yield from (
                (f"optimizer.{name}.{key}", value) for key, value in optimizer.state.get(tensor, {}).items()
            )


def _check_keys_and_shapes(path: Path, saved: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    for name, expected_tensor in expected.items():
        saved_tensor = saved.get(name)
        if (
            saved_tensor is None
            or saved_tensor.shape != expected_tensor.shape
            or saved_tensor.is_floating_point() != expected_tensor.is_floating_point()
        ):
            dtype_name = str(expected_tensor.dtype).removeprefix("torch.")
            raise ValueError(
                f"{path}: missing or mismatched key {name}; "
                f"the config requires dtype {dtype_name} and shape {list(expected_tensor.shape)}"
            )
    for name in saved:
        if name.startswith("model.") and name not in expected:
            raise ValueError(f"{path}: unexpected key {name}, not defined by the config")
