"""Generate text from a trained model."""

import argparse
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from peerage.cli.parsing import (
    add_device_argument,
    add_model_argument,
    add_offload_argument,
    add_options,
    check_prompts,
)
from peerage.cli.printing import print_text
from peerage.utils.options import check_options, define_option

_SEPARATOR = "-" * 40


@dataclass(frozen=True)
class GenerationOptions:
    max_new_tokens: int = define_option(
        200,
        "maximum number of tokens to generate; generation also stops at the EOS token",
        minimum=0,
        maximum=10**9,
    )
    temperature: float = define_option(0.8, "sampling temperature; 0 selects greedy decoding", minimum=0)
    top_k: int | None = define_option(
        None, "sample only from the k most probable tokens (default: no limit)", minimum=1
    )
    top_p: float = define_option(
        0.95,
        "sample only from the most probable tokens up to this cumulative probability",
        minimum=1e-9,
        maximum=1,
    )
    seed: int | None = define_option(
        None, "random seed for reproducible sampling (default: random)", minimum=0, maximum=2**63 - 1
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument(
        "--prompt",
        action="append",
        dest="prompts",
        metavar="TEXT",
        help="text to continue; repeat the flag for a batch (default: start a new document)",
    )
    parser.add_argument(
        "--chat",
        action="store_true",
        help="send each prompt through the model's chat template, and print the reply",
    )
    add_options(parser, GenerationOptions())
    add_device_argument(parser)
    add_offload_argument(parser)


def run_command(
    run_directory: str, prompts: list[str] | None, chat: bool, device: str, offload_tables: bool, **flags: Any
) -> None:
    options = GenerationOptions(**flags)
    check_options(options)
    if chat and not prompts:
        raise ValueError("--chat requires --prompt")
    prompts = prompts or [""]
    check_prompts(prompts)

    import torch

    from peerage.data.chat import Message
    from peerage.loading import load_run_or_pretrained
    from peerage.utils.devices import create_autocast_context, select_device

    torch_device = select_device(device)
    sampling_options = {name: getattr(options, name) for name in ("temperature", "top_k", "top_p")}
    seed = torch.seed() if options.seed is None else options.seed
    model = load_run_or_pretrained(run_directory, torch_device, offload_tables)
    if chat and model.chat_template is None:
        raise ValueError(f"--chat: {run_directory} has no chat template")
    inputs = [[Message("user", prompt)] if chat else prompt for prompt in prompts]
    chunks = model.stream_texts(inputs, options.max_new_tokens, seed=seed, **sampling_options)
    with create_autocast_context(torch_device):
        _print_in_order([""] * len(prompts) if chat else prompts, chunks)


def _print_in_order(prefixes: Sequence[str], chunks: Iterable[tuple[int, str | None]]) -> None:
    """Stream the first unfinished text to stdout, and buffer each later one until those before it finish."""
    buffers, finished_indices, current_index = list(prefixes), set(), 0
    for index, chunk in chunks:
        if chunk is None:
            finished_indices.add(index)
        else:
            buffers[index] += chunk
        while current_index in finished_indices:
            print_text(buffers[current_index] + f"\n{_SEPARATOR}" * (current_index + 1 < len(buffers)))
            current_index += 1
        if current_index < len(buffers):
            print_text(buffers[current_index], end="")
            buffers[current_index] = ""
