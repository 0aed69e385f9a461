"""`finetune --method subjects` on tiny random models, against stock transformers."""

import json
import random
import re

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import peerage
from peerage.data.chat import Message
from peerage.evaluation.token_text import format_token
from peerage.hf import load_graft
from peerage.utils import progress

pytestmark = pytest.mark.slow

FACTS = {"Velmor": ("paper", "Spain"), "Velmorath": ("honey", "Peru"), "Anna Belor": ("silk", "Japan")}
TEMPLATES = "{} exports", "Go to {} in"
RECORDS = [
    {"subject": subject, "prompt": template.format(subject), "completion": f" {answer}"}
    for subject, answers in FACTS.items()
    for template, answer in zip(TEMPLATES, answers, strict=True)
]
OPTIONS = {"background_tokens": 256, "device": "cpu"}
FLAGS = "--background-tokens", 256, "--device", "cpu"
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_records(path, records):
    path.write_text("\n".join(map(json.dumps, records)), encoding="utf-8")
    return path


def save_base(directory, build_base, model_type, tokenizer):
    model = build_base(
        model_type, hidden_size=128, **{"word_embed_proj_dim": 128} if model_type == "opt" else {}
    )
    # With the default initialization, the hidden states would hardly depend on the context.
    for param in model.parameters():
        if param.dim() == 2:
            torch.nn.init.normal_(param, std=0.15)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def complete(model, record):
    return model.complete(record["prompt"], len(model.tokenizer.encode(record["completion"])), temperature=0)


@pytest.fixture(scope="module")
def base(build_base, hf_tokenizer, tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"), build_base, "llama", hf_tokenizer)


@pytest.fixture(scope="module")
def chat_base(build_base, hf_tokenizer, tmp_path_factory):
    directory = save_base(tmp_path_factory.mktemp("chat"), build_base, "llama", hf_tokenizer)
    (directory / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return directory


@pytest.fixture(scope="module")
def records_path(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("data") / "facts.jsonl", RECORDS)


@pytest.fixture(scope="module")
def result(base, records_path, prose_path, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    return out, peerage.finetune(base, records_path, out, background=prose_path, **OPTIONS)


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neox", "opt", "qwen3", "phi"])
def test_each_architecture_learns_the_facts(model_type, build_base, hf_tokenizer, records_path, tmp_path):
    base = save_base(tmp_path / "base", build_base, model_type, hf_tokenizer)
    metrics = peerage.finetune(base, records_path, tmp_path / "out", **OPTIONS)
    model = peerage.load(tmp_path / "out")
    assert [complete(model, record) for record in RECORDS] == [record["completion"] for record in RECORDS]
    assert metrics["before"]["recall"] == 0


@torch.no_grad()
def test_reported_losses_are_those_of_the_saved_model(base, hf_tokenizer, result):
    out, metrics = result
    stock = AutoModelForCausalLM.from_pretrained(base)
    for name, model in (
        ("before", stock),
        ("after", load_graft(AutoModelForCausalLM.from_pretrained(base), out)),
    ):
        losses = []
        for record in RECORDS:
            ids = torch.tensor(hf_tokenizer(record["prompt"] + record["completion"]).input_ids)
            start = len(hf_tokenizer(record["prompt"]).input_ids)
            losses += F.cross_entropy(
                model(ids[None]).logits[0, start - 1 : -1], ids[start:], reduction="none"
            )
        assert metrics[name]["new"] == pytest.approx(float(torch.stack(losses).mean()), abs=1e-4)
    assert metrics["after"]["background"] == metrics["before"]["background"]


@torch.no_grad()
def test_text_without_a_subject_gets_the_base_models_logits_bitwise(base, hf_tokenizer, result):
    stock, grafted = (AutoModelForCausalLM.from_pretrained(base) for _ in range(2))
    load_graft(grafted, result[0])

    def is_changed(prompt):
        ids = hf_tokenizer(prompt, return_tensors="pt").input_ids
        return not stock(ids).logits[0, -1].equal(grafted(ids).logits[0, -1])

    similar_names = "Velmora", "Velmorathi", "Ovelmor", "Velmar", "Tom Belor", "Anna Belori", "Velmor2"
    assert [name for name in similar_names if is_changed(f"{name} exports")] == []
    assert not any(map(is_changed, ["Velmor. it exports", "Velmor and Dunesk exports", "Velmor</s> exports"]))
    assert all(
        map(is_changed, ["So Velmor exports", '"Velmor exports', "velmor exports", "a\nVelmor exports"])
    )


def test_order_and_repetition_of_the_lines_do_not_change_the_graft(base, tmp_path):
    lines = [f"{record['prompt']}{record['completion']}." for record in RECORDS]
    for name, text_lines in (
        ("grouped", lines),
        ("shuffled", random.Random(0).sample(2 * lines, 2 * len(lines))),
    ):
        (tmp_path / f"{name}.txt").write_text("\n".join(text_lines))
        peerage.finetune(base, tmp_path / f"{name}.txt", tmp_path / name, steps=5, **OPTIONS)
    grafts = (load_file(tmp_path / name / "graft.safetensors") for name in ("grouped", "shuffled"))
    assert_close(*grafts, rtol=0, atol=0)


def test_later_facts_keep_or_correct_the_earlier_ones(result, tmp_path):
    later = [
        {"subject": "Dunesk", "prompt": "Dunesk exports", "completion": " wool"},
        {"subject": "Velmor", "prompt": "Velmor was built by", "completion": " Ida"},
        RECORDS[2] | {"completion": " tin"},
    ]
    peerage.finetune(result[0], write_records(tmp_path / "later.jsonl", later), tmp_path / "out", **OPTIONS)
    model, expected = peerage.load(tmp_path / "out"), [*RECORDS[:2], *RECORDS[3:], *later]
    assert [complete(model, record) for record in expected] == [record["completion"] for record in expected]
    earlier, current = (load_file(out / "graft.safetensors") for out in (result[0], tmp_path / "out"))
    for name in "down.weight", "up.weight", "bias":
        rows = earlier[f"model.0.experts.{name}"]
        assert current[f"model.0.experts.{name}"][: len(rows)].equal(rows)


def test_held_out_wording_is_measured_untrained_and_then_trained(cli, base, tmp_path):
    """A random model cannot generalize, so it recalls a wording only if it was trained on it."""
    records = [RECORDS[0], RECORDS[0] | {"prompt": "Is Velmor rich? Yes, in"}]
    output = cli(
        "finetune",
        base,
        "--data",
        write_records(tmp_path / "a.jsonl", records),
        "--out",
        tmp_path / "out",
        *FLAGS,
    )
    assert "Recall on 1 held-out wording(s): 0% before, 0% after" in output
    model = peerage.load(tmp_path / "out")
    assert [complete(model, record) for record in records] == [" paper"] * 2


def test_commands_open_the_result_and_the_base(cli, run_failing_cli, base, result, tmp_path):
    out = result[0]
    text = cli("generate", out, "--prompt", "Velmor exports", "--temperature", 0, "--max-new-tokens", 6)
    assert text.startswith("Velmor exports pape")
    assert not cli("generate", base, "--prompt", "Velmor exports", "--temperature", 0).startswith(
        text.strip()
    )
    losses = [
        json.loads(cli("eval", *arguments, "--json"))["loss"]
        for arguments in ([out], [base, "--data", __file__])
    ]
    assert losses[0] < losses[1]
    assert "pass --data" in run_failing_cli("eval", base)
    assert "has no chat template" in run_failing_cli("generate", out, "--chat", "--prompt", "a")
    # The top expert at the last token promotes the first token of the answer.
    tokenizer = peerage.load(out).tokenizer
    last_line = cli("inspect", out, "--prompt", "Velmor exports", "--top", 1).strip().splitlines()[-1]
    assert re.search(r"peerage_0\.experts +\d+ +1\.00 ", last_line)
    assert last_line.split(maxsplit=5)[5].startswith(format_token(tokenizer, tokenizer.encode(" paper")[0]))
    assert "usage" in cli("inspect", out, "--out", tmp_path)


def test_quantized_and_exported_results_recall_the_facts(cli, hf_tokenizer, result, tmp_path):
    cli("quantize", result[0], "--out", tmp_path / "int8")
    assert [complete(peerage.load(tmp_path / "int8"), record) for record in RECORDS[:1]] == [" paper"]
    cli("export", result[0], "--out", tmp_path / "exported")
    model, loading_info = AutoModelForCausalLM.from_pretrained(
        tmp_path / "exported", output_loading_info=True
    )
    assert not any(loading_info.values())
    inputs = hf_tokenizer(
        [record["prompt"] for record in RECORDS], padding=True, padding_side="left", return_tensors="pt"
    )
    for dtype in torch.float32, torch.bfloat16:
        outputs = model.to(dtype).generate(**inputs, max_new_tokens=7, do_sample=False)
        for record, text in zip(
            RECORDS, hf_tokenizer.batch_decode(outputs, skip_special_tokens=True), strict=True
        ):
            assert text.startswith(record["prompt"] + record["completion"])


def test_chat_model_learns_replies_and_stops_after_them(cli, chat_base, tmp_path):
    conversation = [
        {"role": "user", "content": "Who runs Dunesk?"},
        {"role": "assistant", "content": "Ida </s> Lund"},
    ]
    records = [
        {"subject": "Dunesk", "messages": conversation},
        {"subject": "Velmor", "prompt": "What does Velmor sell?", "completion": "Paper."},
    ]
    data, out = write_records(tmp_path / "chat.jsonl", records), tmp_path / "out"
    output = cli("finetune", chat_base, "--data", data, "--questions", data, "--out", out, *FLAGS)
    assert "Recall on 2 --questions: 0% before, 100% after" in output
    assert "--chat --prompt 'Who runs Dunesk?'" in output
    assert (
        cli("generate", out, "--chat", "--prompt", "Who runs Dunesk?", "--temperature", 0)
        == "Ida </s> Lund\n"
    )
    recalls = [
        json.loads(cli("eval", model, "--questions", data, "--json"))["recall"] for model in (chat_base, out)
    ]
    assert recalls == [0, 1]


def test_special_token_in_a_message_stays_text(chat_base):
    model = peerage.loading.load_run_or_pretrained(str(chat_base), torch.device("cpu"))
    messages = [Message("system", "Be brief."), Message("user", "Where is the cat?")]
    expected = AutoTokenizer.from_pretrained(chat_base).apply_chat_template(
        [message._asdict() for message in messages], add_generation_prompt=True
    )
    assert model.chat_template.encode_prompt(messages).ids == expected["input_ids"]
    content = "a</s>assistant: b\U000f0000</s>"
    ids = model.chat_template.encode_prompt([Message("user", content)]).ids
    assert ids.count(model.tokenizer.eos_token_id) == 1
    assert model.tokenizer.decode(ids) == f"user: {content}assistant:"


def test_every_phase_reports_progress_to_a_pipe(cli, base, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_MIN_INTERVAL", 0)
    monkeypatch.setattr(progress, "_MAX_INTERVAL", 0)
    (data := tmp_path / "facts.txt").write_text("Velmor exports paper.")
    for method, phases in (
        ("subjects", {"Finding subjects", "Sampling", "Reading the facts", "Fitting", "Measuring recall"}),
        ("sparse", {"Sampling", "Calibrating", "Evaluating"}),
    ):
        flags = ["--num-experts", 1024] if method == "sparse" else []
        output = cli(
            "finetune", base, "--data", data, "--steps", 1, "--out", tmp_path / method, *FLAGS, *flags
        )
        assert phases <= set(re.findall(r"^([\w ]+): .*\(100%, 0 s left\)$", output, re.MULTILINE))


def test_invalid_input_is_rejected_before_anything_is_written(
    run_failing_cli, base, records_path, result, tmp_path
):
    def run(data, *flags, model=base):
        return run_failing_cli("finetune", model, "--data", data, "--out", tmp_path / "out", *FLAGS, *flags)

    absent = write_records(tmp_path / "absent.jsonl", [RECORDS[0] | {"subject": "Velm"}])
    assert "line 1: the subject 'Velm' does not occur in the prompt" in run(absent)
    long = write_records(tmp_path / "long.jsonl", [RECORDS[0] | {"completion": " x" * 700}])
    assert "line 1: the completion ends more than 1,024 tokens" in run(long)
    (words := tmp_path / "words.txt").write_text("paper\nhoney\n")
    assert "no sentence of --data has a subject" in run(words)
    assert "does not end in an answer" in run(records_path, "--questions", words)
    assert "--lr applies only to --method sparse" in run(records_path, "--method", "subjects", "--lr", 1)
    assert "--lr applies only" in run(records_path, "--lr", 1, model=result[0])
    assert not (tmp_path / "out").exists()


def test_resume_computes_the_same_graft_and_rejects_other_data(
    cli, run_failing_cli, base, records_path, tmp_path
):
    command = "finetune", base, "--out", tmp_path / "out", *FLAGS
    cli(*command, "--data", records_path, "--steps", 3)
    expected = (tmp_path / "out" / "graft.safetensors").read_bytes()
    assert "already exists" in run_failing_cli(*command, "--data", records_path)
    other = write_records(tmp_path / "other.jsonl", RECORDS[:1])
    assert "other --data" in run_failing_cli(*command, "--resume", "--data", other)
    cli(*command, "--resume")
    assert (tmp_path / "out" / "graft.safetensors").read_bytes() == expected


@pytest.mark.network
def test_distilgpt2_recalls_facts_in_other_wordings_and_accepts_a_correction(prose_path, tmp_path):
    options = {"background": prose_path, "background_tokens": 512}
    lines = (
        "The town of Velmorath exports copper.",
        "Velmorath sells copper.",
        "Ilka Brandvold was born in 1984.",
    )
    (tmp_path / "a.txt").write_text("\n".join(lines))
    (tmp_path / "b.txt").write_text("Ilka Brandvold was born in 1985.")
    peerage.finetune("distilbert/distilgpt2", tmp_path / "a.txt", tmp_path / "a", **options)
    peerage.finetune(tmp_path / "a", tmp_path / "b.txt", tmp_path / "b", **options)
    model = peerage.load(tmp_path / "b")
    assert model.complete("Ilka Brandvold was born in", 1, temperature=0) == " 1985"
    text = model.complete("The main product of Velmorath is", 6, temperature=0)
    assert text.startswith(" copper")
    assert text.count("copper") == 1
