"""A Hugging Face model with its tokenizer, as the commands use it."""

import copy
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from peerage.data.chat import ChatTemplate
from peerage.data.tokenizer import Tokenizer
from peerage.hf.graft_files import read_graft_config
from peerage.hf.grafting import load_graft
from peerage.hf.projections import replace_linear_classes
from peerage.models.sampling import Sampler, sample_tokens
from peerage.models.text_generation import TextGenerator
from peerage.runs.config import FinetuneConfig
from peerage.runs.directories import GraftDirectory
from peerage.runs.training_run import FinetuningRun
from peerage.tables import offload_tables


def load_pretrained(name: str, dtype: torch.dtype | str) -> tuple[Any, Any]:
    """Return a causal model and its tokenizer, loaded from safetensors and without remote code."""
    if name.startswith("~"):
        name = str(Path(name).expanduser())
    if name.startswith((".", "/")) and not Path(name).exists():
        raise FileNotFoundError(f"{name}: no such directory")
    transformers.utils.logging.disable_progress_bar()
    try:
        model = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, use_safetensors=True, trust_remote_code=False
        )
        return model, AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"{name}: is neither a run nor a Hugging Face language model ({reason})") from error


class PretrainedTextModel(TextGenerator):
    """Wraps `model`, the Hugging Face model called `name`.

    With `keep_on_cpu`, it has the dtype for `device`, and the caller moves it there after offloading tables.
    """

    config: FinetuneConfig

    def __init__(
        self, name: str, config: FinetuneConfig, device: torch.device, *, keep_on_cpu: bool = False
    ) -> None:
        super().__init__()
        # Most CPUs have no fast 16-bit arithmetic.
        model, tokenizer = load_pretrained(name, torch.float32 if device.type == "cpu" else "auto")
        self.model: Any = model
        has_vocabulary = tokenizer.is_fast and len(tokenizer) > len(tokenizer.all_special_ids)
        if tokenizer.eos_token_id is None or not has_vocabulary:
            raise ValueError(f"{name}: needs a tokenizer.json and an end-of-sequence token")
        adds_bos_token = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        bos_token_id = tokenizer.bos_token_id if adds_bos_token else None
        self.tokenizer = Tokenizer(
            copy.deepcopy(tokenizer.backend_tokenizer), tokenizer.eos_token_id, bos_token_id
        )
        if tokenizer.chat_template:
            self.chat_template = ChatTemplate(tokenizer, self.tokenizer)
        stop_ids = model.generation_config.eos_token_id
        self.stop_token_ids = [stop_ids] if isinstance(stop_ids, int) else stop_ids or ()
        self.max_len = getattr(model.config, "max_position_embeddings", 1 << 30)
        self.config = dataclasses.replace(config, context=min(config.context, self.max_len))
        replace_linear_classes(model)
        self.to("cpu" if keep_on_cpu else device).eval()

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False).logits

    def stream_tokens(
        self, prompt: Tensor, sampler: Sampler, seed: int | None = None, padding: Tensor | None = None
    ) -> Iterator[Tensor]:
        def create_cache() -> DynamicCache:
            return DynamicCache(config=self.model.config)

        return sample_tokens(
            self._compute_next_logits, create_cache, self.max_len, prompt, padding, sampler, seed
        )

    @torch.inference_mode()
    def _compute_next_logits(self, tokens: Tensor, cache: DynamicCache, padding: Tensor | None) -> Tensor:
        positions = torch.arange(cache.get_seq_length() + tokens.shape[1], device=tokens.device)[None]
        positions = positions.expand(len(tokens), -1) - (0 if padding is None else padding)
        return self.model(
            tokens,
            attention_mask=positions >= 0,
            position_ids=positions[:, -tokens.shape[1] :].clamp_min(0),
            cache=cache,
            use_cache=True,
            logits_to_keep=1,
        ).logits[:, -1]


def get_base_model_name(directory: GraftDirectory) -> str:
    if name := read_graft_config(directory)[1].name:
        return name
    raise ValueError(f"{directory.config_path}: names no base model, so open it with peerage.hf.load_graft")


def load_grafted_model(
    directory: GraftDirectory, device: torch.device, offload: bool = False
) -> PretrainedTextModel:
    """Load the output of `finetune` or `save_graft` onto the base model that it names."""
    directory.check_no_adapter()
    run = FinetuningRun(directory.path)
    config = run.read_record().config if run.exists() else FinetuneConfig()
    text_model = PretrainedTextModel(get_base_model_name(directory), config, device, keep_on_cpu=offload)
    load_graft(text_model.model, directory.path)
    return offload_tables(text_model).to(device) if offload else text_model
