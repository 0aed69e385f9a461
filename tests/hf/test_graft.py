import copy
import json
import re

import accelerate
import pytest
import safetensors.torch
import torch
import transformers
from helpers import collect_gradients, is_factored
from hf_helpers import MASK, SMALL_GRAFT, TOKENS, add_random_graft, build_trainer, compute_logits
from torch.testing import assert_close

import peerage
from peerage.hf import calibrate, graft, load_graft, save_graft
from peerage.hf.attachment import get_grafts
from peerage.hf.projections import replace_linear_classes
from peerage.layers.settings import drop_settings


@pytest.mark.parametrize(("dtype", "layer"), [(torch.float32, "peer"), (torch.bfloat16, "pkm")])
def test_new_graft_keeps_the_logits_and_is_the_only_trainable_part(build_base, model_type, dtype, layer):
    model, stock_model = build_base(model_type, dtype=dtype), build_base(model_type, dtype=dtype)
    assert graft(model, **SMALL_GRAFT, blocks=[0, 1], layer=layer) is model
    assert compute_logits(model).equal(compute_logits(stock_model))
    assert not any(module.training for module in model.modules())
    assert {param.dtype for param in model.parameters()} == {dtype}

    optimizer, losses = peerage.RowAdamW(model.parameters(), lr=3e-3), []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(model(TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimizer.step()
    assert is_factored(model)
    assert losses[-1] < losses[0]
    assert all(model.state_dict()[name].equal(value) for name, value in stock_model.state_dict().items())


@pytest.mark.parametrize("model_type", ["mistral", "smollm3", "qwen2_moe", "qwen3_moe"])
def test_graft_finds_the_ffn_of_llama_like_models(build_base, model_type):
    assert compute_logits(graft(build_base(model_type), **SMALL_GRAFT)).equal(
        compute_logits(build_base(model_type))
    )
    assert not compute_logits(add_random_graft(build_base(model_type))).allclose(
        compute_logits(build_base(model_type))
    )


@pytest.mark.parametrize("model_type", ["gpt2", "opt"])
def test_faster_projections_keep_the_logits(build_base, model_type, monkeypatch):
    monkeypatch.setattr("peerage.ops.matmul._MIN_MULTIPLY_ADDS", 0)
    stock_model, fast = build_base(model_type), build_base(model_type)
    replace_linear_classes(fast)
    assert torch.nn.Linear not in map(type, fast.modules())
    for tokens in TOKENS, TOKENS[:1, :1]:
        assert_close(fast(tokens).logits, stock_model(tokens).logits)


def test_padding_is_excluded_from_statistics_and_gradients_under_checkpointing(build_base, model_type):
    def compute_gradients(checkpointing):
        model = add_random_graft(build_base(model_type).train(), blocks=[0, 1])
        if checkpointing:
            model.activation_checkpointing_enable(checkpointing)
        with peerage.routing_stats(model) as stats:
            outputs = [
                model(TOKENS, attention_mask=mask, use_cache=False).logits for mask in (MASK, MASK.flip(1))
            ]
            sum(output.sin().sum() for output in outputs).backward()
        assert [float(layer.load.sum()) for layer in stats.values()] == pytest.approx(
            [2 * 4 * MASK.sum().item()] * 2
        )
        return collect_gradients(model)

    expected = compute_gradients(None)
    for reentrant in False, True:
        assert_close(compute_gradients({"use_reentrant": reentrant}), expected)


def test_batched_cached_generation_equals_uncached(build_base, model_type):
    model, options = (
        add_random_graft(build_base(model_type)),
        {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False},
    )
    batched = model.generate(TOKENS, attention_mask=MASK, **options)
    single = model.generate(TOKENS[1:2, 2:], use_cache=False, **options)
    assert batched[1, -5:].equal(single[0, -5:])


def test_unknown_architecture_takes_module_names(build_base):
    with pytest.raises(ValueError, match=r"unsupported model_type='phi'.*modules="):
        graft(build_base("phi"))
    with pytest.raises(ValueError, match="has no module 'mlp'"):
        graft(build_base("phi"), modules=["mlp"])
    assert not compute_logits(add_random_graft(build_base("phi"), modules=["model.layers.1.mlp"])).equal(
        compute_logits(build_base("phi"))
    )
    with pytest.raises(ValueError, match="keeps its input's shape"):
        compute_logits(add_random_graft(build_base("phi"), modules=["model.layers.1.mlp.fc1"]))


def test_calibration_raises_expert_usage(build_base):
    model, text = graft(build_base(), **SMALL_GRAFT), torch.randint(299, (20, 50))
    torch.nn.init.constant_(model.transformer.h[0].ln_2.bias, 5)

    def measure_usage():
        with peerage.routing_stats(model) as stats:
            model(text)
        return next(iter(stats.values())).usage

    initial_usage = measure_usage()
    calibrate(model, [text])
    assert initial_usage < 0.3 < 0.9 < measure_usage()
    with pytest.raises(ValueError, match="has been trained"):
        calibrate(add_random_graft(build_base()), [text])


@pytest.mark.parametrize("bits", [None, 4])
def test_saved_graft_holds_only_new_weights_and_rejects_other_bases(build_base, tmp_path, bits):
    model = add_random_graft(build_base(), query_norm="batch")
    save_graft(peerage.quantize(model, bits) if bits else model, tmp_path)
    saved = safetensors.torch.load_file(tmp_path / "graft.safetensors")
    assert len(saved) == len(drop_settings(model.state_dict())) - len(build_base().state_dict())
    assert compute_logits(load_graft(build_base(), tmp_path)).equal(compute_logits(model))
    assert compute_logits(load_graft(build_base(dtype=torch.bfloat16), tmp_path)).dtype == torch.bfloat16

    perturbed = build_base()
    perturbed.transformer.h[1].attn.c_attn.weight.data *= 1.05
    for other, reason in (
        (perturbed, r"its h.1.attn.c_attn.weight differs"),
        (build_base(seed=1), r"its wte.weight differs"),
        (build_base("opt"), "type is opt"),
    ):
        with pytest.raises(ValueError, match=reason):
            load_graft(other, tmp_path)
        assert all(param.requires_grad for param in other.parameters())
    settings = json.loads((tmp_path / "graft.json").read_text())
    (tmp_path / "graft.json").write_text(json.dumps(settings | {"format_version": 99}))
    with pytest.raises(ValueError, match=r"graft.json: has format version 99"):
        load_graft(build_base(), tmp_path)


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "qwen2", "qwen3", "gpt_neox", "opt", "qwen2_moe"])
def test_saved_model_loads_with_its_experts_or_raises(build_base, model_type, tmp_path):
    model = add_random_graft(build_base(model_type))
    model.save_pretrained(tmp_path, max_shard_size="100kB" if model_type == "llama" else "1GB")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded) is type(model)
    assert compute_logits(loaded).equal(compute_logits(model))
    with pytest.raises(ValueError, match="it has peerage experts"):
        type(build_base(model_type)).from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="it has peerage experts"):
        type(build_base(model_type)).from_pretrained(tmp_path, config=model.config)


def test_failed_save_keeps_the_previous_one(build_base, tmp_path, monkeypatch):
    model = add_random_graft(build_base())
    model.save_pretrained(tmp_path, max_shard_size="100kB")
    model.save_pretrained(tmp_path)
    assert len(list(tmp_path.glob("model*.safetensors*"))) == 1

    def raise_disk_full(*arguments, **options):
        raise OSError("No space left on device")

    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        model.save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    config.use_cache = False
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, config=config)
    assert compute_logits(loaded).equal(compute_logits(model))
    assert (config.hidden_size, loaded.config.use_cache) == (32, False)

    with pytest.raises(FileExistsError, match="already holds a model or a run"):
        save_graft(model, tmp_path)
    save_graft(graft(build_base(), **SMALL_GRAFT), tmp_path / "fresh")
    assert compute_logits(load_graft(loaded, tmp_path / "fresh")).equal(compute_logits(build_base()))


def test_oversized_graft_is_rejected_with_its_size(build_base):
    with pytest.raises(MemoryError, match=r"experts of width 32 need 262,144\.\d GiB"):
        graft(build_base(), num_experts=2**40)


@pytest.mark.slow
def test_trainer_resumes_bitwise_with_autocast_and_checkpointing(build_base, tmp_path):
    def train_model(checkpoint=None):
        model = graft(build_base("llama"), **SMALL_GRAFT)
        build_trainer(model, tmp_path, activation_checkpointing=True, bf16=True).train(checkpoint)
        return model

    model = train_model()
    assert not compute_logits(model).equal(compute_logits(build_base("llama")))
    assert_close(train_model(str(tmp_path / "checkpoint-2")).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_optimizer_keeps_training_after_load_graft(build_base, tmp_path):
    saved = add_random_graft(build_base())
    save_graft(saved, tmp_path)
    model = graft(build_base(), **SMALL_GRAFT)
    optimizer = peerage.RowAdamW(model.parameters(), lr=0.01)
    assert compute_logits(load_graft(model, tmp_path)).equal(compute_logits(saved))
    for trained, trained_optimizer in (
        (model, optimizer),
        (saved, peerage.RowAdamW(saved.parameters(), lr=0.01)),
    ):
        trained(TOKENS, labels=TOKENS).loss.backward()
        trained_optimizer.step()
    assert compute_logits(model).equal(compute_logits(saved))
    assert not compute_logits(model).equal(compute_logits(load_graft(build_base(), tmp_path)))


def test_graft_leaves_a_shared_config_unchanged(build_base):
    model = build_base()
    config = model.config
    graft(model, **SMALL_GRAFT)
    assert not peerage.split_parameters(transformers.AutoModelForCausalLM.from_config(config))[0]
    assert model.transformer.config is model.config is not config


def test_replaced_ffn_is_gone_and_the_rest_trains(build_base, model_type, tmp_path):
    model = add_random_graft(build_base(model_type), blocks=[1], replace=True, freeze_base=False)
    removed = build_base(model_type).state_dict().keys() - model.state_dict().keys()
    assert removed
    assert all(re.search(r"\.1\.(mlp|fc1|fc2)\.", name) for name in removed)
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(param.grad.norm() > 0 for name, param in model.named_parameters() if "bias" not in name)
    with pytest.raises(ValueError, match="would omit the base model's trainable weights"):
        save_graft(model, tmp_path)

    # The stock model with the experts assigned by hand is an independent definition.
    expected = build_base(model_type)
    ((first, last),) = model.config.graft["sites"]
    if first != last:
        expected.set_submodule(first, torch.nn.Identity())
        expected.model.decoder.layers[1].activation_fn = torch.nn.Identity()
    expected.set_submodule(last, copy.deepcopy(get_grafts(model)[0].experts))
    model.save_pretrained(tmp_path)
    assert_close(
        compute_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), compute_logits(expected)
    )


def test_graft_moves_between_task_heads(build_base, tmp_path):
    model = add_random_graft(build_base("llama"))
    save_graft(model, tmp_path)
    backbone = load_graft(build_base("llama").model, tmp_path)
    assert_close(backbone(TOKENS).last_hidden_state, model.model(TOKENS).last_hidden_state)


@pytest.mark.parametrize("bits", [None, 4])
def test_tables_keep_their_dtype_in_a_bf16_model(build_base, tmp_path, bits):
    save_graft(
        peerage.quantize(add_random_graft(build_base()), bits) if bits else add_random_graft(build_base()),
        tmp_path / "graft",
    )
    model = load_graft(build_base(dtype=torch.bfloat16), tmp_path / "graft")
    model.save_pretrained(tmp_path / "model", max_shard_size="100kB")
    config = json.loads((tmp_path / "model" / "config.json").read_text())
    for _ in range(2):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
        assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
        config["graft"].pop("table_dtype", None)  # Format version 2 did not record it.
        (tmp_path / "model" / "config.json").write_text(json.dumps(config))


def test_offloaded_model_takes_a_graft(build_base, base_directory, tmp_path):
    save_graft(expected := add_random_graft(build_base("llama"), blocks=[1]), tmp_path / "graft")
    model = accelerate.cpu_offload(transformers.AutoModelForCausalLM.from_pretrained(base_directory), "cpu")
    assert_close(compute_logits(load_graft(model, tmp_path / "graft")), compute_logits(expected))


@pytest.mark.parametrize("model_type", ["llama", "opt"])
@pytest.mark.slow
def test_grafted_model_compiles_to_one_graph(build_base, model_type):
    model = add_random_graft(build_base(model_type))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(compiled(TOKENS, attention_mask=MASK).logits, model(TOKENS, attention_mask=MASK).logits)


def test_save_graft_updates_the_model_card_unless_it_was_edited(build_base, tmp_path):
    card = tmp_path / "README.md"
    for num_experts in 256, 1024:
        save_graft(graft(build_base(), num_experts), tmp_path)
        assert f"of {num_experts:,} experts" in card.read_text()
    card.write_text(edited := card.read_text().replace("To load it", "Trained on facts. To load it"))
    save_graft(graft(build_base(), 256), tmp_path)
    assert card.read_text() == edited
