"""`peerage inspect`."""

import base64
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import tokenizers
import torch
from training.run_helpers import PNG_SIGNATURE

import peerage
from peerage.cli import main
from peerage.data.tokenizer import Tokenizer
from peerage.evaluation.contributions import find_top_contributions
from peerage.evaluation.inspection import inspect_experts, select_top_experts
from peerage.evaluation.token_text import decode_excerpt, format_token
from peerage.runs.training_run import TrainingRun

PROMPT = "the cat sees seven fish"
FLAGS = {
    "peer": ["--ffn", "peer", "--backbone", "haiku", "--ffn-blocks", 1, "--query-source", "hidden"],
    "ngram": ["--ffn", "ngram", "--backbone", "modern", "--ffn-blocks", 0, 1, "--ngram-orders", 1, 2, 3],
    "ngram-embedding": ["--ffn", "ngram-embedding", "--ffn-blocks", 0, 1, "--share-tables"],
    "lora": ["--ffn", "lora"],
    "pkm": ["--ffn", "pkm"],
    "dense": ["--ffn", "dense"],
}


@pytest.fixture(scope="module")
def get_run(tiny_train_command, tmp_path_factory):
    root = tmp_path_factory.mktemp("inspected")

    @torch.enable_grad()
    def train_once(ffn):
        if not (root / ffn).exists():
            flags = *FLAGS[ffn], "--steps", 4, "--num-experts", 4096, "--out", root / ffn
            assert main([*tiny_train_command, *map(str, flags)]) == 0
        return root / ffn

    return train_once


def load_with_validation_ids(run_directory):
    model = peerage.load(run_directory)
    return model, TrainingRun(run_directory).get_validation_tokens(model.tokenizer).ids


@torch.no_grad()
def record_all_windows(model, ids):
    """Return each layer's experts, gates and activations, all `[len(ids) - 1, heads * k]`."""
    with peerage.record_routes(model) as routes:
        for window in torch.tensor(ids[:-1].tolist()).split(model.max_len):
            model(window[None])
    fields = "experts", "gates", "activations"
    return {
        name: [torch.cat([getattr(record, field)[0] for record in records]) for field in fields]
        for name, records in routes.items()
    }


def find_expected_tokens(model, vector):
    """Apply the final norm's linear part and the output projection in fp64."""
    norm = model.transformer.norm
    vector = vector.double() - isinstance(norm, torch.nn.LayerNorm) * vector.double().mean()
    logits = model.head.weight.double() @ (norm.weight * vector)
    return [format_token(model.tokenizer, token) for token in logits.topk(5).indices.tolist()]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.urls, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_inspect_shows_the_token_with_the_largest_gate(cli, run_failing_cli, get_run, tmp_path, capsys):
    model, ids = load_with_validation_ids(run := get_run("peer"))
    ((experts, gates, _),) = record_all_windows(model, ids).values()
    expert = experts[5, 0].item()
    gate, position = (gates * (experts == expert)).sum(dim=1).max(dim=0)

    capsys.readouterr()
    lines = cli("inspect", run, "--expert", expert, "--out", tmp_path, "--device", "cpu").splitlines()
    assert f"usage {len(experts.unique()) / 4096:.1%}" in lines[0]
    assert lines[2].split()[0] == f"{gate:.2f}"
    assert lines[2].endswith(f"«{model.tokenizer.decode([ids[position].item()])}»".replace("\n", "\\n"))
    assert all((tmp_path / name).read_bytes().startswith(PNG_SIGNATURE) for name in ("loss.png", "load.png"))
    assert "must be from 0 to 4095" in run_failing_cli("inspect", run, "--expert", 4096)


@pytest.mark.parametrize("ffn", ["peer", "ngram"])
def test_top_contexts_match_a_dense_ranking(ffn, get_run):
    model, ids = load_with_validation_ids(get_run(ffn))
    assert len(ids) > 2 * model.config.micro_batch_tokens
    top_experts, records = select_top_experts(model, ids, 3), record_all_windows(model, ids)
    for name, summaries in inspect_experts(model, ids, top_experts).experts.items():
        experts, gates, activations = records[name]
        for summary in summaries:
            is_selected = experts == summary.expert
            total_gates = (gates * is_selected).sum(dim=1)
            magnitudes = (activations * is_selected).abs().amax(dim=1)
            expected = sorted(zip(total_gates.tolist(), magnitudes.tolist(), strict=True), reverse=True)[:5]
            actual = [(context.gate, abs(context.activation)) for context in summary.contexts]
            np.testing.assert_allclose(actual, expected, rtol=1e-4)
            assert summary.load_fraction == pytest.approx(float(total_gates.sum() / gates.sum()), rel=1e-3)
            vector = model.get_submodule(name).up.weight[summary.expert] * summary.contexts[0].activation
            assert summary.promoted_tokens == find_expected_tokens(model, vector)


def test_top_experts_of_an_ngram_layer_are_the_most_frequent_ngram_of_each_order(get_run):
    model = peerage.load(get_run("ngram"))
    a, b, c, d, e, f = (model.tokenizer.encode(letter)[0] for letter in "abcdef")
    ngrams = [[b, c, d]] * 6 + [[e, f]] * 8 + [[a]] * 12
    # A distinct token precedes each n-gram, so that no longer one repeats.
    ids = np.array([token for index, ngram in enumerate(ngrams) for token in (100 + index, *ngram)])
    top_experts = select_top_experts(model, ids, 3)
    for summaries in inspect_experts(model, ids, top_experts).experts.values():
        assert [summary.contexts[0].excerpt.span for summary in summaries] == ["a", "ef", "bcd"]


@pytest.mark.parametrize("ffn", ["peer", "ngram", "ngram-embedding", "pkm"])
@torch.no_grad()
def test_contributions_match_ablations_of_single_experts(ffn, get_run):
    model = peerage.load(get_run(ffn))
    tokens = torch.tensor([model.tokenizer.encode(PROMPT)])
    summary, calls = find_top_contributions(model, PROMPT, 3)[-1], {}
    with peerage.record_routes(model) as routes:
        for name in routes:
            model.get_submodule(name).register_forward_pre_hook(
                lambda layer, args, kwargs, name=name: calls.setdefault(name, (args, kwargs)),
                with_kwargs=True,
            )
        probabilities = model(tokens)[0, -1].softmax(dim=0)
    assert summary.prediction == format_token(model.tokenizer, int(probabilities.argmax()))
    assert summary.probability == pytest.approx(float(probabilities.max()))

    differences = {}
    for name, (args, kwargs) in calls.items():
        layer = model.get_submodule(name)
        output = layer(*args, **kwargs)
        for expert in routes[name][0].experts[0, -1].tolist():
            with peerage.scale_experts(layer, expert):
                differences[name, expert] = (output - layer(*args, **kwargs))[0, -1]
    ranking = sorted(differences, key=lambda key: -differences[key].norm())
    assert [(item.layer_name, item.expert) for item in summary.contributions] == ranking[:3]
    for item, key in zip(summary.contributions, ranking, strict=False):
        assert item.norm == pytest.approx(float(differences[key].norm()), rel=1e-4)
        assert item.promoted_tokens == find_expected_tokens(model, differences[key])


@torch.no_grad()
def test_negative_activation_reverses_the_promoted_tokens(get_run):
    model, ids = load_with_validation_ids(get_run("peer"))
    ((name, (expert,)),) = select_top_experts(model, ids, 1).items()
    layer = model.get_submodule(name)
    layer.activation.register_forward_hook(lambda module, inputs, output: -output.abs())
    item = find_top_contributions(model, PROMPT, 1)[0].contributions[0]
    (summary,) = inspect_experts(model, ids, {name: [expert]}).experts[name]
    for result in item, summary:
        assert result.promoted_tokens == find_expected_tokens(model, -layer.up.weight[result.expert])


@pytest.mark.parametrize("ffn", ["ngram", "lora"])
def test_prompt_needs_no_data_and_writes_nothing(ffn, cli, get_run, tmp_path, monkeypatch):
    cli("quantize", get_run(ffn), "--out", tmp_path / "int8")
    monkeypatch.setenv("PEERAGE_CACHE", str(tmp_path / "cache"))
    paths = set(tmp_path.rglob("*"))
    lines = cli("inspect", tmp_path / "int8", "--prompt", PROMPT, "--top", 2).strip("\n").splitlines()
    summaries = find_top_contributions(peerage.load(get_run(ffn)), PROMPT, 2)
    assert len(lines) == 1 + 3 * len(summaries)
    for summary, token_line, expert_line in zip(summaries, lines[1::3], lines[2::3], strict=True):
        assert token_line.startswith(f"{summary.token} -> ")
        norm = float(expert_line.replace(", ", ",").split()[4])
        assert norm == pytest.approx(summary.contributions[0].norm, rel=0.05)
    assert set(tmp_path.rglob("*")) == paths


@pytest.mark.parametrize("ffn", ["peer", "ngram"])
@torch.no_grad()
def test_ablating_a_mapped_table_equals_zeroing_its_rows(ffn, get_run):
    model, reference = peerage.load(get_run(ffn)), peerage.load(get_run(ffn))
    tokens = torch.tensor([model.tokenizer.encode(PROMPT)])
    with peerage.record_routes(model) as routes:
        original = model(tokens)
    for name in routes:
        reference.get_submodule(name).up.weight[:2048] = 0
    with peerage.scale_experts(model, dict.fromkeys(routes, range(2048))):
        torch.testing.assert_close(model(tokens), reference(tokens))
    assert not torch.allclose(original, reference(tokens))


def test_page_is_self_contained_and_shows_markup_as_text(cli, get_run, tmp_path):
    run = shutil.copytree(get_run("ngram"), tmp_path / "a&amp;b")
    (tmp_path / "text.txt").write_text("<u>x</u>&lt;\x1b\u202e" * 40, encoding="utf-8")
    path = tmp_path / "new" / "page.html"
    output = cli("inspect", run, "--data", tmp_path / "text.txt", "--html", path, "--prompt", "<i>\x1b")
    page = Page(path)
    assert page.tags.isdisjoint({"u", "i", "script", "link"})
    assert all(text in page.text for text in ("a&amp;b", "<u>x</u>", "&lt;", "\\x1b", "\\u202e", '"<"'))
    assert {"\x1b", "\u202e"}.isdisjoint(page.text + output)
    assert str(tmp_path) not in page.text
    images = [url.removeprefix("data:image/svg+xml;base64,") for url in page.urls if not url.startswith("#")]
    assert len(images) == 4
    assert all(ElementTree.fromstring(base64.b64decode(image)).tag.endswith("svg") for image in images)
    assert not list(run.glob("*.png"))


def test_dense_run_has_curves_but_no_experts(cli, run_failing_cli, get_run, tmp_path):
    assert "has no one-neuron experts" in cli("inspect", get_run("dense"), "--html", tmp_path / "a.html")
    assert "Gradient norm" in Page(tmp_path / "a.html").text
    assert "has no one-neuron experts" in run_failing_cli("inspect", get_run("dense"), "--prompt", "a")


def test_invalid_arguments_name_the_flag(run_failing_cli, get_run):
    run = get_run("ngram")
    for flags, message in [
        (["--prompt", "q " * 100], "but the model's context length is 64"),
        (["--prompt", "\udcff"], "--prompt must be valid UTF-8"),
        (["--top", 0], "--top must be at least 1, not 0"),
        (["--html", run / "config.json"], "already exists and is not an .html file"),
        (["--html", run], "already exists and is not an .html file"),
    ]:
        assert message in run_failing_cli("inspect", run, *flags)


def test_excerpt_has_whole_characters_and_stays_in_its_document():
    tokenizer = Tokenizer.train([""], 257)
    separator = tokenizer.eos_token_id
    ids = np.array(
        [*tokenizer.encode("x"), separator, *tokenizer.encode("a鳥b"), separator, *tokenizer.encode("y")]
    )
    for start in 3, 4, 5:  # The three bytes of the character.
        assert decode_excerpt(tokenizer, ids, start, start + 1) == ("a", "鳥", "b")
        assert format_token(tokenizer, int(ids[start])) == f"<id {ids[start]}>"
    assert decode_excerpt(tokenizer, ids, 0, 3) == ("", "a", "鳥b")
    assert decode_excerpt(tokenizer, ids, 6, 8) == ("a鳥b", "<eos>", "")


def test_sentencepiece_tokens_keep_their_leading_space():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "b": 1}))
    backend.decoder = tokenizers.decoders.Metaspace()
    tokenizer = Tokenizer(backend)
    assert [format_token(tokenizer, token) for token in range(3)] == ['" a"', '"b"', "<eos>"]
    assert decode_excerpt(tokenizer, np.array([1, 0, 1]), 1, 2) == ("b", " a", "b")
