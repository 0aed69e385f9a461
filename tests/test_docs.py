import re
import shlex

import pytest
import torch
from draw import PAGE_PATHS, insert_results
from generate_api_reference import API_REFERENCE_PATH, format_export, render_api_reference
from helpers import run_ranks, to_dense

import peerage
from peerage.cli import build_parser
from peerage.runs.presets import PRESETS

# The API reference is excluded: its examples are fragments, and it names every export by construction.
PAGE_TEXTS = {
    path.name: path.read_text(encoding="utf-8") for path in PAGE_PATHS if path != API_REFERENCE_PATH
}


def extract_code(language, page):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", PAGE_TEXTS[page], re.DOTALL))


def extract_commands(page):
    lines = re.findall(r"(?:^|-m )peerage (.*)", extract_code("sh", page), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def remove_code_blocks(text):
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def extract_anchors(path):
    """Return the anchors that GitHub gives the headings of a Markdown file."""
    headings = re.findall(r"^#+ (.*)", remove_code_blocks(path.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


# Each check receives the global variables that a page's examples define.


def check_readme(layer, optimizer, **_):
    is_updated = optimizer.state[layer.up.weight]["moments"].any(dim=1)
    assert 0 < is_updated.sum() <= 2 * 1024 * 128
    assert torch.equal(is_updated, to_dense(layer.up.weight.grad).any(dim=1))


def check_architecture(layer, x, expected, **_):
    assert expected.any()
    torch.testing.assert_close(layer(x), expected)


def check_converting(original, converted, from_state_dict, x, model, **_):
    for layer in converted, from_state_dict:
        torch.testing.assert_close(layer(x), original(x), rtol=1e-4, atol=1e-4)
        assert layer.up.weight.data_ptr() == original.weight_up_embed.weight.data_ptr()
    assert model(torch.ones(1, 64, dtype=torch.int64)).shape == (1, 64, 128)


def check_huggingface(tokens, **namespace):
    trained, reloaded = (value.eval() for value in namespace.values() if isinstance(value, torch.nn.Module))
    torch.testing.assert_close(reloaded(tokens).logits, trained(tokens).logits)
    tables, _ = peerage.split_parameters(reloaded)
    assert [bool(table.any()) for table in tables] == [True, True]  # The output table is initially zero.


def check_layers(
    layer, second_layer, wider_layer, x, y, mask, cache, stats, tokens, ngram_output, decoded_output, **_
):
    torch.testing.assert_close(decoded_output, ngram_output[:, -1:])
    assert torch.equal((y != x).any(dim=-1), mask)
    assert second_layer.up is layer.up
    assert torch.equal(wider_layer.up.weight, layer.up.weight.float())
    assert len(cache) == 100
    assert 0.5 < stats[""].usage <= 1
    assert tokens.shape == (1, 53)
    assert tokens[0, :3].tolist() == [5, 6, 7]


def check_optimizer(model, losses, tables, other_parameters, **_):
    assert losses == sorted(set(losses), reverse=True)
    assert set(tables) == {model.down.weight, model.up.weight}
    assert set(other_parameters) == set(model.router.parameters())


def check_serving(layer, x, expected, **_):
    assert layer.up.weight.dtype == torch.int8
    assert 0 < (layer(x) - expected).norm() < 0.02 * expected.norm()


def check_inspection(record, logits, ablated_logits, steered_tokens, **_):
    assert record.weights.shape == (1, 12, 128)
    assert not torch.equal(ablated_logits[0, -1], logits[0, -1])
    assert steered_tokens.shape == (1, 20)


PAGE_CHECKS = {
    "inspection.md": check_inspection,
    "README.md": check_readme,
    "architecture.md": check_architecture,
    "converting.md": check_converting,
    "huggingface.md": check_huggingface,
    "layers.md": check_layers,
    "optimizer.md": check_optimizer,
    "serving.md": check_serving,
}


def test_every_page_with_python_examples_has_a_check():
    assert {page for page in PAGE_TEXTS if extract_code("python", page)} == {*PAGE_CHECKS, "scaling.md"}


@pytest.mark.parametrize("page", PAGE_CHECKS)
@pytest.mark.slow
def test_python_examples_give_documented_results(page):
    namespace = {}
    exec(extract_code("python", page), namespace)
    assert namespace["peerage"] is peerage
    PAGE_CHECKS[page](**namespace)


@pytest.mark.slow
def test_scaling_example_shards_columns_across_four_processes():
    program = extract_code("python", "scaling.md") + "print(layer.up.weight.to_local().shape[1])"
    assert run_ranks(4, "-c", program) == ["32\n"] * 4


@pytest.mark.slow
def test_documented_commands_run_on_a_tiny_model(cli, prose, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(PRESETS, "laptop", PRESETS["tiny"].replace(steps=2))
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "a.txt").write_text(prose, encoding="utf-8")
    (tmp_path / "book.txt").write_text(prose[:1000].upper(), encoding="utf-8")
    executed_subcommands = set()
    for page in dict.fromkeys(["training.md", *PAGE_TEXTS]):  # training.md creates the run that others use.
        for command in extract_commands(page):
            build_parser().parse_args(command)
            is_slow = command[0] in ("bench", "compare", "finetune") or command == ["train"]
            if not is_slow and not any(re.search("gpt2|runs/facts", argument) for argument in command):
                assert cli(*command)
                executed_subcommands.add(command[0])
    assert executed_subcommands == {"train", "generate", "eval", "inspect", "quantize", "export"}


def test_every_export_is_in_the_manual():
    manual = "".join(PAGE_TEXTS.values())
    assert [name for name in peerage.__all__ if not re.search(rf"[`.]{name}\b", manual)] == []


@pytest.mark.parametrize("page", PAGE_TEXTS)
def test_result_tables_match_the_results_file(page):
    assert insert_results(PAGE_TEXTS[page]) == PAGE_TEXTS[page], "run `make docs`"


@pytest.mark.parametrize("path", PAGE_PATHS, ids=lambda path: path.name)
def test_links_point_to_existing_files_and_headings(path):
    text = remove_code_blocks(path.read_text(encoding="utf-8"))
    for filename, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = path.parent / filename if filename else path
        assert target.exists()
        assert not anchor or anchor in extract_anchors(target), f"{target.name} has no heading #{anchor}"


def test_api_reference_is_current():
    assert API_REFERENCE_PATH.read_text(encoding="utf-8") == render_api_reference(), "run `make docs`"


class SampleLayer:
    """Summary.

    Args:
        dim, heads: A description
            on two lines.
        **options: Other options.

    Example:
        ```python
        with context:
            SampleLayer(8)
        ```
    """

    def __init__(self, dim: int, /, heads: int = 1_000, *, mode: str | None = "a", **options: int) -> None:
        pass

    def forward(self, *inputs: float) -> float:
        pass

    def undocumented_method(self) -> None:
        pass

    def _private_method(self) -> None:
        """Omitted."""


def test_api_reference_copies_signatures_and_converts_sections():
    assert format_export("sample.SampleLayer", SampleLayer) == [
        "## `sample.SampleLayer`\n\n"
        "```python\n"
        'SampleLayer(dim: int, /, heads: int = 1_000, *, mode: str | None = "a", **options: int)\n'
        "```\n\n"
        "Summary.\n\n"
        "**Args**\n\n- `dim, heads`: A description on two lines.\n- `**options`: Other options.\n\n"
        "**Example**\n\n```python\nwith context:\n    SampleLayer(8)\n```",
        "### `SampleLayer.forward`\n\n```python\nforward(*inputs: float) -> float\n```",
    ]
