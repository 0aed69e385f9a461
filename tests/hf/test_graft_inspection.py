"""`record_routes`, `scale_experts` and `peerage inspect` on grafted transformers models."""

import copy

import pytest
import torch
from hf_helpers import MASK, TOKENS, add_random_graft
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import peerage
from peerage.evaluation.contributions import find_top_contributions
from peerage.evaluation.token_text import format_token
from peerage.hf import save_graft

FINAL_NORM_NAMES = {"gpt2": "ln_f", "llama": "norm", "opt": "decoder.final_layer_norm"}


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "opt"])
@torch.no_grad()
def test_scaled_graft_generates_as_with_scaled_rows(model_type, build_base):
    model = add_random_graft(build_base(model_type))
    reference = copy.deepcopy(model)
    options = {
        "max_new_tokens": 3,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with peerage.scale_experts(model, range(512), -20), peerage.record_routes(model) as routes:
        actual = model.generate(TOKENS, attention_mask=MASK, **options).logits
    ((name, records),) = routes.items()
    reference.get_submodule(name).up.weight[:512] *= -20
    assert_close(actual, reference.generate(TOKENS, attention_mask=MASK, **options).logits)
    assert not torch.allclose(actual[0], model.generate(TOKENS, attention_mask=MASK, **options).logits[0])
    assert len(records) == 3
    assert (records[0].experts[..., 0] >= 0).view_as(MASK).equal(MASK.bool())


@pytest.mark.parametrize("model_type", FINAL_NORM_NAMES)
@torch.no_grad()
def test_contributions_include_the_gain_and_the_final_norm(model_type, build_base, hf_tokenizer, tmp_path):
    base = build_base(model_type)
    norm = base.base_model.get_submodule(FINAL_NORM_NAMES[model_type])
    for param in norm.parameters():
        param.normal_()
    base.save_pretrained(tmp_path / "base")
    hf_tokenizer.save_pretrained(tmp_path / "base")
    save_graft(add_random_graft(AutoModelForCausalLM.from_pretrained(tmp_path / "base")), tmp_path / "graft")
    model = peerage.load(tmp_path / "graft")
    graft = next(module for module in model.modules() if hasattr(module, "gain"))
    graft.gain.fill_(3)
    outputs = []
    graft.register_forward_hook(lambda module, inputs, output: outputs.append(output.flatten(0, -2)[-1]))

    (item,) = find_top_contributions(model, "the cat", 1)[-1].contributions
    with peerage.scale_experts(model, item.expert):
        model(torch.tensor([model.tokenizer.encode_prompt("the cat")]))
    vector = (outputs[0] - outputs[-1]).double()
    assert item.norm == pytest.approx(float(vector.norm()), rel=1e-4)
    centered = vector - isinstance(norm, torch.nn.LayerNorm) * vector.mean()
    tokens = (base.lm_head.weight.double() @ (norm.weight * centered)).topk(5).indices.tolist()
    assert item.promoted_tokens == [format_token(model.tokenizer, token) for token in tokens]


def test_inspect_reads_a_finetuned_graft_and_its_data(cli, base_directory, prose, tmp_path):
    (tmp_path / "a.txt").write_text(prose[:300], encoding="utf-8")
    flags = (
        "--steps",
        2,
        "--context",
        16,
        "--background-tokens",
        256,
        "--num-experts",
        1024,
        "--device",
        "cpu",
    )
    cli("finetune", base_directory, "--data", tmp_path / "a.txt", "--out", tmp_path / "graft", *flags)
    output = cli("inspect", tmp_path / "graft", "--prompt", "the cat", "--html", tmp_path / "a.html")
    item = find_top_contributions(peerage.load(tmp_path / "graft"), "the cat", 1)[-1].contributions[0]
    assert " ".join(item.promoted_tokens) in output
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert (page.count("<article"), page.count("<img")) == (6, 3)


def test_untrained_graft_has_no_contributions(cli, run_failing_cli, base_directory, prose, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(base_directory)
    peerage.hf.graft(model, num_experts=1024)
    save_graft(model, tmp_path / "graft")
    assert "pass --data" in run_failing_cli("inspect", tmp_path / "graft")
    (tmp_path / "a.txt").write_text(prose[:300], encoding="utf-8")
    flags = "--prompt", "a", "--data", tmp_path / "a.txt", "--html", tmp_path / "a.html"
    assert "promotes nothing" in cli("inspect", tmp_path / "graft", *flags)
    assert "No expert contributes" in (tmp_path / "a.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("options", [{"layer": "ngram"}, {"query_source": "both"}], ids=["ngram", "both"])
def test_inspect_reads_a_token_routed_graft(cli, base_directory, prose, tmp_path, options):
    model = add_random_graft(AutoModelForCausalLM.from_pretrained(base_directory), **options)
    save_graft(model, tmp_path / "graft")
    (tmp_path / "a.txt").write_text(prose[:300], encoding="utf-8")
    flags = "--prompt", "the cat", "--data", tmp_path / "a.txt", "--html", tmp_path / "a.html"
    output = cli("inspect", tmp_path / "graft", *flags)
    item = find_top_contributions(peerage.load(tmp_path / "graft"), "the cat", 1)[-1].contributions[0]
    assert " ".join(item.promoted_tokens) in output
    assert ("-gram" in item.source) == ("layer" in options)
    assert (tmp_path / "a.html").read_text(encoding="utf-8").count("<article") == 6
