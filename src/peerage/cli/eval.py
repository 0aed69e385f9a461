"""Report a model's loss, perplexity and bits per byte on text, or its recall on questions."""

import argparse
import json
import sys
from typing import TYPE_CHECKING, Any

from peerage.cli.data_arguments import add_data_arguments, get_reader_options, read_evaluation_tokens
from peerage.cli.parsing import add_device_argument, add_model_argument, add_offload_argument
from peerage.cli.printing import log_to_stream, print_text

if TYPE_CHECKING:
    from peerage.data.token_cache import TokenizedText
    from peerage.models.text_generation import TextGenerator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    add_data_arguments(parser)
    parser.add_argument(
        "--questions",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="files of prompts and completions to measure recall on; the loss then requires --data",
    )
    parser.add_argument(
        "--json", action="store_true", dest="as_json", help="print the metrics as one JSON object"
    )
    add_device_argument(parser)
    add_offload_argument(parser)


def run_command(
    run_directory: str,
    data: list[str] | None,
    questions: list[str] | None,
    as_json: bool,
    device: str,
    offload_tables: bool,
    **reader_flags: Any,
) -> None:
    from peerage.facts.recall import measure_recall, read_questions
    from peerage.loading import load_run_or_pretrained
    from peerage.utils.devices import retain_freed_memory, select_device

    retain_freed_memory()
    model = load_run_or_pretrained(run_directory, select_device(device), offload_tables)
    metrics: dict[str, float] = {}
    asked = read_questions(questions, get_reader_options(model, reader_flags), model) if questions else []
    tokens = read_evaluation_tokens(run_directory, model, data, reader_flags) if data or not asked else None
    with log_to_stream(sys.stderr, "peerage"):
        if tokens is not None:
            metrics |= _compute_loss_metrics(model, tokens)
        if asked:
            metrics |= {"recall": measure_recall(model, asked), "questions": len(asked)}
    print_text(
        json.dumps(metrics)
        if as_json
        else "\n".join(f"{name:<14} {round(value, 4):,}" for name, value in metrics.items())
    )


def _compute_loss_metrics(model: "TextGenerator", tokens: "TokenizedText") -> dict[str, float]:
    from peerage.evaluation.loss import evaluate

    if not (text_bytes := tokens.text_bytes or model.tokenizer.count_text_bytes(tokens.ids)):
        raise ValueError("the data contains only document separators")
    result = evaluate(model, tokens.ids)
    return {
        "loss": result.loss,
        "perplexity": result.perplexity,
        "bits_per_byte": result.compute_bits_per_byte(text_bytes),
        "tokens": result.token_count,
    }
