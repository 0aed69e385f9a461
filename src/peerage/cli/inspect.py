"""Show a trained model's expert usage, its top experts' contexts, and the experts that a prompt selects."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from peerage.cli.data_arguments import add_data_arguments, read_evaluation_tokens
from peerage.cli.parsing import add_device_argument, add_offload_argument, check_prompts
from peerage.cli.printing import escape_control_characters, print_text
from peerage.utils.files import write_text_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from peerage.evaluation.contributions import TokenSummary
    from peerage.evaluation.inspection import Inspection

_DEFAULT_COUNT, _DEFAULT_PAGE_COUNT = 3, 6
_LOSS_CAPTION, _LOAD_CAPTION = "Loss", "Expert load"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_directory", metavar="DIR", help="output directory of train, finetune or quantize"
    )
    parser.add_argument(
        "--prompt",
        action="append",
        dest="prompts",
        default=[],
        metavar="TEXT",
        help="show the experts that contribute most at each token of this text, and the output tokens "
        "that they promote; repeat the flag for several texts",
    )
    parser.add_argument(
        "--expert",
        nargs="+",
        action="extend",
        type=int,
        dest="experts",
        metavar="N",
        help="indices of the experts whose top contexts are shown (default: those with the highest load)",
    )
    parser.add_argument(
        "--top",
        type=int,
        metavar="N",
        help=f"number of experts shown per prompt token and per layer (default: {_DEFAULT_COUNT}, "
        f"or {_DEFAULT_PAGE_COUNT} per layer with --html)",
    )
    add_data_arguments(parser)
    parser.add_argument(
        "--html",
        type=Path,
        metavar="FILE",
        help="write the results and the curves as one self-contained page",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="output directory for loss.png and load.png (default: the run directory, or none with --html)",
    )
    add_device_argument(parser)
    add_offload_argument(parser)


def run_command(
    run_directory: str,
    prompts: list[str],
    experts: list[int] | None,
    top: int | None,
    data: list[str] | None,
    html: Path | None,
    out: Path | None,
    device: str,
    offload_tables: bool,
    **reader_flags: Any,
) -> None:
    _check_arguments(prompts, top, html)

    from peerage.evaluation.contributions import find_top_contributions
    from peerage.evaluation.inspection import inspect_experts, select_top_experts
    from peerage.evaluation.logit_lens import get_routed_layers
    from peerage.loading import load
    from peerage.utils.devices import retain_freed_memory, select_device

    retain_freed_memory()
    run_path = Path(run_directory).expanduser()
    model = load(run_path, select_device(device), offload_tables=offload_tables)
    layers = get_routed_layers(model)
    if prompts and not layers:
        raise ValueError(f"{run_directory}: --ffn {model.config.ffn} has no one-neuron experts for --prompt")
    for layer in layers.values():
        for expert in experts or []:
            if not 0 <= expert < layer.router.num_rows:
                raise ValueError(f"--expert {expert} must be from 0 to {layer.router.num_rows - 1}")

    prompt_summaries = [find_top_contributions(model, prompt, top or _DEFAULT_COUNT) for prompt in prompts]
    for summaries in prompt_summaries:
        _print_contributions(summaries)
    if prompts and not (experts or data or html or out):
        return

    ids = read_evaluation_tokens(run_path, model, data, reader_flags).ids
    if experts:
        layer_experts = dict.fromkeys(layers, experts)
    else:
        layer_experts = select_top_experts(
            model, ids, top or (_DEFAULT_PAGE_COUNT if html else _DEFAULT_COUNT)
        )
    inspection = inspect_experts(model, ids, layer_experts)
    _print_inspection(inspection)
    if not layers:
        print_text(f"--ffn {model.config.ffn} has no one-neuron experts to show")

    figures = _draw_figures(run_path, inspection)
    if out or not html:
        _save_plots(out or run_path, figures)
    if html:
        from peerage.evaluation.report import render_report

        page = render_report(run_path.resolve().name, inspection, figures, prompt_summaries)
        html.parent.mkdir(parents=True, exist_ok=True)
        write_text_atomically(html, escape_control_characters(page))
        print_text(f"Saved the page to {html}")


def _check_arguments(prompts: Sequence[str], top: int | None, html: Path | None) -> None:
    check_prompts(prompts)
    if top is not None and top < 1:
        raise ValueError(f"--top must be at least 1, not {top}")
    if html and html.exists() and not (html.is_file() and html.suffix.lower() in (".html", ".htm")):
        raise FileExistsError(f"--html {html} already exists and is not an .html file; choose another path")


def _draw_figures(run_path: Path, inspection: "Inspection") -> dict[str, "Figure"]:
    from peerage.evaluation.plots import draw_expert_load, draw_loss, draw_metric
    from peerage.runs.metrics import read_metrics
    from peerage.runs.training_run import FinetuningRun

    finetuning_run, figures = FinetuningRun(run_path), {}
    if metrics := read_metrics(finetuning_run.metrics_path):
        figures[_LOSS_CAPTION] = draw_loss(metrics, "background" if finetuning_run.exists() else "validation")
    if routing := inspection.evaluation.routing:
        figures[_LOAD_CAPTION] = draw_expert_load(routing)
    if any("grad_norm" in record for record in metrics):
        figures["Gradient norm"] = draw_metric(metrics, "grad_norm", "L2 norm")
    if validations := [record for record in metrics if "usage" in record]:
        # Usage grows with the token count, and the last validation of a run may read more tokens.
        token_count = validations[0]["val_tokens"]
        comparable = [record for record in validations if record["val_tokens"] == token_count]
        figures["Expert usage"] = draw_metric(comparable, "usage", f"fraction used by {token_count:,} tokens")
    return figures


def _save_plots(output_directory: Path, figures: Mapping[str, "Figure"]) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    for caption, filename in (_LOSS_CAPTION, "loss.png"), (_LOAD_CAPTION, "load.png"):
        if caption in figures:
            figures[caption].savefig(output_directory / filename)
            print_text(f"Saved the {caption.lower()} plot to {output_directory / filename}")


def _print_contributions(summaries: Sequence["TokenSummary"]) -> None:
    items = [item for summary in summaries for item in summary.contributions]
    width = max((len(item.source) for item in items), default=0)
    print_text(f"  {'layer':<{width}}  {'expert':>8}   gate  activation      norm  promotes")
    for token, prediction, probability, contributions in summaries:
        print_text(f"{token} -> {prediction} {probability:.0%}")
        for item in contributions:
            print_text(
                f"  {item.source:<{width}}  {item.expert:>8}  {item.gate:5.2f}  {item.activation:10.2f}  "
                f"{item.norm:#8.3g}  {' '.join(item.promoted_tokens)}"
            )
    print_text()


def _print_inspection(inspection: "Inspection") -> None:
    for layer_name, summaries in inspection.experts.items():
        stats, token_count = inspection.evaluation.routing[layer_name], inspection.evaluation.token_count
        statistics = f"usage {stats.usage:.1%}, unevenness {stats.unevenness:.2f}"
        print_text(f"{layer_name}: {statistics}, over {token_count:,} tokens")
        for expert, load_fraction, promoted_tokens, contexts in summaries:
            print_text(
                f"  expert {expert} has {load_fraction:.3%} of the gate weight, "
                f"and promotes {' '.join(promoted_tokens) or 'nothing'}"
            )
            for gate, activation, (before, span, _) in contexts:
                line = f"    {gate:.2f} × {activation:.2f}  {before}«{span}»"
                print_text(escape_control_characters(line, one_line=True))
