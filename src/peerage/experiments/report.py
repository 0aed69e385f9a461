"""The table and the plots of a comparison."""

from statistics import fmean

from peerage.evaluation.loss import compute_perplexity
from peerage.evaluation.plots import plot_curves
from peerage.experiments.compare import ComparisonResults, RunResult, compute_mean_loss
from peerage.experiments.speedup import TimedLoss, compute_speedup
from peerage.runs.directories import ComparisonDirectory
from peerage.utils.files import write_text_atomically
from peerage.utils.markdown import format_markdown_table


def write_report(directory: ComparisonDirectory, comparison: ComparisonResults) -> str:
    """Write `table.md` and the plots, and return the table."""
    table = _format_table(comparison)
    write_text_atomically(directory.table_path, table)
    _save_plots(directory, comparison)
    return table


def _get_timed_loss(comparison: ComparisonResults, name: str, runs: list[RunResult]) -> TimedLoss:
    return TimedLoss(runs[0]["steps"] * comparison.step_seconds[name], compute_mean_loss(runs))


def _get_dense_curve(comparison: ComparisonResults) -> list[TimedLoss]:
    return [_get_timed_loss(comparison, "dense", runs) for runs in comparison.dense_results]


def _compute_mean_perplexity(runs: list[RunResult]) -> float:
    return fmean(run["perplexity"] for run in runs)


def _format_row(comparison: ComparisonResults, name: str, runs: list[RunResult]) -> dict[str, str]:
    perplexities, first_run = [run["perplexity"] for run in runs], runs[0]
    perplexity, half_range = fmean(perplexities), (max(perplexities) - min(perplexities)) / 2
    has_routing_stats, timed_loss = (
        all("usage" in run for run in runs),
        _get_timed_loss(comparison, name, runs),
    )
    return {
        "perplexity": f"{perplexity:.2f}" + (f" ± {half_range:.2f}" if len(runs) > 1 else ""),
        "against dense": f"{perplexity / _compute_mean_perplexity(comparison.variants['dense']) - 1:+.1%}",
        "usage": f"{fmean(run['usage'] for run in runs):.1%}" if has_routing_stats else "–",
        "unevenness": f"{fmean(run['unevenness'] for run in runs):.2f}" if has_routing_stats else "–",
        "lr": f"{first_run['lr']:g}",
        "steps": f"{first_run['steps']:,}",
        "FLOPs": f"{first_run['flops']:.2e}",
        "seconds": f"{timed_loss.seconds:,.0f}",
        "step time": f"{comparison.step_seconds[name] / comparison.step_seconds['dense']:.2f}×",
        "speedup": str(compute_speedup(timed_loss, _get_dense_curve(comparison))),
    }


def _format_table(comparison: ComparisonResults) -> str:
    rows = {name: _format_row(comparison, name, runs) for name, runs in comparison.variants.items()}
    dense_runs = comparison.variants["dense"]
    for runs in comparison.dense_results:
        if runs is not dense_runs:
            rows[f"dense, {runs[0]['steps']:,} steps"] = _format_row(comparison, "dense", runs)
    cells = [["", *rows["dense"]], *([name, *row.values()] for name, row in rows.items())]
    token_count = dense_runs[0].get("tokens", 0)
    caption = f"Means over {len(dense_runs)} seed(s), ± half their range, on {token_count:,} tokens."
    return f"{format_markdown_table(cells)}\n\n{caption}\n"


def _save_plots(directory: ComparisonDirectory, comparison: ComparisonResults) -> None:
    results = comparison.variants
    # The last validation is omitted, because it uses the whole split and the earlier ones use a sample.
    curves = {
        name: [
            (step / first_run["steps"], compute_perplexity(loss)) for step, loss in first_run["curve"][:-1]
        ]
        for name, (first_run, *_) in results.items()
    }
    plot_curves(directory.curves_plot_path, "fraction of the compute budget", "perplexity", curves)
    final_points = {name: [_get_timed_loss(comparison, name, runs)] for name, runs in results.items()}
    final_points["dense"] = _get_dense_curve(comparison)
    plot_curves(
        directory.speedup_plot_path, "training seconds", "final validation loss", final_points, log_x=True
    )
    peer_points = sorted(
        (runs[0]["num_experts"], _compute_mean_perplexity(runs))
        for name, runs in results.items()
        if runs[0]["ffn"] == "peer" and name != "peer-tokens"
    )
    if len(peer_points) > 1:
        dense_perplexity = _compute_mean_perplexity(results["dense"])
        dense_points = [(expert_count, dense_perplexity) for expert_count, _ in peer_points]
        curves = {"peer": peer_points, "dense": dense_points}
        plot_curves(directory.experts_plot_path, "number of experts", "perplexity", curves, log_x=True)
