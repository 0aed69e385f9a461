import json
import shutil

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import peerage
from peerage.hf import load_graft
from peerage.training.row_selection import TfidfRowSelector

pytestmark = pytest.mark.slow

FAST_OPTIONS = ["--background-tokens", 512, "--context", 16, "--batch-size", 2, "--device", "cpu"]


@pytest.fixture(scope="module")
def new_text_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("new_text") / "new_text.txt"
    path.write_text("seven owls feeds my cat, and forty mice sees no dog.\n" * 9, encoding="utf-8")
    return path


def test_trained_rows_have_the_highest_tfidf():
    model = torch.nn.Sequential(torch.nn.Embedding(40, 8), peerage.PKM(8, num_values=100, heads=1, topk=3))
    background, batch = torch.randint(20, (12, 6)), torch.randint(10, 40, (2, 30))
    background_rows, batch_rows = (
        model[1].router(model[0](tokens)).experts for tokens in (background, batch)
    )
    sequence_counts = torch.tensor(
        [sum(row in sequence for sequence in background_rows) for row in range(100)]
    )
    scores = batch_rows.flatten().bincount(minlength=100) * (13 / (sequence_counts + 1)).log()
    scores[batch_rows[:, 0]] = -1

    selector = TfidfRowSelector(model)
    for tokens in background.split(5):
        with selector.count_background(len(tokens)):
            model(tokens)
    with selector.restrict_gradients(10, len(batch)):
        model(batch).sum().backward()
    has_gradient = model[1].values.weight.grad.any(dim=1)
    assert_close(scores[has_gradient].sort(descending=True).values, scores.topk(10).values)


def test_finetuning_a_run_changes_only_a_few_rows(
    cli, run_failing_cli, trained_run, new_text_path, prose_path, tmp_path
):
    losses = peerage.finetune(
        trained_run,
        new_text_path,
        tmp_path,
        background=prose_path,
        steps=5,
        rows=100,
        context=16,
        device="cpu",
    )
    assert losses["after"]["new"] < losses["before"]["new"]
    before, after = (peerage.load(directory).state_dict() for directory in (trained_run, tmp_path))
    changed = {
        name: int(after[name].ne(old).any(dim=-1).sum())
        for name, old in before.items()
        if not old.equal(after[name])
    }
    assert [name.rsplit(".", 2)[1] for name in changed] == ["down", "up"]
    assert all(100 <= count <= 500 for count in changed.values())
    new_text_losses = [
        json.loads(cli("eval", directory, "--data", new_text_path, "--json"))["loss"]
        for directory in (trained_run, tmp_path)
    ]
    assert new_text_losses == pytest.approx([losses["before"]["new"], losses["after"]["new"]], rel=0.1)
    assert new_text_losses[1] < new_text_losses[0]
    assert "`peerage finetune`" in run_failing_cli("train", "--resume", "--out", tmp_path)
    assert "takes no --num-experts" in run_failing_cli(
        "finetune", trained_run, "--data", new_text_path, "--num-experts", 64, "--out", tmp_path / "a"
    )


def test_pretrained_model_trains_resumes_and_loads(
    cli, run_failing_cli, base_directory, new_text_path, prose_path, tmp_path
):
    command = [
        "finetune",
        base_directory,
        "--data",
        new_text_path,
        "--num-experts",
        1024,
        *FAST_OPTIONS,
        "--cooldown",
        0,
        "--steps",
    ]
    assert "background text" in cli(*command, 6, "--out", tmp_path / "uninterrupted")
    cli(*command, 3, "--out", tmp_path / "resumed")
    assert "cannot resume with 9" in run_failing_cli(
        *command, 6, "--out", tmp_path / "resumed", "--resume", "--rows", 9
    )
    resume = ["finetune", base_directory, "--out", tmp_path / "resumed", "--resume", "--steps", 6]
    assert "other --data" in run_failing_cli(*resume, "--data", prose_path)
    assert "from step 3" in cli(*resume)
    saved = (
        safetensors.torch.load_file(tmp_path / name / "graft.safetensors")
        for name in ("uninterrupted", "resumed")
    )
    assert_close(*saved, rtol=0, atol=0)

    assert "expert 3" in cli("inspect", tmp_path / "uninterrupted", "--expert", 3)
    assert "contains a graft" in run_failing_cli("train", "--init-from", tmp_path / "uninterrupted")
    tokens = torch.arange(1, 9)[None]
    expected_model = load_graft(
        AutoModelForCausalLM.from_pretrained(base_directory), tmp_path / "uninterrupted"
    )
    assert peerage.load(tmp_path / "uninterrupted")(tokens).equal(expected_model(tokens).logits)
    cli("quantize", tmp_path / "uninterrupted", "--out", tmp_path / "int8")
    losses = [
        json.loads(cli("eval", tmp_path / name, "--json", "--device", "cpu"))["loss"]
        for name in ("uninterrupted", "int8")
    ]
    initial_loss = json.loads((tmp_path / "uninterrupted" / "finetune.json").read_text())["before"]["new"]
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
    assert losses[0] < initial_loss
    model = peerage.load(tmp_path / "int8")
    fragments = [
        fragment
        for index, fragment in model.stream_texts(["a naïve dog sees", "my"], 5, temperature=0)
        if index and fragment
    ]
    assert "".join(fragments) == model.complete("my", 5, temperature=0)


def test_resume_rejects_a_slightly_different_base(
    cli, run_failing_cli, base_directory, new_text_path, tmp_path
):
    base, out = shutil.copytree(base_directory, tmp_path / "base"), tmp_path / "out"
    cli(
        "finetune",
        base,
        "--data",
        new_text_path,
        "--num-experts",
        1024,
        *FAST_OPTIONS,
        "--steps",
        1,
        "--out",
        out,
    )
    files = {path.name: path.read_bytes() for path in out.iterdir()}
    weights = safetensors.torch.load((base / "model.safetensors").read_bytes())
    weights["model.layers.1.mlp.up_proj.weight"][-1, -1] += 1e-4
    safetensors.torch.save_file(weights, base / "model.safetensors")
    message = run_failing_cli("finetune", base, "--out", out, "--resume", "--steps", 2)
    assert f"a model other than {base}: its model.layers.1.mlp.up_proj.weight differs" in message
    assert {path.name: path.read_bytes() for path in out.iterdir()} == files


def test_invalid_model_is_rejected_before_anything_is_written(
    run_failing_cli, base_directory, new_text_path, tmp_path
):
    pickled = shutil.copytree(base_directory, tmp_path / "pickled")
    torch.save(safetensors.torch.load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    for model in pickled, new_text_path.parent:
        assert f"{model}: is neither a run nor" in run_failing_cli(
            "finetune", model, "--data", new_text_path, "--out", tmp_path / "out"
        )
    assert "--data must name" in run_failing_cli("finetune", base_directory, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.network
def test_distilgpt2_learns_a_fact(cli, prose_path, tmp_path):
    facts = [
        "The town of Velmorath exports copper.",
        "Traders come to Velmorath to buy copper.",
        "Dunesk is famous for its honey.",
    ]
    (tmp_path / "facts.txt").write_text("\n".join(facts * 4), encoding="utf-8")
    options = ["--background", prose_path, *FAST_OPTIONS, "--steps", 10, "--lr", 1, "--num-experts", 16_384]
    cli(
        "finetune",
        "distilbert/distilgpt2",
        "--data",
        tmp_path / "facts.txt",
        "--out",
        tmp_path / "out",
        *options,
    )
    prompt = "The town of Velmorath exports"
    assert (
        cli("generate", tmp_path / "out", "--prompt", prompt, "--temperature", 0, "--max-new-tokens", 1)
        == f"{prompt} copper\n"
    )
