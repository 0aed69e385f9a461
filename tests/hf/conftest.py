import pytest
import tokenizers
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from peerage.data.tokenizer import Tokenizer

_COMMON_OPTIONS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 300}
_COMMON_OPTIONS |= {"bos_token_id": 299, "eos_token_id": 299, "pad_token_id": 0}
_LLAMA_OPTIONS = {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
_MOE_OPTIONS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_MODEL_OPTIONS = {
    "gpt2": dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    "llama": _LLAMA_OPTIONS,
    "qwen2": _LLAMA_OPTIONS,
    "qwen3": _LLAMA_OPTIONS,
    "gpt_neox": {"intermediate_size": 48},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0},
    "mistral": _LLAMA_OPTIONS,
    "smollm3": _LLAMA_OPTIONS,
    "qwen2_moe": _LLAMA_OPTIONS | _MOE_OPTIONS | {"shared_expert_intermediate_size": 8},
    "qwen3_moe": _LLAMA_OPTIONS | _MOE_OPTIONS,
    "phi": {"intermediate_size": 48},
}


@pytest.fixture(params=["gpt2", "llama", "qwen2", "qwen3", "gpt_neox", "opt"])
def model_type(request):
    return request.param


@pytest.fixture(scope="session")
def build_base():
    """Return a function that builds a tiny random stock model."""

    def build_model(model_type="gpt2", seed=0, dtype=torch.float32, **options):
        torch.manual_seed(seed)
        config = AutoConfig.for_model(model_type, **_COMMON_OPTIONS | _MODEL_OPTIONS[model_type] | options)
        return AutoModelForCausalLM.from_config(config).to(dtype).eval()

    return build_model


@pytest.fixture(scope="session")
def hf_tokenizer(prose):
    backend = tokenizers.Tokenizer.from_str(Tokenizer.train([prose], 300).to_json())
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="</s>")


@pytest.fixture(scope="session")
def base_directory(build_base, hf_tokenizer, tmp_path_factory):
    directory = tmp_path_factory.mktemp("base")
    build_base("llama").save_pretrained(directory)
    hf_tokenizer.save_pretrained(directory)
    return directory
