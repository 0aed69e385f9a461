"""Writing a quantized copy of a run or a graft."""

import os
import shutil

from torch import nn

from peerage.runs.checkpoint import read_weights
from peerage.runs.directories import GraftDirectory, OutputDirectory
from peerage.runs.training_run import FinetuningRun, TrainingRun
from peerage.serialization.tensor_file import write_tensors
from peerage.serialization.versions import FORMAT_VERSION
from peerage.tables import get_named_tables
from peerage.tables.quantized import get_packing, quantize_streamed_table


def quantize_directory(source: str | os.PathLike[str], target: OutputDirectory, bits: int) -> None:
    """Write the quantized weights without the optimizer state, and copy the files needed to load them."""
    packing = get_packing(bits)
    target.check_empty()
    meta_model: nn.Module
    if (graft := GraftDirectory(source)).exists():
        from peerage.hf.graft_files import read_graft_config  # transformers is an optional dependency.
        from peerage.hf.layer import build_meta_grafts

        graft.check_no_adapter()
        meta_model = build_meta_grafts(read_graft_config(graft)[0])
        weights_path, copied_paths = graft.weights_path, [graft.config_path]
    else:
        run = TrainingRun(source)
        meta_model = run.build_meta_model()
        weights_path, copied_paths = (
            run.checkpoint_path,
            [run.metrics_path, run.tokenizer_path, run.config_path],
        )
    copied_paths.insert(0, FinetuningRun(source).config_path)
    if not (tables := get_named_tables(meta_model)):
        raise ValueError(f"{weights_path.parent}: has no table of experts to quantize")
    tensors, metadata = read_weights(weights_path, meta_model)
    for name in tensors.keys() & {f"model.{name}" for name in tables}:
        tensors[name] = quantize_streamed_table(tensors[name], packing, name)

    directory_existed = target.path.exists()
    with target.lock():
        target.check_empty()
        try:
            metadata = metadata | {"format_version": str(FORMAT_VERSION)}
            write_tensors(target.path / weights_path.name, tensors, metadata)
            for path in copied_paths:
                if path.exists():
                    shutil.copyfile(path, target.path / path.name)
        except BaseException:  # Partial output would make `check_empty` reject a retry.
            for path in weights_path, *copied_paths:
                (target.path / path.name).unlink(missing_ok=True)
            if not directory_existed:
                shutil.rmtree(target.path, ignore_errors=True)
            raise
