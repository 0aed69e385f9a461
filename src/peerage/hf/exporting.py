"""Writing a run or a graft as a directory that transformers opens."""

import dataclasses
import os

import tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerFast

from peerage.hf.grafting import load_graft
from peerage.hf.modeling import PeerageConfig, PeerageForCausalLM
from peerage.hf.text_model import get_base_model_name, load_pretrained
from peerage.runs.checkpoint import read_weights
from peerage.runs.config import PATH_OPTIONS
from peerage.runs.directories import ExportDirectory, GraftDirectory
from peerage.runs.model import TextModel
from peerage.runs.training_run import TrainingRun
from peerage.serialization.tensor_file import write_tensors
from peerage.tables import QuantizedTable, get_named_tables

_END_TOKEN = "<|peerage_end|>"


def export(run_dir: str | os.PathLike[str], out: str | os.PathLike[str]) -> None:
    """Write a whole model, with its tokenizer and a model card, in the format of transformers.

    ```python
    export("runs/mine", "mine-hf")
    model = AutoModelForCausalLM.from_pretrained("mine-hf")
    ```

    Args:
        run_dir: A directory written by `train`, `finetune`, `quantize` or `save_graft`.
        out: The output directory, which must be empty or missing.
    """
    target = ExportDirectory(out)
    target.check_empty()
    if (graft_directory := GraftDirectory(run_dir)).exists():
        _export_graft(graft_directory, target)
    else:
        _export_run(TrainingRun(run_dir), target)


def _export_graft(source: GraftDirectory, target: ExportDirectory) -> None:
    source.check_no_adapter()
    model, tokenizer = load_pretrained(get_base_model_name(source), "auto")
    load_graft(model, source.path)
    with target.lock():
        model.save_pretrained(target.path)
        tokenizer.save_pretrained(target.path)


def _export_run(source: TrainingRun, target: ExportDirectory) -> None:
    model = source.build_meta_model()
    weights, _ = read_weights(source.checkpoint_path, model)
    special_token_ids = dict.fromkeys(
        ("bos_token_id", "eos_token_id", "pad_token_id"), model.tokenizer.eos_token_id
    )
    tables = get_named_tables(model).values()
    config = PeerageConfig(
        {name: value for name, value in dataclasses.asdict(model.config).items() if name not in PATH_OPTIONS},
        table_bits=next((table.bits for table in tables if isinstance(table, QuantizedTable)), None),
        separator_token_id=model.tokenizer.eos_token_id,
        architectures=[PeerageForCausalLM.__name__],
        dtype="float32",
        vocab_size=model.vocab_size,
        hidden_size=model.config.model_size,
        num_attention_heads=model.config.num_heads,
        head_dim=model.config.attn_size,
        num_hidden_layers=model.config.num_layers,
        max_position_embeddings=model.config.context,
        **special_token_ids,
    )
    # With a static cache on a GPU, `generate` would compile the model again for each length.
    generation_config = GenerationConfig(**special_token_ids, disable_compile=True)
    tokenizer = _convert_tokenizer(model)
    with target.lock():
        write_tensors(target.weights_path, weights, {"format": "pt"})
        for component in tokenizer, generation_config, config:
            component.save_pretrained(target.path)
        config.write_model_card(target.path)


def _convert_tokenizer(model: TextModel) -> PreTrainedTokenizerFast:
    backend = tokenizers.Tokenizer.from_str(model.tokenizer.to_json())
    backend.post_processor = None
    backend.add_special_tokens([_END_TOKEN])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=model.config.context,
        split_special_tokens=True,
        padding_side="left",
        **dict.fromkeys(("bos_token", "eos_token", "pad_token"), _END_TOKEN),
    )
