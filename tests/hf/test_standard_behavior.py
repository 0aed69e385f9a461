"""Models with experts behave as a stock model does. The stock model runs every test too, as the control."""

import copy
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import accelerate
import peft
import pytest
import torch
import transformers
from helpers import collect_gradients, is_factored
from hf_helpers import MASK, TOKENS, add_random_graft, build_trainer, compute_logits
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

import peerage
import peerage.hf
from peerage.cli import main

pytestmark = pytest.mark.slow

GREEDY = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
GRAFTS = {
    "stock": ("llama", None),
    "graft": ("llama", {"blocks": [0]}),
    "gpt2 graft": ("gpt2", {"blocks": [0, 1], "share_tables": True}),
    "replaced": ("llama", {"blocks": [0, 1], "replace": True, "freeze_base": False, "share_tables": True}),
    "ngram graft": ("gpt2", {"blocks": [0, 1], "layer": "ngram", "share_tables": True}),
    "token replaced": (
        "llama",
        {"blocks": [0], "query_source": "both", "replace": True, "freeze_base": False},
    ),
}
HAIKU_PEER = "--ffn peer --backbone haiku --optimizer adamw"
EXPORTS = {
    "export": HAIKU_PEER,
    "shared export": f"{HAIKU_PEER} --ffn-blocks 0 1 --share-tables --positions learned",
    "ngram export": "--ffn ngram --ffn-blocks 0 1 --backbone modern --optimizer muon --output-lr-scale 25",
}


@pytest.fixture(scope="module", params=[*GRAFTS, *EXPORTS])
def saved(request, build_base, hf_tokenizer, tiny_train_command, tmp_path_factory):
    """The directory of a saved model, and the logits that the model gave before it was saved."""
    directory = tmp_path_factory.mktemp("model")
    if request.param in EXPORTS:
        run_directory = tmp_path_factory.mktemp("run")
        flags = EXPORTS[request.param].split()
        assert main([*tiny_train_command, "--steps", "5", "--out", str(run_directory), *flags]) == 0
        peerage.hf.export(run_directory, directory)
        return directory, torch.no_grad()(peerage.load(run_directory))(TOKENS)
    model_type, options = GRAFTS[request.param]
    model = build_base(model_type) if options is None else add_random_graft(build_base(model_type), **options)
    model.save_pretrained(directory)
    hf_tokenizer.save_pretrained(directory)
    return directory, compute_logits(model)


@pytest.fixture
def directory(saved):
    return saved[0]


@pytest.fixture
def expected_logits(saved):
    return saved[1]


@pytest.fixture
def model(directory):
    return AutoModelForCausalLM.from_pretrained(directory)


def load_strictly(directory, auto_class=AutoModelForCausalLM, **options):
    model, loading_info = auto_class.from_pretrained(directory, output_loading_info=True, **options)
    assert not any(loading_info.values())
    return model


def test_loading_restores_every_weight(directory, expected_logits):
    assert compute_logits(load_strictly(directory)).equal(expected_logits)


@pytest.mark.parametrize("options", [{"max_shard_size": "40kB"}, {"variant": "test"}], ids=str)
def test_save_options_round_trip(model, expected_logits, tmp_path, options):
    model.save_pretrained(tmp_path, **options)
    loaded = load_strictly(tmp_path, variant=options.get("variant"))
    assert type(loaded) is type(model)
    assert compute_logits(loaded).equal(expected_logits)
    assert len(list(loaded.parameters())) == len(list(model.parameters()))


def test_config_can_be_passed_and_saved_separately(model, expected_logits, tmp_path):
    model.save_pretrained(tmp_path)
    saved_config = (tmp_path / "config.json").read_text()
    for loader in AutoModelForCausalLM, type(model):
        assert compute_logits(load_strictly(tmp_path, loader, config=model.config)).equal(expected_logits)
    for config in (
        model.config,
        AutoConfig.from_pretrained(tmp_path),
        type(model.config).from_pretrained(tmp_path),
    ):
        config.save_pretrained(tmp_path)
        assert (tmp_path / "config.json").read_text() == saved_config
    assert compute_logits(load_strictly(tmp_path, type(model))).equal(expected_logits)


def test_generation_config_is_optional(model, expected_logits, tmp_path):
    model.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    assert compute_logits(load_strictly(tmp_path)).equal(expected_logits)


def test_dtype_argument_casts_the_model(directory, expected_logits):
    logits = compute_logits(load_strictly(directory, dtype=torch.bfloat16))
    assert logits.dtype == torch.bfloat16
    assert (logits - expected_logits).abs().median() < 4 * torch.finfo(
        logits.dtype
    ).eps * expected_logits.std()


def test_from_config_builds_the_same_architecture(model, expected_logits):
    torch.manual_seed(1)
    built = AutoModelForCausalLM.from_config(model.config).eval()
    assert not compute_logits(built).allclose(expected_logits)
    built.load_state_dict(model.state_dict())
    built.init_weights()
    assert compute_logits(built).equal(expected_logits)


def assert_freshly_initialized(model, names):
    reference = dict(AutoModelForCausalLM.from_config(model.config).named_parameters())
    for name in names:
        assert model.get_parameter(name).norm().item() == pytest.approx(
            reference[name].norm().item(), rel=0.25
        )


def test_meta_device_build_initializes_as_usual(directory):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(directory))
    for tensor in (*model.to_empty(device="cpu").parameters(), *model.buffers()):
        tensor.detach().fill_(torch.nan)
    model.init_weights()
    assert_freshly_initialized(model, dict(model.named_parameters()))
    assert compute_logits(model).isfinite().all()


def test_missing_weights_are_initialized_and_the_others_kept(model, tmp_path):
    model.save_pretrained(tmp_path)
    weights, parameters = load_file(tmp_path / "model.safetensors"), dict(model.named_parameters())
    missing = {
        name for name in parameters if name.endswith(("keys", "down.weight", "o_proj.weight", "c_fc.weight"))
    }
    save_file({name: weights[name] for name in weights.keys() - missing}, tmp_path / "model.safetensors")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_freshly_initialized(loaded, missing)
    assert all(loaded.get_parameter(name).equal(parameters[name]) for name in parameters.keys() - missing)


@pytest.mark.parametrize(
    "auto_class", ["AutoModelForSequenceClassification", "AutoModelForTokenClassification"]
)
def test_other_task_heads_keep_the_backbone(model, directory, tmp_path, auto_class):
    auto_class, expected = getattr(transformers, auto_class), model.base_model(TOKENS).last_hidden_state
    classifier = auto_class.from_pretrained(directory, num_labels=3)
    assert_close(classifier.base_model(TOKENS).last_hidden_state, expected)
    assert list(classifier.parameters())[-1].requires_grad
    classifier.save_pretrained(tmp_path)
    assert compute_logits(load_strictly(tmp_path, auto_class)).equal(compute_logits(classifier))


def test_backbone_loads_and_saves_alone(model, directory, tmp_path):
    expected = model.base_model(TOKENS).last_hidden_state
    AutoModel.from_pretrained(directory).save_pretrained(tmp_path)
    for auto_class in AutoModel, AutoModelForCausalLM:
        assert_close(auto_class.from_pretrained(tmp_path).base_model(TOKENS).last_hidden_state, expected)


def test_pipeline_generates_the_models_tokens(model, directory):
    tokenizer = AutoTokenizer.from_pretrained(directory)
    tokens = model.generate(**tokenizer("the cat", return_tensors="pt"), **GREEDY)
    (result,) = transformers.pipeline("text-generation", str(directory))(
        "the cat", return_tensors=True, **GREEDY
    )
    assert result["generated_token_ids"] == tokens[0].tolist()


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["deepcopy", "pickle"]
)
def test_copy_is_independent(model, expected_logits, clone):
    duplicate = clone(model)
    for param in model.parameters():
        param.detach().zero_()
    assert type(duplicate) is type(model)
    assert_close(compute_logits(duplicate), expected_logits)


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded modules")
def test_device_map_with_offload_keeps_the_outputs(model, directory, expected_logits, tmp_path):
    max_memory = {"cpu": model.get_memory_footprint() * 3 // 4}
    offloaded = load_strictly(
        directory, device_map="auto", max_memory=max_memory, offload_folder=tmp_path / "offload"
    )
    assert "disk" in offloaded.hf_device_map.values()
    assert_close(compute_logits(offloaded), expected_logits)
    offloaded.save_pretrained(tmp_path / "saved")
    assert_close(compute_logits(load_strictly(tmp_path / "saved")), expected_logits)


def test_cpu_offload_keeps_the_outputs(model, expected_logits):
    assert_close(compute_logits(accelerate.cpu_offload(model, "cpu")), expected_logits)


def test_concurrent_calls_are_independent(model):
    batches = [(TOKENS.roll(shift, 1), MASK.roll(shift, 0)) for shift in range(4)]
    expected = [model(tokens, attention_mask=mask).logits for tokens, mask in batches]
    barrier = threading.Barrier(len(batches), timeout=60)

    def wait_for_other_calls(module, args):
        barrier.wait()

    for module in model.modules():  # No call passes a leaf module before all have reached it.
        if not list(module.children()):
            module.register_forward_pre_hook(wait_for_other_calls)
    with ThreadPoolExecutor(len(batches)) as pool:
        assert_close(
            list(pool.map(lambda batch: model(batch[0], attention_mask=batch[1]).logits, batches)), expected
        )


def test_forward_takes_embeddings_and_returns_hidden_states_and_tuples(model, expected_logits):
    outputs = model(inputs_embeds=model.get_input_embeddings()(TOKENS), output_hidden_states=True)
    assert_close(outputs.logits, expected_logits)
    assert len(outputs.hidden_states) == model.config.num_hidden_layers + 1
    assert_close(model.get_output_embeddings()(outputs.hidden_states[-1]), expected_logits)
    loss, logits, *_ = model(TOKENS, labels=TOKENS, return_dict=False)
    assert_close(loss, torch.nn.functional.cross_entropy(logits[:, :-1].mT, TOKENS[:, 1:]))


def test_position_ids_separate_packed_sequences(model):
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3]]).expand(3, -1)
    expected = torch.cat([model(TOKENS[:, :3]).logits, model(TOKENS[:, 3:]).logits], dim=1)
    assert_close(model(TOKENS, position_ids=positions, use_cache=False).logits, expected)
    spread = model(
        TOKENS, attention_mask=torch.ones_like(TOKENS), position_ids=5 * torch.arange(7)[None]
    ).logits
    assert not spread.equal(compute_logits(model))


def test_resized_vocabulary_round_trips(model, expected_logits, tmp_path):
    vocab_size = model.config.vocab_size
    model.resize_token_embeddings(vocab_size + 5)
    model.save_pretrained(tmp_path)
    loaded = load_strictly(tmp_path)
    assert_close(compute_logits(loaded)[..., :vocab_size], expected_logits)
    assert loaded(torch.tensor([[vocab_size + 4]])).logits.shape == (1, 1, vocab_size + 5)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_keeps_the_gradients(model, use_reentrant):
    def compute_gradients():
        model.zero_grad()
        outputs = [
            model(TOKENS, attention_mask=mask, use_cache=False).logits for mask in (MASK, MASK.flip(1))
        ]
        sum(logits.sin().mean() for logits in outputs).backward()
        return collect_gradients(model)

    model.train().requires_grad_()
    expected = compute_gradients()
    model.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    assert model.is_activation_checkpointing
    assert_close(compute_gradients(), expected)
    assert is_factored(model)


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 3}], ids=str)
def test_cached_generation_equals_uncached(model, options):
    common = GREEDY | {"attention_mask": MASK, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(TOKENS, **common, use_cache=False, num_beams=options.get("num_beams", 1))
    outputs = model.generate(TOKENS, **common, **options)
    assert_close((outputs.sequences, outputs.logits), (expected.sequences, expected.logits))


@pytest.mark.parametrize("cache_name", ["cache", "past_key_values"])
@pytest.mark.filterwarnings("ignore:.*past_key_values.*deprecated")
def test_manual_decoding_loop_equals_one_call(model, expected_logits, cache_name):
    cache, logits = None, []
    for tokens in TOKENS.split([1, 3, 1, 2], dim=1):
        outputs = model(tokens, use_cache=True, **{cache_name: cache})
        cache = outputs.cache
        logits.append(outputs.logits)
    assert_close(torch.cat(logits, dim=1), expected_logits)


def test_assisted_generation_equals_greedy(model):
    assistant = copy.deepcopy(model)
    assistant.get_input_embeddings().weight.detach().mul_(torch.rand(model.config.hidden_size) + 0.5)
    expected = model.generate(TOKENS[:1], **GREEDY)
    assert model.generate(TOKENS[:1], assistant_model=assistant, **GREEDY).equal(expected)
    assert model.generate(TOKENS[:1], prompt_lookup_num_tokens=3, **GREEDY).equal(expected)


def build_lora_config():
    return peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_add_adapter_saves_and_loads(model, expected_logits, tmp_path):
    model.add_adapter(build_lora_config())
    logits = compute_logits(model.eval())
    assert not logits.allclose(expected_logits)
    model.save_pretrained(tmp_path)
    assert_close(compute_logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_peft_model_saves_loads_and_merges(model, directory, tmp_path):
    model = peft.get_peft_model(model, build_lora_config()).eval()
    logits = compute_logits(model)
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(directory), tmp_path / "adapter"
    )
    assert_close(compute_logits(loaded), logits)
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(compute_logits(load_strictly(tmp_path / "merged")), logits)


def test_trainer_resumes_bitwise(model, directory, expected_logits, tmp_path):
    build_trainer(model, tmp_path).train()
    logits = compute_logits(model.eval())
    assert not logits.allclose(expected_logits)
    assert compute_logits(load_strictly(tmp_path / "checkpoint-4")).equal(logits)
    resumed = AutoModelForCausalLM.from_pretrained(directory)
    build_trainer(resumed, tmp_path).train(str(tmp_path / "checkpoint-2"))
    assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_sft_trainer_trains_from_a_path_with_row_updates(directory, expected_logits, prose, tmp_path):
    import datasets
    import trl

    options = {
        "max_steps": 2,
        "max_length": 16,
        "save_strategy": "no",
        "report_to": [],
        "use_cpu": True,
        "bf16": False,
    }
    trainer = trl.SFTTrainer(
        str(directory),
        trl.SFTConfig(tmp_path, **options),
        train_dataset=datasets.Dataset.from_dict({"text": prose.splitlines()[:16]}),
        optimizer_cls_and_kwargs=(peerage.RowAdamW, {"lr": 1e-2}),
    )
    assert compute_logits(trainer.model.eval()).equal(expected_logits)
    trainer.train()
    assert not compute_logits(trainer.model.eval()).allclose(expected_logits)
    for table in peerage.split_parameters(trainer.model)[0]:
        assert trainer.optimizer.state[table]["moments"].any()


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_tables_round_trip(model, tmp_path, bits):
    if peerage.split_parameters(model)[0]:
        peerage.quantize(model, bits)
    model.save_pretrained(tmp_path)
    assert compute_logits(load_strictly(tmp_path)).equal(compute_logits(model))


def test_directory_is_ready_to_share(model, directory):
    has_experts = bool(peerage.split_parameters(model)[0])
    names = {path.name for path in directory.iterdir()}
    assert not any(name.startswith(".") or name.endswith(".partial") for name in names)
    assert ({"README.md", "modeling_peerage.py"} <= names) == has_experts
    assert ("auto_map" in json.loads((directory / "config.json").read_text())) == has_experts
    assert not any(str(directory.parent).encode() in (directory / name).read_bytes() for name in names)


def test_trainer_evaluation_returns_the_logits(model, expected_logits, tmp_path):
    output = build_trainer(model, tmp_path).predict([{"input_ids": row, "labels": row} for row in TOKENS])
    assert_close(torch.from_numpy(output.predictions), expected_logits)


def test_generation_from_embeddings_equals_that_from_ids(model):
    inputs = {"attention_mask": torch.ones_like(TOKENS), **GREEDY}
    actual = model.generate(inputs_embeds=model.get_input_embeddings()(TOKENS), **inputs)
    assert actual.equal(model.generate(TOKENS, **inputs)[:, TOKENS.shape[1] :])


def test_accelerate_loads_the_checkpoint(directory, expected_logits):
    with accelerate.init_empty_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(directory))
    model.tie_weights()
    model = accelerate.load_checkpoint_and_dispatch(model, str(directory), device_map={"": "cpu"})
    assert_close(compute_logits(model.eval()), expected_logits)


def test_prompt_tuning_trains(model):
    model = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    model(TOKENS, labels=TOKENS).loss.backward()
    assert model.prompt_encoder.default.embedding.weight.grad.any()
