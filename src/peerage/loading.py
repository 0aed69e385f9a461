"""Opening a run or a graft as a model that generates text."""

import os
import re
from pathlib import Path

import torch

from peerage import tables
from peerage.models.text_generation import TextGenerator
from peerage.runs.checkpoint import map_weights
from peerage.runs.config import FinetuneConfig
from peerage.runs.directories import GraftDirectory
from peerage.runs.training_run import TrainingRun

_HUB_NAME = re.compile(r"(?!runs/)(\w[\w.-]*/)?\w[\w.-]*")


def load(
    run_dir: str | os.PathLike[str], device: torch.device | str = "cpu", *, offload_tables: bool = False
) -> TextGenerator:
    """Load the last checkpoint of a run, or a graft with its base model, in evaluation mode.

    ```python
    model = load("runs/demo")
    print(model.complete("def main(", seed=0))
    logits = model(torch.tensor([model.tokenizer.encode("import os")]))
    ```

    Args:
        run_dir: A directory written by `train`, `finetune`, `quantize` or `save_graft`.
        device: On the CPU, the weights are memory-mapped from their file.
        offload_tables: Whether the tables stay memory-mapped on the CPU, whatever `device` is.
    """
    if (graft_directory := GraftDirectory(run_dir)).exists():
        from peerage.hf.text_model import load_grafted_model  # transformers is an optional dependency.

        return load_grafted_model(graft_directory, torch.device(device), offload_tables)
    run = TrainingRun(run_dir)
    model = run.build_meta_model()
    map_weights(run.checkpoint_path, tables.offload_tables(model) if offload_tables else model, device)
    return model.eval()


def load_run_or_pretrained(name: str, device: torch.device, offload_tables: bool = False) -> TextGenerator:
    """Load what `load` does, or a Hugging Face model by its directory or its name on the Hub."""
    path, run = Path(name).expanduser(), TrainingRun(name)
    if path.exists():
        is_ours = GraftDirectory(name).exists() or run.checkpoint_path.exists() or run.metrics_path.exists()
        is_pretrained = not is_ours and any(path.glob("model*.safetensors"))
    else:  # A missing entry of an existing directory is a misspelled path, not a name on the Hub.
        is_pretrained = bool(_HUB_NAME.fullmatch(name)) and ("/" not in name or not path.parent.exists())
    if not is_pretrained:
        return load(name, device, offload_tables=offload_tables)
    from peerage.hf.text_model import PretrainedTextModel

    model = PretrainedTextModel(name, FinetuneConfig(), device, keep_on_cpu=offload_tables)
    return tables.offload_tables(model).to(device) if offload_tables else model
