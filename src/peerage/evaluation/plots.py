"""Plots of a training run and of a comparison."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from peerage.layers import RoutingStats
from peerage.runs.metrics import Metrics


def draw_loss(metrics: Sequence[Metrics], validation_label: str = "validation") -> Figure:
    axes = _create_axes("step", "loss (nats per token)")
    for key, label, style in ("loss", "training", "-"), ("val_loss", validation_label, "o-"):
        axes.plot(*_get_curve(metrics, key), style, label=label)
    return _finish_figure(axes)


def draw_metric(metrics: Sequence[Metrics], key: str, label: str) -> Figure:
    axes = _create_axes("step", label)
    axes.plot(*_get_curve(metrics, key), ".-")
    axes.set_ylim(bottom=0)
    return _finish_figure(axes)


def draw_expert_load(routing: Mapping[str, RoutingStats]) -> Figure:
    axes = _create_axes("expert rank by load", "gate weight relative to a uniform load")
    for layer_name, stats in routing.items():
        load = stats.load[stats.load > 0].sort(descending=True).values.numpy(force=True)
        ranks = np.unique(np.geomspace(1, len(load), 500).astype(int))
        axes.loglog(ranks, load[ranks - 1] / float(stats.load.mean()), label=layer_name)
    axes.axhline(1, color="gray", linestyle=":")
    return _finish_figure(axes)


def plot_curves(
    path: Path,
    xlabel: str,
    ylabel: str,
    curves: Mapping[str, Sequence[tuple[float, float]]],
    *,
    log_x: bool = False,
) -> None:
    """Plot one line for each entry of `curves`, which maps a label to its `(x, y)` points."""
    axes = _create_axes(xlabel, ylabel)
    for label, points in curves.items():
        axes.plot([x for x, _ in points], [y for _, y in points], "o-", label=label)
    axes.set_xscale("log" if log_x else "linear")
    _finish_figure(axes).savefig(path)


def _get_curve(metrics: Sequence[Metrics], key: str) -> tuple[list[int], list[float]]:
    records = [record for record in metrics if key in record]
    return [record["step"] for record in records], [record[key] for record in records]


def _create_axes(xlabel: str, ylabel: str) -> Axes:
    figure = Figure(figsize=(6.4, 4), dpi=120, layout="constrained")
    axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel)
    axes.grid(alpha=0.3)
    return axes


def _finish_figure(axes: Axes) -> Figure:
    if axes.get_legend_handles_labels()[0]:
        axes.legend()
    return axes.get_figure(root=True)  # type: ignore[return-value]
