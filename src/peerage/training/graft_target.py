"""A Hugging Face model as the target of `finetune`. Importing this module requires transformers."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from peerage.hf.attachment import get_grafts, is_grafted
from peerage.hf.calibration import calibrate
from peerage.hf.graft_files import check_base_model, write_graft_config
from peerage.hf.grafting import graft, write_graft_card
from peerage.hf.text_model import PretrainedTextModel, load_grafted_model
from peerage.runs.config import FinetuneConfig
from peerage.runs.directories import GraftDirectory
from peerage.tables import Table, offload_tables
from peerage.training.targets import FinetuneTarget, compute_weight_checksums, reject_graft_options


class GraftTarget(FinetuneTarget):
    """A transformers model whose graft is trained and saved. A model without a graft gets one."""

    def __init__(self, config: FinetuneConfig, device: torch.device) -> None:
        if (source := GraftDirectory(config.model)).exists():
            model = load_grafted_model(source, device, config.offload_tables)
        else:
            model = PretrainedTextModel(config.model, config, device, keep_on_cpu=config.offload_tables)
        model.config = dataclasses.replace(config, context=min(config.context, model.max_len))
        self._hf_model, self._is_new = model.model, not is_grafted(model.model)
        checksums = compute_weight_checksums(self._hf_model)
        if self._is_new:
            graft(self._hf_model, **config.graft_options)
        else:
            reject_graft_options(config)
        if config.offload_tables:
            offload_tables(model).to(device)
        super().__init__(config, model, get_grafts(self._hf_model), checksums)

    def calibrate(self, background_batches: Iterable[Tensor]) -> None:
        if self._is_new:
            calibrate(self._hf_model, background_batches)

    def get_row_scale(self, table: Table) -> float:
        return 1.0  # A graft's rows are in units of its gain.

    def check_same_model(self, directory: Path) -> None:
        if GraftDirectory(directory).exists():
            check_base_model(self._hf_model, GraftDirectory(directory))

    def get_checkpoint_path(self, directory: Path) -> Path:
        return GraftDirectory(directory).weights_path

    def write_config(self, directory: Path) -> None:
        write_graft_config(self._hf_model, GraftDirectory(directory))
        write_graft_card(self._hf_model, GraftDirectory(directory))
