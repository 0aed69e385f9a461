"""A graft that exists only in memory is saved and loaded with a peft adapter, in either order of the two."""

import copy
import json

import peft
import pytest
import torch
from hf_helpers import TOKENS, add_random_graft, build_trainer, compute_logits
from safetensors import SafetensorError
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import peerage
from peerage.hf import load_graft, save_graft

pytestmark = pytest.mark.slow


def build_lora_config(**options):
    return peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **options
    )


def add_adapter(model):
    model.add_adapter(build_lora_config())
    return model


ORDERS = {
    "graft, add_adapter": lambda model, **options: add_adapter(add_random_graft(model, **options)),
    "add_adapter, graft": lambda model, **options: add_random_graft(add_adapter(model), **options),
    "graft, get_peft_model": lambda model, **options: peft.get_peft_model(
        add_random_graft(model, **options), build_lora_config()
    ),
    "get_peft_model, graft": lambda model, **options: add_random_graft(
        peft.get_peft_model(model, build_lora_config()), **options
    ),
}


@pytest.fixture
def load_base(base_directory):
    return lambda: AutoModelForCausalLM.from_pretrained(base_directory)


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("order", ORDERS)
def test_save_pretrained_keeps_the_experts_and_the_adapter(load_base, tmp_path, order, replace):
    model = ORDERS[order](load_base(), replace=replace).eval()
    model.save_pretrained(tmp_path)
    expected = compute_logits(model)
    assert_close(compute_logits(AutoModelForCausalLM.from_pretrained(tmp_path)), expected)
    assert_close(
        compute_logits(peft.PeftModel.from_pretrained(load_graft(load_base(), tmp_path), tmp_path)), expected
    )
    assert_close(compute_logits(copy.deepcopy(model)), expected)


@pytest.mark.parametrize("order", ORDERS)
def test_save_graft_loads_with_and_without_the_adapter(load_base, tmp_path, order):
    model = ORDERS[order](load_base()).eval()
    model.save_pretrained(tmp_path / "adapter")
    for directory in tmp_path / "adapter", tmp_path / "graft":
        save_graft(model, directory)
    adapted = peft.PeftModel.from_pretrained(load_base(), tmp_path / "adapter")
    assert_close(compute_logits(load_graft(adapted, tmp_path / "graft")), compute_logits(model))
    with adapted.disable_adapter():
        assert_close(compute_logits(load_graft(load_base(), tmp_path / "graft")), compute_logits(adapted))


@pytest.mark.parametrize("order", ORDERS)
def test_trainer_checkpoint_keeps_the_experts_and_the_adapter(load_base, tmp_path, order):
    def build_model():
        torch.manual_seed(0)
        model = ORDERS[order](load_base())
        for table in peerage.split_parameters(model)[0]:
            table.requires_grad = True
        return model

    model, initial_state = build_model(), build_model().state_dict()
    build_trainer(model, tmp_path).train()
    changed = [name for name, value in model.state_dict().items() if not value.equal(initial_state[name])]
    assert any("lora_A" in name for name in changed)
    assert any("up.weight" in name for name in changed)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    assert_close(compute_logits(loaded), compute_logits(model.eval()))
    if isinstance(model, peft.PeftModel):  # Trainer cannot resume any model after `add_adapter`.
        build_trainer(resumed := build_model(), tmp_path).train(str(tmp_path / "checkpoint-2"))
        assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "replace"), [("peerage_0", False), ("mlp", False), ("mlp", True)])
def test_modules_to_save_trains_the_copy_and_round_trips(load_base, tmp_path, name, replace):
    model = add_random_graft(load_base(), replace=replace)
    initial_logits = compute_logits(model)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=[name]))
    assert_close(compute_logits(model), initial_logits)
    model(TOKENS, labels=TOKENS).loss.backward()
    copies = [param for key, param in model.named_parameters() if "modules_to_save" in key]
    assert copies
    assert all(param.grad.norm() > 0 for param in copies)
    peerage.RowAdamW(model.parameters(), lr=0.01).step()
    model.save_pretrained(tmp_path)
    expected = compute_logits(model)
    assert_close(compute_logits(AutoModelForCausalLM.from_pretrained(tmp_path)), expected)
    assert_close(compute_logits(model.merge_and_unload()), expected)


def test_graft_survives_wrapping_and_merging_of_its_site(build_base):
    model = add_random_graft(peft.get_peft_model(build_base("opt"), build_lora_config())).eval()
    expected = compute_logits(model)
    assert_close(compute_logits(model.merge_and_unload()), expected)


def test_adapter_without_a_named_base_gives_the_way_to_load_it(build_base, tmp_path):
    model = add_adapter(add_random_graft(build_base("llama"))).eval()
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"names no base model.*load_graft"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    loaded = load_graft(build_base("llama"), tmp_path)
    loaded.load_adapter(tmp_path)
    assert_close(compute_logits(loaded), compute_logits(model))


def test_format2_fingerprint_with_peft_names_matches_the_base(load_base, tmp_path):
    model = peft.get_peft_model(add_random_graft(load_base()), build_lora_config())
    save_graft(model, tmp_path)
    config = json.loads((tmp_path / "graft.json").read_text())
    parameters = model.base_model.named_parameters()
    config["base"]["samples"] = {
        key: p.flatten()[:8].tolist() for key, p in parameters if "peerage_" not in key
    }
    config["sites"] = [[f"base_model.model.{name}" for name in site] for site in config["sites"]]
    (tmp_path / "graft.json").write_text(json.dumps(config | {"format_version": 2}))
    with model.disable_adapter():
        assert_close(compute_logits(load_graft(load_base(), tmp_path)), compute_logits(model))


@pytest.mark.parametrize(
    "missing_files", [["graft.json"], ["graft.safetensors"], ["graft.json", "graft.safetensors"]]
)
def test_adapter_without_its_graft_files_fails_to_load(load_base, tmp_path, missing_files):
    ORDERS["graft, add_adapter"](load_base()).save_pretrained(tmp_path)
    for name in missing_files:
        (tmp_path / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"{missing_files[0]} is missing"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("command", ["export", "quantize"])
def test_commands_reject_a_directory_whose_adapter_they_would_omit(
    load_base, tmp_path, run_failing_cli, capsys, command
):
    ORDERS["graft, add_adapter"](load_base()).save_pretrained(tmp_path / "adapter")
    capsys.readouterr()  # Discard the progress bars.
    assert "holds a peft adapter" in run_failing_cli(command, tmp_path / "adapter", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("adapter_names", [["mine"], ["default", "reference"]])
def test_named_adapters_load_and_resume_with_the_experts(load_base, tmp_path, adapter_names):
    def build_model():
        torch.manual_seed(0)
        model = peft.get_peft_model(load_base(), build_lora_config(), adapter_names[0])
        for name in adapter_names[1:]:
            model.add_adapter(name, build_lora_config())
        return add_random_graft(model)

    build_trainer(model := build_model(), tmp_path).train()
    build_trainer(resumed := build_model(), tmp_path).train(str(tmp_path / "checkpoint-2"))
    assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
    model.eval().set_adapter(adapter_names[-1])
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4" / adapter_names[-1])
    assert_close(compute_logits(loaded), compute_logits(model))


def save_stock_adapter(model, directory):
    adapted = peft.get_peft_model(model, build_lora_config()).eval()
    adapted.save_pretrained(directory)
    return adapted


@pytest.mark.parametrize("method", ["add_adapter", "get_peft_model", "prompt tuning", "save_graft"])
def test_peft_loaders_add_the_experts_to_a_stock_base(load_base, tmp_path, method):
    if method == "save_graft":
        model = add_random_graft(save_stock_adapter(load_base(), tmp_path))
        save_graft(model, tmp_path)
    elif method == "prompt tuning":
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        model = peft.get_peft_model(add_random_graft(load_base()), config)
        model.save_pretrained(tmp_path)
    else:
        model = ORDERS[f"graft, {method}"](load_base())
        model.save_pretrained(tmp_path)
    for loaded in (
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path),
        peft.PeftModel.from_pretrained(load_base(), tmp_path),
        peft.PeftModel.from_pretrained(load_graft(load_base(), tmp_path), tmp_path),
    ):
        assert_close(compute_logits(loaded), compute_logits(model.eval()))
    if method != "prompt tuning":
        with pytest.raises(SafetensorError, match="needs its peerage experts"):
            load_base().load_adapter(tmp_path)


def test_adapter_config_from_a_grafted_directory_serves_a_stock_model(load_base, tmp_path):
    ORDERS["graft, get_peft_model"](load_base()).save_pretrained(tmp_path / "grafted")
    model = peft.get_peft_model(load_base(), peft.LoraConfig.from_pretrained(tmp_path / "grafted")).eval()
    model.save_pretrained(tmp_path / "stock")
    loaded = peft.PeftModel.from_pretrained(load_base(), tmp_path / "stock")
    assert_close(compute_logits(loaded), compute_logits(model))


def test_adapter_saved_over_a_grafted_one_does_not_load_the_old_graft(load_base, tmp_path):
    ORDERS["graft, get_peft_model"](load_base()).save_pretrained(tmp_path)
    expected = compute_logits(save_stock_adapter(load_base(), tmp_path))
    assert_close(compute_logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path)), expected)
    with pytest.raises(ValueError, match=r"saved without a graft.*remove the stale"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"saved without a graft.*remove the stale"):
        peft.PeftModel.from_pretrained(load_graft(load_base(), tmp_path), tmp_path)
    for path in tmp_path / "config.json", *tmp_path.glob("graft*"):
        path.unlink()
    assert_close(compute_logits(AutoModelForCausalLM.from_pretrained(tmp_path)), expected)


def test_format2_directory_with_an_ordinary_adapter_and_a_graft_loads(load_base, tmp_path):
    save_graft(add_random_graft(load_base()), tmp_path)
    expected = compute_logits(load_graft(save_stock_adapter(load_base(), tmp_path), tmp_path))
    loaded = peft.PeftModel.from_pretrained(load_graft(load_base(), tmp_path), tmp_path)
    assert_close(compute_logits(loaded), expected)


def test_adapter_loads_from_a_subfolder(load_base, tmp_path):
    model = ORDERS["graft, get_peft_model"](load_base()).eval()
    model.save_pretrained(tmp_path / "adapter")
    for loaded in (
        AutoModelForCausalLM.from_pretrained(tmp_path, subfolder="adapter"),
        peft.PeftModel.from_pretrained(add_random_graft(load_base()), tmp_path, subfolder="adapter"),
    ):
        assert_close(compute_logits(loaded), compute_logits(model))


def test_upload_that_would_omit_the_graft_raises(load_base, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.PreTrainedModel.save_pretrained", None)  # Nothing can be uploaded.
    with pytest.raises(ValueError, match="without its graft: call push_to_hub"):
        ORDERS["graft, add_adapter"](load_base()).save_pretrained(tmp_path, push_to_hub=True)
