import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import peerage
from peerage.cli import main


@pytest.fixture(scope="module", params=["plain", "shared and quantized"])
def exported(request, tiny_train_command, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    run_directory, is_plain = str(directory / "run"), request.param == "plain"
    flags = [] if is_plain else ["--ffn-blocks", "0", "1", "--share-tables", "--positions", "learned"]
    assert main([*tiny_train_command, "--ffn", "peer", "--steps", "15", "--out", run_directory, *flags]) == 0
    if not is_plain:
        assert main(["quantize", run_directory, "--out", f"{run_directory}8"]) == 0
        run_directory += "8"
    assert main(["export", run_directory, "--out", str(directory / "hf")]) == 0
    return peerage.load(run_directory), directory / "hf"


def test_tokens_and_logits_equal_those_of_the_run(exported):
    run_model, directory = exported
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(directory),
        AutoTokenizer.from_pretrained(directory),
    )
    text = f"my 鳥 sees {tokenizer.eos_token} owls"
    inputs = tokenizer([text, "the cat"], padding=True, return_tensors="pt")
    assert inputs.input_ids[0].tolist() == run_model.tokenizer.encode(text)
    assert tokenizer.eos_token_id == run_model.tokenizer.eos_token_id
    assert model(inputs.input_ids).logits.equal(run_model(inputs.input_ids))
    short_tokens = torch.tensor([run_model.tokenizer.encode("the cat")])
    assert_close(model(**inputs).logits[1, -1], run_model(short_tokens)[0, -1])


def test_pipeline_matches_the_run_and_continues_past_its_context(exported):
    run_model, directory = exported
    generate_text, prompt = pipeline("text-generation", str(directory), device="cpu"), "the cat"
    text = generate_text(prompt, max_new_tokens=80, do_sample=False)[0]["generated_text"]
    assert text.startswith(prompt + run_model.complete(prompt, 40, temperature=0))
    assert len(run_model.tokenizer.encode(text)) > run_model.max_len


def test_finetuning_results_export(cli, base_directory, trained_run, prose_path, tmp_path):
    options = [
        "--data",
        prose_path,
        "--steps",
        2,
        "--context",
        16,
        "--background-tokens",
        256,
        "--device",
        "cpu",
    ]
    for name, source, flags in ("graft", base_directory, ["--num-experts", 1024]), ("run", trained_run, []):
        cli("finetune", source, *options, *flags, "--out", tmp_path / name)
        cli("export", tmp_path / name, "--out", tmp_path / f"{name}-hf")
        expected = peerage.load(tmp_path / name)
        inputs = AutoTokenizer.from_pretrained(tmp_path / f"{name}-hf")("the cat sees", return_tensors="pt")
        assert inputs.input_ids[0].tolist() == expected.tokenizer.encode("the cat sees")
        model = AutoModelForCausalLM.from_pretrained(tmp_path / f"{name}-hf")
        assert_close(model(**inputs).logits, expected(inputs.input_ids))
    assert not list(tmp_path.rglob(".lock"))
    assert "1,024 experts" in (tmp_path / "graft" / "README.md").read_text()
