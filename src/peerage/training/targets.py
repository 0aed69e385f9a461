"""The kinds of model that `finetune` trains. That of a Hugging Face model is in `graft_target`."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from peerage.layers.base import RoutedLayer
from peerage.loading import load
from peerage.models.text_generation import TextGenerator
from peerage.runs.config import FinetuneConfig
from peerage.runs.training_run import TrainingRun
from peerage.serialization.tensor_file import StreamedTensor
from peerage.tables import QuantizedTable, Table, get_named_tables
from peerage.tables.quantized import QUANTIZED_TRAINING_ERROR
from peerage.utils.options import format_flag


class FinetuneTarget(ABC):
    """A `model` whose tables are trained, and the `saved_module` within it that a checkpoint holds."""

    def __init__(
        self, config: FinetuneConfig, model: TextGenerator, saved_module: nn.Module, checksums: dict[str, int]
    ) -> None:
        tables = get_named_tables(model).values()
        if not tables:
            raise ValueError(f"{config.model}: has no table of experts to finetune")
        if any(isinstance(table, QuantizedTable) for table in tables):
            raise ValueError(f"{config.model}: {QUANTIZED_TRAINING_ERROR}")
        self.model, self.saved_module = model, saved_module
        self.source_checksums = checksums

    def compute_lr_scales(self) -> dict[Table, float]:
        """Return each table's multiple of `lr`, such that a step of 1 is about the size of its output."""
        # A row that is multiplied with the input changes that product by `width` times its step.
        scales = {table: 1 / table.width for table in get_named_tables(self.model).values()}
        layers = (layer for layer in self.model.modules() if isinstance(layer, RoutedLayer))
        return scales | {
            table: self.get_row_scale(table) for layer in layers for table in layer.output_tables
        }

    @abstractmethod
    def calibrate(self, background_batches: Iterable[Tensor]) -> None:
        """Fit an untrained router to the model's activations."""

    @abstractmethod
    def get_row_scale(self, table: Table) -> float:
        """Return the typical magnitude of an element of an output table."""

    @abstractmethod
    def check_same_model(self, directory: Path) -> None:
        """Raise if the files of `write_config` in `directory` describe another model."""

    @abstractmethod
    def get_checkpoint_path(self, directory: Path) -> Path: ...

    @abstractmethod
    def write_config(self, directory: Path) -> None:
        """Write the files that `load` needs beside the checkpoint."""


class RunTarget(FinetuneTarget):
    """The model of a training run, which trains its existing tables and is saved whole."""

    def __init__(self, config: FinetuneConfig, device: torch.device) -> None:
        reject_graft_options(config)
        self._source = TrainingRun(config.model)
        model = load(self._source.path, device, offload_tables=config.offload_tables)
        super().__init__(config, model, model, compute_weight_checksums(model))

    def calibrate(self, background_batches: Iterable[Tensor]) -> None:
        """A trained router needs no calibration."""

    def get_row_scale(self, table: Table) -> float:
        weight = table.weight.detach()
        rows = weight.any(dim=1).nonzero()[:, 0]  # A row that no token selected can still be zero.
        return float(weight[rows[:: max(len(rows) // 1024, 1)]].float().std()) if len(rows) else 1.0

    def check_same_model(self, directory: Path) -> None:
        """Restoring the checkpoint compares the shapes, and replaces every weight."""

    def get_checkpoint_path(self, directory: Path) -> Path:
        return TrainingRun(directory).checkpoint_path

    def write_config(self, directory: Path) -> None:
        TrainingRun(directory).write_config(*self._source.read_config(), self.model.tokenizer)


def compute_weight_checksums(model: nn.Module) -> dict[str, int]:
    """Return the CRC-32 of each parameter's fp32 values, which depends on neither device nor upcasting."""
    checksums = {}
    for name, param in model.named_parameters():
        checksums[name] = 0
        for chunk in StreamedTensor.from_tensor(param).slices:
            checksums[name] = zlib.crc32(chunk.cpu().float().contiguous().numpy().data, checksums[name])
    return checksums


def reject_graft_options(config: FinetuneConfig) -> None:
    if flags := ", ".join(map(format_flag, config.graft_options)):
        raise ValueError(f"{config.model}: already has experts, so it takes no {flags}")
